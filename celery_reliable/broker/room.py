"""Leaving room on a Redis that has a memory limit. Jobs that do not fit wait in the ledger.

At its limit Redis refuses every write, and a worker needs a few to start.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from redis import ResponseError

from ..ledger.lost import Route, count_sent
from .link import Link
from .message import MARK, Message

#: Shares of the limit. A caller stops first, so that its job does not pass those that are waiting.
CALLERS_STOP, SWEEPERS_RESUME, SWEEPERS_STOP = 0.7, 0.75, 0.8
#: Whatever else fills the memory, a queue may have this many messages, in this share of it.
_FEW, _FEW_SHARE = 500, 0.02
#: Seconds for which a reading is trusted, and a refusal is kept in mind.
_READING_LASTS, _REFUSAL_COUNTS_FOR = 1.0, 3600


class Memory(NamedTuple):
    used: int = 0
    limit: float = math.inf
    #: It may well make room by itself, and then being full is its usual state.
    evicts: bool = False
    #: The service does not tell.
    is_hidden: bool = False


#: Of one that has refused a write and tells nothing: as if there were room only for a few jobs.
_UNKNOWN = Memory(2**23 - 1, 2**23, is_hidden=True)


def read_memory(link: Link) -> Memory:
    info = {}
    with suppress(ResponseError):
        info = link.client.info("memory")
    if not info.get("maxmemory"):
        return Memory(is_hidden="maxmemory" not in info)
    evicts = info.get("maxmemory_policy") != "noeviction"
    return Memory(info["used_memory"], info["maxmemory"], evicts)


def _size(message: Message) -> int:
    """Roughly, as Redis has it: in base64, with its headers."""
    return len(message.body) * 3 // 2 + 1200


def _route(message: Message) -> Route:
    queue = message.headers.get(MARK, {}).get("queue", message.routing_key)
    return Route(queue, int(message.properties.get("priority") or 0))


class Room:
    def __init__(self, use: Callable[[Callable[[Link], Any]], Any]) -> None:
        self.use = use
        self.memory, self.read_at = Memory(), -math.inf
        #: Bytes that this process has published since that reading.
        self.added = 0
        self.refused_at = -math.inf
        #: Each route that has had no room, and how many jobs it may have anyway.
        self.full: dict[Route, int] = {}

    def read(self) -> Memory:
        """As far as it matters to us. Without a limit, it has room until it has refused."""
        memory: Memory = self.use(read_memory)
        if time.monotonic() - self.refused_at > _REFUSAL_COUNTS_FOR:
            memory = Memory() if memory.evicts else memory
        elif memory.is_hidden:
            memory = _UNKNOWN
        self.memory, self.read_at, self.added = memory, time.monotonic(), 0
        return memory

    def _left(self, share: float) -> float:
        return self.memory.limit * share - self.memory.used

    def always_fit(self, size: int) -> int:
        """How many messages of this size a queue may have, however full the memory is."""
        return int(min(max(self.memory.limit * _FEW_SHARE / size, 1), _FEW))

    def choose(self, messages: Sequence[Message], *, patient: bool) -> list[int]:
        """The indexes of those that fit."""
        share = SWEEPERS_STOP if patient else CALLERS_STOP
        self.added += sum(map(_size, messages))
        # Other processes publish too, so only a part of the room is ours without asking.
        if time.monotonic() - self.read_at < _READING_LASTS and self.added < self._left(share) / 4:
            return list(range(len(messages)))
        self.read()
        offered = Counter(_route(message) for message in messages if MARK in message.headers)
        waiting: dict[Route, int] = {}
        taken: Counter[Route] = Counter()
        chosen = []
        for index, message in enumerate(messages):
            route, size = _route(message), _size(message)
            if self.added + size > self._left(share):
                few = self.always_fit(size)
                if route not in waiting:
                    waiting[route] = self._waiting(route, few, offered.get(route))
                if waiting[route] + taken[route] >= few:
                    self.full[route] = few
                    continue
            self.added += size
            taken[route] += 1
            chosen.append(index)
        return chosen

    def _waiting(self, route: Route, enough: int, in_hand: int | None) -> int:
        """Jobs in a queue. Nothing holds plain tasks back, so they must not keep jobs out."""
        depth: int = self.use(lambda link: link.depth(*route))
        if depth < enough or in_hand is None:
            return depth
        return count_sent(route, any_priority=False, up_to=enough + in_hand) - in_hand

    def was_refused(self, message: Message | None = None) -> None:
        self.refused_at, self.read_at = time.monotonic(), -math.inf
        if message:
            self.full[_route(message)] = 1

    def look_again(self) -> None:
        self.read()
        for route, few in list(self.full.items()):
            if self._left(SWEEPERS_RESUME) > 0 or self._waiting(route, few // 2 + 1, 0) <= few // 2:
                self.full.pop(route, None)
