"""The state machine. A follow-up is delivered by the same moves as a job."""

from collections.abc import Collection, Mapping
from datetime import datetime
from enum import Enum, IntEnum, auto
from functools import cache
from typing import Any, TypeVar

from ..db.base import Statement
from ..db.clock import to_database
from ..db.statements import by_row, execute, one_of
from ..models import FollowUp, Job, Phase

Row = TypeVar("Row", Job, FollowUp)

PENDING = (Phase.WAITING, Phase.SENT, Phase.POSTPONED, Phase.HELD)
CLAIMED = (Phase.RUNNING, Phase.STOPPING)
NOW = Statement("{now}")


class Event(IntEnum):
    SEND = auto()
    POSTPONE = auto()
    HOLD = auto()
    WAKE = auto()
    CLAIM = auto()
    BACK_OFF = auto()
    UNCLAIM = auto()
    STOP = auto()
    SUCCEED = auto()
    GIVE_UP = auto()
    CANCEL = auto()
    FORWARD = auto()
    RETRY = auto()


#: The phases in which each event may happen, and the phase that it leads to.
TRANSITIONS: dict[Event, tuple[tuple[Phase, ...], Phase]] = {
    Event.SEND: (PENDING, Phase.SENT),
    Event.POSTPONE: (PENDING, Phase.POSTPONED),
    Event.HOLD: (PENDING, Phase.HELD),
    Event.WAKE: (PENDING, Phase.WAITING),
    Event.CLAIM: ((Phase.WAITING, Phase.SENT, Phase.POSTPONED), Phase.RUNNING),
    Event.BACK_OFF: ((Phase.RUNNING,), Phase.WAITING),
    Event.UNCLAIM: ((Phase.RUNNING,), Phase.POSTPONED),
    Event.STOP: ((Phase.RUNNING,), Phase.STOPPING),
    Event.SUCCEED: ((Phase.RUNNING,), Phase.SUCCEEDED),
    Event.GIVE_UP: ((*PENDING, Phase.RUNNING), Phase.GAVE_UP),
    Event.CANCEL: ((*PENDING, Phase.STOPPING), Phase.CANCELLED),
    Event.FORWARD: ((Phase.WAITING,), Phase.FORWARDED),
    Event.RETRY: ((Phase.GAVE_UP, Phase.CANCELLED), Phase.WAITING),
}


class WrongPhase(RuntimeError):
    pass


def later(seconds: float) -> Statement:
    return Statement("{later}", [float(seconds)])


def allows(event: Event, phase: int) -> bool:
    return phase in TRANSITIONS[event][0]


@cache
def _frame(event: Event, model: Any) -> tuple[str, str]:
    sources, target = TRANSITIONS[event]
    state = f", state = '{target.state.value}'" if model is Job else ""
    # "phase + 0" keeps the planner on the row's own key, whatever its statistics say.
    guard = f"phase + 0 IN ({', '.join(str(phase.value) for phase in sources)})"
    return f"UPDATE {model._meta.db_table} SET phase = {target.value}{state}", guard


def statement(
    event: Event, columns: Mapping[str, object], where: Statement, model: Any = Job
) -> Statement:
    """The one way to change a phase. A row that `event` cannot happen to is left alone."""
    sql, guard = _frame(event, model)
    params: list[object] = []
    for name, value in columns.items():
        if isinstance(value, Statement):
            sql += f", {name} = {value.sql}"
            params += value.params
        else:
            sql += f", {name} = %s"
            params.append(stored(value))
    return Statement(f"{sql} WHERE {where.sql} AND {guard}", [*params, *where.params])


def each(column: str, values: Mapping[int, object]) -> Statement:
    """A value for `column` of each job, by its number."""
    return by_row(column, "number", {number: stored(value) for number, value in values.items()})


def stored(value: object) -> object:
    if isinstance(value, Enum):
        return value.value
    return to_database(value) if isinstance(value, datetime) else value


def move_all(event: Event, numbers: Collection[int], model: Any = Job, **columns: object) -> int:
    if not numbers:
        return 0
    where = one_of(model._meta.pk.column, numbers)
    return int(execute(*statement(event, columns, where, model), hot=True).rowcount)


def move(event: Event, row: Row, **columns: object) -> Row:
    """Move a locked row, and the object with it."""
    if not move_all(event, [row.pk], type(row), **columns):
        raise WrongPhase(f"{row} cannot {event.name} in phase {row.phase}")
    return note(event, row, **columns)


def note(event: Event, row: Row, **columns: object) -> Row:
    """Bring an object up to date with a move."""
    row.phase = target = TRANSITIONS[event][1]
    if isinstance(row, Job):
        row.state = target.state
    for name, value in columns.items():
        setattr(row, name, value)
    return row
