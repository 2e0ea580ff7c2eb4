from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from celery_reliable import testing
from celery_reliable.models import Job, Schedule
from tests.operating.pages import MARKUP, SCHEDULES, act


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
def test_times_are_typed_and_shown_in_the_rows_zone(db, staff, use_tz):
    db.configure(USE_TZ=use_tz, TIME_ZONE="Asia/Tokyo")
    schedule = Schedule.objects.create(
        name="s", task="other.service", timezone="UTC", at=datetime(2040, 1, 1, tzinfo=UTC)
    )
    form = f"{SCHEDULES}{schedule.pk}/change/"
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


def test_a_switch_and_a_run_need_their_permissions(staff):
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
