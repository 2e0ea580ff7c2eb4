"""The ``throw`` option of ``apply()``, which Celery does not put on the request."""

from contextvars import ContextVar

#: What the innermost ``apply()`` was given as ``throw``.
eager_throw: ContextVar[bool | None] = ContextVar("eager_throw", default=None)
