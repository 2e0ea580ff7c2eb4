"""Circuit breakers."""

from datetime import timedelta

from ..db.clock import Now
from ..db.transactions import transaction
from ..models import BreakerState, Job, Phase, Reason
from ..policy.rules import BreakerRules
from ..policy.text import Failure
from . import endings, events
from .rows import change, rules_or_safest

RELEASE_BATCH = 500
_PROBE_CHECK = 0.5


def _lock(breaker: str | None, *, skip_locked: bool = False) -> BreakerState | None:
    return (
        BreakerState.objects.select_for_update(skip_locked=skip_locked).filter(pk=breaker).first()
    )


def _rules(job: Job) -> BreakerRules:
    return rules_or_safest(job).breaker or BreakerRules(5, 300, 0)


def _update(breaker: str, **fields: object) -> None:
    BreakerState.objects.filter(pk=breaker).update(**fields, changed_at=Now())


def open_among(breakers: set[str]) -> set[str]:
    rows = BreakerState.objects.filter(pk__in=breakers, open_until__isnull=False)
    return set(rows.values_list("pk", flat=True))


def admit(job: Job) -> bool:
    """Whether a locked, due job may run. If not, it is held, or gives up."""
    state = _lock(job.breaker) if job.breaker and open_among({job.breaker}) else None
    if state is None or state.open_until is None:
        return True
    if state.open_until <= job.now and (state.probe == job.pk or _is_first_due(job, state)):
        _update(state.pk, probe=job.pk, check_at=Now(_PROBE_CHECK))
        return True
    since = job.held_since or job.now
    deadline = since + timedelta(seconds=_rules(job).max_wait)
    if deadline <= job.now:
        waited_too_long(job)
        return False
    change(job, phase=Phase.HELD, held_since=since, wake_at=deadline, sends=0)
    if state.check_at is None:
        _update(state.pk, check_at=state.open_until)
    return False


def _is_first_due(job: Job, state: BreakerState) -> bool:
    earlier = Job.objects.filter(breaker=state.pk, phase=Phase.HELD, due_at__lt=job.due_at)
    return not (state.probe and _probing(state)) and not earlier.exists()


def waited_too_long(job: Job) -> Job:
    failure = Failure(f"the breaker {job.breaker_key} is open")
    return endings.give_up(job, Reason.BREAKER_OPEN, failure)


def _probing(state: BreakerState) -> bool:
    """Whether the probe is running or on its way. One that ended gave no verdict."""
    rows = Job.objects.filter(pk=state.probe).annotate(clock=Now())
    for phase, status, wake_at, now in rows.values_list("phase", "state", "wake_at", "clock"):
        on_its_way = phase == Phase.SENT or (phase == Phase.WAITING and wake_at <= now)
        return bool(phase == Phase.RUNNING or (status == "pending" and on_its_way))
    return False


def record_failure(job: Job) -> None:
    while (state := _lock(job.breaker)) is None:
        new = BreakerState(id=job.breaker, key=job.breaker_key)
        BreakerState.objects.bulk_create([new], ignore_conflicts=True)
    if state.open_until and state.probe != job.pk:
        return  # it was already under way when the breaker opened
    rules, failures = _rules(job), state.failures + 1
    if not state.open_until and failures < rules.failures:
        _update(state.pk, failures=failures)
        return
    until = job.now + timedelta(seconds=rules.cool_off)
    _update(state.pk, failures=failures, open_until=until, check_at=until, probe=None)
    events.breaker_changed(state.key, "open", job.pk)


def record_no_verdict(job: Job) -> None:
    """If this was the probe, the next job takes over."""
    BreakerState.objects.filter(pk=job.breaker, probe=job.pk).update(probe=None, check_at=Now())


def record_success(breaker: str, job_id: str) -> None:
    if not BreakerState.objects.filter(pk=breaker, failures__gt=0).exists():
        return
    state = _lock(breaker)
    if state and state.open_until is None:
        _update(breaker, failures=0)
    elif state and state.probe == job_id:
        _close(state, job_id)


def reset(breaker: str) -> bool:
    """Close a breaker by hand. False if it was not open."""
    with transaction():
        state = _lock(breaker)
        if state is None or state.open_until is None:
            return False
        _close(state, None)
        return True


def _close(state: BreakerState, job_id: str | None) -> None:
    _update(state.pk, failures=0, open_until=None, probe=None, check_at=Now())
    events.breaker_changed(state.key, "closed", job_id)


def tend(breaker: str) -> None:
    """Pick a probe for a breaker that has cooled off, or release a closed one's jobs."""
    with transaction():
        state = _lock(breaker, skip_locked=True)
        if state is None or state.check_at is None:
            return
        cooling = BreakerState.objects.filter(pk=breaker, open_until__gt=Now()).exists()
        if cooling or (state.open_until and _probing(state)):
            _update(breaker, check_at=state.open_until if cooling else Now(_PROBE_CHECK))
            return
        held = Job.objects.filter(breaker=breaker, phase=Phase.HELD).order_by("due_at")
        free = held.select_for_update(skip_locked=True).values_list("pk", flat=True)
        ids = list(free[: 1 if state.open_until else RELEASE_BATCH])
        Job.objects.filter(pk__in=ids).update(phase=Phase.WAITING, wake_at=Now())
        if ids and state.open_until:
            _update(breaker, probe=ids[0], check_at=Now(_PROBE_CHECK))
        else:
            more = Now(0 if ids else _PROBE_CHECK) if held.exists() else None
            _update(breaker, probe=None, check_at=more)
