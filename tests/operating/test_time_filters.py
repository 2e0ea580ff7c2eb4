from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from celery_reliable.reports import periods
from tests.operating.commands import run
from tests.operating.pages import JOBS, listed, text
from tests.operating.rows import add_jobs, ago, ended_as


@pytest.fixture
def jobs(db):
    """All but the last were enqueued nine days ago."""
    lately, long_ago = (ended_as("gave_up", ago(minutes=n)) for n in (10, 3000))
    owing = {"owes": {"wake_at": ago(hours=-5), "hook": "owed", "hook_was_tried": True}}
    add_jobs("lately", **lately)
    add_jobs("lately-owing", **lately | owing)
    add_jobs("old", **long_ago)
    add_jobs("old-owing", **long_ago | owing)
    add_jobs("waiting", enqueued_at=ago(days=9))
    add_jobs("new")


LATELY, OLD = {"lately", "lately-owing"}, {"old", "old-owing"}


@pytest.mark.databases
def test_in_the_command(jobs):
    for options, expected in {
        "--state gave_up --since 2h": LATELY,
        "--since 2h": {*LATELY, "new"},
        "--before 2h": {*OLD, "waiting"},
        "--ended-since 2h": LATELY,
        "--ended-since 3d --ended-before 2h": OLD,
        "--enqueued-since 2h": {"new"},
        "--enqueued-before 2h --state pending": {"waiting"},
    }.items():
        found = {row["id"] for row in run("jobs", "list", "--json", *options.split())}
        assert found == expected, options
    assert run("jobs", "retry", "--state", "gave_up", "--since", "2h") == "2 jobs retried.\n"
    assert run("jobs", "delete", "--ended-before", "1d") == "2 jobs deleted.\n"


@pytest.mark.databases
def test_in_the_admin(db, staff, jobs):
    db.configure(TIME_ZONE="Asia/Tokyo")
    client = staff("view_job")
    an_hour_ago = f"{ago(hours=1).astimezone(ZoneInfo('Asia/Tokyo')):%Y-%m-%d %H:%M}"
    for query, expected in {
        "state=gave_up&ended=1h": LATELY,
        "ended=over-1d": OLD,
        f"ended_since={an_hour_ago}&ended_before=": LATELY,
        f"ended_since=3d&ended_before={an_hour_ago}": OLD,
        "enqueued=1h": {"new"},
        "enqueued_before=1d&state=pending": {"waiting"},
        "ended_since=last week": set(),
    }.items():
        assert set(listed(client, f"{JOBS}?{query}")) == expected, query
    for typed, advice in {"2026": "needs a unit", "31/01/2027": "give a time such as"}.items():
        assert advice in text(client.get(f"{JOBS}?ended_before={typed}"))


def test_today_and_yesterday_begin_at_the_projects_midnight(db, monkeypatch):
    db.configure(TIME_ZONE="Europe/Paris")
    # The day before had 23 hours, and in UTC it is not over yet.
    now = datetime.fromisoformat("2027-03-28T22:30Z")
    monkeypatch.setattr(periods, "database_now", lambda: now)
    assert periods.past(" Today")() == datetime.fromisoformat("2027-03-28T22:00Z")
    assert periods.past("YESTERDAY ")() == datetime.fromisoformat("2027-03-27T23:00Z")
