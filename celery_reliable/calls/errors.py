"""Errors as we store them."""

import json
from dataclasses import replace
from typing import TypeVar

from ..policy.inline_secrets import cut_from_urls
from ..policy.text import MAX_ERROR, Failure
from . import redaction

E = TypeVar("E", bound=BaseException)

FINAL = "reliable_final"


def final(error: E, reason: str = "not_retryable") -> E:
    """No further attempt follows this error, whatever `retry_on` says. It has a `Reason`."""
    vars(error)[FINAL] = str(reason)
    return error


def describe(error: BaseException) -> Failure:
    """The error as text, and in the JSON form from which Celery's backends rebuild one.

    Neither has the secrets of the job at hand, or the credentials in a URL.
    """
    kind, failure = type(error), Failure.of(error, _cut)
    try:
        text = _cut(json.dumps(error.args, default=repr))
        arguments = json.loads(text) if len(text) <= MAX_ERROR else [failure.error]
    except Exception:  # circular, user code in a __repr__, or a number that was cut
        arguments = [failure.error]
    stored = {"exc_type": kind.__qualname__, "exc_module": kind.__module__}
    return replace(failure, exception=json.dumps(stored | {"exc_message": arguments}).encode())


def _cut(text: str) -> str:
    return cut_from_urls(redaction.hidden().cut(text))
