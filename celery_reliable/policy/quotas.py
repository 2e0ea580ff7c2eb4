"""Which quotas a limit's key follows, of all that calls and deploys have given it."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

from .keys import digest
from .limits import LONGEST_PERIOD, MOST, Quota
from .quoting import quoted

#: Seconds after which a source that has fallen silent, as a renamed task's does, has no say.
FORGET_AFTER = 7 * 86400


class Term(NamedTuple):
    """What one call asks of one limit."""

    #: The id of the limit: of its kind and its key.
    limit: str
    #: Names the place in the code that declares it.
    source: str
    quotas: tuple[Quota, ...]


class Given(NamedTuple):
    #: A timestamp.
    at: float
    quotas: tuple[Quota, ...]


def in_force(given: Mapping[str, Given]) -> tuple[Quota, ...]:
    """For each period the newest quota, and of several that are as new the strictest."""
    ranked = sorted((-at, quota) for at, quotas in given.values() for quota in quotas)
    return tuple(sorted({quota.period: quota for _, quota in reversed(ranked)}.values()))


def with_given(given: Mapping[str, Given], source: str, new: Given) -> dict[str, Given]:
    """A source's newer quotas take the place of all of its older ones."""
    if source in given and given[source].at > new.at:
        return dict(given)
    every = {**given, source: new}
    newest = max(each.at for each in every.values())
    return {name: each for name, each in every.items() if each.at >= newest - FORGET_AFTER}


def lane_of(terms: Iterable[Term]) -> str:
    """The same for all jobs that have the same limits, and so wait for the same thing."""
    return digest("lane", *limits_of(terms))


def limits_of(terms: Iterable[Term]) -> list[str]:
    return sorted({term.limit for term in terms})


def dump(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def as_quotas(pairs: Iterable[tuple[int, float]]) -> tuple[Quota, ...]:
    quotas = tuple(Quota(*pair) for pair in pairs)
    for size, period in quotas:
        if type(size) is not int or not 1 <= size <= MOST or not 0 <= period <= LONGEST_PERIOD:
            raise ValueError("a limit's stored quota is out of range")
    return quotas


@lru_cache(maxsize=512)
def load_terms(stored: str) -> tuple[Term, ...]:
    """Raises ``ValueError`` if they are damaged."""
    with _reading("the job's stored limits", stored):
        return tuple(Term(id, source, as_quotas(pairs)) for id, source, pairs in json.loads(stored))


@lru_cache(maxsize=512)
def load_in_force(stored: str) -> tuple[Quota, ...]:
    return in_force(load_given(stored))


def load_given(stored: str) -> dict[str, Given]:
    """Raises ``ValueError`` if they are damaged."""
    with _reading("the limit's stored quotas", stored):
        every = json.loads(stored or "{}")
        given = {name: Given(at, as_quotas(pairs)) for name, (at, pairs) in every.items()}
        if not all(math.isfinite(each.at) for each in given.values()):
            raise ValueError
        return given


@contextmanager
def _reading(what: str, stored: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{what} are unreadable: {quoted(stored)}") from error
