"""Failures in groups, and retrying one."""

import re
import shlex
from html import unescape

import pytest
from django.core.management import CommandError

from celery_reliable import testing
from celery_reliable.broker.message import blank
from celery_reliable.models import Job
from celery_reliable.reports import errors
from tests.operating.commands import run
from tests.operating.pages import ERRORS, JOBS, MARKUP, confirm, listed, text
from tests.operating.rows import add_failures, add_jobs, add_worker, ago, ended_as
from tests.project.shop import tasks

pytestmark = pytest.mark.usefixtures("db")
HERE, THERE = "shop/pay.py:7 in charge", "it's/there.py:9 in <module>"
MESSAGE = blank("id", "t", "q").dump()


@pytest.fixture
def failures():
    for name, task, error, place, hours in (
        ("here1", "t", "KeyError: old", HERE, 30),
        ("here2", "t", f"KeyError: {MARKUP}", HERE, 1.5),
        ("there", "t", "KeyError: there", THERE, 2),
        ("class", "t", "OSError", HERE, 3),
        ("task", "u", "KeyError: u", HERE, 4),
    ):
        ended = ended_as("gave_up", ago(hours=hours)) | {"reason": "exhausted"}
        add_jobs(name, task=task, error=error, message=MESSAGE, **ended)
        add_failures(task, error, 1, ago(hours=hours), name, place)
    # It failed so once, and gave up for something else.
    add_failures("t", "OSError: first", 1, ago(hours=40), "there", HERE)
    add_failures("t", "KeyError: there", 1, ago(hours=2), "there", THERE)
    add_jobs("recovered", task="t", **ended_as("succeeded"))
    add_failures("t", "KeyError: passing", 2, ago(hours=20), "recovered", HERE)
    add_failures("t", "KeyError: latest", 1, ago(hours=1.1), "here2", HERE)
    add_failures("t", "Retry: Retry in 1s", 5, ago(), "recovered")
    add_jobs("unknown", task="v", reason="unknown_task", **ended_as("gave_up", ago(minutes=5)))


def groups(*options):
    columns = ("task", "error", "place", "count", "gave_up")
    return [tuple(map(row.get, columns)) for row in run("errors", *options, "--json")["groups"]]


@pytest.mark.databases
def test_failures_are_grouped_by_task_class_and_place(staff, failures):
    assert groups() == [
        ("v", "unknown_task", None, 1, 1),
        ("t", "KeyError", HERE, 5, 2),
        ("t", "KeyError", THERE, 2, 1),
        ("t", "OSError", HERE, 2, 1),
        ("u", "KeyError", HERE, 1, 1),
    ]
    assert groups("--since", "100m", "--task", "t") == [("t", "KeyError", HERE, 2, 2)]
    assert groups("--since", "1m") == []
    client = staff()
    page = client.get(ERRORS)
    assert f"KeyError in t {HERE} KeyError: latest 5 1d6h ago 1h6m ago 2 Retry all" in text(page)
    links = re.findall(rf'<a href="({JOBS}\?[^"]*)">(\d+)', page.text)
    assert [sorted(listed(client, unescape(address))) for address, _ in links] == [
        *(["unknown"], ["here1", "here2"], ["there"], ["class"], ["task"]),
    ]
    assert "in u" not in text(client.get(f"{ERRORS}?task=t&since=7d"))


def test_a_whole_group_is_retried_and_the_page_comes_back(staff, failures):
    client, here = staff("view_job", "view_job_data", "retry_job"), f"{ERRORS}?since=7d"
    action, form = re.findall(
        r'<form method="post" action="(\S*KeyError\S*)">(.*?)</form>', client.get(here).text, re.S
    )[0]
    question = client.post(unescape(action), dict(re.findall(r'name="(\w+)" value="(.*?)"', form)))
    assert "Retry 2 jobs?" in text(question) and f'href="{here}">No, go back' in question.text
    done = confirm(client, question)
    assert done.redirect_chain == [(here, 302)]
    assert set(Job.objects.filter(state="pending").values_list("id", flat=True)) == {
        "here1",
        "here2",
    }
    assert text(done).count("Retry all") == 4
    assert "Retry all" not in text(staff("view_job").get(ERRORS))


