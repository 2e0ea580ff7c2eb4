"""Leaving room on a Redis that has a memory limit. Jobs that do not fit wait in the ledger.

At its limit Redis refuses every write, and a worker needs a few to start.
"""

import math
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from redis import ResponseError

from .link import Link
from .message import MARK, Message

#: Shares of the limit. A caller stops first, so that its job does not pass those that are waiting.
CALLERS_STOP, SWEEPERS_RESUME, SWEEPERS_STOP = 0.7, 0.75, 0.8
#: Whatever else fills the memory, a queue may have this many messages, in this share of it.
_FEW, _FEW_SHARE = 500, 0.02
#: Seconds for which a reading is trusted.
_READING_LASTS = 1.0


class Memory(NamedTuple):
    used: int = 0
    limit: float = math.inf
    #: It may well make room by itself, and then being full is its usual state.
    evicts: bool = False


def read_memory(link: Link) -> Memory:
    with suppress(ResponseError):  # not every service allows it
        info = link.client.info("memory")
        evicts = info.get("maxmemory_policy") != "noeviction"
        return Memory(info.get("used_memory", 0), info.get("maxmemory") or math.inf, evicts)
    return Memory()


def _size(message: Message) -> int:
    """Roughly, as Redis has it: in base64, with its headers."""
    return len(message.body) * 3 // 2 + 1200


def _route(message: Message) -> tuple[str, int]:
    queue = message.headers.get(MARK, {}).get("queue", message.routing_key)
    return queue, int(message.properties.get("priority") or 0)


class Room:
    def __init__(self) -> None:
        self.memory, self.read_at = Memory(), -math.inf
        #: Bytes that this process has published since that reading.
        self.added = 0
        self.has_refused = False
        #: Each queue and priority that has had no room, and how many messages it may have anyway.
        self.full: dict[tuple[str, int], int] = {}

    def _left(self, share: float) -> float:
        used, limit, evicts = self.memory
        return math.inf if evicts and not self.has_refused else limit * share - used

    def _read(self, link: Link) -> None:
        self.memory, self.read_at, self.added = read_memory(link), time.monotonic(), 0

    def surely_fits(self, messages: Sequence[Message], patient: bool) -> bool:
        """Without asking. Other processes publish too, so only a part of the room is ours."""
        self.added += sum(map(_size, messages))
        is_recent = time.monotonic() - self.read_at < _READING_LASTS
        return is_recent and self.added < self._left(SWEEPERS_STOP if patient else CALLERS_STOP) / 4

    def choose(self, messages: Sequence[Message], patient: bool, link: Link) -> list[int]:
        """The indexes of those that fit."""
        self._read(link)
        left, chosen = self._left(SWEEPERS_STOP if patient else CALLERS_STOP), []
        depths: dict[tuple[str, int], int] = {}
        taken: Counter[tuple[str, int]] = Counter()
        for index, message in enumerate(messages):
            route, size = _route(message), _size(message)
            if self.added + size > left:
                if route not in depths:
                    depths[route] = link.depth(*route)
                if depths[route] + taken[route] >= (few := self._few(size)):
                    self.full[route] = few
                    continue
            self.added += size
            taken[route] += 1
            chosen.append(index)
        return chosen

    def _few(self, size: int) -> int:
        return int(min(max(self.memory.limit * _FEW_SHARE / size, 1), _FEW))

    def was_refused(self, message: Message) -> None:
        self.has_refused, self.read_at = True, -math.inf
        self.full[_route(message)] = 1

    def look_again(self, link: Link) -> None:
        self._read(link)
        for route, few in list(self.full.items()):
            if self._left(SWEEPERS_RESUME) > 0 or link.depth(*route) <= few // 2:
                self.full.pop(route, None)
