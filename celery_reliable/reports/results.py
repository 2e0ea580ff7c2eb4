"""What an ``AsyncResult`` says of a job, where there is no result backend."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

from celery import exceptions, states
from celery.backends.base import E_NO_BACKEND
from django.core.exceptions import ObjectDoesNotExist

from ..calls.event_loops import outside_loop
from ..db.statements import in_batches
from ..follow_ups.results import last_traceback, rebuild_error
from ..integrations.values import load_value
from ..models import Job, Phase, Reason, State

#: Seconds between the first looks. It grows to the caller's interval.
_FIRST_PAUSE = 0.005


def meta_of(backend: Any, task_id: str, **_: object) -> dict[str, Any]:
    return outside_loop(lambda: _meta(backend, task_id, _job(task_id)))


def meta_of_step(backend: Any, result: Any) -> dict[str, Any]:
    """Of a result that knows the steps before it."""
    return outside_loop(lambda: _meta_of_step(backend, result, is_awaited=False))


def wait_for(
    backend: Any, result: Any, timeout: float | None, interval: float, between: Callable[[], Any]
) -> dict[str, Any]:
    began = time.monotonic()
    look = partial(_meta_of_step, backend, result, is_awaited=True)
    while (meta := outside_loop(look))["status"] not in states.READY_STATES:
        between()
        waited = time.monotonic() - began
        if timeout is not None and waited >= timeout:
            raise exceptions.TimeoutError("The operation timed out.")
        left = interval if timeout is None else timeout - waited
        time.sleep(min(max(waited / 10, _FIRST_PAUSE), interval, left))
    return meta


def _job(task_id: str) -> Job | None:
    rows = Job.objects.defer("message").select_related("report").filter(id=str(task_id))
    return next((job for job in rows if job.phase != Phase.FORWARDED), None)


def _meta_of_step(backend: Any, result: Any, *, is_awaited: bool) -> dict[str, Any]:
    """A later step of a canvas has no job until its turn, and none if an earlier one fails."""
    if job := _job(result.id):
        return _meta(backend, result.id, job)
    every = list(_earlier_ids(result))
    rows = (
        Job.objects.filter(id__in=some).values_list("id", "state") for some in in_batches(every)
    )
    begun = dict(chain.from_iterable(rows))
    failed = next((i for i in every if begun.get(i) in (State.GAVE_UP, State.CANCELLED)), None)
    in_vain = is_awaited and (not begun or _have_led_on(list(_ids(result.parent))))
    # It looks again, as a next step is stored by the time that the one before has settled.
    if not (job := _job(result.id)) and in_vain:
        raise NotImplementedError(f"No job has the id {result.id}. {E_NO_BACKEND.strip()}")
    return _meta(backend, result.id, job or (_job(failed) if failed else None))


def _have_led_on(ids: list[str]) -> bool:
    done = Job.objects.filter(state=State.SUCCEEDED, follow_up=None).exclude(reason=Reason.REPLACED)
    return all(done.filter(id__in=some).count() == len(some) for some in in_batches(ids))


def _earlier_ids(result: Any) -> Iterator[str]:
    """The nearest first, with the steps that lead up to each member of a group."""
    nodes, seen = deque([result.parent]), {id(None)}
    while nodes:
        if id(node := nodes.popleft()) not in seen:
            seen.add(id(node))
            if (members := getattr(node, "results", None)) is None:
                yield node.id
            nodes += [*(members or ()), getattr(node, "parent", None)]


def _ids(node: Any) -> Iterator[str]:
    if (members := getattr(node, "results", None)) is None:
        yield node.id
    for member in members or ():
        yield from _ids(member)


def _meta(backend: Any, task_id: str, job: Job | None) -> dict[str, Any]:
    meta = {"task_id": task_id, "status": states.PENDING, "result": None, "children": []}
    if job is None:
        return meta
    meta["status"], meta["result"] = _state_and_info(backend, job)
    about = {"name": job.task, "worker": job.worker or None, "queue": job.queue}
    trace = last_traceback(job.number) if meta["status"] in (states.FAILURE, states.RETRY) else None
    return meta | about | {"date_done": job.finished_at, "traceback": trace}


def _state_and_info(backend: Any, job: Job) -> tuple[str, Any]:
    if job.state == State.GAVE_UP:
        return states.FAILURE, rebuild_error(backend, job, job.stored_result)
    if job.state == State.CANCELLED:
        return states.REVOKED, exceptions.TaskRevokedError(job.reason)
    if job.state == State.SUCCEEDED and job.reason not in (Reason.IGNORED, Reason.REPLACED):
        return states.SUCCESS, job.result
    if job.state == State.PENDING and job.error and job.attempts:
        return states.RETRY, exceptions.Retry(job.error)
    said = _said(backend, job) if job.started_at else None
    if job.reason == Reason.IGNORED:
        return said or (states.SUCCESS, None)
    if job.started_at is None:
        return states.PENDING, None
    return said or (states.STARTED, job.progress and job.progress._asdict())


def _said(backend: Any, job: Job) -> tuple[str, Any] | None:
    """With ``update_state``."""
    with suppress(ObjectDoesNotExist):
        if job.report.state or job.report.stored_meta:
            return job.report.state or states.STARTED, load_value(
                backend.app, job.report.stored_meta
            )
    return None