def test_a_group_that_is_too_large_for_the_admin_gets_a_command(staff, failures, monkeypatch):
    monkeypatch.setattr("celery_reliable.admin.actions.BULK_LIMIT", 0)
    page = staff().get(ERRORS)
    assert "Retry all" not in text(page)
    command = unescape(re.findall("<code>reliable_jobs (.*?)</code>", page.text)[2])
    assert run("jobs", *shlex.split(command)) == "1 job retried.\n"
    assert Job.objects.get(state="pending").id == "there"
    with pytest.raises(CommandError, match="needs --error"):
        run("jobs", "retry", "--place", HERE)


def test_without_the_permission_there_is_no_place_or_message(staff, failures):
    client = staff("view_job")
    page = client.get(ERRORS)
    assert "KeyError in t 7 " in text(page)
    assert not re.search("pay.py|latest</small>|there.py", page.text)
    assert len(listed(client, f"{JOBS}?error=KeyError&task=t")) == 3
    assert client.get(JOBS, {"error": "KeyError", "place": HERE}).status_code == 400


def test_a_count_that_stopped_says_so(staff, failures, monkeypatch, capsys):
    assert "Only the newest" not in text(staff().get(ERRORS))
    monkeypatch.setattr(errors, "MOST_FAILURES", 1)
    monkeypatch.setattr(errors, "MOST_GIVEN_UP", 1)
    run("errors", "--limit", "1")
    for shown in (text(staff().get(ERRORS)), capsys.readouterr().err):
        assert "newest 1 failed attempts" in shown and "newest 1 jobs that gave up" in shown
    assert groups() == [("v", "unknown_task", None, 1, 1), ("t", "KeyError", HERE, 2, 0)]


def test_a_real_failure_has_its_place():
    tasks.work.delay("a", "fail snooze other ok")
    testing.drain(skip_waits=True)
    (other, _), (fail, place) = (row[1:3] for row in groups())
    assert (other, fail) == ("KeyError", "ValueError")
    assert re.fullmatch(r"shop/tasks.py:\d+ in perform", place)


def test_a_job_that_expired_while_it_backed_off_is_grouped_as_that():
    result = tasks.patient.apply_async(("a", "fail"), expires=60)
    testing.drain()
    Job.objects.update(expires_at=ago(seconds=1))
    testing.drain()
    groups = {row["error"]: row["gave_up"] for row in run("errors", "--json")["groups"]}
    assert groups == {"expired": 1, "ValueError": 0}
    for error, ids in (("expired", [result.id]), ("ValueError", [])):
        assert [row["id"] for row in run("jobs", "list", "--error", error, "--json")] == ids


@pytest.mark.parametrize(
    "typed",
    [
        ("--task", "once"),
        ("--task", "Shop.Once"),
        ("--queue", "MAIL"),
        ("--worker", "DRAIN"),
        ("--error", "keyerror"),
        ("--error", "builtins.KeyError"),
    ],
)
def test_filters_take_names_as_people_type_them(typed):
    add_worker("drain")
    result = tasks.once.apply_async(("a", "other"), queue="mail")
    testing.drain()
    tasks.echo.delay()
    assert [row["id"] for row in run("jobs", "list", *typed, "--json")] == [result.id]


def test_a_name_that_is_not_known_is_no_all_clear(capsys):
    result = tasks.once.delay("a", "other")
    testing.drain()
    assert "KeyError" in run("errors", "--task", "once")
    for command in (("errors",), ("jobs", "retry")):
        run(*command, "--task", "shop.onec")
        assert "Did you mean shop.once" in capsys.readouterr().err
    with pytest.raises(CommandError, match=r"--state.*only once"):
        run("jobs", "retry", "--state", "gave_up", "--state", "cancelled")
    assert run("jobs", "show", result.id[:30], "--json")["id"] == result.id
    with pytest.raises(CommandError, match=f"whole id.*{result.id}"):
        run("jobs", "retry", result.id[:30])
    for twin in ("order-1", "order-2"):
        tasks.echo.apply_async(task_id=twin)
    with pytest.raises(CommandError, match=r"Several ids start with 'order'.*order-1"):
        run("jobs", "show", "order")
