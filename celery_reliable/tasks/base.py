"""The task classes."""

import functools
import inspect
import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, ParamSpec, TypeVar

from asgiref.sync import sync_to_async
from celery import Task
from celery.contrib.django.task import DjangoTask
from celery.result import AsyncResult
from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, transaction

from ..calls import async_bodies, project_class, redaction, secrets
from ..calls.bodies import Body
from ..calls.canvas import copied
from ..calls.collector import Collector
from ..calls.eager_throw import eager_throw
from ..calls.event_loops import blocking, in_event_loop, outside_loop
from ..conf import settings
from ..integrations import protocols
from ..integrations.tasks import is_success_watched, wrap_tracers
from ..policy.backoff import DEFAULT_BACKOFF, Backoff
from ..policy.breaker import Breaker
from ..policy.debounce import Debounce
from ..policy.durations import Duration
from ..policy.limits import Concurrency, Rate
from .options import STRATEGY, Options, doubt_about_retries, read_options

logger = logging.getLogger("celery_reliable")

P = ParamSpec("P")
R = TypeVar("R")


class _DefaultMaxRetries:
    def __get__(self, task: object, cls: type["ReliableTask[Any, Any]"]) -> int:
        return cls.reliable.max_retries if hasattr(cls, "reliable") else int(Task.max_retries)


