from datetime import UTC, datetime

import pytest

from celery_reliable import testing
from celery_reliable.models import Schedule
from tests.operating.commands import run


@pytest.mark.databases
def test_schedules(db):
    timing = ["--cron", " 30 2 * * MON-fri", "--timezone", "europe/paris"]
    assert "At 02:30, on Monday to Friday" in run(
        "schedules", "add", "Nightly", "shop.echo", *timing, "--args", "[7]"
    )
    after = ["--after", "2027-01-01 00:00", "--count", "2", "--json"]
    expected = ["2027-01-01T01:30:00+00:00", "2027-01-04T01:30:00+00:00"]
    assert (
        run("schedules", "preview", "nightly", *after)
        == run("schedules", "preview", *timing, *after)
        == expected
    )
    assert " 02:30:00 CE" in run("schedules", "list")
    run("schedules", "disable", "nightly")
    run("schedules", "run", "nightly")
    (row,) = run("schedules", "list", "--json")
    assert (row["enabled"], row["timezone"], testing.enqueued()[0].args) == (
        False,
        "Europe/Paris",
        (7,),
    )
    run("schedules", "enable", "nightly"), run("schedules", "remove", "nightly", "--dry-run")
    assert Schedule.objects.get().enabled
    run("schedules", "remove", "nightly")
    assert run("schedules", "list") == "There are no schedules.\n"


def test_a_secret_in_a_name_is_masked_and_that_name_can_be_typed(db):
    db.app.add_periodic_task(60, db.app.signature("shop.pay", ["hunter2"]))
    testing.fire_schedules(datetime.now(UTC))
    (row,) = run("schedules", "list", "--json")
    assert row["name"] == "shop.pay('********')"
    assert run("schedules", "disable", row["name"]) == "Disabled shop.pay(...).\n"
