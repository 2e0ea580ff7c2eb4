"""Under ``ignore_result``, a keyed job keeps its value only while something waits for it."""

import pytest
from celery import chord

from celery_reliable import operations, testing
from celery_reliable.models import Job
from tests.project.shop import tasks

from .helpers import drain, send_each_follow_up_twice


def kept():
    return Job.objects.filter(stored_result__isnull=False, task="shop.keyed_add").count()


@pytest.mark.databases
def test_an_ignored_result_is_kept_only_while_a_successor_needs_it(monkeypatch):
    def step(amount):
        return tasks.keyed_add.s(0, amount).set(ignore_result=True)

    step(1).delay()
    drain()
    assert kept() == 0

    send_each_follow_up_twice(monkeypatch)
    step(2).delay()
    waiting = [(step(amount) | tasks.echo.s())() for amount in (2, 2, 3, 3)]
    waiting.append(chord([tasks.keyed_add.s(0, 2), tasks.add.s(0, 5)], tasks.add.s(0))())
    drain()
    assert ([result.result for result in waiting], kept()) == ([2, 2, 3, 3, 7], 0)

    (step(1) | tasks.echo.s())()
    (failed,) = drain()
    assert ("ignore_result" in failed.error, failed.state) == (True, "gave_up")


def test_an_ignored_result_goes_when_its_last_duplicate_is_cancelled():
    step = tasks.keyed_add.s(0, 1).set(ignore_result=True)
    step.delay()
    waiting = (step.clone(countdown=60) | tasks.echo.s())().parent
    testing.drain()
    assert kept() == 1
    operations.cancel(waiting.id)
    drain()
    assert kept() == 0
