"""What runs inside a system's own settings: ``python -m benchmarks.steps NAME ARGUMENTS``."""

import asyncio
import io
import json
import os
import random
import resource
import statistics
import sys
import time
from datetime import UTC, datetime
from functools import partial
from itertools import pairwise
from pathlib import Path

import django

from . import tasks
from .body import CONFIG

django.setup()

OURS = CONFIG["system"] == "celery_reliable"
RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def fill(name, count, seconds=0, options=None):
    task, extra = getattr(tasks, name), [seconds] * bool(seconds)
    for start in range(0, count, 10_000):
        calls = [(number, *extra) for number in range(start, min(start + 10_000, count))]
        if OURS:
            task.delay_many(calls, **options or {})
        else:
            for call in calls:
                task.delay(*call)


def _document(size):
    """About so many bytes of JSON, which compress as real records do."""
    rng = random.Random(size)
    return [
        {"id": rng.randrange(10**9), "name": rng.randbytes(12).hex(), "price": rng.random()}
        for _ in range(size // 80 + 1)
    ]


def fill_timed(name, count, size=0, options=None):
    """Calls a second: a fifth of them one at a time, and then the others at once."""
    task, options = getattr(tasks, name), options or {}
    if options.pop("link", False):
        options["link"] = tasks.step.si()
    data = [_document(size)] if size else []
    calls = [(number, *data) for number in range(count)]

    def singly(some):
        for call in some:
            task.apply_async(call, **options)

    at_once = partial(task.delay_many, **options) if OURS else singly
    singly(calls[:10])
    parts = ((singly, calls[10 : count // 5]), (at_once, calls[count // 5 :]))
    return [len(some) / _seconds(partial(send, some)) for send, some in parts]


def _seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def async_rate(count):
    async def call():
        for number in range(count):
            await tasks.job.adelay(number)

    tasks.job.delay(0)
    return count / _seconds(lambda: asyncio.run(call()))


def drain_rate(name, count):
    """As in a project's test: in its transaction, with no broker."""
    from django.db import transaction

    from celery_reliable.testing import drain

    with transaction.atomic():
        fill(name, count)
        return count / _seconds(drain)


def bulk_rates(name, count):
    """Jobs a second that the command cancels, and then retries."""
    from django.core.management import call_command

    fill(name, count)
    command = partial(call_command, "reliable_jobs", stdout=io.StringIO())
    rates = [count / _seconds(partial(command, action, "--all")) for action in ("cancel", "retry")]
    return *rates, _peak_megabytes()


def _peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT / 1e6


def fill_mixed(count):
    from celery import chord

    for number in range(count):
        tasks.ordered_apart.delay(number), tasks.backing_off.delay()
        (tasks.step.si() | chord([tasks.step.si(), tasks.step.si()], tasks.step.si())).delay()


def canvas_seconds(shape, count):
    """From applying it until its last step has run."""
    from celery import chain, chord

    steps, marks = [tasks.step.s(number) for number in range(count)], Path(CONFIG["marks"])
    marks.write_text("")
    began = time.time()
    (chord(steps, tasks.ping.s()) if shape == "chord" else chain(*steps, tasks.ping.s())).delay()
    while not marks.read_text():
        time.sleep(0.1)
    return float(marks.read_text()) - began


def call_operation(name, task):
    from celery_reliable import operations

    getattr(operations, name)(task=task)


def send_event(name):
    import celery_reliable

    celery_reliable.send_event(name)


def idle_pass():
    """Median milliseconds in which a sweeper learns that nothing is due."""
    from celery_reliable.db.connections import private
    from celery_reliable.maintenance import duties

    times = []
    with private():
        for _ in range(200):
            began = time.perf_counter()
            assert not duties.do_due(duties.Sweep(), duties.read_due_work())
            times.append(time.perf_counter() - began)
    return statistics.median(times) * 1000


def enqueue_rate(count, bulk, name="job"):
    if CONFIG.get("django_tasks"):
        from .django_job import job

        call = job.enqueue
    else:
        call = getattr(tasks, name).delay
    for number in range(20):
        call(-number)
    began = time.perf_counter()
    if bulk:
        fill(name, count)
    else:
        for number in range(count):
            call(number)
    return count / (time.perf_counter() - began)


def ping(count):
    """Median milliseconds from just before a commit to the start of the body."""
    from django.db import transaction

    marks, delays = Path(CONFIG["marks"]), []
    for _ in range(count):
        marks.write_text("")
        with transaction.atomic():
            if OURS:
                tasks.ping.delay()
            else:
                transaction.on_commit(tasks.ping.delay)
            committing = time.time()
        while not marks.read_text():
            time.sleep(0.03)
        delays.append(float(marks.read_text()) - committing)
    return statistics.median(delays) * 1000


def backoff_lateness():
    from celery_reliable.models import Job

    row = Job.objects.filter(id=tasks.backing_off.delay().id, state="gave_up")
    while not row.exists():
        time.sleep(0.5)
    history = row.get().history
    gaps = [(b.started_at - a.finished_at).total_seconds() for a, b in pairwise(history)]
    return max(gap - wait for gap, wait in zip(gaps, (0.5, 1, 2), strict=True)) * 1000


def add_schedules(count, due, prefix="s"):
    """Cron rows that all occur at the timestamp `due`, which is a whole minute."""
    at = datetime.fromtimestamp(due, UTC)
    names = [f"{prefix}{number}" for number in range(count)]
    if OURS:
        from celery_reliable.models import Schedule

        cron = f"{at.second} {at.minute} {at.hour} {at.day} * *"
        Schedule.objects.bulk_create(
            [Schedule(name=n, task="job", args=[1], cron=cron) for n in names], 2000
        )
    elif CONFIG["system"] == "RedBeat":
        from celery.schedules import crontab
        from redbeat import RedBeatSchedulerEntry

        for name in names:
            entry = RedBeatSchedulerEntry(
                name, "job", crontab(at.minute, at.hour), args=[1], app=tasks.app
            )
            entry.save()
            entry.reschedule(datetime.now(UTC))
    else:
        from django_celery_beat.models import CrontabSchedule, PeriodicTask

        cron = CrontabSchedule.objects.create(minute=at.minute, hour=at.hour)
        rows = [PeriodicTask(name=n, task="job", args="[1]", crontab=cron) for n in names]
        PeriodicTask.objects.bulk_create(rows, 2000)


def sweep_rate(count):
    """Due jobs published a second."""
    from celery_reliable.broker.sending import publish
    from celery_reliable.db.connections import private
    from celery_reliable.ledger.dispatch import take_due
    from celery_reliable.models import Phase

    fill("job", count, options={"countdown": 0.001, "queue": "swept"})
    began = time.perf_counter()
    with private():
        while outgoing := take_due(Phase.WAITING)[1]:
            publish(tasks.app, outgoing)
    return count / (time.perf_counter() - began)


def purge_rate():
    from celery_reliable.db.connections import private
    from celery_reliable.ledger import retention

    began = time.perf_counter()
    with private():
        count = sum(retention.purge_jobs(retention.ages(14 * 86400, None)))
    return count / (time.perf_counter() - began)


def add_chord(count):
    """Returns the id of a member."""
    from celery import chord

    steps = [tasks.step.si() for _ in range(count)]
    return chord(steps, tasks.step.si()).delay().parent.results[count // 2].id


def sum_up():
    from celery_reliable.ledger import figures

    began = time.perf_counter()
    list(figures.sum_up())
    return time.perf_counter() - began


def _seconds_to_load(load):
    began = time.perf_counter()
    assert load().status_code == 200
    return time.perf_counter() - began


def _loaders(pages):
    from django.contrib.auth.models import User
    from django.test import Client

    client, rights = Client(), {"is_staff": True, "is_superuser": True}
    client.force_login(User.objects.get_or_create(username="bench", **rights)[0])
    return {page: partial(client.get, f"/admin/celery_reliable/{page}") for page in pages}


def admin_pages(pages):
    """The median of three loads of each page, in milliseconds."""
    from django.test import RequestFactory

    from celery_reliable.metrics import metrics_view

    loaders = _loaders(pages) | {"metrics": partial(metrics_view, RequestFactory().get("/"))}
    return {
        page: statistics.median(_seconds_to_load(load) for _ in range(3)) * 1000
        for page, load in loaders.items()
    }


def keep_open(pages):
    """Load each page as often as its script would in a browser."""
    due = dict.fromkeys(_loaders(pages).values(), 0)
    while True:
        load = min(due, key=due.get)
        time.sleep(max(due[load] - time.monotonic(), 0))
        due[load] = max(10, 50 * _seconds_to_load(load)) + time.monotonic()
        print("open", flush=True)


def migrate():
    """Seconds, and this process's peak memory in MB before and after."""
    from django.core.management import call_command

    before = _peak_megabytes()
    return _seconds(partial(call_command, "migrate", verbosity=0)), before, _peak_megabytes()


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))), flush=True)
    os._exit(0)  # or each of stock Celery's results would print an error as Python ends
