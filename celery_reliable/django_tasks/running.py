"""An attempt of a Django task, and the signals around it."""

from contextlib import suppress
from datetime import datetime
from functools import partial
from traceback import format_exception
from typing import Any
from weakref import WeakKeyDictionary

from celery.exceptions import Ignore, Retry
from django.utils import timezone

from ..calls.async_bodies import finished
from ..calls.errors import final
from ..calls.give_up_hook import GivenUpJob
from ..db.retries import retry_while_down
from ..exceptions import GiveUp, Snooze
from ..execution.verdicts import as_error
from ..integrations.protocols import Request
from ..ledger import attempts
from ..resuming.stores import Interruption
from . import apis, results
from .errors import path_of

#: In an eager call, the header with the result that its caller holds.
IN_MEMORY = "reliable_django_result"
_NO_FAILURES = (KeyboardInterrupt, Interruption, Snooze, Ignore, Retry)
#: By attempt.
_running: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def run(chosen: Any, request: Request, args: Any, kwargs: Any) -> Any:
    api, result = apis.of_task(chosen), _start(chosen, request, args, kwargs)
    try:
        _send("task_started", result)
        context = [api.base.TaskContext(task_result=result)] if chosen.takes_context else []
        return _as_json(api, finished(chosen.func(*context, *args, **kwargs)))
    except _NO_FAILURES:
        raise
    except BaseException as error:
        if not request.is_eager:
            raise
        path, trace = path_of(type(error)), "".join(format_exception(error))
        result.errors.append(api.base.TaskError(exception_class_path=path, traceback=trace))
        if isinstance(error, Exception):
            raise
        raise as_error(error) from error


def _as_json(api: apis.Api, value: Any) -> Any:
    try:
        return api.normalize_json(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise final(error) from None  # the task's work is done, and is not to be repeated


def _start(chosen: Any, request: Request, args: Any, kwargs: Any) -> Any:
    if request.is_eager or request.called_directly:
        result = (request.headers or {}).get(IN_MEMORY)
        result, now = result or results.of_call(chosen, request.id, args, kwargs), timezone.now()
        results.change(
            result, "RUNNING", started_at=result.started_at or now, last_attempted_at=now
        )
        result.worker_ids.append(request.get("hostname") or "")
    elif first := _first_start(request):  # the ORM would take longer than all the rest of a job
        result = results.of_first_attempt(results.of_call(chosen, request.id, args, kwargs), *first)
    elif (result := _from_ledger(chosen, request.id, args, kwargs)) is None:
        raise GiveUp("its job has been deleted")
    if request.reliable_attempt:
        _running[request.reliable_attempt] = result
    return result


def _first_start(request: Request) -> tuple[datetime, datetime, str] | None:
    claim = request.reliable_attempt and request.reliable_attempt.claim
    is_first = claim and claim.attempts == 1
    return retry_while_down(partial(attempts.first_start, claim)) if is_first else None


def _from_ledger(chosen: Any, job_id: str, args: Any, kwargs: Any) -> Any:
    rows = retry_while_down(partial(results.read_rows, job_id, with_payload=False))
    return rows and results.of_rows(chosen, rows, args, kwargs)


def succeeded(request: Request, value: Any) -> None:
    """After the commit."""
    if result := _running.pop(request.reliable_attempt, None):
        results.change(result, "SUCCESSFUL", finished_at=timezone.now(), _return_value=value)
        _send("task_finished", result)


def gave_up(chosen: Any, request: Request, job: GivenUpJob) -> None:
    """As its give-up hook, so also after crashes."""
    if not request.is_eager:
        result = None
        with suppress(TypeError):  # its arguments are not JSON, so it has no result
            result = _from_ledger(chosen, job.id, job.args, job.kwargs)
    elif result := _running.pop(request.reliable_attempt, None):
        results.change(result, "FAILED", finished_at=timezone.now())
    if result and result.is_finished:  # an operator may have retried it
        _send("task_finished", result)


def _send(signal: str, result: Any) -> None:
    """A receiver's error is logged, and is not the task's."""
    sender = type(result.task.get_backend())
    getattr(apis.of_task(result.task).signals, signal).send_robust(sender, task_result=result)
