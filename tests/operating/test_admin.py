from datetime import UTC, datetime, timedelta

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission, User
from playwright.sync_api import expect

from celery_reliable import operations, testing
from celery_reliable.models import BreakerState, Job, Schedule
from tests.operating.pages import JOBS, MARKUP, OVERVIEW, SCHEDULES, act, ask, confirm, job_page
from tests.operating.rows import add_jobs, running_on
from tests.project.shop import tasks
from tests.project.shop.models import Entry
from tests.site import all_ended, job, started


@pytest.fixture
def jobs(db):
    found = {
        "failed": tasks.keyed.delay(MARKUP, "fail fail fail ok", key=MARKUP),
        "opener": tasks.impatient.delay("opener", "fail", host=MARKUP),
        "done": tasks.echo.apply_async(({"password": "hunter2"},), task_id=f"a/b?{MARKUP}"),
    }
    testing.drain(skip_waits=True)
    Job.objects.filter(state="gave_up").update(error=f"ValueError: {MARKUP}")
    BreakerState.objects.update(open_until=datetime.now(UTC) + timedelta(hours=1))
    found |= {
        "backing off": tasks.patient.delay("patient", "fail"),
        "held": tasks.guarded.delay("held", host=MARKUP),
        "head": tasks.ordered.apply_async(("head",), {"key": 1}, countdown=3600),
        "behind": tasks.ordered.delay("behind", key=1),
    }
    testing.drain()
    return found | {"sent": tasks.echo.delay()}


def test_operating_jobs_in_a_browser(page, shot, jobs):
    Schedule.objects.bulk_create([Schedule(name=MARKUP, task="t", cron="x", last_error=MARKUP)])
    page.goto(OVERVIEW)
    expect(page.locator("#reliable-problems")).to_contain_text("No sweeper is alive")
    expect(page.locator(".reliable-tile.pending")).to_contain_text("5")
    expect(page.locator(".reliable-chart rect.gave_up")).to_have_count(2)
    shot("overview")
    page.click(".reliable-tile.gave_up")
    expect(page.locator("#result_list tbody tr")).to_have_count(2)
    shot("jobs")

    for name, why in {
        "backing off": "Backing off after attempt 1, until",
        "held": f"Held by the open breaker {MARKUP}",
        "behind": f"Behind job {jobs['head'].id}",
        "sent": "not yet taken",
        "done": "Succeeded",
    }.items():
        page.goto(job_page(jobs[name]))
        expect(page.locator("#reliable-why")).to_contain_text(why)
    assert "hunter2" not in page.content()

    page.goto(JOBS)
    page.fill("#searchbar", MARKUP)
    page.keyboard.press("Enter")
    expect(page.locator("#result_list tbody tr")).to_have_count(3)
    page.click(f"#result_list >> text={jobs['failed'].id}")
    page.click("#reliable-attempts summary >> nth=0")
    expect(page.locator("#reliable-attempts pre").first).to_contain_text("Traceback")
    shot("job")
    page.click("button:text('Retry')")
    shot("confirm")
    page.click("text=Yes, retry")
    expect(page.locator(".messagelist")).to_contain_text("1 job retried")
    expect(page.locator("#reliable-attempts .attempt")).to_have_count(3)
    expect(page.locator("#reliable-attempts .change")).to_contain_text("Retried by user0")

    page.goto(OVERVIEW)
    page.click("text=Reset")
    page.click("text=Yes, reset")
    expect(page.locator(".messagelist")).to_contain_text("is closed")
    assert {row.id for row in testing.drain()} == {
        jobs[name].id for name in ("failed", "held", "sent")
    }

    tasks.once.delay_many([("bulk",)] * 60)
    page.goto(f"{JOBS}?task=shop.once")
    page.check("#action-toggle")
    page.click("text=Select all 60 jobs")
    act(page, "cancel_jobs")
    late = tasks.once.delay("arrives during the confirmation")
    page.click("text=Yes, cancel")
    expect(page.locator(".messagelist")).to_contain_text("60 jobs cancelled")
    assert (job(late).state, job(jobs["head"]).state) == ("pending", "pending")
    assert LogEntry.objects.count() == 62

    page.goto(f"{JOBS}?state=cancelled")
    for since, count in (("lately", 0), ("yesterday", 50), ("10m", 50)):
        page.fill("[name=ended_since][type=text]", since)
        page.keyboard.press("Enter")
        page.wait_for_url(f"**state=cancelled*ended_since={since}*")
        expect(page.locator("#result_list tbody tr")).to_have_count(count)
    page.goto(job_page(jobs["failed"]))
    page.click("text=History of changes")
    expect(page.locator("#change-history")).to_contain_text("user0")
    shot("history")


