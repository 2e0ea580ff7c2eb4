"""A task's options, checked when the task is defined."""

import difflib
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from celery import Task
from django.core.exceptions import ImproperlyConfigured

from ..calls.async_bodies import is_async
from ..calls.give_up_hook import GivenUpJob
from ..calls.project_class import OUR_RETRYING
from ..conf import parse_lease, settings
from ..policy.backoff import Backoff
from ..policy.breaker import Breaker
from ..policy.debounce import Debounce, DebounceRules
from ..policy.durations import to_seconds
from ..policy.keys import Renderer, arguments_key, compile_key
from ..policy.limits import Rate
from ..policy.parameters import signature_of
from ..policy.rules import BreakerRules, Rules
from ..policy.tags import Tagger, compile_tags
from .limits import Limits

OURS = (
    *OUR_RETRYING,
    *("on_give_up", "idempotency_key", "idempotency_ttl", "ordering_key", "breaker", "lease"),
    *("limits", "debounce", "tags", "secret_args", "public_args"),
)
_CELERYS = ("autoretry_for", "max_retries", "retry_backoff")
#: These only adjust Celery's retries, so they do not switch ours off.
_CELERYS_OTHERS = ("default_retry_delay", "retry_jitter")
_OF_AUTORETRY = ("autoretry_for", "retry_kwargs", "retry_backoff", "retry_backoff_max")
#: What people mean by names that are not options.
_GUESSES = {
    guess: [option]
    for option, guesses in {
        "idempotency_key": "idempotency",
        "ordering_key": "ordering",
        "limits=[Concurrency(key, n)]": "concurrency concurrency_limit concurrency_key "
        "max_concurrency max_concurrent max_running",
        'limits=[Rate(key, "10/s")]': "rate rates rate_limits ratelimit rate_key max_rate throttle",
        "debounce=Debounce(key, wait)": "debounced debounce_key debounce_wait debounce_seconds",
    }.items()
    for guess in guesses.split()
}
STRATEGY = "celery_reliable.worker.receiving:strategy"

Errors = tuple[type[BaseException], ...]


@dataclass(frozen=True)
class Options:
    signature: inspect.Signature
    rules: Rules
    retry_on: Errors
    give_up_on: Errors
    hook: Callable[[Any, GivenUpJob], object] | None
    idempotency_key: Renderer | None
    ordering_key: Renderer | None
    breaker_key: Renderer | None
    limits: Limits
    debounce_key: Renderer | None
    debounce: DebounceRules | None
    tags: Tagger | None
    own_lease: float | None
    secret_args: frozenset[str]
    public_args: frozenset[str]
    #: The default of Celery's `max_retries`.
    max_retries: int
    #: `self.retry()` with no countdown waits `default_retry_delay`, and not the backoff.
    celery_delay: bool

    @property
    def lease(self) -> float:
        return self.own_lease or settings().lease

    @cached_property
    def has_keys(self) -> bool:
        keys = (self.idempotency_key, self.ordering_key, self.breaker_key, self.tags)
        return any((*keys, self.limits, self.debounce))

    @cached_property
    def watched_rules(self) -> Rules:
        return replace(self.rules, watched=True)

    @cached_property
    def canvas_rules(self) -> Rules:
        return replace(self.rules, watched=True, canvas=True)

    def bind(self, args: Any, kwargs: Any) -> inspect.BoundArguments:
        call = self.signature.bind(*args, **kwargs)
        call.apply_defaults()
        return call


