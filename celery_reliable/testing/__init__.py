"""For your own tests, under pytest or Django's ``TestCase``. Needs no broker and no worker."""

from ..enqueue import lineage
from . import frozen_clocks
from .assertions import Enqueued, assert_enqueued, assert_not_enqueued, enqueued
from .delivering import Crash
from .draining import crashing, drain, fire_schedules, no_broker
from .immediate import run_immediately

__all__ = [
    "Crash",
    "Enqueued",
    "assert_enqueued",
    "assert_not_enqueued",
    "crashing",
    "drain",
    "enqueued",
    "fire_schedules",
    "no_broker",
    "run_immediately",
]

frozen_clocks.follow()
lineage.stamp_messages()
