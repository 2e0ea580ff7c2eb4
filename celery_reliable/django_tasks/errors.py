"""A job's errors as Django names them: the path of a class, and a traceback."""

import json
import re
from contextlib import suppress

from celery import exceptions

from ..exceptions import GiveUp
from ..execution.verdicts import BODY_RAISED
from ..models import Attempt, Job, Outcome, State

_STAND_IN = f"RuntimeError: {BODY_RAISED}"
_AFTER_CAUSE = "\nThe above exception was the direct cause"


def path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def errors_of(job: Job, history: list[Attempt]) -> list[tuple[str, str]]:
    failed = [each for each in history if each.outcome in (Outcome.FAILED, Outcome.CRASHED)]
    errors = [_error_of(each) for each in failed]
    if job.state == State.CANCELLED:
        errors.append((path_of(exceptions.TaskRevokedError), f"TaskRevokedError: {job.reason}"))
    elif job.state == State.GAVE_UP and not job.error.startswith(_STAND_IN):
        if not (failed and failed[-1].error == job.error):  # no attempt saw its end
            errors.append((path_of(GiveUp), job.error))
        with suppress(ValueError, TypeError, LookupError):
            stored = json.loads(bytes(job.stored_result or b""))
            errors[-1] = ("{exc_module}.{exc_type}".format(**stored), errors[-1][1])
    return errors


def _error_of(attempt: Attempt) -> tuple[str, str]:
    error, trace = attempt.error, attempt.traceback
    if error.startswith(_STAND_IN):  # Django reports the SystemExit itself
        error = error.removeprefix(_STAND_IN).partition("(")[0]
        trace = trace.rpartition(_AFTER_CAUSE)[0] or trace
    return _path_in(error, trace), trace or error


def _path_in(error: str, trace: str) -> str:
    """An attempt's error has the bare name of its class, and its traceback has the module too."""
    name = error.partition(":")[0]
    # The whole error first, as a line of its message may look like another's.
    for text in (error, name):
        line = rf"^(?:  \| )?((?:[\w<>]+\.)*){re.escape(text)}(?::|$)"
        if modules := re.findall(line, trace, re.MULTILINE):
            return f"{modules[-1] or 'builtins.'}{name}"
    kind = getattr(exceptions, name, None)  # a time limit, or a crash
    is_known = isinstance(kind, type) and issubclass(kind, Exception)
    return path_of(kind if kind and is_known else exceptions.WorkerLostError)
