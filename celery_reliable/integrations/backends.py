"""Result backends."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from celery.app.task import Context
from celery.backends.base import DisabledBackend
from celery.result import AsyncResult
from django.apps import apps
from django.db import router

from .protocols import Request


def counts_chords_in_database(backend: Any) -> bool:
    """django-celery-results counts a chord's parts in a row, and must count each one once."""
    return any(
        c.__module__ == "django_celery_results.backends.database" for c in type(backend).__mro__
    )


@contextmanager
def keeping_chord_counters(backend: Any) -> Iterator[None]:
    """django-celery-results refuses to start a chord again, as a second sending must."""
    if not counts_chords_in_database(backend) or "apply_chord" in vars(backend):
        yield
        return
    counters = apps.get_model("django_celery_results", "ChordCounter")._default_manager

    def start_once(header: Any, *args: Any, **options: Any) -> None:
        group_id = header.id if hasattr(header, "id") else header[0]
        primary = counters.using(router.db_for_write(counters.model))
        if not primary.filter(group_id=group_id).exists():
            # Looked up now, because the process's first chord wraps it.
            type(backend).apply_chord(backend, header, *args, **options)

    backend.apply_chord = start_once  # each thread has a backend of its own
    try:
        yield
    finally:
        del backend.apply_chord


def call_errback(
    backend: Any, request: Request, errback: Any, error: BaseException, trace: str
) -> None:
    backend._call_task_errbacks(Context(vars(request), errbacks=[errback]), error, trace)


def stored_state(backend: Any, task_id: str) -> str:
    """Unlike ``get_state``, which ``result_backend_always_retry`` makes wait for ever."""
    state: str = backend._get_task_meta_for(task_id)["status"]
    return state


def skip_subscription(backend: Any, producer_class: type) -> None:
    """Celery subscribes to a result as it sends, and blocks if the backend is down.

    Calls through a `producer_class` skip that. ``get()`` subscribes by itself, so nothing is lost.
    """
    if "on_task_call" not in vars(backend):
        original = backend.on_task_call
        backend.on_task_call = lambda producer, task_id: (
            None if isinstance(producer, producer_class) else original(producer, task_id)
        )


def answer_without_backend(
    meta_of: Callable[..., Any], meta_of_step: Callable[..., Any], wait_for: Callable[..., Any]
) -> None:
    """Results ask these where there is no backend, in place of raising."""
    get_meta, ask_parents = AsyncResult._get_task_meta, AsyncResult._maybe_reraise_parent_error

    def get_task_meta(result: Any) -> Any:
        if result.parent is None or result._cache or not _has_no_backend(result):
            return get_meta(result)
        return result._maybe_set_cache(meta_of_step(result.backend, result))

    def reraise_parent_error(result: Any) -> None:
        if not _has_no_backend(result):  # `wait_for` asks about all of them at once
            ask_parents(result)

    def wait_for_pending(
        backend: Any,
        result: Any,
        timeout: float | None = None,
        interval: float | None = 0.5,
        on_interval: Callable[[], Any] | None = None,
        callback: Any = None,
        propagate: bool = True,
        **_: object,
    ) -> Any:
        result._maybe_set_cache(
            wait_for(backend, result, timeout, interval or 0.5, on_interval or int)
        )
        return result.maybe_throw(propagate=propagate, callback=callback)

    DisabledBackend.get_task_meta, DisabledBackend.wait_for_pending = meta_of, wait_for_pending
    AsyncResult._get_task_meta = get_task_meta
    AsyncResult._maybe_reraise_parent_error = reraise_parent_error


def _has_no_backend(result: Any) -> bool:
    return isinstance(result.backend, DisabledBackend)
