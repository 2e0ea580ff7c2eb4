from datetime import UTC, datetime, timedelta

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.admin.utils import quote
from playwright.sync_api import expect

from celery_reliable import operations, testing
from celery_reliable.models import BreakerState, Job, Schedule
from tests.project.shop import tasks
from tests.project.shop.models import Entry
from tests.site import all_ended, job

JOBS, SCHEDULES, OVERVIEW = (
    f"/admin/celery_reliable/{name}/" for name in ("job", "schedule", "overview")
)
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def jobs(db):
    found = {
        "failed": tasks.keyed.delay(MARKUP, "fail fail fail ok", key=MARKUP),
        "opener": tasks.impatient.delay("opener", "fail", host=MARKUP),
        "done": tasks.echo.apply_async(({"password": "hunter2"},), task_id=f"a/b?{MARKUP}"),
    }
    testing.drain(skip_waits=True)
    Job.objects.filter(state="gave_up").update(error=f"ValueError: {MARKUP}")
    BreakerState.objects.update(open_until=datetime.now(UTC) + timedelta(hours=1), check_at=None)
    found |= {
        "backing off": tasks.patient.delay("patient", "fail"),
        "held": tasks.guarded.delay("held", host=MARKUP),
        "head": tasks.ordered.apply_async(("head",), {"key": 1}, countdown=3600),
        "behind": tasks.ordered.delay("behind", key=1),
    }
    testing.drain()
    return found | {"sent": tasks.echo.delay()}


def url(result):
    return f"{JOBS}{quote(result.id)}/change/"


def act(page, action):
    page.select_option("select[name=action] >> nth=0", action)
    page.click("button[name=index] >> nth=0")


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
        page.goto(url(jobs[name]))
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
    expect(page.locator("#reliable-attempts tbody tr")).to_have_count(3)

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


def test_operating_schedules_in_a_browser(page, shot):
    page.goto(f"{SCHEDULES}add/")
    expect(page.locator("#task-list option[value='shop.work']")).to_have_count(1)
    page.fill("#id_name", MARKUP)
    page.fill("#id_task", "shop.work")
    page.fill("#id_cron", "61 9 * * *")
    expect(page.locator("#reliable-preview")).to_contain_text("minute: '61'")
    page.fill("#id_cron", "0 9 13 * FRI")
    page.fill("#id_timezone", "europe/paris")
    expect(page.locator("#reliable-preview")).to_contain_text(
        "day 13 of the month and also on Friday (Europe/Paris)"
    )
    assert page.inner_text("#reliable-preview").count("09:00:00") == 5
    page.click("[name=_save]")
    expect(page.locator(".field-args .errorlist")).to_contain_text("missing a required argument")
    shot("schedule-form")
    page.fill("#id_args", '["a"]')
    page.click("[name=_save]")
    expect(page.locator(".messagelist")).to_contain_text("added")
    next_fire = Schedule.objects.get().next_fire_at

    for action, message in (
        ("run_now", "was sent"),
        ("disable", "1 schedule disabled"),
        ("enable", "1 schedule enabled"),
    ):
        page.check("#action-toggle")
        act(page, action)
        expect(page.locator(".messagelist")).to_contain_text(message)
    page.click("#result_list th a >> nth=-1")
    expect(page.locator("#id_cron")).to_be_visible()
    testing.fire_schedules(next_fire)  # while the form is open
    testing.drain()
    page.click("[name=_save]")
    expect(page.locator("#result_list .field-last_fire")).to_contain_text("succeeded")
    assert Schedule.objects.get().next_fire_at > next_fire
    shot("schedules")
    page.click("#result_list th a >> nth=-1")
    shot("schedule")
    page.click("text=Jobs of this schedule")
    expect(page.locator("#result_list tbody tr")).to_have_count(2)


@pytest.mark.databases
@pytest.mark.parametrize("use_tz", [True, False])
def test_every_page_and_filter(db, staff, jobs, use_tz):
    db.configure(USE_TZ=use_tz, TIME_ZONE="Asia/Tokyo")
    schedule = Schedule.objects.create(
        name="s", task="other.service", timezone="UTC", at=datetime(2040, 1, 1, tzinfo=UTC)
    )
    client = staff("view_job", "view_schedule")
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
    for path in (OVERVIEW, SCHEDULES, form, "/admin/", *map(url, jobs.values())):
        response = client.get(path)
        assert (response.status_code, MARKUP in response.content.decode()) == (200, False), path
    editor = staff()
    assert 'value="00:00:00"' in editor.get(form).content.decode()  # in the row's zone, not Tokyo's
    fields = {"name": "s", "task": "shop.ecko", "misfire": "latest", "overlap": "allow"}
    fields |= {"timezone": "Europe/Paris", "at_0": "2040-01-01", "at_1": "09:00"}
    assert b"Did you mean shop.echo?" in editor.post(form, fields, follow=True).content
    assert Schedule.objects.get().at == datetime(2040, 1, 1, 8, tzinfo=UTC)
    assert 'value="09:00:00"' in editor.get(form).content.decode()
    for field, wrong in (
        ("at", {"at_0": "2040-03-25", "at_1": "02:30"}),
        ("priority", {"priority": 999}),
        ("options", {"options": '{"expires": "x"}'}),
    ):
        assert list(editor.post(form, fields | wrong).context_data["adminform"].errors) == [field]


