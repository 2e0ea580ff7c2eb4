"""All that the checks read. It is plain data, so that a test can make one up."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple


class JobRow(NamedTuple):
    id: str
    task: str = ""
    state: str = "succeeded"
    reason: str = ""
    error: str = ""
    token: str | None = None
    schedule_id: int | None = None
    enqueued_at: Any = None
    started_at: Any = None
    finished_at: Any = None

    @property
    def called_as(self):
        """A job that was replaced has left its id to the replacement."""
        return self.id.partition("~")[0]


class Shown(NamedTuple):
    """What the public API gives for a job."""

    result: Any = None
    tags: tuple = ()
    progress: tuple | None = None
    arguments: dict | None = None


@dataclass
class Record:
    #: By id.
    jobs: dict = field(default_factory=dict)
    #: These two are in the order of their rows, and the entries in that of their times.
    orders: list = field(default_factory=list)
    effects: list = field(default_factory=list)
    entries: list = field(default_factory=list)
    #: The effects that schedules owe.
    occurrences: list = field(default_factory=list)
    unsettled: set = field(default_factory=set)
    #: By job id, the outcomes of the attempts that did not succeed.
    setbacks: dict = field(default_factory=dict)
    #: By job id, for the kinds of order in `features.WITH_RESULT`.
    shown: dict = field(default_factory=dict)
    #: Where a secret argument was found.
    leaks: list = field(default_factory=list)
    #: By job id, the state in the result backend. None if there is no backend.
    backend: dict | None = None
    #: The ids of the jobs that ended on version 0.1.0.
    ended_before_upgrade: set = field(default_factory=set)

    @cached_property
    def made(self):
        return Counter(effect.name for effect in self.effects)

    def of_kind(self, *kinds):
        return [order for kind in kinds for order in self._by_kind[kind]]

    def lines(self, event):
        """By subject."""
        return self._by_event[event]

    @cached_property
    def _by_kind(self):
        orders = defaultdict(list)
        for order in self.orders:
            orders[order.kind].append(order)
        return orders

    @cached_property
    def _by_event(self):
        lines = defaultdict(dict)
        for entry in self.entries:
            if entry.event != "alive":
                lines[entry.event].setdefault(entry.subject, []).append(entry)
        return lines
