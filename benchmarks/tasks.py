import sys
import time

from celery import Celery, shared_task

from .body import CONFIG, body, note

app = Celery("bench")
app.config_from_object("django.conf:settings", namespace="CELERY")

if CONFIG["system"] == "celery_reliable":
    from celery_reliable import Backoff, Breaker, reliable_task

    task = reliable_task

    @reliable_task(name="ordered", ordering_key="one")
    def ordered(number):
        body(number)

    def with_own_key(name, **options):
        def run(number):
            body(number)

        return reliable_task(name=name, **options)(run)

    keyed = with_own_key("keyed", idempotency_key="{number}")
    ordered_apart = with_own_key("ordered_apart", ordering_key="{number}")
    guarded = with_own_key("guarded", breaker=Breaker("{number}"))

    @reliable_task(name="backing_off", backoff=Backoff([0.5, 1, 2], jitter=0))
    def backing_off():
        raise ValueError

else:
    task = shared_task


if CONFIG["system"] == "Celery with two bare commits":
    from .profiling import bare_commit

    def body(number, seconds, work=body):
        bare_commit(number)
        work(number, seconds)
        bare_commit(number)


if CONFIG.get("profile"):
    from celery_reliable.db.libpq import Statements

    from .profiling import timed

    timed(Statements, "execute")
    timed(sys.modules[__name__], "body")


@task(name="job")
def job(number, seconds=0):
    body(number, seconds)


@task(name="step")
def step():
    pass


@task(name="ping")
def ping():
    note(time.time())
