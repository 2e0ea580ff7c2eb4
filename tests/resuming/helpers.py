"""Tasks whose body each test gives."""

from contextlib import contextmanager

from celery_reliable import AtomicTask, Concurrency, Debounce, current_job, reliable_task
from celery_reliable.testing import drain
from tests.project.shop.models import Entry
from tests.site import job

bodies = []


def _task(name, **options):
    def body(self, key="k"):
        return bodies[-1](current_job())

    options = {"backoff": [1, 1], **options}
    return reliable_task(name=f"resuming.{name}", bind=True, **options)(body)


given = _task("given")
given_atomically = _task("atomic", base=AtomicTask)
given_in_order = _task("ordered", ordering_key="{key}")
given_limited = _task("limited", limits=[Concurrency("given", 1)])
given_debounced = _task("debounced", debounce=Debounce("{key}", wait=1))
given_secret = _task("secret", secret_args="key")


@reliable_task(name="resuming.autoretried", autoretry_for=(Exception,), max_retries=2)
def autoretried(value):
    current_job().step("write", lambda: [Entry.objects.create().pk, value or object()])
    raise KeyError


@contextmanager
def as_body(function):
    """It is called with the current job."""
    bodies.append(function)
    try:
        yield
    finally:
        bodies.pop()


def run(function, task=given, *, skip_waits=True):
    """Returns the job's row."""
    with as_body(function):
        result = task.delay()
        drain(skip_waits=skip_waits)
    return job(result)


def noting(ran, name, value=None):
    return lambda: ran.append(name) or value


def outcomes(row):
    return [attempt.outcome for attempt in job(row).history]
