"""What a job's body has recorded, reported and returned."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from django.db.models import Count

from ..db.statements import in_batches
from ..ledger.rows import rules_or_safest
from ..models import Job, Kind, Reason, Report, State, Step, StepKind
from ..models.base import unindexed_id
from .values import ERASED, Values, load, with_value
from .words import counted

#: Steps that are shown at a time.
LISTED = 100
#: So many are named in a sentence, and the rest are counted.
_NAMED = 5

Row = dict[str, Any]


def read(job: Job, now: datetime, *, listed: int = LISTED, skip: int = 0) -> Row:
    """With the `listed` steps before the latest `skip`, oldest first. All of it is job data."""
    values = Values(job)
    steps = Step.objects.filter(job=job.number)
    count, latest = steps.count(), steps.order_by(unindexed_id().desc())
    ids = list(latest.values_list("id", flat=True)[min(skip, count) :][:listed])
    rows = with_value(steps.filter(id__range=(ids[-1], ids[0])), "stored_value") if ids else ()
    report = with_value(Report.objects.filter(job=job.number), "stored_meta").first()
    return {
        "tags": job.tags,
        "progress": _progress(report, values),
        "reported_state": _reported_state(report, values),
        "result": _result(job, values),
        "step_count": count,
        "steps": [_step(job, row, now, values) for row in sorted(rows, key=lambda row: row.id)],
    }


def _progress(report: Report | None, values: Values) -> Row | None:
    if report is None or (progress := report.progress) is None:
        return None
    return progress._asdict() | {"note": values.note(progress.note)}


def progress_text(progress: Row) -> str:
    done, total = progress["done"], progress["total"]
    text = f"{round(done, 2):,}" + ("" if total is None else f" of {round(total, 2):,}")
    text += f" ({int(100 * done / total)}%)" if total and done <= total else ""
    return f"{text}: {progress['note']}" if progress["note"] else text


def _reported_state(report: Any, values: Values) -> str | None:
    """From ``update_state``."""
    if not (report and report.state):
        return None
    return values.note(report.state) + (f" {values.stored(report)}" if report.size else "")


def _result(job: Job, values: Values) -> str | None:
    if job.state != State.SUCCEEDED or job.reason == Reason.REPLACED:
        return None
    row = with_value(Job.objects.filter(number=job.number).only("pk"), "stored_result").first()
    if row is None or row.size is None:
        return None
    # A value that has one of its secrets is kept only for the sake of other jobs.
    for_others = job.kinds & Kind.IDEMPOTENCY or rules_or_safest(job).brief_result
    return values.stored(row, is_clean=not (for_others or job.reason == Reason.DUPLICATE))


def _step(job: Job, step: Any, now: datetime, values: Values) -> Row:
    return {
        "kind": step.kind,
        "name": step.name,
        "status": _status(job, step, now),
        "value": None if step.size is None else _value(step, values),
        "until": step.until,
        "recorded_at": step.recorded_at,
    }


def _status(job: Job, step: Any, now: datetime) -> str:
    if step.kind == StepKind.CHECKPOINT:
        return "saved"
    if step.is_done:
        return "timed out" if step.kind == StepKind.WAIT and step.size is None else "done"
    if step.kind == StepKind.SLEEP and step.until and step.until <= now:
        return "done"
    is_suspended = job.state == State.PENDING and job.started_at
    names = {StepKind.SLEEP: "sleeping", StepKind.WAIT: "waiting"} if is_suspended else {}
    return names.get(step.kind, "unfinished")


def _value(step: Any, values: Values) -> str:
    if values.is_erased:
        return ERASED
    if step.kind != StepKind.LOOP:
        return values.stored(step, step.name)
    with suppress(Exception):  # a damaged one is shown as any other value is
        _, after, _, done = load(step)
        items = counted(int(done), "item")
        if step.is_done or not done:
            return items
        return f"{items}, resumes after {values.read(lambda: after)}"
    return values.stored(step)


def counts(jobs: Sequence[Job]) -> dict[int, int]:
    """By number, of those that have any."""
    found: dict[int, int] = {}
    for numbers in in_batches([job.number for job in jobs]):
        found.update(Step.objects.filter(job__in=numbers).values_list("job").annotate(n=Count("*")))
    return found


def in_words(job: Job, count: int, *, show_data: bool) -> str:
    """Which steps a job has, given how many."""
    if not (count and show_data):
        return counted(count, "step") if count else "None"
    rows = Step.objects.filter(job=job.number).order_by(unindexed_id()).values_list("name", "kind")
    names = ", ".join(name[:60] or kind for name, kind in rows[:_NAMED])
    return names + (f", and {count - _NAMED:,} more" if count > _NAMED else "")
