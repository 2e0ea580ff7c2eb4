"""A task's `limits`, checked when it is defined, and worked out for each call."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from ..policy.keys import Renderer, compile_call, compile_key, digest
from ..policy.limits import Concurrency, Quota, Rate, parse_concurrency, parse_rate
from ..policy.quotas import Term
from ..policy.values import AsSent


class _Limit(NamedTuple):
    is_rate: bool
    source: str
    key: Renderer
    quota: Quota | Callable[[inspect.BoundArguments], Quota | None]


class Limits:
    def __init__(self, task_name: str, value: Any, signature: inspect.Signature) -> None:
        """Raises ``ValueError`` with the cause."""
        several = value if isinstance(value, list | tuple) else () if value is None else [value]
        for limit in several:
            if not isinstance(limit, Concurrency | Rate):
                raise ValueError(f"expected a list of Concurrency and Rate, not {limit!r}")
        # A callable has no name that would outlast a deploy, so its place stands for it.
        callables = [limit.key for limit in several if callable(limit.key)]
        names = [callables.index(e.key) if callable(e.key) else e.key for e in several]
        self.each = [
            _compile(f"{task_name} {name!r}", limit, signature)
            for limit, name in zip(several, names, strict=True)
        ]

    def __bool__(self) -> bool:
        return bool(self.each)

    def of_call(self, call: inspect.BoundArguments, as_sent: AsSent) -> list[tuple[str, Term]]:
        """Each term with its key."""
        found = defaultdict(list)
        for is_rate, source, render, declared in self.each:
            if (key := render(call, as_sent)) is None:
                continue
            if quota := declared if isinstance(declared, Quota) else declared(call):
                found[key, digest("rate" if is_rate else "concurrency", key), source].append(quota)
        return [(key, Term(id, source, tuple(its))) for (key, id, source), its in found.items()]

    def fixed(self) -> dict[str, tuple[Quota, ...]]:
        """By source, the quotas that do not depend on a call."""
        found = defaultdict(list)
        for limit in self.each:
            found[limit.source].append(limit.quota)
        return {
            source: tuple(quotas)  # type: ignore[arg-type]
            for source, quotas in found.items()
            if all(isinstance(quota, Quota) for quota in quotas)
        }


def _compile(name: str, limit: Concurrency | Rate, signature: inspect.Signature) -> _Limit:
    value, parse = (
        (limit.rate, parse_rate) if isinstance(limit, Rate) else (limit.n, parse_concurrency)
    )
    head = (isinstance(limit, Rate), digest(name, "rate" if isinstance(limit, Rate) else ""))
    if not callable(value):
        return _Limit(*head, compile_key(limit.key, signature), parse(value))
    ask = compile_call(value, signature)

    def quota(call: inspect.BoundArguments) -> Quota | None:
        return None if (answer := ask(call)) is None else parse(answer)

    return _Limit(*head, compile_key(limit.key, signature), quota)
