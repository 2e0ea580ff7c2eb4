"""Circuit breakers. A job is in its breaker's queue only while that holds it."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from ...db.base import Statement
from ...db.clock import Now, database_now
from ...db.statements import dialect
from ...db.transactions import transaction
from ...models import BreakerState, Job, Key, Kind, Phase, Reason
from ...policy.rules import BreakerRules
from .. import events
from ..rows import rules_or_safest
from .base import (
    SOON,
    Gate,
    Look,
    Verdict,
    Wait,
    Why,
    Words,
    call_for_look,
    first_held,
    held_at,
    queue,
    turn_of,
)

#: Seconds between looks at a probe, which may end without an attempt.
_PROBE_CHECK = 0.5
_GATES_OF_JOBS = f"""
    SELECT gate AS wanted FROM celery_reliable_key
    WHERE job IN ({{numbers}}) AND kind = {Kind.BREAKER.value}
"""


class Breaker(Gate):
    kind = Kind.BREAKER
    maybe_closed = """(k.position IS NOT NULL OR (
        SELECT b.open_until FROM celery_reliable_breakerstate b WHERE b.id = k.gate) IS NOT NULL)"""

    def __init__(self, jobs: Sequence[Job], keys: Sequence[Key]) -> None:
        states = BreakerState.objects.filter(
            pk__in={key.gate for key in keys if key.kind == self.kind}
        )
        opened = [pk for pk, until in states.values_list("pk", "open_until") if until]
        # In one order, so that two batches do not deadlock.
        locked = BreakerState.objects.select_for_update().filter(pk__in=opened).order_by("pk")
        self.open = {state.pk: state for state in locked if state.open_until}
        self.probing = {gate for gate, state in self.open.items() if _is_probing(state)}
        self.changed: list[Key] = []

    def wait(self, job: Job, key: Key) -> Wait | None:
        state = self.open.get(key.gate)
        if state is None or (state.open_until <= job.now and self._may_probe(job, state)):
            return None
        deadline = _since(job, key) + timedelta(seconds=_rules(job).max_wait)
        if deadline <= job.now:
            return Wait(gives_up=(Reason.BREAKER_OPEN, f"the breaker {key.text} is open"))
        return Wait(deadline)

    def _may_probe(self, job: Job, state: BreakerState) -> bool:
        if state.probe_job == job.number or state.pk in self.probing:
            return state.probe_job == job.number
        return not held_at(state.pk).filter(position__lt=turn_of(job)).exclude(job=job.number)[:1]

    def decided(self, job: Job, key: Key, *, admitted: bool, held_here: bool) -> None:
        if held_here:
            key.position, key.waiting_since = turn_of(job), _since(job, key)
            self.changed.append(key)
        elif key.position is not None:
            key.position = None
            self.changed.append(key)
        if admitted and (state := self.open.get(key.gate)):
            state.probe_job = job.number
            self.probing.add(state.pk)
            _update(state.pk, probe_job=job.number)

    def save(self) -> None:
        Key.objects.bulk_update(self.changed, ["position", "waiting_since"], 100)

    @classmethod
    def on_end(cls, key_ttl: float | None) -> list[Statement]:
        if key_ttl is not None:
            forgotten = "failures = 0, changed_at = {now}"
            sql = dialect().update_matching(
                "celery_reliable_breakerstate", forgotten, "id", _GATES_OF_JOBS
            )
            return [Statement(f"{sql} AND failures > 0 AND open_until IS NULL")]
        return [cls.update("position = NULL, look_at = {now}")]

    @classmethod
    def after_attempt(cls, job: Job, verdict: Verdict) -> None:
        if (key := job.key(cls.kind)) is None:
            return
        while (state := _lock(key.gate)) is None and verdict is Verdict.FAILS:
            new = BreakerState(id=key.gate, key=key.text)
            BreakerState.objects.bulk_create([new], ignore_conflicts=True)
        # An attempt that was under way when the breaker opened says nothing.
        if state is None or (state.open_until and state.probe_job != job.number):
            return
        if verdict is Verdict.FAILS:
            _count_failure(state, job)
        elif state.open_until and verdict is Verdict.WORKS:
            _close(state, job.id)
        elif state.open_until:
            _update(state.pk, probe_job=None)

    @classmethod
    def look(cls, gate: str) -> Look:
        if not queue(gate)[:1]:
            return Look()
        state = _lock(gate, skip_locked=True)
        if state is None and BreakerState.objects.filter(pk=gate).exists():
            return Look(again=SOON)
        if state is None or state.open_until is None:
            return first_held(gate)
        if state.open_until > (now := database_now()):
            return Look(again=(state.open_until - now).total_seconds())
        if _is_probing(state):
            return Look(again=_PROBE_CHECK)
        probe = list(held_at(gate).values_list("job_id", flat=True)[:1])
        _update(gate, probe_job=probe[0] if probe else None)
        return Look(probe, _PROBE_CHECK)

    @classmethod
    def why(cls, job: Job, key: Key, words: Words) -> Why | None:
        if key.position is None or job.phase != Phase.HELD:
            return None
        cooling = BreakerState.objects.filter(pk=key.gate, open_until__gt=Now())
        until = cooling.values_list("open_until", flat=True).first()
        probe = f"probes {words.relative(until)}" if until else "is probing"
        named = f"the open breaker {key.text}" if words.show_data else "an open breaker"
        return Why(f"Held by {named}, which {probe}. It gives up at {words.when(job.wake_at)}.")


def reset(gate: str) -> bool:
    """Close a breaker by hand. False if it was not open."""
    with transaction():
        state = _lock(gate)
        if state is None or state.open_until is None:
            return False
        _close(state, None)
        call_for_look(gate)  # while there is a probe, the gate is looked at anyway
        return True


def _close(state: BreakerState, job_id: str | None) -> None:
    _update(state.pk, failures=0, open_until=None, probe_job=None)
    events.breaker_changed(state.key, "closed", job_id)


def _count_failure(state: BreakerState, job: Job) -> None:
    rules, failures = _rules(job), state.failures + 1
    if not state.open_until and failures < rules.failures:
        _update(state.pk, failures=failures)
        return
    until = job.now + timedelta(seconds=rules.cool_off)
    _update(state.pk, failures=failures, open_until=until, probe_job=None)
    events.breaker_changed(state.key, "open", job.id)


def _is_probing(state: BreakerState) -> bool:
    """Whether the probe is running or on its way. One that ended gave no verdict."""
    rows = Job.objects.filter(number=state.probe_job).annotate(clock=Now())
    for phase, wake_at, now in (
        rows.values_list("phase", "wake_at", "clock") if state.probe_job else ()
    ):
        due = phase == Phase.WAITING and wake_at <= now
        return bool(due or phase in (Phase.SENT, Phase.RUNNING, Phase.STOPPING))
    return False


def _since(job: Job, key: Key) -> datetime:
    return key.waiting_since if key.waiting_since and key.waiting_since >= job.due_at else job.now


def _rules(job: Job) -> BreakerRules:
    return rules_or_safest(job).breaker or BreakerRules(5, 300, 0)


def _lock(gate: str, *, skip_locked: bool = False) -> BreakerState | None:
    return BreakerState.objects.select_for_update(skip_locked=skip_locked).filter(pk=gate).first()


def _update(gate: str, **fields: object) -> None:
    BreakerState.objects.filter(pk=gate).update(**fields, changed_at=Now())
