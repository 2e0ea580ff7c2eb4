"""Without `view_job_data`, the admin gives away nothing of a job's or a schedule's data."""

import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from celery_reliable import testing
from celery_reliable.models import Attempt, BreakerState, Job, Key, Kind, Phase, Schedule
from celery_reliable.policy.keys import digest
from celery_reliable.reports import words
from tests.operating.pages import (
    ERRORS,
    JOBS,
    OVERVIEW,
    SCHEDULES,
    ask,
    confirm,
    job_page,
    listed,
    text,
)
from tests.operating.rows import add_jobs, ago, ended_as
from tests.project.shop import tasks

SECRET = "s3cr3t"
HOST = f"{SECRET}.example"
OPERATOR = ("view_job", "view_schedule", "retry_job", "run_job", "cancel_job", "delete_job")


@pytest.fixture
def jobs(db):
    error = f"ValueError: {SECRET}"
    with testing.no_broker():
        found = {
            "failed": tasks.keyed.delay(SECRET, "give_up", key=SECRET).id,
            "head": tasks.ordered.apply_async(("head",), {"key": SECRET}, countdown=3600).id,
            "behind": tasks.ordered.delay("behind", key=SECRET).id,
        }
        testing.drain()
    # A parameter named "key" is masked in keys too, and this is about the permission.
    Key.objects.filter(kind=Kind.ORDERING).update(text=f"line:{SECRET}")
    Key.objects.filter(kind=Kind.IDEMPOTENCY).update(text=SECRET)
    Job.objects.filter(state="gave_up").update(error=error)
    Attempt.objects.update(error=error, traceback=f"Traceback\n{SECRET}", place=SECRET)
    owes = {"outcome_owed": True, "hook": "owed", "failures": 1, "error": error}
    add_jobs("owing", **ended_as("gave_up"), owes=owes)
    refused = f"the broker did not take it: {SECRET}"
    add_jobs("refused", phase=Phase.POSTPONED, wake_at=ago(hours=-1), error=refused)
    BreakerState.objects.create(id=digest(HOST), key=HOST, open_until=ago(hours=-1))
    add_jobs("held", phase=Phase.HELD, breaker=HOST)
    Schedule.objects.bulk_create(
        [Schedule(name="s", task="t", cron="@daily", last_error=f"kwargs: {SECRET}")]
    )
    return found | {name: name for name in ("owing", "refused", "held")}


def test_pages_show_data_only_with_the_permission(staff, jobs):
    viewer, trusted = staff(*OPERATOR), staff("view_job", "view_job_data")
    for address in (JOBS, OVERVIEW, ERRORS, *map(job_page, jobs.values())):
        assert SECRET not in viewer.get(address).content.decode(), address
        assert SECRET in text(trusted.get(address)), address
    for address in (JOBS, OVERVIEW, job_page(jobs["failed"]), job_page("owing")):
        assert "ValueError" in text(viewer.get(address)), address
    for action in ("run", "retry", "cancel", "remove"):
        question = ask(viewer, action)
        for response in (question, confirm(viewer, question)):
            assert SECRET not in response.content.decode(), action
    assert SECRET not in viewer.get("/admin/").content.decode()


def test_only_those_who_may_see_keys_can_search_by_them(staff, jobs):
    complete = "/admin/autocomplete/?app_label=celery_reliable&model_name=attempt&field_name=job"
    for client, sees in ((staff("view_job"), 0), (staff("view_job", "view_job_data"), 1)):
        found = {SECRET: sees, f"line:{SECRET}": 2 * sees, HOST: sees, "owing": 1}
        for term, count in found.items():
            assert len(listed(client, f"{JOBS}?q={term}")) == count
            assert len(client.get(f"{complete}&term={term}").json()["results"]) == count


def test_a_breaker_can_be_operated_without_learning_or_guessing_its_key(staff, jobs):
    client = staff("view_job", "reset_breaker")
    overview = client.get(OVERVIEW)
    links = re.findall(r'href="([^"]*(?:held_by=|/reset/)[^"]*)"', overview.content.decode())
    held, reset = links[-2:]
    assert listed(client, held) == ["held"]
    assert listed(client, f"{JOBS}?held_by={digest(HOST)}") == []
    assert client.get(f"{OVERVIEW}breakers/{digest(HOST)}/reset/").status_code == 302
    pages = [overview, client.get(held), client.get(reset), client.post(reset, follow=True)]
    for response in (*pages, client.get("/admin/")):
        assert not re.search(f"{SECRET}|{digest(HOST)}", response.content.decode())
    assert BreakerState.objects.get().open_until is None


def test_lists_accept_only_their_own_filters(staff, jobs):
    client = staff()
    for address in (
        *(f"{JOBS}?{name}=s" for name in ("message__regex", "error__startswith", "ordering_key")),
        *(f"{JOBS}?{name}=s" for name in ("state__regex", "schedule__kwargs__a", "key_digest")),
        *(f"{SCHEDULES}?{name}=s" for name in ("kwargs__api_key__startswith", "last_error__gt")),
        f"{JOBS}?_to_field=error",
        f"{SCHEDULES}?_to_field=kwargs",
    ):
        assert client.get(address).status_code == 400, address
    for query in ("enabled__exact=1", "task=t", "health=broken", "origin=hand"):
        assert client.get(f"{SCHEDULES}?{query}").context_data["cl"].result_count == 1


def test_no_column_sorts_by_data(staff, jobs):
    client, every_column = staff("view_job", "view_schedule"), ".".join(map(str, range(20)))
    with CaptureQueriesContext(connection) as queries:
        for address in (JOBS, SCHEDULES):
            assert client.get(f"{address}?o={every_column}").status_code == 200
    orders = " ".join(
        re.findall(r"ORDER BY (.*?)(?: LIMIT|\n)", "\n".join(q["sql"] for q in queries))
    )
    assert "enqueued_at" in orders
    assert not any(name in orders for name in ("error", "args", "options", "_key", "message"))


@pytest.mark.parametrize(
    ("stored", "shown"),
    [
        ("ValueError: a: b\nc", "ValueError"),
        ("Http404: no", "Http404"),
        ("Http404", "Http404"),
        ("gaierror: no such host", "gaierror"),
        ("KeyError", "KeyError"),
        ("kwargs: bad; args: worse", "kwargs"),
        ("", ""),
        ("hunter2: wrong", "(hidden)"),
        ("Hunter2", "(hidden)"),
        ("AKIAIOSFODNN7: denied", "(hidden)"),
        ("Token abc: denied", "(hidden)"),
        ("Https://token@host", "(hidden)"),
        ("the breaker host is open", "(hidden)"),
    ],
)
def test_an_errors_class(stored, shown):
    assert words.error_class(stored) == shown
