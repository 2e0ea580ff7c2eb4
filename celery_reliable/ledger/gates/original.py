"""A duplicate inside a canvas runs no body, and waits here for the end of the original job."""

from collections.abc import Collection, Sequence

from django.db.models import F

from ...db.base import Statement
from ...models import FormerId, Job, Key, Kind, Phase, Reason
from ..rows import without_payload
from .base import Gate, Look, Wait, Why, Words, call_for_look, first_held, queue

#: Seconds between looks at an original that has no idempotency key, and so leaves no mark.
_SOONEST, _LATEST = 1.0, 30.0


def awaited(numbers: Collection[int]) -> set[int]:
    """Those of these jobs whose duplicates have not all ended."""
    waiting = Key.objects.filter(queued_gate__in=[str(number) for number in numbers])
    return {int(gate) for gate in waiting.values_list("gate", flat=True).distinct()}


def original_of(key: Key) -> Job | None:
    """The job whose outcome stands for a duplicate's, through any number of replacements."""
    job = without_payload().filter(number=key.original).first()
    while job and job.reason == Reason.REPLACED:
        link = FormerId.objects.filter(job=job.number).values_list("replacement", flat=True).first()
        if link is None:
            break
        job = without_payload().filter(number=link).first()
    return job


class Original(Gate):
    kind = Kind.ORIGINAL
    maybe_closed = "1 = 1"

    def wait(self, job: Job, key: Key) -> Wait | None:
        original = original_of(key)
        if original and original.number != key.original:
            call_for_look(key.gate)  # this key may have had the mark that others wait on
            key.gate = str(original.number)
            Key.objects.filter(pk=key.pk).update(gate=key.gate)
        return Wait() if original and original.phase < Phase.SUCCEEDED else None

    @classmethod
    def on_end(cls, key_ttl: float | None) -> list[Statement]:
        marked = "CASE WHEN look_at IS NOT NULL THEN {now} END"  # others may rely on this mark
        return [cls.update(f"position = NULL, look_at = {marked}")]

    @classmethod
    def rejoin(cls, numbers: Sequence[int]) -> bool:
        Key.objects.filter(job__in=numbers, kind=cls.kind).update(position=F("job"))
        return True

    @classmethod
    def look(cls, gate: str) -> Look:
        if not queue(gate)[:1]:
            return Look()
        original = without_payload().filter(number=int(gate)).first()
        if original and original.phase < Phase.SUCCEEDED:
            if original.kinds & Kind.IDEMPOTENCY:
                return Look()
            until_due = (original.due_at - original.now).total_seconds()
            return Look(again=min(max(until_due, _SOONEST), _LATEST))
        return first_held(gate)

    @classmethod
    def why(cls, job: Job, key: Key, words: Words) -> Why | None:
        other = original.id if (original := original_of(key)) else key.text
        return Why(f"A duplicate, waiting for the outcome of job {other}.", other)
