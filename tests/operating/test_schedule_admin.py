import re
from datetime import UTC, date, datetime, timedelta
from itertools import product

import pytest
import time_machine
from django.db import connection
from playwright.sync_api import expect

from celery_reliable import testing
from celery_reliable.models import Job, Schedule
from celery_reliable.models.schedule_definition import DEFINITION
from tests.beat.test_firing import sql
from tests.operating.commands import run
from tests.operating.pages import JOBS, MARKUP, OVERVIEW, SCHEDULES, act
from tests.site import runs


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
    page = staff("view_schedule", "view_job_data").get(f"{SCHEDULES}{row.pk}/change/").text
    assert ("hunter2" in page, page.count("*" * 8)) == (False, 3)


def test_arguments_and_errors_need_a_permission(staff):
    row = Schedule.objects.create(name="s", task="shop.echo", every=60, args=["private"])
    Schedule.objects.update(last_error="KeyError: 'private'")
    addresses = (SCHEDULES, f"{SCHEDULES}{row.pk}/change/")
    viewer, editor = staff("view_schedule"), staff("change_schedule")
    for address in addresses:
        assert ("private" in (text := viewer.get(address).text), "KeyError" in text) == (
            False,
            True,
        )
        assert "private" in editor.get(address).text
    assert viewer.get(SCHEDULES, {"q": "private"}).context_data["cl"].result_count == 0
    for lookup in ("args__0__startswith", "last_error__contains", "declared__regex"):
        assert viewer.get(SCHEDULES, {lookup: "p"}).status_code == 400


def test_a_name_that_is_made_of_arguments_is_not_shown_or_logged(db, staff, caplog):
    caplog.set_level("INFO", "celery_reliable")
    db.app.add_periodic_task(60, db.app.signature("shop.work", ["private"]))
    (job,) = testing.fire_schedules(datetime.now(UTC) + timedelta(seconds=90))
    row = Schedule.objects.get(name="shop.work('private')")
    Schedule.objects.update(last_error="KeyError")
    viewer = staff("view_schedule", "view_job", "run_schedule")
    viewer.post(SCHEDULES, {"action": "run_now", "_selected_action": row.pk})
    addresses = [SCHEDULES, f"{SCHEDULES}?q=work", OVERVIEW, f"{JOBS}?schedule={row.pk}"]
    addresses += [f"{SCHEDULES}{row.pk}/{page}/" for page in ("change", "history")]
    addresses += [f"{JOBS}{job.id}/change/", "/admin/"]
    for text in (*(viewer.get(address).text for address in addresses), caplog.text):
        assert ("private" in text, "shop.work(...)" in text) == (False, True), text
    assert viewer.get(SCHEDULES, {"q": "private"}).context_data["cl"].result_count == 0
    assert (
        "private" in staff().get(SCHEDULES, {"q": "private"}).context_data["cl"].result_list[0].name
    )


def test_the_form_names_what_cannot_be_stored_or_fired(staff):
    editor = staff()
    form = {"name": "s", "task": "shop.echo", "cron": "@daily", "timezone": "America/New_York"}
    form |= {"enabled": "on", "misfire": "latest", "overlap": "allow"}
    for fields, field, cause in [
        ({"args": "[NaN]"}, "args", "not JSON compliant"),
        ({"args": '["\\u0000"]'}, "args", "NUL"),
        ({"args": "[7,\n 'eu']"}, "args", "line 2, column 2. Text goes in straight double quotes"),
        ({"kwargs": '{"value": True}'}, "kwargs", "column 11. Write true"),
        ({"options": '{"serializer": "JSON"}'}, "options", "serializer is one that kombu has"),
        ({"options": '{"expire": 5}'}, "options", "is it 'expires'?"),
        ({"ends_at_0": "9999-12-31", "ends_at_1": "23:59"}, "ends_at", "a year is from"),
        ({"ends_at_0": "2020-01-01", "ends_at_1": "00:00"}, "ends_at", "never fires"),
        ({"cron": "every 5 minutes"}, "cron", "give every as '5m'"),
        ({"cron": "", "every": "*/5 * * * *"}, "every", "belongs in the field cron"),
        ({"cron": "0 12 * * ? *"}, "cron", "AWS's dialect"),
        ({"timezone": "EST"}, "timezone", "write 'America/New_York'"),
    ]:
        errors = editor.post(f"{SCHEDULES}add/", form | fields).context_data["adminform"].errors
        assert (list(errors), cause in errors[field][0]) == ([field], True), errors
    assert not Schedule.objects.exists()


