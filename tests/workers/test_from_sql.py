"""Inbox rows, with real workers."""

import pytest

from celery_reliable.models import Inbox, Job
from tests.harness.waiting import wait_for
from tests.ledger.helpers import order
from tests.ledger.test_inbox import insert, watched_table
from tests.project.shop.journal import notes
from tests.site import all_ended

#: Its key is slower than the server lets one of the sweeper's transactions idle.
NEW_CODE = """
import time
from celery_reliable import reliable_task
from celery_reliable.db import postgresql
from tests.project.shop.journal import note
postgresql._SESSION += "; SET idle_in_transaction_session_timeout = 1000"
def key(name):
    time.sleep(1.2 * (name == "slow"))
    return "line:k"
@reliable_task(name="shop.new", ordering_key=key, queue="new")
def new(name):
    note("start", name)
"""


def test_rows_run_through_a_deploy(site):
    insert("shop.new", ["slow"]), insert("shop.new", ["second"])
    insert("shop.work", '["unclosed'), insert(None), insert("shop.work", ["wrong"], {"size": 1})
    insert("shop.ordered", ["old"], {"key": "k"}), insert("shop.plain", ["plain"])
    site.worker(concurrency=1)
    wait_for(lambda: len(order()) == 2 and notes("hook", "wrong"))
    assert sorted(order()) == ["old", "plain"]
    assert [job.state for job in Job.objects.filter(task="shop.new")] == ["pending"] * 2
    assert Job.objects.filter(reason="bad_call").count() == 3

    site.worker("-Q", "new", concurrency=1, prelude=NEW_CODE)
    for number in range(10):
        insert("shop.new", [str(number)])
    wait_for(lambda: len(order()) == 14 and not Inbox.objects.exists())
    assert order()[2:] == ["slow", "second", *map(str, range(10))]
    assert {(j.queue, j.ordering_key) for j in Job.objects.filter(task="shop.new")} == {
        ("new", "line:k")
    }


@pytest.mark.databases
def test_an_idle_worker_runs_a_triggers_rows_once_and_in_order(site, database_kind):
    site.worker(concurrency=1)
    with watched_table(database_kind) as cursor:
        for count, name in enumerate("abc", 1):
            cursor.execute(f"INSERT INTO watched VALUES ('{name}1'), ('{name}2')")
            wait_for(lambda count=count: len(order()) == 2 * count)
            all_ended()
    assert order() == ["a1", "a2", "b1", "b2", "c1", "c2"]
