"""The tables. Read them freely; change jobs only through `celery_reliable.operations`."""

from . import schedule_fixtures  # noqa: F401  (it connects a receiver)
from .attempt import Attempt
from .breaker import BreakerState
from .choices import Change, Hook, Kind, Outcome, Phase, Reason, State, StepKind
from .chord import Chord, Member
from .follow_up import FollowUp
from .inbox import Inbox
from .intervention import Intervention
from .job import Job
from .key import FormerId, Key
from .limit import DeclaredLimit, Lane, Limit, Place
from .pages import Errors, Overview, Queues, Tasks, Workers
from .pause import Pause
from .process import Lease, Opening, Process, Tally
from .report import Progress, Report
from .schedule import Schedule, Skip
from .step import SentEvent, Step
from .summary import Summary
from .tag import Tag

__all__ = [
    "Attempt",
    "BreakerState",
    "Change",
    "Chord",
    "DeclaredLimit",
    "Errors",
    "FollowUp",
    "FormerId",
    "Hook",
    "Inbox",
    "Intervention",
    "Job",
    "Key",
    "Kind",
    "Lane",
    "Lease",
    "Limit",
    "Member",
    "Opening",
    "Outcome",
    "Overview",
    "Pause",
    "Phase",
    "Place",
    "Process",
    "Progress",
    "Queues",
    "Reason",
    "Report",
    "Schedule",
    "SentEvent",
    "Skip",
    "State",
    "Step",
    "StepKind",
    "Summary",
    "Tag",
    "Tally",
    "Tasks",
    "Workers",
]
