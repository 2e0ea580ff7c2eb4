"""Keys follow what is sent."""

import copy
import os
import subprocess
import sys

import pytest
from django.utils import translation
from django.utils.translation import gettext_lazy
from kombu.utils import json as kombu_json

from celery_reliable.models import Job
from tests.project.shop import tasks
from tests.project.shop.models import Entry
from tests.site import ROOT, job


class Named:
    def __init__(self, name, secret=None):
        self.name, self.secret, self.itself = name, secret, self

    def __json__(self):
        return self.name


@pytest.mark.parametrize("task", [tasks.idempotent, tasks.keyed])
@pytest.mark.parametrize("wrap", [lambda day: day, lambda day: {"days": [day]}])
def test_a_key_follows_what_is_sent(task, wrap):
    day, results = gettext_lazy("Monday"), []
    for language in ("de", "fr", "de"):
        with translation.override(language):
            results.append(task.delay("a", key=wrap(day)))
    assert [result.duplicate for result in results] == [False, False, True]
    assert task.delay("a", key=wrap("Montag")).id == results[0].id


@pytest.mark.parametrize("task", [tasks.idempotent, tasks.keyed])
@pytest.mark.parametrize(("serializer", "jobs"), [("json", 2), ("pickle", 3)])
def test_objects_are_keyed_by_what_arrives(task, serializer, jobs):
    for value in [Named("a"), Named("b"), Named("a", "only a pickle has this"), Named("a")]:
        task.apply_async(("a",), {"key": copy.deepcopy(value)}, serializer=serializer)
    assert Job.objects.count() == jobs


def test_an_objects_key_is_the_same_in_every_process():
    code = (
        "from types import SimpleNamespace; from celery_reliable.policy.values import typed\n"
        "print(typed(SimpleNamespace(tags=set('abcdefgh'))))"
    )
    environments = [os.environ | {"PYTHONHASHSEED": seed} for seed in "12"]
    command = [sys.executable, "-c", code]
    assert len({subprocess.check_output(command, env=env, cwd=ROOT) for env in environments}) == 1


def test_keys_of_plain_arguments_keep_their_released_digests():
    row = job(tasks.idempotent.delay("é", key={"b": [1, 2.5, None], "a": True}))
    assert (row.idempotency_key, row.keys.get().held) == RELEASED


RELEASED = ("arguments 85e3c1bf9bfa1034816cf007f91cf697", "58f4733f88bcd3124695b8f384c1be54")


def test_a_model_that_is_sent_as_its_id_is_keyed_by_that(monkeypatch):
    monkeypatch.setattr(kombu_json, "_encoders", dict(kombu_json._encoders))
    kombu_json.register_type(Entry, "entry", lambda e: e.pk, lambda pk: Entry.objects.get(pk=pk))
    entry, other = (Entry.objects.create(name="a") for _ in range(2))
    tasks.idempotent.delay("a", key=entry)
    Entry.objects.update(name="b")
    assert [tasks.idempotent.delay("a", key=e).duplicate for e in (entry, other)] == [True, False]
