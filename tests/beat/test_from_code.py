import pytest
from django.core.exceptions import ImproperlyConfigured

from celery_reliable.models import Schedule
from celery_reliable.scheduling.entries import read_entries
from tests.beat.test_firing import add, fired, fires
from tests.harness.waiting import wait_for


def code(**entries):
    listed = "".join(
        f"app.add_periodic_task({rule}, app.signature('shop.work'), [{name!r}], "
        f"name={name!r}, {options})\n"
        for name, (rule, options) in entries.items()
    )
    return f"from celery.schedules import crontab, solar\n{listed}"


def row(name):
    return wait_for(Schedule.objects.filter(name=name).first)


@pytest.mark.databases
def test_entries_become_rows_and_peoples_edits_survive(site):
    by_hand = add("by hand", cron="@yearly")
    settings = {"CELERY_BEAT_SCHEDULE": {"setting": {"task": "shop.echo", "schedule": 90}}}
    first = code(
        tick=("1", "expires=60"), friday=("crontab(0, 9, 'fri', 13)", "queue='q', priority=3")
    )
    beats = [site.beat(prelude=first, wait=False, **settings) for _ in range(3)]
    for beat in beats:
        beat.ready()
    fired(row("tick"), 2)
    friday = row("friday")
    assert (friday.cron, friday.both_days, friday.queue, friday.priority) == (
        "0 9 13 * 5",
        True,
        "q",
        3,
    )
    assert (row("setting").every.seconds, row("tick").options) == (90, {"expires": 60})
    assert [beat.stop() for beat in beats] == [0] * 3
    Schedule.objects.filter(name="friday").update(enabled=False, priority=9, cron="0 10 13 * 5")

    second = code(
        tick=("1", "expires=60"), friday=("crontab(0, 9, 'fri', 13)", "queue='new', priority=3")
    )
    site.beat(prelude=second + code(**{"by hand": ("1", "")}))
    wait_for(lambda: row("friday").queue == "new")
    friday = row("friday")
    assert (friday.enabled, friday.priority, friday.cron) == (False, 9, "0 10 13 * 5")
    assert (row("by hand").cron, row("by hand").every, fires(by_hand)) == ("@yearly", None, [])
    assert Schedule.objects.count() == 4


def test_a_rolling_deploy(site):
    old = site.beat(prelude=code(kept=("1", "priority=1"), dropped=("1", "")))
    fired(row("dropped"), 1)
    site.beat(prelude=code(kept=("1", "priority=2"), added=("1", "")))
    fired(row("added"), 1)
    wait_for(lambda: row("kept").priority == 2)  # later, if the old beat had the row locked
    fired(row("dropped"), len(fires(row("dropped"))) + 2)  # the old beat still declares it
    assert row("kept").priority == 2
    old.kill()
    old = site.beat(prelude=code(kept=("1", "priority=1"), dropped=("1", "")))  # by mistake
    wait_for(lambda: row("kept").priority == 1)
    assert old.stop() == 0
    count = len(fires(row("dropped")))
    wait_for(lambda: row("kept").priority == 2 and row("dropped").retired, 40)
    assert len(fires(row("dropped"))) == count
    kept = fires(row("kept"))
    assert len(set(kept)) == len(kept)


@pytest.mark.parametrize("command", [("beat",), ("worker", "-B")], ids=" ".join)
def test_an_entry_that_celery_refuses_too_stops_start_up(site, command):
    entries = {"lights": {"task": "shop.echo", "schedule": 5, "colour": "red"}}
    process = site.celery(*command, ready="", wait=False, CELERY_BEAT_SCHEDULE=entries)
    assert process.popen.wait(30) != 0
    assert "entry 'lights' is wrong: unknown field 'colour'" in process.output


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({}, "it has no 'schedule'"),
        ({"schedule": "0 3 * * *"}, "seconds, a timedelta or a crontab"),
        ({"schedule": 5, "expires": 60}, "write expire_seconds"),
        ({"schedule": 5, "args": "hello"}, r"write \('hello',\)"),
    ],
)
def test_a_slip_in_an_entry_is_named(db, entry, cause):
    db.configure(CELERY_BEAT_SCHEDULE={"slip": {"task": "shop.echo"} | entry})
    with pytest.raises(ImproperlyConfigured, match=f"'slip'.*{cause}"):
        read_entries(db.app)
