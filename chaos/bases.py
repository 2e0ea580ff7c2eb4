"""The base classes that write the record. Both versions of the package can import this."""

from celery_reliable import AtomicTask, ReliableTask

from .journal import note
from .models import Effect


class Unwatched(ReliableTask):
    """Nothing hears of its success, so its slot does not wait for that to be recorded."""

    backoff = [0.2] * 30  # enough that only the failing jobs give up
    queue = "celery"

    @property
    def claim(self):
        return self.request.reliable_attempt.claim.token

    def __call__(self, *args, **kwargs):
        texts = [each for each in args if isinstance(each, str)]
        note("start", self.request.id, self.claim, [self.name, self.queue, *texts])
        return super().__call__(*args, **kwargs)

    def on_give_up(self, job):
        note("hook", job.id)


class Recorded(Unwatched):
    def on_success(self, retval, task_id, args, kwargs):
        note("accepted", task_id, self.claim)


class Atomic(Recorded, AtomicTask):
    def effect(self, name):
        Effect.objects.create(name=name, job_id=self.request.id, claim=self.claim)