def read_options(cls: type[Any]) -> Options:
    """Raises ``ImproperlyConfigured`` naming the task and the option."""
    name = cls.name or f"{cls.__module__}.{cls.__qualname__}"

    @contextmanager
    def option(key: str) -> Iterator[Any]:
        try:
            value = inspect.getattr_static(cls, key)
            if isinstance(value, Iterator):  # options are read once for each class and each app
                raise ValueError("an iterator can be read only once. Make it a list")
            yield value.__func__ if isinstance(value, staticmethod) else getattr(cls, key)
        except (ValueError, TypeError) as error:
            raise ImproperlyConfigured(f"Task {name}, option {key}: {error}") from None

    def key_of(key: object) -> Renderer | None:
        if inspect.isfunction(key) and _takes_self(key):
            key = partial(_as_method, key, cls)
        return None if key is None else compile_key(key, signature)

    own, declared = _own_and_declared(cls)
    for key in own - {*OURS, *dir(Task), *_CELERYS}:
        close = difflib.get_close_matches(key, OURS, 1, 0.9) or _GUESSES.get(key)
        if close and not key.startswith("_") and not (key in _GUESSES and _is_method(cls, key)):
            raise ImproperlyConfigured(f"Task {name} has no option {key}. Did you mean {close[0]}?")
    signature = _signature(cls)
    _check_body(cls, name)
    as_celery = declared.isdisjoint(OUR_RETRYING) and (
        cls.converted or not declared.isdisjoint(_CELERYS)
    )
    with option("Strategy") as value:
        if value != STRATEGY:
            raise ValueError("a reliable task cannot have a strategy of its own")
    with option("rate_limit") as value:
        if isinstance(value, Rate):
            raise ValueError("this is Celery's limit for each worker. Write limits=[Rate(...)]")
    with option("backoff") as value:
        backoff = value if isinstance(value, Backoff) else Backoff(value)
    celery_retries = as_celery
    if "max_retries" in declared and not as_celery:
        with option("max_retries") as value:
            celery_retries = value is None or value > len(backoff.waits)
            backoff = Backoff(backoff.waits[:value], jitter=backoff.jitter)
    with option("retry_on") as value:
        retry_on = () if as_celery else _errors(value)
    with option("give_up_on") as value:
        give_up_on = _errors(value)
    if "dont_autoretry_for" in declared and not as_celery:
        with option("dont_autoretry_for") as value:
            give_up_on += _errors(value or ())
    with option("on_give_up") as hook:
        if hook is not None:
            _check_hook(hook)
    with option("idempotency_key") as value:
        idempotency_key = key_of(value) or (arguments_key if cls.keyed_by_arguments else None)
    with option("idempotency_ttl") as value:
        ttl = to_seconds(value)
    with option("ordering_key") as value:
        ordering_key = key_of(value)
    with option("breaker") as breaker:
        if breaker is not None and not isinstance(breaker, Breaker):
            raise ValueError(f"expected a Breaker, not {breaker!r}")
        breaker_key = compile_key(breaker.key, signature) if breaker else None
    with option("limits") as value:
        limits = Limits(name, value, signature)
    with option("debounce") as debounce:
        if debounce is not None and not isinstance(debounce, Debounce):
            raise ValueError(f'expected Debounce(key, wait="10s"), not {debounce!r}')
        if debounce and idempotency_key:
            raise ValueError("an idempotency key would drop the calls that it is to merge")
        debounce_key = compile_key(debounce.key, signature) if debounce else None
        debounce_rules = debounce.rules() if debounce else None
    with option("tags") as value:
        tags = compile_tags(value, signature)
    with option("lease") as value:
        lease = None if value is None else parse_lease(value)
    with option("secret_args") as value:
        secret_args = _parameter_names(value, signature)
    with option("public_args") as value:
        public_args = _parameter_names(value, signature)
        if both := public_args & secret_args:
            raise ValueError(f"{min(both)!r} is in secret_args too")
    opens = BreakerRules(breaker.failures, breaker.cool_off, breaker.max_wait) if breaker else None
    flags = {"celery_retries": celery_retries, "errors_are_final": cls.errors_are_final}
    return Options(
        signature=signature,
        rules=Rules(backoff, ttl, opens, hook=hook is not None, **flags),
        retry_on=retry_on,
        give_up_on=give_up_on,
        hook=hook,
        idempotency_key=idempotency_key,
        ordering_key=ordering_key,
        breaker_key=breaker_key,
        limits=limits,
        debounce_key=debounce_key,
        debounce=debounce_rules,
        tags=tags,
        own_lease=lease,
        secret_args=secret_args,
        public_args=public_args,
        max_retries=Task.max_retries if as_celery else len(backoff.waits),
        celery_delay=as_celery or ("default_retry_delay" in declared and "backoff" not in declared),
    )


