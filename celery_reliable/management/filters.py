"""Options that pick jobs by a name."""

import argparse
from typing import Any

from ..reports import names
from .base import Command


class Once(argparse.Action):
    """argparse would keep the last value, and so act on other jobs than were meant."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"{option} can be given only once")
        setattr(namespace, self.dest, value)


def meant(command: Command, kind: str, typed: str | None) -> str | None:
    """A task, queue, worker or error, in any case or by its short name."""
    if not typed:
        return typed
    if kind in ("worker", "error"):
        return names.worker_or_error(kind, typed)
    match = names.look_up(kind, typed)
    if not match.is_known:
        command.note(match.doubt)
    return match.target.name
