from datetime import UTC, datetime
from unittest import mock

import pytest
import time_machine
from celery import _state

from celery_reliable import testing
from celery_reliable.beat import DatabaseScheduler
from celery_reliable.ledger import processes


class Beat:
    """The real scheduler with no sweeper, ticking when a test says so."""

    def __init__(self, app):
        self.app = app
        with mock.patch("celery_reliable.beat.Sweeper"):
            self.scheduler = DatabaseScheduler(app)

    def tick(self, reconcile=True):
        """Until it has nothing to do."""
        if reconcile:
            self.scheduler.reconciled_at = -float("inf")
        with testing.no_broker():
            for _ in range(20):
                if self.scheduler._tick():
                    return
        raise AssertionError("The beat never rests")

    def stop(self):
        processes.leave(self.scheduler.id)


@pytest.fixture
def start_beat(db):
    """Starts a `Beat`, with these `beat_schedule` entries."""

    def start(entries=None):
        db.configure(CELERY_BEAT_SCHEDULE=entries or {})
        beat = Beat(db.app)
        beat.tick()
        return beat

    yield start
    _state._tls.current_app = None  # a beat makes its app this thread's


@pytest.fixture
def clock():
    """Stands still, for the ledger too, until it is moved."""
    with time_machine.travel(datetime(2031, 1, 14, 12, tzinfo=UTC), tick=False) as traveller:
        yield traveller