def opened(client, address):
    """What a browser would send back for an untouched form."""
    form = client.get(address).context_data["adminform"].form
    data = {}
    for field in form:
        if field.name in ("at", "starts_at", "ends_at"):
            parts = field.field.widget.decompress(field.value())
            data |= {f"{field.name}_{n}": part or "" for n, part in enumerate(parts)}
        elif field.value() not in (None, False):
            data[field.name] = field.value()
    return data


@pytest.mark.databases
def test_a_form_saves_only_what_was_changed_in_it(staff):
    start = datetime(2020, 1, 1, 0, 0, 0, 123456, tzinfo=UTC)
    call = {"kwargs": {"value": date(2030, 1, 1)}, "description": "One\ntwo"}
    row = Schedule.objects.create(name="s", task="shop.echo", every=90, starts_at=start, **call)
    editor, address = staff(), f"{SCHEDULES}{row.pk}/change/"
    form = opened(editor, address) | {"description": "One\r\ntwo"}
    Schedule.objects.update(enabled=False, priority=3, every="1h", timezone="Asia/Tokyo")
    theirs = Schedule.objects.values(*DEFINITION).get()
    assert editor.post(address, form).status_code == 302
    assert Schedule.objects.values(*DEFINITION).get() == theirs
    assert editor.post(address, form | {"queue": "mine"}).status_code == 302
    assert Schedule.objects.values(*DEFINITION).get() == theirs | {"queue": "mine"}

    conflict = editor.post(address, form | {"priority": 5}).context_data["adminform"].form
    assert "changed this to 3" in conflict.errors["priority"][0]
    assert Schedule.objects.get().priority == 3
    assert editor.post(address, conflict.data.dict()).status_code == 302
    assert Schedule.objects.values(*DEFINITION).get() == theirs | {"queue": "mine", "priority": 5}


def test_changes_that_depend_on_each_other_conflict(staff):
    row = Schedule.objects.create(name="s", task="shop.echo", at="2040-01-01 09:00Z")
    editor, address = staff(), f"{SCHEDULES}{row.pk}/change/"
    for theirs, field, hour in (
        ({"timezone": "Asia/Tokyo"}, "timezone", 10),
        ({"at": None, "every": 60}, "every", 11),
    ):
        form = opened(editor, address)
        Schedule.objects.update(**theirs)
        response = editor.post(address, form | {"at_1": f"{hour}:00"})
        conflict = response.context_data["adminform"].form
        assert field in conflict.errors
        assert editor.post(address, conflict.data.dict()).status_code == 302
        assert Schedule.objects.values_list("at", "every", "timezone").get() == (
            *(datetime(2040, 1, 1, hour, tzinfo=UTC), None, ""),
        )


def test_a_switch_that_the_form_did_not_show_is_left_alone(staff):
    row = Schedule.objects.create(name="s", task="shop.echo", every=60, enabled=False)
    editor, address = staff("change_schedule", "disable_schedule"), f"{SCHEDULES}{row.pk}/change/"
    form = opened(editor, address)
    Schedule.objects.update(enabled=True)
    assert (editor.post(address, form).status_code, Schedule.objects.get().enabled) == (302, True)


