"""Keeping the secrets of the job at hand out of the errors that we store, and out of the logs."""

import logging
import traceback
from collections.abc import Callable
from contextvars import ContextVar

from ..policy.inline_secrets import MASK
from ..policy.secrets import Secrets


class hiding:
    """Cut these secrets in this block. They are looked for only when first needed."""

    known = Secrets()

    def __init__(self, find: Callable[[], Secrets]) -> None:
        self.find: Callable[[], Secrets] | None = find
        self.added: set[str] = set()

    def __enter__(self) -> None:
        self.outer = _scope.get()
        self.token = _scope.set(self)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        _scope.reset(self.token)

    def secrets(self) -> Secrets:
        if self.find:
            find, self.find = self.find, None
            self.added |= find().values | (self.outer.secrets().values if self.outer else set())
        if self.added:
            self.known, self.added = Secrets(self.known.values | self.added), set()
        return self.known


_scope: ContextVar[hiding | None] = ContextVar("secrets", default=None)


def also_hide(secrets: Secrets) -> None:
    """For the rest of the block: a body's error may be about a call that it has made."""
    if scope := _scope.get():
        scope.added |= secrets.values


def hidden() -> Secrets:
    scope = _scope.get()
    return scope.secrets() if scope else Secrets()


def cut_record(record: logging.LogRecord) -> bool:
    scope = _scope.get()
    # Celery logs every success, and a job that is known to have secrets has had them found.
    if scope is None or (scope.find and "return_value" in str(record.msg)):
        return True
    try:
        if (secrets := scope.secrets()).values:
            _cut(record, secrets.cut)
    except Exception:  # user code in a __str__. A filter that raises would fail the job.
        record.msg, record.args, record.exc_info = f"{record.msg} {MASK}", None, None
    return True


def _cut(record: logging.LogRecord, cut: Callable[[str], str]) -> None:
    if isinstance(fields := getattr(record, "data", None), dict):  # Celery's, for log handlers
        data = {name: cut(v) if isinstance(v, str) else v for name, v in fields.items()}
        record.data, record.args = data, data if record.args is fields else record.args
    line = record.getMessage()
    if (shown := cut(line)) != line:
        record.msg, record.args = shown, None
    if record.exc_info and (error := record.exc_info[1]):
        text = "".join(traceback.format_exception(type(error), error, record.exc_info[2]))
        if (shown := cut(text)) != text:
            record.exc_info, record.exc_text = None, shown.rstrip("\n")