def doubt_about_retries(cls: type[Any]) -> str | None:
    """What to say of a task whose retry options probably do not do what its author expects."""
    _, declared = _own_and_declared(cls)
    has_ours = not declared.isdisjoint(OUR_RETRYING)
    mixed = [name for name in _OF_AUTORETRY if name in declared and getattr(cls, name)]
    if has_ours and mixed and not cls.converted:
        return (
            f"has {mixed[-1]} beside backoff, retry_on or give_up_on. Celery's options apply only "
            "to the errors in autoretry_for, which are always retried, and ours to all others. "
            "Keep one kind: retry_on takes errors, and Backoff.exponential() makes growing waits."
        )
    if has_ours and not (cls.converted or is_bound(cls)) and cls.reliable.rules.celery_retries:
        return (
            "has a max_retries that is more than its backoff has waits, and errors are retried "
            "only once for each wait. Give it a longer backoff instead."
        )
    if cls.converted or hasattr(cls, "autoretry_for") or has_ours:
        return None
    if named := [name for name in _CELERYS if name in declared]:
        if is_bound(cls):  # it has them for self.retry()
            return None
        return (
            f"has {named[0]} but retries no error, as in Celery. Add autoretry_for=(Exception,) "
            "to retry errors, or autoretry_for=() if this is what you mean."
        )
    if named := [name for name in _OF_AUTORETRY if name in declared]:
        return (
            f"retries every error on the default backoff, which {named[0]} does not change. Add "
            "autoretry_for=(Exception,) to retry as Celery does, or give it a backoff instead."
        )
    if named := [name for name in _CELERYS_OTHERS if name in declared]:
        return (
            f"retries every error on the default backoff, which {named[0]} does not change. Add "
            "retry_on=() to retry only through self.retry(), or retry_on=Exception if this is "
            "what you mean."
        )
    return None


def _own_and_declared(cls: type[Any]) -> tuple[set[str], set[str]]:
    own = _declared(base for base in cls.__mro__ if base not in cls.borrowed_bases)
    # The app's class is written for plain tasks, so its retry options do not change a task's style.
    return own, own | (_declared(cls.borrowed_bases) & {*OURS})


def is_bound(cls: type[Any]) -> bool:
    return inspect.isfunction(inspect.getattr_static(cls, "run"))


def _takes_self(function: Callable[..., object]) -> bool:
    return next(iter(signature_of(function).parameters), "") == "self"


def _is_method(cls: type, name: str) -> bool:
    value = inspect.getattr_static(cls, name)
    return isinstance(value, property) or (inspect.isfunction(value) and _takes_self(value))


def _as_method(function: Callable[..., object], cls: Any, /, *args: Any, **kwargs: Any) -> object:
    return function(cls.app.tasks[cls.name], *args, **kwargs)


def _declared(bases: Iterable[type]) -> set[str]:
    return {key for base in bases if _is_users(base) for key in vars(base)}


def _is_users(base: type) -> bool:
    return base.__module__.partition(".")[0] not in ("celery", "celery_reliable", "builtins")


def _signature(cls: type[Any]) -> inspect.Signature:
    signature = signature_of(cls.run)
    parameters = list(signature.parameters.values())
    if is_bound(cls) and parameters and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL:
        return signature.replace(parameters=parameters[1:])
    return signature


def _check_body(cls: type[Any], name: str) -> None:
    if inspect.isasyncgenfunction(inspect.unwrap(cls.run)):
        raise ImproperlyConfigured(
            f"Task {name} is an async generator, which nothing would iterate. Remove its yield."
        )
    if cls.runs_atomically and is_async(cls.run):
        raise ImproperlyConfigured(
            f"Task {name} is async, and an AtomicTask cannot be: Django has no transactions in "
            "async code. Make it a plain function, or use atomic() inside a step."
        )


def _errors(value: Any) -> Errors:
    errors = tuple(value) if isinstance(value, list | tuple | set | frozenset) else (value,)
    for error in errors:
        if not (isinstance(error, type) and issubclass(error, BaseException)):
            raise ValueError(f"{error!r} is not an exception class")
    return errors


def _parameter_names(value: Any, signature: inspect.Signature) -> frozenset[str]:
    names = (value,) if isinstance(value, str) else () if value is None else value
    is_several = isinstance(names, list | tuple | set | frozenset)
    if not (is_several and all(isinstance(name, str) for name in names)):
        raise ValueError(f'expected names of parameters, such as ("card",), not {value!r}')
    parameters = signature.parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for name in names:
        if name not in parameters and not (takes_any and name.isidentifier()):
            known = ", ".join(parameters) or "none"
            raise ValueError(f"{name!r} names no parameter (the task has: {known})")
    return frozenset(names)


def _check_hook(hook: Any) -> None:
    if not callable(hook) or inspect.iscoroutinefunction(hook):
        raise ValueError(f"expected a plain function of (task, job), not {hook!r}")
    try:
        signature_of(hook).bind("task", "job")
    except TypeError:
        raise ValueError(f"it must take (task, job), not {signature_of(hook)}") from None
