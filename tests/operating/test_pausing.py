"""Pausing and resuming, from the command line and in the admin."""

import getpass
import logging
import re
from html import unescape

import pytest
from django.contrib.admin.models import LogEntry
from django.core.management import CommandError

from celery_reliable import operations, testing
from celery_reliable.integrations.state import get_current_app
from celery_reliable.models import Job, Pause, Schedule
from celery_reliable.policy.keys import digest
from tests.operating.commands import run
from tests.operating.pages import JOBS, MARKUP, OVERVIEW, PAUSES, job_page, listed, text
from tests.operating.rows import add_jobs
from tests.project.shop import flow, tasks

pytestmark = pytest.mark.usefixtures("db")
ADD = f"{PAUSES}add/"


def paused():
    return sorted(map(str, Pause.objects.all()))


def refusal(*arguments):
    with pytest.raises(CommandError) as error:
        run("jobs", *arguments)
    return str(error.value)


def links(response, pattern):
    return [unescape(a) for a in re.findall(f'href="([^"]*{pattern}[^"]*)"', response.text)]


def test_the_command_pauses_and_resumes_and_records_who(caplog, capsys):
    caplog.set_level(logging.INFO, "celery_reliable")
    result, user = tasks.work.delay("a"), getpass.getuser()
    said = run("jobs", "pause", "--task", "shop.work", "--reason", " outage ")
    assert said.startswith("Paused the task shop.work.")
    testing.drain()
    assert f"was paused by {user} at" in run("jobs", "show", result.id)
    again = run("jobs", "pause", "--task", "shop.work")
    assert re.fullmatch(f"The task shop.work was already paused by {user} at .*: outage.\n", again)
    operations.pause(queue="other")
    said = run("jobs", "resume", "--task", "WORK ", "--reason", "fixed")
    assert said == "Resumed the task shop.work, which held 1 job.\n"
    assert capsys.readouterr().err == "Still paused: the queue other.\n"
    assert f"{user} resumed the task shop.work: fixed" in caplog.text
    testing.drain()
    assert Job.objects.get().state == "succeeded"


def test_names_are_found_as_people_type_them(monkeypatch):
    routes = ([("a.*", {"queue": "listed"})], {"b.*": {"queue": "mapped"}, "c": "bare"}, "a.router")
    monkeypatch.setitem(get_current_app().conf, "task_routes", routes)
    Schedule.objects.bulk_create([Schedule(name="s", task="far.away", queue="far", cron="@daily")])
    add_jobs("old", task="gone.Task", queue="Old")
    add_jobs("spaced", breaker=" host ")
    add_jobs("guarded", breaker="host:1")
    for kind, typed, meant in (
        *(("task", typed, "shop.export") for typed in (" shop.export\t", "Shop.Export", "export")),
        ("task", "far.away", "far.away"),
        ("task", "gone.task", "gone.Task"),
        *(("queue", name.upper(), name) for name in ("listed", "mapped", "bare", "far", "Old")),
        ("key", " host ", " host "),
        ("key", " host:1 ", "host:1"),
        ("key", "deployed", "deployed"),  # which only the code has
    ):
        run("jobs", "pause", f"--{kind}", typed)
        assert paused() == [f"{kind} {meant}"]
        run("jobs", "resume", f"--{kind}", typed)
    assert paused() == []


def test_an_unknown_name_is_questioned(capsys):
    flow.forwards.delay("a", host="acme")
    add_jobs("j", task="billing.export", queue="emails")
    for kind, typed, said in (
        ("task", "shop.exprot", "Did you mean shop.export"),
        ("task", "singel_line", "Did you mean shop.single_line"),
        ("task", "export", "Did you mean billing.export or shop.export?"),
        ("queue", "email", "Did you mean emails?"),
        ("key", "one:ACME", "Did you mean one:acme?"),
        ("key", "zzz", "No key 'zzz' is known. Nothing was paused."),
        ("key", " ", "is empty"),
        *(("queue", name, "255 characters of plain text") for name in ("q" * 256, "\udcff", "a\0")),
    ):
        assert said in refusal("pause", f"--{kind}", typed)
    for several in ((), ("--task", "a", "--task", "b"), ("--task", "a", "--key", "b")):
        assert "exactly one" in refusal("pause", *several)
    assert paused() == []
    run("jobs", "pause", "--task", "single", "--force")
    assert paused() == ["task single"]
    assert "Did you mean shop.single?" in capsys.readouterr().err


def test_resuming_what_is_not_paused_says_what_is():
    assert refusal("resume", "--queue", "q").endswith("'q' is not paused. Nothing is paused.")
    operations.pause(task="my.shop.work"), operations.pause(key="k" * 2000)
    said = refusal("resume", "--task", "shop.work")  # a task of its own, and not a short name
    assert "Did you mean my.shop.work? Paused now: the key k" in said
    run("jobs", "resume", "--key", Pause.objects.get(task=None).key)
    assert paused() == ["task my.shop.work"]