class ReliableTask(Task, Generic[P, R]):  # type: ignore[misc]
    """A Celery task whose calls are jobs in the database.

    A subclass may set any option of `reliable_task` as an attribute. Calling the task itself,
    as `task(...)`, only runs its function.
    """

    backoff: Backoff | Iterable[Duration] = DEFAULT_BACKOFF
    retry_on: Any = (Exception,)
    give_up_on: Any = ()
    on_give_up: Any = None
    idempotency_key: Any = None
    idempotency_ttl: Duration = "24h"
    ordering_key: Any = None
    breaker: Breaker | None = None
    limits: Sequence[Concurrency | Rate] | Concurrency | Rate = ()
    debounce: Debounce | None = None
    tags: Any = ()
    lease: Duration | None = None
    secret_args: str | Collection[str] = ()
    public_args: str | Collection[str] = ()

    max_retries: Any = _DefaultMaxRetries()
    Strategy = STRATEGY

    reliable: ClassVar[Options]
    #: What `is_reliable` looks for.
    makes_jobs: ClassVar[bool] = True
    outermost_call: ClassVar[Any]
    keyed_by_arguments: ClassVar[bool] = False
    runs_atomically: ClassVar[bool] = False
    errors_are_final: ClassVar[bool] = False
    #: Reliable only because the app's ``task_cls`` is, so errors mean what they do in Celery.
    converted: ClassVar[bool] = False
    #: The classes that it has from the app's ``task_cls``, and not from its own base.
    borrowed_bases: ClassVar[frozenset[type]] = frozenset()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.run is not Task.run:
            project_class.join(cls, ReliableTask)
            if issubclass(cls, ReliableTask):
                _set_up(cls)

    @classmethod
    def annotate(cls) -> None:
        super().annotate()
        if cls.app.annotations:
            _set_up(cls)
        if hasattr(cls, "reliable") and (doubt := doubt_about_retries(cls)):
            logger.warning("Task %s %s", cls.name, doubt)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = super().__call__(*args, **kwargs)
        return result

    def is_success_watched(self) -> bool:
        """If so, a slot waits for the success to commit."""
        return is_success_watched(self)

    if TYPE_CHECKING:  # else it would hide a test's patch of Celery's own

        def delay(self, *args: P.args, **kwargs: P.kwargs) -> AsyncResult:
            """Store a job in the caller's transaction, and return at once.

            The job is published when that commits. The result's `duplicate` is true if the call
            was merged into an existing job.
            """

    def apply(self, *args: Any, **options: Any) -> Any:
        if in_event_loop() and async_bodies.is_bridged(type(self).run):
            return blocking(lambda: ReliableTask.apply(self, *args, **options))
        token = eager_throw.set(options.get("throw"))
        call = options | dict(zip(("args", "kwargs"), args, strict=False))
        find = functools.partial(
            secrets.of_call, self.app, self.name, call.get("args"), call.get("kwargs")
        )
        try:
            with redaction.hiding(find):
                return super().apply(*args, **options)
        finally:
            eager_throw.reset(token)

    def apply_async(
        self,
        args: Any = None,
        kwargs: Any = None,
        task_id: str | None = None,
        producer: Any = None,
        link: Any = None,
        link_error: Any = None,
        shadow: str | None = None,
        **options: Any,
    ) -> AsyncResult:
        """As `delay`, with Celery's options for a call, and two more.

        `idempotency_key` is a literal key for this call, and `tags` a list of further tags.
        `countdown` takes any duration. Until it or `eta` has passed, the job waits in the
        database, and not on the broker.
        """
        options.update(task_id=task_id, link=link, link_error=link_error, shadow=shadow)
        collector = producer if isinstance(producer, Collector) and producer.is_open else None
        if collector is None and getattr(producer, "made_up_for", False):
            return self.AsyncResult(task_id)
        eager = self.app.conf.task_always_eager
        if eager and collector is None:
            options.pop("idempotency_key", None)
            options.pop("tags", None)
            result = super().apply_async(args, kwargs, **options)
            if isinstance(result, AsyncResult):
                result.duplicate = False
            return result
        if not apps.is_installed("celery_reliable"):
            raise ImproperlyConfigured(f'{self.name} needs "celery_reliable" in INSTALLED_APPS')
        from ..enqueue import enqueuing

        send = None if eager else super().apply_async
        call = (self, send, args or (), kwargs or {}, options, collector)
        if in_event_loop():
            return blocking(lambda: enqueuing.apply_async(*call))
        return enqueuing.apply_async(*call)

    #: For a retry, which must be built even if an override of ``apply_async`` puts it off.
    apply_async_without_overrides = apply_async

    def delay_many(self, calls: Iterable[Any], **options: Any) -> list[AsyncResult]:
        """Enqueue many jobs in one transaction, all of them or none.

        Each item is a tuple of arguments, a dict of keyword arguments, or a signature of this task.
        Keys are honoured, `options` apply to every call, and each call gets a result.
        """
        from ..enqueue import enqueuing

        if in_event_loop():
            return blocking(lambda: enqueuing.enqueue_many(self, calls, options))
        return enqueuing.enqueue_many(self, calls, options)

    async def adelay(self, *args: P.args, **kwargs: P.kwargs) -> AsyncResult:
        """`delay` for async code.

        `delay` works there too, but blocks the event loop, and raises if the thread that runs
        the view's queries stays busy for ten seconds.
        """
        return await sync_to_async(self.delay)(*args, **kwargs)

    async def aapply_async(self, *args: Any, **options: Any) -> AsyncResult:
        """`apply_async` for async code."""
        return await sync_to_async(self.apply_async)(*args, **options)

    def delay_on_commit(self, *args: P.args, **kwargs: P.kwargs) -> None:
        self.apply_async_on_commit(args, kwargs)

    def apply_async_on_commit(self, *args: Any, **options: Any) -> None:
        """As on Celery's ``DjangoTask``. A job in the same transaction needs no deferring."""
        from ..enqueue import enqueuing

        runs_at_once = self.app.conf.task_always_eager or enqueuing.after_storing
        if settings().database == DEFAULT_DB_ALIAS and not runs_at_once:
            self.apply_async(*args, **options)
        else:
            transaction.on_commit(lambda: self.apply_async(*args, **options))

    def retry(
        self,
        args: Any = None,
        kwargs: Any = None,
        exc: BaseException | None = None,
        throw: bool = True,
        eta: Any = None,
        countdown: float | None = None,
        max_retries: int | None = None,
        **options: Any,
    ) -> Any:
        options.update(args=args, kwargs=kwargs, exc=exc, throw=throw, max_retries=max_retries)
        options.update(eta=eta, countdown=countdown)
        if self.request.get("reliable_attempt") is None:
            return super().retry(**options)
        attempt = self.request.reliable_attempt
        return outside_loop(functools.partial(attempt.retry, super().retry, options))

    def update_state(
        self, task_id: str | None = None, state: str | None = None, meta: Any = None, **options: Any
    ) -> None:
        """With no result backend, a job's own state goes to the ledger."""
        attempt = self.request.get("reliable_attempt")
        if attempt is not None and in_event_loop():
            return blocking(
                lambda: ReliableTask.update_state(self, task_id, state, meta, **options)
            )
        if attempt is not None and task_id in (None, self.request.id):
            attempt.update_state(state, meta)
        super().update_state(task_id, state, meta, **options)
        return None

    def replace(self, sig: Any) -> Any:
        if self.request.get("reliable_attempt") is not None and in_event_loop():
            return blocking(lambda: ReliableTask.replace(self, sig))
        sig = copied(sig)
        if self.request.get("reliable_attempt") is not None and not self.request.is_eager:
            sig = self.request.reliable_attempt.prepare_replacement(sig)
        return super().replace(sig)

    def add_to_chord(self, sig: Any, lazy: bool = False) -> Any:
        from ..enqueue.chords import add_to_chord

        return outside_loop(
            functools.partial(add_to_chord, self, super().add_to_chord, sig, lazy=lazy)
        )

    def on_replace(self, sig: Any) -> Any:
        if self.request.get("reliable_attempt") is None or self.request.is_eager:
            return super().on_replace(sig)
        return self.request.reliable_attempt.replace(sig)


