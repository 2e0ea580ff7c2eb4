"""Steps, loops and progress where a second connection may never come."""

import pytest

from tests.harness.waiting import wait_for
from tests.project.shop import resumable
from tests.project.shop.journal import notes
from tests.project.shop.resumable import STEPS, stepping
from tests.site import ended, job, outcomes

from .resuming import noted, reached, start, written

#: As many as the tests' PgBouncer has connections.
NAMES = "wxyz"


def database(site, **changes):
    return {"DATABASES": {"default": site.settings["DATABASES"]["default"] | changes}}


def test_bodies_whose_transactions_use_up_a_pooler_still_finish(site, servers):
    site.configure(CELERY_RELIABLE_LEASE=30)
    start(site, concurrency=len(NAMES), **database(site, PORT=servers("pgbouncer").port))
    sent = [stepping.delay(name, {"in b": "wait:go"}) for name in NAMES]
    for name in NAMES:
        reached(name, "in b")
    site.open_gate("go")
    assert [outcomes(ended(result)) for result in sent] == [["succeeded"]] * len(NAMES)
    assert len(written()) == 2 * len(NAMES)

    names = [f"reporting-{name}" for name in NAMES]
    sent = [resumable.reporting_atomically.delay(name, 2000) for name in names]
    for name in names:
        site.open_gate(name), reached(name, "silent")
    for name in names:
        site.open_gate(f"{name}-end")
    assert [ended(result).progress for result in sent] == [(2000, 2000, "last")] * len(NAMES)


@pytest.mark.databases("sqlite")
def test_records_and_progress_are_committed_on_sqlite_with_autocommit_off(site):
    start(site, **database(site, AUTOCOMMIT=False))
    result = stepping.delay("a", {"after a": "crash", "after c": "crash"})
    assert (ended(result).attempts, noted("step", "a")) == (1, list(STEPS))
    result = resumable.recording.delay("b", {"end": "wait"})
    wait_for(lambda: job(result).progress)
    site.open_gate("b")
    assert (outcomes(ended(result)), notes("swallowed")) == (["succeeded"], [])
