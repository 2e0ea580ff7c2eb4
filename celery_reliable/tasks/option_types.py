"""The options of ``reliable_task``, for type checkers, editors and the manual's reference."""

from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import datetime
from typing import Any, Protocol, TypedDict

from ..calls.give_up_hook import GivenUpJob
from ..policy.backoff import Backoff
from ..policy.breaker import Breaker
from ..policy.debounce import Debounce
from ..policy.durations import Duration
from ..policy.keys import Key
from ..policy.limits import Concurrency, Rate
from .base import ReliableTask

Errors = type[BaseException] | Collection[type[BaseException]]


class Waits(Protocol):
    """A list or tuple of durations. Unlike a ``Sequence``, it leaves out a single ``"5m"``."""

    def __iter__(self) -> Iterator[Duration]: ...
    def __contains__(self, value: object, /) -> bool: ...
    def __getitem__(self, index: int, /) -> Duration: ...


class ReliableOptions(TypedDict, total=False):
    """The options that this package adds."""

    backoff: Backoff | Waits
    """The waits between attempts, as a list of durations or a `Backoff`.

    The default is `["1m", "5m", "30m", "2h", "6h"]`: six attempts over about nine hours. `[]` is
    one attempt, also after a crash. A job keeps the backoff that it was enqueued with.
    """

    retry_on: Errors
    """The errors that get another attempt. Any other gives up at once.

    The default is `Exception`, unless the task is declared in
    [Celery's style](retries.md#which-errors-are-retried). With `()`, a job runs again only after
    a crash, or when its body asks.
    """

    give_up_on: Errors
    """The errors that give up at once, even if `retry_on` covers them. The default is none."""

    on_give_up: Callable[[Any, GivenUpJob], object] | None
    """A [hook](giving-up.md) to run when a job gives up. The default is none.

    It is a plain function of the task and a `GivenUpJob`. It is retried if it fails, so it must
    be safe to run twice.
    """

    idempotency_key: Key | None
    """Calls of this task that have the same key [share one job](idempotency.md).

    The key is held while the job is unfinished, and for `idempotency_ttl` after its success. The
    default is no key, or all of the arguments for an `IdempotentTask`.
    """

    idempotency_ttl: Duration
    """How long a job that succeeded keeps its idempotency key.

    The default is `"24h"`. `0` frees the key when the job ends.
    """

    ordering_key: Key | None
    """Jobs that have the same key run [one at a time, in order](ordering.md).

    All tasks share these keys. A job that backs off holds up those behind it. The default is none.
    """

    limits: Collection[Concurrency | Rate] | Concurrency | Rate | None
    """[Concurrency and rate limits](limits.md), which hold across all workers.

    A job starts when all of its limits have room, and waits without using an attempt. The
    default is none.
    """

    debounce: Debounce | None
    """Merges a burst of calls into [one run](debounce.md), with the last call's arguments.

    A task cannot have both this and an idempotency key. The default is none.
    """

    breaker: Breaker | None
    """A [circuit breaker](breakers.md), which holds jobs back while a service keeps failing.

    The default is none.
    """

    tags: Key | Collection[Key] | None
    """Keys by which to [find the job](progress.md#tags), as in `Job.objects.tagged("user:7")`.

    A callable may return several. The default is none.
    """

    lease: Duration | None
    """How long a worker may be silent before its running job is recovered; at least a second.

    The worker renews it, so it does not limit how long a body runs: use `time_limit` for that.
    The default is `CELERY_RELIABLE_LEASE`.
    """

    secret_args: str | Collection[str] | None
    """Parameters to [mask](secrets.md), beside those whose names look like a secret's.

    It takes the names of parameters, including those of `*args` and `**kwargs`, and keywords that
    `**kwargs` collects. The default is none.
    """

    public_args: str | Collection[str] | None
    """Parameters that are never masked, whatever their names or contents. The default is none."""


class CeleryOptions(TypedDict, total=False):
    """Celery's own options, which its manual describes."""

    name: str | None
    typing: bool | None
    shared: bool
    Request: type | str

    queue: Any
    exchange: Any
    routing_key: str | None
    priority: int | None
    delivery_mode: int | str | None
    serializer: str | None
    compression: str | None
    expires: float | datetime | None
    rate_limit: str | float | None
    time_limit: float | None
    soft_time_limit: float | None

    autoretry_for: Collection[type[BaseException]]
    dont_autoretry_for: Collection[type[BaseException]]
    max_retries: int | None
    default_retry_delay: float
    retry_backoff: bool | float
    retry_backoff_max: float
    retry_jitter: bool
    retry_kwargs: Mapping[str, Any]
    throws: Collection[type[BaseException]]

    acks_late: bool | None
    acks_on_failure: bool | None
    acks_on_failure_or_timeout: bool | None
    acks_on_timeout: bool | None
    reject_on_worker_lost: bool | None
    retry_on_worker_lost: bool | None

    backend: Any
    ignore_result: bool | None
    store_eager_result: bool | None
    store_errors_even_if_ignored: bool | None
    track_started: bool | None
    trail: bool
    send_events: bool
    resultrepr_maxsize: int

    pydantic: bool
    pydantic_strict: bool
    pydantic_context: Mapping[str, Any] | None
    pydantic_dump_kwargs: Mapping[str, Any] | None

    before_start: Callable[..., object]
    on_success: Callable[..., object]
    on_retry: Callable[..., object]
    on_failure: Callable[..., object]
    after_return: Callable[..., object]
    shadow_name: Callable[..., str | None]


class TaskOptions(ReliableOptions, CeleryOptions, total=False):
    """Every option of `reliable_task` but `bind`. Use it to type options that tasks share."""

    base: type[ReliableTask[Any, Any]]
    """`ReliableTask`, which is the default, `IdempotentTask`, `AtomicTask`, or a subclass."""