def _claiming_tracer(task: protocols.Task, tracer: Callable[..., Any]) -> Callable[..., Any]:
    """The claim comes first, so a duplicate message sends no signal and stores no state."""
    from ..execution.tracing import trace

    return functools.partial(trace, task, tracer)


wrap_tracers(ReliableTask, _claiming_tracer)


class IdempotentTask(ReliableTask[P, R]):
    """A reliable task whose idempotency key is, by default, all of a call's arguments."""

    keyed_by_arguments = True


class AtomicTask(ReliableTask[P, R]):
    """A reliable task whose body and completion commit in one transaction, or neither does.

    To have `IdempotentTask`'s key too, write `class Both(IdempotentTask, AtomicTask): ...`.
    """

    runs_atomically = True


def _set_up(cls: Any) -> None:
    cls.reliable = read_options(cls)
    async_bodies.bridge_run(cls)
    for name in ("delay_on_commit", "apply_async_on_commit"):
        if getattr(cls, name) is getattr(DjangoTask, name):
            setattr(cls, name, getattr(ReliableTask, name))
    # On the final class, so that no override or mixin can get between us and Celery.
    cls.__call__ = cls.outermost_call = _conducted(cls.__call__)
    if cls.before_start is not Task.before_start:
        cls.before_start = _deferring_errors(cls.before_start)


def _conducted(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def conducted(task: "ReliableTask[Any, Any]", /, *args: Any, **kwargs: Any) -> Any:
        if type(task).outermost_call is not conducted:  # a subclass's has come first
            return call(task, *args, **kwargs)
        request = task.request
        if request.is_eager and request.get("reliable_attempt") is None:
            from ..execution.eager import EagerAttempts

            request.reliable_attempt = EagerAttempts(task, request)
        attempt = request.get("reliable_attempt")
        if attempt is None or attempt.request_entered:
            make_job = functools.partial(_job_of_direct_call, task)
            with Body(make_job, is_direct=True):
                value = call(task, *args, **kwargs)
            if inspect.iscoroutine(value) and async_bodies.is_bridged(type(task).run):
                return async_bodies.direct_call(task, args, kwargs, make_job, value)
            return value
        attempt.request_entered = True
        return attempt.run(lambda: call(task, *args, **kwargs))

    return conducted


def _job_of_direct_call(task: protocols.Task) -> Any:
    from ..resuming.in_memory import job_of_direct_call

    # It notes the caller's transactions, which are not on a loop's thread.
    return outside_loop(functools.partial(job_of_direct_call, task))


def _deferring_errors(before_start: Callable[..., None]) -> Callable[..., None]:
    """An error in ``before_start`` is an error of the attempt."""

    @functools.wraps(before_start)
    def deferring(task: "ReliableTask[Any, Any]", /, *args: Any, **kwargs: Any) -> None:
        try:
            before_start(task, *args, **kwargs)
        except Exception as error:
            if task.request.get("reliable_attempt") is None:
                raise
            task.request.reliable_attempt.early_error = error

    return deferring
