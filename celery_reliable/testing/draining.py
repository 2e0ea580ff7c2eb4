"""Running jobs and schedules when a test says so."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from typing import Any
from unittest import mock

from ..broker.publisher import switched_off
from ..db.clock import to_utc
from ..db.connections import shared
from ..integrations.protocols import Task
from ..integrations.tasks import load_tasks
from ..ledger import schedules, time_travel
from ..ledger.dispatch import Outgoing
from ..maintenance import duties
from ..models import Job
from ..policy.keys import read_name
from ..resuming import job as resuming
from ..scheduling import ticking
from ..scheduling.asking import Asker
from ..scheduling.declared import Declared
from ..scheduling.entries import read_entries
from .delivering import Crash, deliver, running_commit_hooks, the_app

LIMIT = 10_000


def no_broker() -> AbstractContextManager[None]:
    """Publish no job in this block. Only tests that really commit need it.

    A `TransactionTestCase` is one: its jobs would go to your broker.
    """
    return switched_off(the_app())


@contextmanager
def crashing(task: Task, times: int = 1, *, after_step: str | None = None) -> Iterator[None]:
    """The task's next attempts crash at the worst moment: after the body, before its record.

    With `after_step`, they crash as soon as they have recorded the step of that name. The test
    fails if none does.
    """
    task = the_app().tasks[task.name]
    body, left, seen = task.run, iter(range(times)), dict[str, None]()

    def crash() -> None:
        if next(left, None) is not None:
            raise Crash

    def run(*args: Any, **kwargs: Any) -> Any:
        value = body(*args, **kwargs)
        crash()
        return value

    def recorded(its_task: Task, step: str) -> None:
        if its_task.name == task.name:
            seen[step] = None
            if step == name:
                crash()

    if after_step is None:
        with mock.patch.object(task, "run", run):
            yield
        return
    name = read_name(after_step, "step")
    with mock.patch.object(resuming, "after_step", [*resuming.after_step, recorded]):
        yield
    if name not in seen:  # or a slip in the name would give a test that cannot fail
        raise AssertionError(f"{task.name} recorded no step {name!r}, but {list(seen)}")


def drain(*, skip_waits: bool = False, limit: int = LIMIT) -> list[Job]:
    """Run due jobs, and those that they lead to, by the ledger's real rules.

    It runs their give-up hooks too, and returns the `Job` rows that it delivered, as they now
    stand. A body's error is recorded and not raised, so assert on those.

    Args:
        skip_waits: Jump over backoffs, countdowns, sleeps, timeouts, cool-offs, and the waits of
            rates and debounces. This moves the ledger's deadlines, and not your clock.
        limit: Fail after this many rounds, so that a job which snoozes or enqueues for ever
            cannot hang the test.
    """
    return run_due(deliver, skip_waits=skip_waits, limit=limit)


def run_due(run: Callable[[Any, Outgoing], object], *, skip_waits: bool, limit: int) -> list[Job]:
    app = the_app()
    load_tasks(app)
    delivered: dict[int, None] = {}
    with shared(), no_broker():
        for _ in range(limit):
            with running_commit_hooks():
                worked, jobs = _sweep()
                for job in jobs:
                    delivered[job.number] = None
                    run(app, job)
            if not worked:
                wait = duties.read_due_work().seconds_to_next()
                waiting = Job.objects.unsettled().exists()
                if wait is None or not waiting or (wait > 0 and not skip_waits):
                    found = Job.objects.select_related("follow_up").in_bulk(delivered)
                    return [found[number] for number in delivered if number in found]
                time_travel.let_pass(max(wait, 0) + 0.001)
    raise AssertionError(f"Jobs were still due after {limit} rounds")


def fire_schedules(until: datetime) -> list[Job]:
    """Fire every occurrence up to `until`, as a punctual beat would. Returns the new jobs.

    It covers rows and `beat_schedule`.
    A schedule with its own ``is_due`` goes by the clock, so it is asked once, about the present.
    """
    if not isinstance(until, datetime):
        raise TypeError(f"fire_schedules takes a datetime, not {until!r}")
    app = the_app()
    load_tasks(app)
    fires = Job.objects.filter(schedule__isnull=False).order_by("scheduled_for")
    before = set(fires.values_list("pk", flat=True))
    entries = read_entries(app)
    timed = {name: entry for name, entry in entries.items() if entry.rule is None}
    with shared(), no_broker(), running_commit_hooks():
        Declared(app, entries).reconcile(may_retire=False)
        while ticking.review_edited(app):
            pass
        Asker(app, {name: entries[name] for name in entries.keys() - timed}).fire_due()
        while (at := schedules.outlook(list(timed)).next_fire_at) and at <= to_utc(until):
            ticking.fire_due(app, timed, at)
            Asker(app, timed).fire_due(at)
    return [job for job in fires.all() if job.pk not in before]


class _Sweep(duties.Sweep):
    def __init__(self) -> None:
        self.outgoing: list[Outgoing] = []

    def send(self, outgoing: Sequence[Outgoing]) -> None:
        self.outgoing += outgoing


def _sweep() -> tuple[bool, list[Outgoing]]:
    time_travel.recall_sent()
    time_travel.bring_forward()
    sweep = _Sweep()
    worked = duties.do_due(sweep, duties.read_due_work())
    # Under a frozen clock many are due at one instant, so let the order of the calls decide.
    rows = Job.objects.filter(number__in=[job.number for job in sweep.outgoing])
    due = dict(rows.values_list("number", "due_at"))
    return bool(worked), sorted(sweep.outgoing, key=lambda job: (due[job.number], job.number))