@pytest.mark.parametrize(
    ("action", "permission", "name"),
    [
        ("retry", "retry", "failed"),
        ("run", "run", "head"),
        ("cancel", "cancel", "head"),
        ("remove", "delete", "done"),
    ],
)
def test_each_job_action_needs_its_permission_and_a_confirmation(
    staff, jobs, action, permission, name
):
    post = {"action": f"{action}_jobs", "_selected_action": jobs[name].id}
    confirmed = post | {"confirmed_at": datetime.now(UTC).isoformat()}
    others = {"view", "change", "retry", "run", "cancel", "delete"} - {permission}
    before = list(Job.objects.values())
    staff(*(f"{other}_job" for other in others)).post(JOBS, confirmed)
    allowed = staff("view_job", f"{permission}_job")
    assert b"Yes, " in allowed.post(JOBS, post).content
    assert (list(Job.objects.values()), LogEntry.objects.count()) == (before, 0)
    allowed.post(JOBS, confirmed)
    assert list(Job.objects.values()) != before
    assert LogEntry.objects.get().object_id == jobs[name].id


def test_other_permissions(staff, jobs):
    schedule = Schedule.objects.create(name="s", task="shop.echo", cron="@daily")
    client = staff("view_schedule", "change_schedule", "enable_schedule")
    for action in ("disable", "run_now"):
        client.post(SCHEDULES, {"action": action, "_selected_action": schedule.pk})
    form = {
        "name": "s",
        "task": "shop.echo",
        "cron": "@hourly",
        "misfire": "latest",
        "overlap": "allow",
    }
    assert client.post(f"{SCHEDULES}{schedule.pk}/change/", form).status_code == 302
    assert (Schedule.objects.get().enabled, Job.objects.filter(schedule=schedule).count()) == (
        True,
        0,
    )
    reset = f"{OVERVIEW}breakers/{BreakerState.objects.get().pk}/reset/"
    responses = [*map(client.get, (OVERVIEW, JOBS, url(jobs["done"]))), client.post(reset)]
    assert [response.status_code for response in responses] == [403] * 4


def test_a_schedules_secrets_are_masked_for_those_who_only_view_it(staff):
    call = {"args": ["a", "ok", "hunter2"], "kwargs": {"host": {"token": "hunter2"}}}
    options = {"headers": {"Authorization": "hunter2"}}
    row = Schedule.objects.create(name="s", task="shop.work", every=60, options=options, **call)
    page = staff("view_schedule").get(f"{SCHEDULES}{row.pk}/change/").text
    assert ("hunter2" in page, page.count("*" * 8)) == (False, 3)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"args": "[NaN]"}, "not JSON compliant"),
        ({"args": '["\\u0000"]'}, "NUL"),
        ({"options": '{"serializer": "JSON"}'}, "the serializer is one of"),
        ({"ends_at_0": "9999-12-31", "ends_at_1": "23:59"}, "a year is from"),
        ({"ends_at_0": "2020-01-01", "ends_at_1": "00:00"}, "never fires"),
    ],
)
def test_the_form_names_what_cannot_be_stored_or_fired(staff, fields, cause):
    form = {"name": "s", "task": "shop.echo", "cron": "@daily", "timezone": "America/New_York"}
    form |= {"enabled": "on", "misfire": "latest", "overlap": "allow"}
    assert cause in staff().post(f"{SCHEDULES}add/", form | fields).text
    assert not Schedule.objects.exists()


def test_too_many_jobs_are_refused_at_once(staff, monkeypatch):
    monkeypatch.setattr("celery_reliable.admin.jobs.BULK_LIMIT", 3)
    first, *_ = tasks.echo.delay_many([()] * 4)
    post = {"action": "cancel_jobs", "_selected_action": first.id, "select_across": 1, "index": 0}
    assert b"reliable_jobs" in staff().post(JOBS, post, follow=True).content


@pytest.mark.databases
def test_operators_are_safe_beside_workers(site):
    site.worker()
    sent = []
    lost_a_race = False
    while len(sent) < 60 or not lost_a_race:
        n = len(sent)
        sent.append(tasks.atomic.delay(f"n{n}", "write+sleep:0.005"))
        for action in (operations.run_now, operations.cancel, operations.retry)[: n % 4]:
            operations.for_each(action, Job.objects.filter(pk__in=[r.id for r in sent[-2:]]))
        lost_a_race = n % 4 == 3 and Job.objects.filter(state="cancelled").exists()
    all_ended()
    succeeded = [f"n{n}" for n, result in enumerate(sent) if job(result).state == "succeeded"]
    assert sorted(Entry.objects.values_list("name", flat=True)) == sorted(succeeded)
    assert len(sent) > len(succeeded) > 0
