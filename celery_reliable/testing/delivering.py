"""What a worker does with a message, done in the test's own thread and transaction."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from celery.app.trace import build_tracer

from ..broker import sending
from ..broker.message import MARK, Message
from ..calls.kinds import is_reliable
from ..db.connections import connection
from ..execution.slot import SoleSlot
from ..execution.tracing import claim_request_for, trace
from ..integrations.protocols import App
from ..integrations.state import get_current_app
from ..ledger import dispatch, recovery
from ..policy.text import Failure


class Crash(BaseException):
    """Raised in a body or a hook under `drain`, it counts as the death of the process.

    Raise it from a mock to crash at that very point. A loop goes back to its last saved place.
    """


def the_app() -> Any:
    return get_current_app()


def as_received(app: App, message: Message) -> tuple[Any, Any, dict[str, Any]]:
    """The arguments, keyword arguments and request that a tracer takes."""
    request = vars(message.request(["json", *app.conf.accept_content]))
    request.pop("headers", None)  # the tracer works them out again, without ours
    return request.pop("args"), request.pop("kwargs"), request


def deliver(app: App, job: dispatch.Outgoing) -> Any:
    """Returns what Celery's tracer did, if it ran."""
    message, task = sending.load(app, job), app.tasks.get(job.task)
    if message is None:
        return None
    args, kwargs, request = as_received(app, message)
    if job.plain:
        dispatch.forwarded([job])
        if task:
            task.apply(args, kwargs, task_id=job.id)
        return None
    if not is_reliable(task):
        raise AssertionError(f"{job.task} is not a registered reliable task")
    token = os.urandom(16).hex()
    claim_request = claim_request_for(task, job.id, sending.mark(job), token, "drain")
    request[MARK] = SoleSlot(app, claim_request, follow_up=job.follow_up)
    try:
        return trace(task, build_tracer(task.name, task, app=app), job.id, args, kwargs, request)
    except Crash:
        recovery.record_crash(job.id, token, Failure("WorkerLostError: a simulated crash"))
        return None


@contextmanager
def running_commit_hooks() -> Iterator[None]:
    """A test's transaction never commits, but a worker's would have."""
    current = connection()
    start = len(current.run_on_commit)
    yield
    while len(current.run_on_commit) > start:
        current.run_on_commit.pop(start)[1]()
