"""The list's views, its search, its menu of actions, and the way back to it."""

import re
from html import unescape
from urllib.parse import urlencode

import pytest

from celery_reliable import operations, testing
from celery_reliable.models import Job, Phase
from celery_reliable.reports import search, waits
from tests.operating.commands import run
from tests.operating.pages import JOBS, ask, confirm, job_page, listed, text
from tests.operating.rows import add_failures, add_jobs, ago, ended_as, numbered, running_on
from tests.operating.test_steps import started
from tests.project.shop import tasks

pytestmark = pytest.mark.usefixtures("db")


@pytest.mark.databases
def test_each_pending_job_is_in_one_view_with_its_next_run(staff):
    views = {
        "sleeping": [started(lambda job: job.sleep("s", "3h"))],
        "awaiting_event": [started(lambda job: job.wait_for("paid"))],
        "retrying": [tasks.patient.delay("patient", "fail").id],
    }
    head = tasks.ordered.apply_async(("head",), {"key": 1}, countdown=7230)
    views["held"] = [tasks.ordered.delay("behind", key=1).id]
    testing.drain()
    views["scheduled"] = [tasks.once.apply_async(("sooner",), countdown=630).id, head.id]
    add_jobs("lost", sends=3, due_at=ago(hours=1), wake_at=ago(minutes=-5))
    add_jobs("refused", phase=Phase.POSTPONED, wake_at=ago(minutes=-5))
    views["waiting"] = ["lost", tasks.work.delay("sent").id, "refused"]
    operations.pause(task="shop.once")
    views["paused"] = [tasks.once.delay("paused").id]
    client = staff("view_job")
    assert set(views) == set(waits.WAITS)
    assert sum(map(len, views.values())) == Job.objects.count()
    for state, ids in views.items():
        assert listed(client, f"{JOBS}?state={state}") == ids, state
        found = run("jobs", "list", "--state", state, "--json")
        assert [(row["id"], row["wait"]) for row in found] == [(each, state) for each in ids]
        assert all(bool(row["next_run"]) == (state in waits.TIMED) for row in found)
    assert re.findall(r"Next run in (\d+.)", text(client.get(f"{JOBS}?state=scheduled"))) == [
        *("10m", "2h"),
    ]
    assert "retrying attempt 2 of 2 is next Next run in" in text(
        client.get(f"{JOBS}?state=retrying")
    )
    assert 'href="?state=held&amp;task=t">Held' in client.get(f"{JOBS}?task=t&state=paused").text


@pytest.mark.databases
def test_a_row_has_its_end_its_duration_and_its_masked_arguments(staff):
    result = tasks.echo.delay({"password": "hunter2", "n": 7})
    tasks.work.delay("x" * 100_000)
    testing.drain()
    Job.objects.update(started_at=ago(seconds=125), finished_at=ago(seconds=65))
    call = "value={'password': '********', 'n': 7}"
    shown = text(staff().get(JOBS))
    assert (call in shown, "name='xxx" in shown, "hunter2" in shown) == (True, True, False)
    assert re.search(r"Ended 1m\d+s ago Took 1m ", shown)
    assert "value=" not in text(staff("view_job").get(JOBS))
    (row,) = run("jobs", "list", result.id, "--json")
    assert (row["call"], round(row["duration"])) == (call, 60)


@pytest.mark.databases
def test_search_finds_what_the_viewer_may_see(staff):
    add_jobs("01ab-one", "01ab-two", task="shop.SendMail")
    add_jobs("01ac", "mail-1", task="shop.other")
    add_jobs("recovered", **ended_as("succeeded"))
    add_failures("shop.echo", "OSError: 100% Refused_by Étoile", 1, ago(), "recovered")
    add_jobs("untried", error="no worker knew it", **ended_as("gave_up"))
    tagged = tasks.work.apply_async(("tagged",), tags=["user:7"], task_id="tagged").id
    trusted, viewer = staff(), staff("view_job")
    for term, found, is_data in (
        (" 01AB", {"01ab-one", "01ab-two"}, False),
        ("01a", set(), False),
        ("01ac", {"01ac"}, False),
        ("sendmail", {"01ab-one", "01ab-two"}, False),
        ("mail", {"01ab-one", "01ab-two", "mail-1"}, False),
        ("oserror", {"recovered"}, False),
        ("100% refused_BY", {"recovered"}, True),
        ("Étoile", {"recovered"}, True),
        ("worker knew", {"untried"}, True),
        ("user:7", {tagged}, True),
        *((term, set(), False) for term in ("user:", "1%refused", "100__Ref", "a\\", "x" * 3000)),
    ):
        for client, sees in ((trusted, True), (viewer, not is_data)):
            rows = client.get(JOBS, {"q": term}).context_data["cl"].result_list
            assert {row.id for row in rows} == (found if sees else set()), term
        assert {row["id"] for row in run("jobs", "list", "--search", term, "--json")} == found
    assert listed(trusted, f"{JOBS}?q=mail&task=shop.other") == ["mail-1"]