def test_a_new_interval_fires_when_its_preview_said(staff):
    editor = staff()
    with time_machine.travel(datetime.now(UTC), tick=False) as clock:
        form = opened(editor, f"{SCHEDULES}add/") | {"name": "s", "task": "shop.echo"}
        form["every"] = "every 5 minutes"
        clock.shift(20)
        lines = editor.get(f"{SCHEDULES}preview/", form).json()["lines"]
        clock.shift(20)
        editor.post(f"{SCHEDULES}add/", form)
        jobs = testing.fire_schedules(datetime.now(UTC) + timedelta(minutes=25))
    assert lines[1:] == [f"{job.scheduled_for:%a %Y-%m-%d %H:%M:%S} UTC" for job in jobs]


def test_today_and_now_are_in_the_schedules_zone(page):
    page.clock.set_fixed_time(datetime(2040, 1, 1, 20, 30, tzinfo=UTC))
    page.goto(f"{SCHEDULES}add/")
    page.fill("#id_timezone", "asia/tokyo")
    for shortcut in ("Today", "Now"):
        page.click(f".field-at .datetimeshortcuts >> text={shortcut}")
    typed = page.input_value("#id_at_0"), page.input_value("#id_at_1")
    assert typed == ("2040-01-02", "05:30:00")
    expect(page.locator("#reliable-preview")).to_contain_text("2040-01-02 05:30:00 JST")

    Schedule.objects.create(name="n" * 190, task="t" * 250, cron=f"{'1,' * 60}2 * * * *")
    page.goto(SCHEDULES)
    table = page.locator("#changelist-form .results")
    assert table.evaluate("box => box.scrollWidth <= box.clientWidth")


def test_a_double_click_runs_a_schedule_once(staff):
    row, editor = Schedule.objects.create(name="s", task="shop.work", args=["a"], every=60), staff()
    for count in (1, 2):
        page = re.search(r'name="page" value="(\w+)"', editor.get(SCHEDULES).text)[1]
        for _ in range(2):
            editor.post(SCHEDULES, {"action": "run_now", "_selected_action": row.pk, "page": page})
            testing.drain()
        assert (Job.objects.count(), runs("a")) == (count, count)


def test_what_an_operator_would_not_expect_is_said(db, staff):
    db.configure(CELERY_BEAT_SCHEDULE={"code": {"task": "shop.ecko", "schedule": 60}})
    testing.fire_schedules(datetime.now(UTC) + timedelta(minutes=2))
    editor, address = staff(), f"{SCHEDULES}{Schedule.objects.get().pk}/delete/"
    assert "unknown task</small>" in editor.get(SCHEDULES).text
    assert "(unknown here)" in run("schedules", "list")
    assert "returns when a beat starts" in editor.get(address).text
    assert "returns when a beat starts" in run("schedules", "remove", "code")


@pytest.mark.databases
def test_rows_in_the_far_future_open(staff):
    editor, far = staff(), ["9998-12-31 23:59:59", "9999-12-31 23:59:59"]
    far += ["20000-01-01"] * (connection.vendor == "postgresql")
    for time, column in product(far, ("at", "starts_at", "ends_at")):
        rule = {"at": "2040-01-01 00:00Z"} if column == "at" else {"every": "1000d"}
        row = Schedule.objects.create(
            name=f"{column} {time}", task="shop.echo", timezone="Pacific/Kiritimati", **rule
        )
        sql(f"UPDATE TABLE SET {column} = '{time}' WHERE id = {row.pk}")
        assert editor.get(f"{SCHEDULES}{row.pk}/change/").status_code == 200
    longest = "'1000000000 days'" if connection.vendor == "postgresql" else 2**63 - 1
    sql(f"UPDATE TABLE SET every = {longest} WHERE id = {row.pk}")
    testing.fire_schedules(datetime.now(UTC))
    assert [editor.get(address).status_code for address in (SCHEDULES, OVERVIEW)] == [200, 200]
    assert len(run("schedules", "list", "--json")) == len(far) * 3
