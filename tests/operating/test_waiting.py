"""What operators are told of jobs that wait for a pause, a limit or a key."""

import re
from html import unescape

import pytest
from prometheus_client.parser import text_string_to_metric_families

from celery_reliable import operations
from celery_reliable.db.clock import database_now
from celery_reliable.metrics import metrics_view
from celery_reliable.models import BreakerState, Job, Key, Kind, Phase, Process
from celery_reliable.policy.keys import digest
from celery_reliable.reports import overview, pauses, waiting
from tests.ledger.helpers import claim, finish, sweep
from tests.operating.commands import run
from tests.operating.pages import JOBS, OVERVIEW, job_page, listed, text
from tests.operating.rows import add_jobs, ago
from tests.project.shop import flow, tasks

pytestmark = pytest.mark.usefixtures("db")


def scrape():
    families = text_string_to_metric_families(metrics_view(None).content.decode())
    return {
        (sample.name.removeprefix("celery_reliable_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def age_all():
    Job.objects.update(due_at=ago(hours=2))
    Job.objects.exclude(wake_at=None).update(wake_at=ago(hours=2))


def assert_healthy():
    Process.objects.update_or_create(id="s", kind="sweeper", defaults={"seen_at": ago(hours=-1)})
    assert run("status", "--check") == "OK\n"
    assert scrape()["oldest_overdue_seconds",] < 60


@pytest.fixture
def backlog(db):
    """Five jobs in three lanes wait for a rate, and fewer for each other kind of gate."""
    for n in range(5):
        flow.hourly.delay(f"h{n}", host="acme")
    for tenant in (1, 2):
        flow.export.delay(f"e{tenant}", key=tenant, host="acme")
    flow.forwards.delay_many((f"s{n}", "ok", 1, "acme-db") for n in range(5))
    tasks.ordered.delay_many((f"o{n}", "ok", 1) for n in range(4))
    tasks.ordered.delay("alone", key=2)
    BreakerState.objects.create(id=digest("acme.test"), key="acme.test", open_until=ago(hours=-1))
    add_jobs("b1", "b2", task="t", phase=Phase.HELD, wake_at=ago(hours=-1), breaker="acme.test")
    running = flow.debounced.delay("d1", key=1)
    operations.run_now(running.id), claim(running)
    flow.debounced.delay("d2", key=1)
    operations.pause(task="shop.echo", reason="outage", by="ops")
    for _ in range(6):
        tasks.echo.apply_async(countdown=0.001)
    Job.objects.filter(task="shop.echo").update(wake_at=ago(seconds=1))
    sweep()


@pytest.mark.databases
def test_status_the_overview_and_the_metrics_agree_on_what_waits(backlog, staff):
    report = run("status", "--json")
    found = [(row["gate"], row["waiting"]) for row in report["waiting_keys"]]
    kinds = ("rate limit", "concurrency limit", "ordering key", "breaker", "debounce key")
    assert found == list(zip(kinds, (5, 4, 3, 2, 1), strict=True))
    assert [(row["name"], row["held"]) for row in report["pauses"]] == [("shop.echo", 6)]
    assert (report["at_least"], report["warnings"]["pauses"]) == ([], "1 pause is in force.")
    client, viewer = staff(), staff("view_job")
    for shown in (" ".join(run("status").split()), text(client.get(OVERVIEW))):
        assert re.search(
            r"vendor:acme rate limit 5 2/h and .* concurrency limit 4 1 at once", shown
        )
        assert re.search(r"task shop.echo 6 ops \d{4}-.* outage", shown)
    page = viewer.get(OVERVIEW).text
    links = re.findall(rf'href="({JOBS}\?held_by[^"]*)">(\d+)', page)
    assert len(links) == 7
    for address, count in links:
        assert len(listed(viewer, unescape(address))) == int(count), address
        page += viewer.get(unescape(address)).text
    digests = {value for pair in Key.objects.values_list("digest", "gate") for value in pair}
    assert not re.search("|".join(("acme", *filter(None, digests))), page)
    assert listed(viewer, f"{JOBS}?held_by={report['waiting_keys'][0]['id']}.forged") == []
    values = scrape()
    gates = {"pause": 6, "limit": 9, "ordering": 3, "breaker": 2, "debounce": 1}
    assert {gate: values["waiting_jobs", gate] for gate in gates} == gates
    assert (values["waiting_keys", "limit"], values["busiest_key_jobs", "limit"]) == (2, 5)
    assert (values["pauses", "task"], values["pauses", "key"]) == (1, 0)
    assert values["oldest_pause_seconds",] > 0
    assert "acme" not in str(values)


def test_a_figure_that_is_a_lower_bound_says_so(backlog, staff, monkeypatch):
    monkeypatch.setattr(overview, "LISTED", 1)
    operations.pause(queue="newer")
    shown = text(staff().get(OVERVIEW))
    assert ("and 4 more" in shown, "and 1 more" in shown, "2 pauses" in shown) == (True,) * 3
    monkeypatch.setattr(waiting, "MOST_COUNTED", 3)
    monkeypatch.setattr(pauses, "MOST_HELD", 3)
    assert run("status", "--json", "--all")["at_least"] == ["pauses", "waiting_keys"]
    for shown in (run("status", "--all"), text(staff().get(f"{OVERVIEW}?all=1"))):
        assert re.search(r"shop.echo +3\+.*counting stopped at 3", shown, re.S)
    capped = {labels[1] for labels, value in scrape().items() if "capped" in labels[0] and value}
    assert capped == {"pause", "limit", "ordering", "debounce"}


@pytest.mark.in_turn("kind", ["task", "queue", "key"])
def test_a_paused_job_is_never_overdue_nor_once_it_is_resumed(db, kind):
    target = {kind: {"task": "shop.keyed", "queue": db.queue, "key": "k"}[kind]}
    result = tasks.keyed.delay("a", key="k")
    age_all()
    assert scrape()["oldest_overdue_seconds",] > 3600
    operations.pause(**target)
    for phase in (Phase.SENT, Phase.POSTPONED, Phase.WAITING):  # no sweeper has held it yet
        Job.objects.update(phase=phase)
        assert_healthy()
    sweep(), operations.resume(**target), sweep()
    assert Job.objects.get().phase == Phase.SENT
    assert_healthy()
    finish(result)
    assert overview.start_delays(database_now()) == []


def test_paused_jobs_hide_no_overdue_one_behind_them():
    tasks.echo.delay_many([()] * 30)
    other = tasks.work.delay("other")
    age_all()
    operations.pause(task="shop.echo")
    assert [row["id"] for row in run("status", "--json")["overdue"]] == [other.id]


def test_a_job_is_not_overdue_for_the_time_that_a_limit_held_it():
    first, second = (flow.single.delay(name, key=1) for name in "ab")
    flow.single.apply_async(("not asked yet",), {"key": 1}, countdown=1)
    age_all()
    assert [row["id"] for row in overview.overdue(database_now())] == [first.id]
    finish(first)
    assert Job.objects.get(id=second.id).phase == Phase.SENT
    assert_healthy()
    finish(second)
    assert overview.start_delays(database_now()) == []


def test_a_released_job_that_cannot_be_delivered_is_overdue_in_the_end():
    undeliverable = {"phase": Phase.POSTPONED, "due_at": ago(hours=2), "wake_at": ago(minutes=-1)}
    add_jobs("j", **undeliverable, sends=3)
    Job.objects.update(kinds=Kind.PAUSE)
    assert_healthy()
    Job.objects.update(sends=11)
    assert scrape()["oldest_overdue_seconds",] == 1023


def test_a_job_says_which_gate_holds_it_and_shows_its_keys(staff):
    flow.hourly.delay_many([("h", "ok", 0, "acme")] * 2)
    limited = flow.hourly.delay("limited", host="acme")
    debounced = flow.debounced_single.delay("debounced", key="doc-7", host="acme")
    Job.objects.filter(id=debounced.id).update(due_at=ago(hours=-1), wake_at=ago(hours=-1))
    trusted, viewer = staff(), staff("view_job")
    for result, why, keys in (
        (limited, "Held by the rate limit vendor:acme, which allows 2/h.", "vendor:acme"),
        (debounced, "Debounced until", "one:acme"),
    ):
        for shown in (text(trusted.get(job_page(result))), run("jobs", "show", result.id)):
            assert (why in shown, keys in shown.replace(why, "")) == (True, True), shown
        assert "acme" not in viewer.get(job_page(result)).text
    assert "Debounce key (hidden) Concurrency limit (hidden)" in text(
        viewer.get(job_page(debounced))
    )
    for key in ("doc-7", "one:acme"):
        assert listed(trusted, f"{JOBS}?q={key}") == [debounced.id]
        assert listed(viewer, f"{JOBS}?q={key}") == []
    assert "tag or key" in text(trusted.get(JOBS))
    operations.pause(task="shop.debounced_single")
    why = run("jobs", "show", debounced.id, "--json")["why"]
    assert re.fullmatch("Debounced until .* The task shop.debounced_single was paused at .*", why)
