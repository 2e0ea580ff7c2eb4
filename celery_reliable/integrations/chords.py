"""Keeping the result backend out of the chords that the ledger counts."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from uuid import uuid4

from celery import canvas
from celery.app.task import Context
from celery.app.trace import TraceInfo
from celery.utils.functional import maybe_list

from .protocols import App, Request, Task

Callback = Callable[..., Any]

_overrides: ContextVar[dict[str, Callback] | None] = ContextVar("overrides", default=None)


def ignore(*_: Any, **__: Any) -> None:
    pass


@contextmanager
def overriding(backend: Any, **methods: Callback | None) -> Iterator[None]:
    """In this block and this context only, call these instead. None is the backend's own."""
    for name in methods:
        intercept(backend, name, _overridden(name))
    merged = (_overrides.get() or {}) | methods
    token = _overrides.set({name: call for name, call in merged.items() if call})
    try:
        yield
    finally:
        _overrides.reset(token)


def _overridden(name: str) -> Callback:
    def call(original: Callback, /, *args: Any, **options: Any) -> Any:
        return (_overrides.get() or {}).get(name, original)(*args, **options)

    return call


def intercept(backend: Any, name: str, wrapper: Callback) -> None:
    """Pass a method's calls through ``wrapper(original, ...)``. Each thread has a backend."""
    # Key-value backends keep `apply_chord` on the instance, where it hides the class's.
    owner = backend if name in vars(backend) else type(backend)
    if hasattr(original := getattr(owner, name), "reliable_wrapper"):
        return

    @functools.wraps(original)
    def method(self: Any, /, *args: Any, **options: Any) -> Any:
        return wrapper(functools.partial(original, self), *args, **options)

    wrapped = functools.partial(wrapper, original) if owner is backend else method
    vars(wrapped)["reliable_wrapper"] = wrapper
    setattr(owner, name, wrapped)


@functools.cache
def after_ignore(callback: Callable[[Task, Request], None]) -> None:
    """Celery tells neither the backend nor a signal. Not for the ``Ignore`` of a replacement."""
    original = TraceInfo.handle_ignore

    @functools.wraps(original)
    def handle_ignore(info: Any, task: Task, request: Request, **options: Any) -> None:
        original(info, task, request, **options)
        if info.retval.args != ("Replaced by new task",):
            callback(task, request)

    TraceInfo.handle_ignore = handle_ignore


def around_chords(start: Callback, may_need_no_backend: Callable[[Any], bool]) -> None:
    """Each chord starts through ``start(run, chord, header, body)``."""
    run, prepare_steps = canvas.chord.run, canvas._chain.prepare_steps

    @functools.wraps(run)
    def run_chord(self: Any, header: Any, body: Any, *args: Any, **options: Any) -> Any:
        return start(lambda: run(self, header, body, *args, **options), self, header, body)

    @functools.wraps(prepare_steps)
    def prepare(self: Any, *args: Any, **options: Any) -> Any:
        backend = self.app.backend
        try:
            backend.ensure_chords_allowed()
        except NotImplementedError:
            if may_need_no_backend(self):
                with overriding(backend, ensure_chords_allowed=ignore):
                    return prepare_steps(self, *args, **options)
        return prepare_steps(self, *args, **options)

    canvas.chord.run, canvas._chain.prepare_steps = run_chord, prepare


def fail_callback(app: App, callback: Any, error: BaseException) -> Any:
    """Store a chord's failure. Returns the request with which its errbacks have yet to be called.

    Celery would call them first, and so again at each try while the backend is down. It would also
    revoke a group, none of which has been sent, and workers would remember that after a retry.
    """
    is_group = isinstance(callback, canvas.group)  # whose members each have their own errbacks
    errbacks = None if is_group else callback.options.pop("link_error", None)
    if not (is_group or callback.id):  # a chain. Before 5.7, Celery would raise for want of one.
        callback.options["task_id"] = str(uuid4())
    with overriding(app.control, revoke=ignore):
        app.backend.chord_error_from_stack(callback, error)
    return Context(callback, id=callback.id, errbacks=maybe_list(errbacks), delivery_info={})


def append_to_groups(replacement: Any, step: Any) -> Any:
    """Where Celery would add its own ``accumulate`` to a replacement, add this step instead."""
    if isinstance(replacement, canvas.group):
        return replacement | step
    is_chain = isinstance(replacement, canvas._chain) and replacement.tasks
    if is_chain and isinstance(replacement.tasks[-1], canvas.group):
        replacement.tasks = [*replacement.tasks[:-1], replacement.tasks[-1] | step]
    return replacement
