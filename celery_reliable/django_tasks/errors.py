"""A job's errors as Django names them: the path of a class, and a traceback."""

import json
import re
from contextlib import suppress

from celery import exceptions

from ..exceptions import GiveUp
from ..models import Attempt, Job, Outcome, State


def path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def errors_of(job: Job, history: list[Attempt]) -> list[tuple[str, str]]:
    failed = [each for each in history if each.outcome in (Outcome.FAILED, Outcome.CRASHED)]
    errors = [(_path_in(each), each.traceback or each.error) for each in failed]
    if job.state == State.CANCELLED:
        errors.append((path_of(exceptions.TaskRevokedError), f"TaskRevokedError: {job.reason}"))
    elif job.state == State.GAVE_UP:
        if not (failed and failed[-1].error == job.error):  # no attempt saw its end
            errors.append((path_of(GiveUp), job.error))
        with suppress(ValueError, TypeError, LookupError):
            stored = json.loads(bytes(job.stored_result or b""))
            errors[-1] = ("{exc_module}.{exc_type}".format(**stored), errors[-1][1])
    return errors


def _path_in(attempt: Attempt) -> str:
    """An attempt's error has the bare name of its class, and its traceback has the module too."""
    name = attempt.error.partition(":")[0]
    # The whole error first, as a line of its message may look like another's.
    for text in (attempt.error, name):
        line = rf"^(?:  \| )?((?:[\w<>]+\.)*){re.escape(text)}(?::|$)"
        if modules := re.findall(line, attempt.traceback, re.MULTILINE):
            return f"{modules[-1] or 'builtins.'}{name}"
    kind = getattr(exceptions, name, None)  # a time limit, or a crash
    is_known = isinstance(kind, type) and issubclass(kind, Exception)
    return path_of(kind if kind and is_known else exceptions.WorkerLostError)
