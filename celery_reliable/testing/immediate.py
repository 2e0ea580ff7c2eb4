"""For suites that were written for ``task_always_eager``: each call runs before it returns."""

from collections import deque
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from typing import Any

from celery import states
from celery.app.trace import build_tracer
from celery.exceptions import Retry
from celery.result import denied_join_result
from django.test.utils import TestContextDecorator

from ..broker.message import Message
from ..broker.recording import Recorder
from ..calls.kinds import is_reliable
from ..db.connections import is_shared, shared
from ..enqueue import adoption, enqueuing
from ..exceptions import RetryAfter, Snooze
from ..follow_ups.chords import count_plain_members
from ..integrations.protocols import App, Task
from ..integrations.testing import running_in_process
from ..ledger import dispatch, interventions
from .delivering import as_received, deliver, running_commit_hooks, the_app
from .draining import LIMIT, no_broker, run_due


class run_immediately(TestContextDecorator):
    """Run each job through the ledger as it is enqueued, and each plain task as it is sent.

    A context manager, and a decorator of functions and ``TestCase`` classes. With `skip_waits`,
    countdowns and backoffs take no time, as in eager mode.
    """

    def __init__(self, *, skip_waits: bool = True) -> None:
        super().__init__()
        self.skip_waits = skip_waits
        self.stacks: list[ExitStack] = []

    def enable(self) -> None:
        app, runner = the_app(), _Runner(the_app(), self.skip_waits)
        with ExitStack() as stack:
            stack.enter_context(no_broker())
            stack.enter_context(running_in_process(app, runner.send_task, runner.wait))
            count_plain_members(app.backend)
            enqueuing.after_storing.append(runner.run)
            stack.callback(enqueuing.after_storing.remove, runner.run)
            self.stacks.append(stack.pop_all())

    def disable(self) -> None:
        self.stacks.pop().close()


class _Runner:
    def __init__(self, app: App, skip_waits: bool) -> None:
        self.app, self.skip_waits = app, skip_waits
        self.plain: deque[Message] = deque()
        self.errors: list[BaseException] = []

    def send_task(self, name: str, *args: Any, **options: Any) -> Any:
        app, send = self.app, type(self.app).send_task
        if isinstance(options.get("producer"), Recorder) or name not in app.tasks:
            return send(app, name, *args, **options)
        recorder = Recorder(app)
        own = {"producer": recorder, "connection": None, "retry": False, "compression": None}
        result = send(app, name, *args, **options | own)
        if message := recorder.message:
            if is_reliable(app.tasks[name]):
                self._adopt(app.tasks[name], message)
            else:
                self.plain.append(message)
            self.run()
        return result

    def _adopt(self, task: Task, message: Message) -> None:
        route = {"exchange": message.exchange, "routing_key": message.routing_key}
        received = SimpleNamespace(**vars(message), delivery_info=route)
        payload = message.payload([message.content_type])
        with shared():
            adoption.adopt(task, received, message.headers, payload, reencode=False)

    def run(self) -> None:
        if is_shared():  # a task is running, and what it enqueues comes after it
            return
        with shared(), denied_join_result():
            self._run_all(skip_waits=self.skip_waits)
        errors, self.errors = self.errors, []
        if errors:
            raise errors[0]

    def wait(self, wait: Any, *args: Any, **options: Any) -> Any:
        """A task that waits for a result cannot have its subtasks come after it."""
        if is_shared():
            self._run_all(skip_waits=False)
        return wait(*args, **options)

    def _run_all(self, *, skip_waits: bool) -> None:
        for _ in range(LIMIT):
            run_due(self._run_job, skip_waits=skip_waits, limit=LIMIT)
            if not self.plain:
                return
            self._run_plain(self.plain.popleft())
        self.plain.clear()
        raise AssertionError(f"Tasks were still being sent after {LIMIT} rounds")

    def _run_job(self, app: App, job: dispatch.Outgoing) -> None:
        if self._propagates(deliver(app, job)):
            with suppress(interventions.Refused):  # or its next attempt would fail another call
                interventions.cancel(job.id)

    def _run_plain(self, message: Message) -> None:
        task, task_id = self.app.tasks[message.headers["task"]], message.headers["id"]
        with running_commit_hooks():
            tracer = build_tracer(task.name, task, app=self.app)
            traced = tracer(task_id, *as_received(self.app, message))
        if self._propagates(traced):
            self.plain = deque(other for other in self.plain if other.headers["id"] != task_id)

    def _propagates(self, traced: Any) -> bool:
        info = traced and traced.info
        failed = info and info.state in (states.FAILURE, states.RETRY)
        if not (failed and self.app.conf.task_eager_propagates):
            return False
        # An attempt tells Celery of any wait with a Retry, which it raises from the real cause.
        error = info.retval.__cause__ if isinstance(info.retval, Retry) else None
        error = error or info.retval
        if info.state == states.RETRY and (
            isinstance(error, Snooze | RetryAfter) or getattr(error, "requeue", False)
        ):
            return False
        self.errors.append(error)
        return True