def test_a_plain_task_is_called_plain(staff, capsys):
    run("jobs", "pause", "--task", "shop.plain")
    assert "shop.plain is a plain Celery task" in capsys.readouterr().err
    page = staff().post(ADD, {"kind": "task", "name": "shop.plain"}, follow=True)
    assert "shop.plain is a plain Celery task" in page.text


def test_the_admin_pauses_and_resumes_under_its_own_permission(staff):
    operator, viewer = staff("pause_jobs"), staff("view_job", "view_job_data", "cancel_job")
    form = {"kind": "task", "name": " Work", "reason": "outage"}
    assert viewer.post(ADD, form).status_code == staff("run_job").get(PAUSES).status_code == 403
    result = tasks.work.delay("a")
    assert links(viewer.get(job_page(result)), "/pause/add") == []
    page = operator.post(ADD, form, follow=True)
    testing.drain()
    for address in (PAUSES, OVERVIEW):
        shown = viewer.get(address)
        assert re.search(r"task shop.work 1 user0 \d{4}-.* ago outage", text(shown))
        assert links(shown, "/resume/") == []
        assert listed(viewer, links(shown, "held_by")[0]) == [result.id]
    (resume,) = links(page, "/resume/")
    assert viewer.post(resume).status_code == 403
    assert "It holds 1 job." in text(operator.get(resume))
    assert paused() == ["task shop.work"]
    operator.post(resume, {"reason": "fixed"})
    assert "has ended already" in operator.post(resume, follow=True).text
    log = LogEntry.objects.order_by("id").values_list("object_repr", "change_message")
    assert list(log) == [("task shop.work", "Paused: outage"), ("task shop.work", "Resumed: fixed")]
    assert paused() == []
    assert "task shop.work" in operator.get("/admin/").text


def test_the_admin_questions_each_unknown_name(staff):
    client, form = staff(), {"kind": "task", "name": "shop.exprot"}
    question = client.post(ADD, form)
    assert "Did you mean shop.export" in text(question)
    form["anyway"] = re.search('name="anyway" value="([^"]*)"', question.text)[1]
    for changed, said in (
        ({"name": "shop.exprto"}, "No task 'shop.exprto' is known"),
        ({"name": "  "}, "is empty"),
        ({"name": "a\0"}, "Null characters"),
        ({"reason": "r" * 1001}, "at most 1000"),
    ):
        assert said in text(client.post(ADD, form | changed))
    assert paused() == []
    client.post(ADD, form)
    assert paused() == ["task shop.exprot"]


def test_a_keys_pause_can_be_operated_without_learning_or_guessing_the_key(staff):
    trusted, client, key = staff(), staff("view_job", "pause_jobs"), "s3cr3t.example"
    result = tasks.guarded.delay("c", host=key)
    trusted.post(ADD, {"kind": "key", "name": key, "reason": f"{key.upper()} is down"})
    testing.drain()
    secret = "|".join((key, digest(key), Pause.objects.get().id))
    guesses = [client.post(ADD, {"kind": "key", "name": name}) for name in (key, "wrong")]
    assert text(guesses[0]) == text(guesses[1])
    assert paused() == [f"key {key}"]
    assert f"key {key} 1 user0" in text(trusted.get(PAUSES))
    pages = [client.get(address) for address in (PAUSES, OVERVIEW, job_page(result))]
    assert all("(hidden) is down" in text(page) for page in pages)
    (held,), (resume,) = links(pages[0], "held_by"), links(pages[2], "/resume/")
    assert listed(client, held) == [result.id]
    assert listed(client, f"{JOBS}?held_by={Pause.objects.get().id}") == []
    client.post(f"{PAUSES}{Pause.objects.get().id}/resume/")
    assert Pause.objects.exists()
    pages += [client.get(held), client.get(resume), client.post(resume, follow=True)]
    for shown in (*(page.text for page in pages), str(list(LogEntry.objects.values()))):
        assert not re.search(secret, shown, re.I)
    assert (paused(), LogEntry.objects.count()) == ([], 2)


def test_users_text_stays_text(staff):
    client, nasty = staff(), f"{MARKUP}\x1b[2J"
    results = [flow.forwards.delay(name, key=name, host=nasty) for name in "ab"]
    pages = [client.post(ADD, {"kind": "queue", "name": nasty}), client.get(f"{ADD}?task={MARKUP}")]
    operations.pause(key=f"one:{nasty}", reason=nasty, by=nasty)
    pages += [client.get(address) for address in (PAUSES, OVERVIEW, job_page(results[1]))]
    pages += [client.get(address) for address in links(pages[3], "(?:held_by|/resume/)")]
    for page in pages:
        assert ("<img src=x" in page.text, "&lt;img src=x" in page.text) == (False, True)
    assert "\x1b" not in run("status") + refusal("resume", "--queue", nasty)
