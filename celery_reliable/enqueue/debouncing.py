"""A debounced call whose key has a job that has not started."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from ..broker.message import Message, NewerFormat
from ..calls.secrets import REPRS
from ..ledger import insert, merging
from ..ledger.insert import Existing
from .calls import Call


def merge(call: Call, found: Existing | None) -> Existing | None:
    """In a transaction. Returns the job that has taken the call's arguments, or that has its id.

    With None, the call has got a job of its own.
    """
    while found and found.key:
        if job := merging.merge(found.key, call.job, partial(_with_arguments, call)):
            return Existing(job, found.key)
        found = insert.add_again(call.job)
    return found


def _with_arguments(call: Call, stored: bytes) -> bytes | None:
    """The job keeps its route and its place in a canvas. None if its message cannot be read."""
    new = call.message
    args, kwargs, _ = new.payload([new.content_type])
    with suppress(ValueError, NewerFormat):
        old = Message.load(stored)
        canvas = old.canvas([old.content_type])
        headers = old.headers | {name: new.headers.get(name) for name in (*REPRS, "expires")}
        properties = {name: v for name, v in old.properties.items() if name != "expiration"}
        merged = replace(old, content_type=new.content_type, headers=headers, properties=properties)
        return merged.with_payload(args, kwargs, canvas).dump()
    return None
