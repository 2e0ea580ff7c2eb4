"""The tables. Read them freely; change jobs only through `celery_reliable.operations`."""

from . import schedule_fixtures  # noqa: F401  (it connects a receiver)
from .breaker import BreakerState
from .job import Attempt, Hook, Job, Outcome, Overview, Phase, Reason, State
from .process import Lease, Process, Tally
from .schedule import Schedule, Skip

__all__ = [
    "Attempt",
    "BreakerState",
    "Hook",
    "Job",
    "Lease",
    "Outcome",
    "Overview",
    "Phase",
    "Process",
    "Reason",
    "Schedule",
    "Skip",
    "State",
    "Tally",
]