@pytest.mark.databases
@pytest.mark.parametrize("use_tz", [True, False])
def test_every_page_and_filter(db, staff, jobs, use_tz):
    db.configure(USE_TZ=use_tz, TIME_ZONE="Asia/Tokyo")
    schedule = Schedule.objects.create(
        name="s", task="other.service", timezone="UTC", at=datetime(2040, 1, 1, tzinfo=UTC)
    )
    client = staff("view_job", "view_job_data", "view_schedule")
    for query, count in {
        "": 8,
        "state=pending": 5,
        "state=gave_up": 2,
        "state=sent": 0,
        "task=shop.echo": 2,
        f"queue={db.queue}": 8,
        "queue=x": 0,
        "enqueued=1h": 8,
        "enqueued=over-1d": 0,
        f"q={jobs['sent'].id}": 1,
        "q=line:1": 2,
        f"schedule={schedule.pk}": 0,
    }.items():
        assert client.get(f"{JOBS}?{query}").context_data["cl"].result_count == count, query
    assert client.get(f"{JOBS}?state=nonsense").status_code == 302
    form = f"{SCHEDULES}{schedule.pk}/change/"
    for path in (OVERVIEW, SCHEDULES, form, "/admin/", *map(job_page, jobs.values())):
        response = client.get(path)
        assert (response.status_code, MARKUP in response.content.decode()) == (200, False), path


@pytest.mark.parametrize(
    ("action", "permission", "name"),
    [
        ("retry", "retry", "failed"),
        ("run", "run", "head"),
        ("cancel", "cancel", "head"),
        ("remove", "delete", "done"),
        ("stop", "stop", "running"),
    ],
)
def test_each_job_action_needs_its_permission_and_a_confirmation(
    staff, jobs, action, permission, name
):
    add_jobs("running", **running_on("w"))
    jobs["running"], before = job("running"), list(Job.objects.values())
    client = staff("view_job", f"{permission}_job")
    question = ask(client, action, ids=[jobs[name].id])
    assert b"Yes, " in question.content
    granted = User.objects.get().user_permissions
    own = granted.get(codename=f"{permission}_job")
    granted.set(Permission.objects.filter(codename__endswith="_job").exclude(pk=own.pk))
    assert b"Yes, " not in ask(client, action, ids=[jobs[name].id]).content
    assert confirm(client, question).status_code == 403
    assert (list(Job.objects.values()), LogEntry.objects.count()) == (before, 0)
    granted.add(own)
    confirm(client, question)
    assert list(Job.objects.values()) != before
    assert LogEntry.objects.get().object_id == jobs[name].id


def test_other_permissions(staff, jobs):
    client = staff("view_schedule", "change_schedule", "enable_schedule")
    reset = f"{OVERVIEW}breakers/{BreakerState.objects.get().pk}/reset/"
    responses = [*map(client.get, (OVERVIEW, JOBS, job_page(jobs["done"]))), client.post(reset)]
    assert [response.status_code for response in responses] == [403] * 4


def test_too_many_jobs_are_refused_at_once(staff, monkeypatch):
    monkeypatch.setattr("celery_reliable.admin.actions.BULK_LIMIT", 3)
    first, *_ = tasks.echo.delay_many([()] * 4)
    post = {"action": "cancel_jobs", "_selected_action": first.id, "select_across": 1, "index": 0}
    assert b"reliable_jobs" in staff().post(JOBS, post, follow=True).content


@pytest.mark.databases("postgresql", "mariadb")
def test_operators_are_safe_beside_workers(site, database_kind):
    site.worker()
    sent = []
    for n in range(60):
        sent.append(tasks.atomic.delay(f"n{n}", "write+sleep:0.005"))
        for action in (operations.run_now, operations.cancel, operations.retry)[: n % 4]:
            operations.for_each(action, Job.objects.filter(id__in=[r.id for r in sent[-2:]]))
    if database_kind != "sqlite":  # where the operator would wait for the body's transaction
        sent.append(tasks.atomic.delay("n60", "write+wait:cancelled"))
        started("n60")
        operations.cancel(sent[-1].id)
        site.open_gate("cancelled")
    all_ended()
    succeeded = [f"n{n}" for n, result in enumerate(sent) if job(result).state == "succeeded"]
    assert sorted(Entry.objects.values_list("name", flat=True)) == sorted(succeeded)
    assert succeeded and "n60" not in succeeded
