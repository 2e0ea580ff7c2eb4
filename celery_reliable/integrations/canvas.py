"""Chains, groups, chords and replacements."""

import functools
from collections.abc import Callable
from typing import Any

import celery
from celery import canvas
from celery.utils import functional

from .protocols import App, Request, Task


def is_lazy(parts: Any) -> bool:
    """Whether these come from a generator, which Celery reads only as it sends them."""
    return isinstance(parts, functional._regen)


def substitute_canvases(choose: Callable[[App, Any, Any], Any]) -> None:
    """Celery applies ``choose(app, canvas, body)`` in place of each canvas or replacement.

    `body` is the callback that a chord is given as it is applied, or None.
    """
    for kind in (canvas._chain, canvas.group, canvas.chord):
        kind.apply_async = _substituting(kind.apply_async, choose)
    original = celery.Task.replace

    @functools.wraps(original)
    def replace(self: Task, sig: Any) -> Any:
        return original(self, choose(self.app, sig, None))

    celery.Task.replace = replace


def _substituting(
    original: Callable[..., Any], choose: Callable[[App, Any, Any], Any]
) -> Callable[..., Any]:
    @functools.wraps(original)
    def apply_async(self: Any, *args: Any, **options: Any) -> Any:
        body = (args[1] or {}).get("body") if args[1:] and isinstance(self, canvas.chord) else None
        return original(choose(self.app, self, body), *args, **options)

    return apply_async


def before_replacement_is_sent(callback: Callable[[Request, Any], None]) -> None:
    original = celery.Task.on_replace

    @functools.wraps(original)
    def on_replace(self: Task, sig: Any) -> Any:
        callback(self.request, sig)
        return original(self, sig)

    celery.Task.on_replace = on_replace