def test_a_search_that_stopped_says_what_it_covered(staff, monkeypatch, capsys):
    for age, name in enumerate(numbered("refused", 4)):
        add_jobs(name, task=name)
        add_failures(name, "OSError: refused", 1, ago(hours=age), name)
    client = staff()
    assert "newest" not in text(client.get(f"{JOBS}?q=refused"))
    for name in ("MOST_ERRORS", "MOST_TASKS", "MOST_FOUND"):
        monkeypatch.setattr(search, name, 2)
    run("jobs", "list", "--search", "refused")
    for shown in (text(client.get(f"{JOBS}?q=refused")), capsys.readouterr().err):
        for note in ("newest 2 failed attempts, since 20", "first 2 tasks", "2 jobs of each"):
            assert note in shown
    assert "refused0003" not in listed(client, f"{JOBS}?q=OSError")


def test_the_menu_has_only_what_can_succeed(staff, monkeypatch):
    add_jobs("held", phase=Phase.HELD)
    add_jobs("due")
    add_jobs("running", **running_on("w"))
    add_jobs("ok", **ended_as("succeeded"))
    add_jobs("bad1", "bad2", **ended_as("gave_up"))
    client = staff()

    def menu(query):
        return set(re.findall(r'<option value="(\w+)_jobs"', client.get(f"{JOBS}?{query}").text))

    for per_page in (50, 1):
        monkeypatch.setattr("celery_reliable.admin.JobAdmin.list_per_page", per_page)
        assert menu("state=held") == {"cancel"}
        assert menu("state=waiting") == menu("state=pending") == {"cancel", "run"}
        assert menu("state=running") == {"cancel", "stop"}
        assert menu("q=ok") == {"remove"}
        assert menu("state=gave_up") == {"retry", "retry_afresh", "remove"}
        assert len(menu("")) == 6


def test_the_way_back_keeps_the_filter(staff):
    add_jobs("a", "b", "c", **ended_as("gave_up"))
    client, filtered = staff(), f"{JOBS}?state=gave_up&task=shop.echo"
    question = ask(client, "retry", filtered.partition("?")[2], ["c"])
    assert f'href="{filtered}">No, go back' in unescape(question.text)
    assert confirm(client, question).redirect_chain == [(filtered, 302)]
    for name, action in (("a", "retry"), ("b", "remove")):
        own = unescape(re.search(f'href="({job_page(name)}[^"]*)"', client.get(filtered).text)[1])
        assert f'href="{filtered}">Back to the list' in unescape(client.get(own).text)
        post = {"action": f"{action}_jobs", "index": 0, "_selected_action": name, "back": own}
        question = client.post(JOBS, post)
        assert f'href="{own}">No, go back' in unescape(question.text)
        after = own if action == "retry" else filtered
        assert confirm(client, question).redirect_chain == [(after, 302)]


@pytest.mark.parametrize("back", ["//x.test/", "https://x.test/", "javascript:x", "/\\x", "/\nx"])
def test_the_way_back_stays_on_the_site(staff, back):
    add_jobs("a")
    client, post = staff(), {"action": "cancel_jobs", "index": 0, "_selected_action": "a"}
    question = client.post(JOBS, post | {"back": back})
    assert f'href="{JOBS}">No, go back' in question.text


@pytest.mark.databases
def test_search_takes_what_was_pasted(staff):
    error, client = "OSError: Échec " + "of the link " * 50, staff()
    add_jobs("abc", error=error, **ended_as("gave_up"))
    for term in (error, "échec", "ÉCHEC", "shop.echo[abc]"):
        assert listed(client, f"{JOBS}?{urlencode({'q': term})}") == ["abc"], term
    assert client.get(f"{JOBS}?schedule={'9' * 5000}").status_code == 302
