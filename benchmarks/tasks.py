import time

import psutil
from celery import Celery, shared_task
from django.db import connection

from .body import CONFIG, body, note, note_rate

app = Celery("bench")
app.config_from_object("django.conf:settings", namespace="CELERY")

if CONFIG["system"] == "celery_reliable":
    from celery_reliable import (
        AtomicTask,
        Backoff,
        Breaker,
        Concurrency,
        Debounce,
        Rate,
        current_job,
        reliable_task,
        send_event,
    )

    task, atomically = reliable_task, {"base": AtomicTask}

    @reliable_task(name="ordered", ordering_key="one")
    def ordered(number):
        body(number)

    def with_own_key(name, **options):
        def run(number, *data):
            body(number)

        return reliable_task(name=name, **options)(run)

    keyed = with_own_key("keyed", idempotency_key="{number}")
    ordered_apart = with_own_key("ordered_apart", ordering_key="{number}")
    guarded = with_own_key("guarded", breaker=Breaker("{number}"))

    limited_apart = with_own_key("limited_apart", limits=[Concurrency("{number}", 4)])
    rated_apart = with_own_key("rated_apart", limits=[Rate("{number}", "10/s")])
    roomy = with_own_key("roomy", limits=[Concurrency("roomy", 1000)])
    roomy_rate = with_own_key("roomy_rate", limits=[Rate("roomy", "100000/s")])
    saturated = with_own_key("saturated", limits=[Concurrency("saturated", 4)])
    debounced = with_own_key("debounced", debounce=Debounce("one", "1h"))

    @reliable_task(name="rated", limits=[Rate("rated", "200/s")])
    def rated(number):
        note(time.time())

    @reliable_task(name="backing_off", backoff=Backoff([0.5, 1, 2], jitter=0))
    def backing_off():
        raise ValueError

    debounced_apart = with_own_key("debounced_apart", debounce=Debounce("{number}", "1ms"))
    timed = with_own_key("timed", soft_time_limit=50, time_limit=60)
    leased = with_own_key("leased", lease="5m")
    unrepeated = with_own_key("unrepeated", backoff=[])
    secret = with_own_key("secret", secret_args=["data"])
    watched = with_own_key("watched", on_success=lambda *_: None)

    def failing_with(name, **options):
        def run(number):
            body(number)
            raise ConnectionError("no answer")

        return reliable_task(name=name, **options)(run)

    failing = failing_with("failing", backoff=[1] * 100)
    giving_up = failing_with("giving_up", backoff=[])
    hooked = failing_with("hooked", backoff=[], on_give_up=lambda *_: None)

    @reliable_task(name="sleeping")
    def sleeping(number):
        current_job().sleep("nap", 1)
        body(number)

    @reliable_task(name="signalled")
    def signalled(number):
        send_event(f"event {number}")
        current_job().wait_for(f"event {number}")
        body(number)

    @reliable_task(name="reporting")
    def reporting(number):
        current_job().progress(1, 2)
        body(number)

    tagged = with_own_key("tagged", tags=["user:{number}"])

    @reliable_task(name="returning")
    def returning(number):
        body(number)
        return {"number": number, "text": "x" * 1000}

    @reliable_task(name="one_step")
    def one_step(number):
        current_job().step("only", lambda: body(number))

    @reliable_task(name="awaiting")
    async def awaiting(number):
        body(number)

    @reliable_task(name="stepping")
    def stepping(number, count):
        note_rate(count, lambda index: current_job().step(f"step {index}", lambda: index))

    @reliable_task(name="replaying")
    def replaying(number, count):
        job, began = current_job(), time.perf_counter()
        for index in range(count):
            job.step(f"step {index}", lambda index=index: index)
        seconds = time.perf_counter() - began
        job.sleep("so that it resumes", 0)
        note(seconds * 1000)

    @reliable_task(name="looping")
    def looping(number, how):
        """Notes by how many percent a way of looping is slower than a plain loop."""
        from celery_reliable.models import Job

        job, rows = current_job(), Job.objects.filter(task="job").only("number")
        items = rows if how == "queryset" else range(rows.count())
        resumable = items if how == "progress" else job.iterate("all", items)
        seconds = []
        for loop, tells in (
            (items.iterator() if how == "queryset" else items, False),
            (resumable, how == "progress"),
        ):
            began = time.perf_counter()
            for index, _ in enumerate(loop):
                until = time.perf_counter() + 0.001
                while time.perf_counter() < until:
                    pass
                if tells:
                    job.progress(index)
            seconds.append(time.perf_counter() - began)
        note(100 * (seconds[1] / seconds[0] - 1))

    @reliable_task(name="long_loop")
    def long_loop(number):
        """Notes its process's megabytes at each tenth of a million rows."""
        from celery_reliable.models import Tag

        for index, _ in enumerate(current_job().iterate("all", Tag.objects)):
            if index % 100_000 == 99_999:
                note(psutil.Process().memory_info().rss / 1e6)

    @reliable_task(name="suspended")
    def suspended(number):
        job = current_job()
        job.sleep("long", "1d") if number % 2 else job.wait_for("go", "1d")
        body(number // 2)

else:
    task, atomically = shared_task, {}


@task(name="writing", **atomically)
def writing(number):
    with connection.cursor() as cursor:
        cursor.execute("INSERT INTO entry VALUES (%s)", [number])
    body(number)


@task(name="job")
def job(number, seconds=0):
    body(number, seconds)


@task(name="carrying")
def carrying(number, data):
    body(number)


@task(name="retrying", bind=True, max_retries=100)
def retrying(self, number):
    body(number)
    raise self.retry(countdown=1)


@task(name="step")
def step(*_):
    pass


@task(name="ping")
def ping(*_):
    note(time.time())
