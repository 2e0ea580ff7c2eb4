"""The parts of Celery's objects that we use. Celery ships no types of its own."""

from collections.abc import Callable
from datetime import datetime, tzinfo
from typing import Any, Protocol


class App(Protocol):
    """A ``celery.Celery``."""

    amqp: Any
    backend: Any
    conf: Any
    control: Any
    loader: Any
    tasks: dict[str, "Task"]
    timezone: tzinfo
    send_task: Callable[..., Any]
    autofinalize: bool
    finalized: bool
    set_current: Callable[[], None]
    finalize: Callable[[], None]
    now: Callable[[], datetime]
    connection_for_read: Callable[..., Any]
    connection_for_write: Callable[..., Any]
    reliable_publisher: Any
    Task: type  # last, because it hides the protocol of that name

    def __hash__(self) -> int: ...


class Request(Protocol):
    """A task's ``self.request``, which is a ``celery.app.task.Context``."""

    id: str
    args: Any
    kwargs: Any
    headers: dict[str, Any] | None
    delivery_info: dict[str, Any]
    retries: int
    root_id: str | None
    group: str | None
    callbacks: Any
    errbacks: Any
    chain: Any
    chord: Any
    called_directly: bool
    ignore_result: bool
    is_eager: bool
    scheduled_for: datetime | None
    reliable_attempt: Any

    def get(self, key: str, default: Any = None) -> Any: ...


class Task(Protocol):
    """A ``celery.Task``. Only a reliable one has the last group of members."""

    name: str
    app: App
    backend: Any
    request: Request
    request_stack: Any
    serializer: str
    typing: bool
    expires: Any
    ignore_result: bool
    store_errors_even_if_ignored: bool
    AsyncResult: Callable[..., Any]
    Request: Any  # after `request`, because it hides the protocol of that name
    run: Callable[..., Any]
    apply: Callable[..., Any]
    apply_async: Callable[..., Any]
    after_return: Callable[..., None]
    on_failure: Callable[..., None]

    reliable: Any
    runs_atomically: bool
    limits: Any
    breaker: Any
    debounce: Any
    ordering_key: Any
    apply_async_without_overrides: Callable[..., Any]
    is_success_watched: Callable[[], bool]

    def __hash__(self) -> int: ...


class WorkerRequest(Protocol):
    """A job's ``celery.worker.request.Request``, in a worker's main process."""

    id: str
    name: str
    task: Task
    args: Any
    kwargs: Any
    request_dict: dict[str, Any]
    delivery_info: dict[str, Any]
    time_start: float | None
    worker_pid: int | None
    acknowledged: bool
    release_message: Callable[[], None]

    holding: Any

    @property
    def was_cancelled(self) -> bool: ...

    def on_timeout(self, soft: bool, timeout: float) -> None: ...
