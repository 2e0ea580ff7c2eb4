"""Debounce keys. Their jobs take turns as those of an ordering key do.

Until it starts, the newest job holds the key's `open_key`, by which calls find it and merge.
"""

from ...models import Job, Key, Kind, Step, StepKind
from ..rows import of_job
from ..states import PENDING
from .base import Look, Wait, Why, Words, id_of, queue
from .ordering import Ordering, front


def between_attempts(gate: str) -> int | None:
    """The job that has started, if it is not running just now.

    One that has been suspended is in the middle of its run, which is not to be dropped.
    """
    found = Key.objects.filter(held=gate).values_list("job", of_job("phase"))
    number = next((number for number, phase in found if phase in PENDING), None)
    waits = Step.objects.filter(job=number, kind__in=(StepKind.SLEEP, StepKind.WAIT))
    return None if number is None or waits[:1].values("id") else number


class Debounce(Ordering):
    kind = Kind.DEBOUNCE
    has_duplicates = True

    def wait(self, job: Job, key: Key) -> Wait | None:
        if super().wait(job, key) is None:
            return None
        # Its retry would have older arguments, and its backoff may last for hours.
        earlier = between_attempts(key.gate)
        return Wait(supersedes=earlier if earlier and earlier < job.number else None)

    @classmethod
    def stand_aside(cls, job: Job) -> None:
        cls.mark_key(job)

    @classmethod
    def look(cls, gate: str) -> Look:
        if earlier := between_attempts(gate):
            later = queue(gate).filter(job__gt=earlier).values_list("job_id", flat=True)[:1]
            return Look([earlier, *later])
        return super().look(gate)

    @classmethod
    def why(cls, job: Job, key: Key, words: Words) -> Why | None:
        if (number := front(key.gate)) in (None, job.number):
            return None
        other = id_of(number)
        return Why(f"It runs after job {other}, which has its debounce key.", other)
