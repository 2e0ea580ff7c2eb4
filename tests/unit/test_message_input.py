"""Any stored message is read, or refused with a clear error. Random cases are seeded."""

from dataclasses import replace

import pytest

from celery_reliable.broker.message import Message, NewerFormat, blank
from celery_reliable.policy.envelope import compact, emptied, headers_in, pack

from .fuzzing import cases, mutated, outcome, random_value

BLANK = blank("id", "task", "queue")


def load(stored):
    errors = (ValueError, NewerFormat)
    return outcome(Message.load, stored, "is unreadable|needs an upgrade", errors=errors)


def test_a_damaged_message_is_never_taken_for_another():
    for rng in cases(2, 400):
        message = BLANK.with_id("id", extra=random_value(rng))
        message = message.with_payload([random_value(rng)], {"k": random_value(rng)}, {})
        stored = message.dump()
        assert Message.load(memoryview(stored)) == message
        cut = rng.choice([12, len(stored)])  # half of the damage is to the frame
        stored = rng.choice(
            [mutated(rng, stored[:cut]) + stored[cut:], stored[: rng.randrange(cut)]]
        )
        assert load(stored) in (None, message)
        assert isinstance(headers_in(stored), dict)
        assert not (empty := emptied(stored)) or Message.load(empty).payload(["json"])[0] == []


@pytest.mark.parametrize("field", ["headers", "properties", "declare"])
def test_a_message_with_a_part_of_the_wrong_kind_is_unreadable(field):
    for value in (None, 1, "x"):
        stored = replace(BLANK, **{field: value}).dump()
        assert load(stored) is None
        assert isinstance(emptied(stored), bytes) and isinstance(headers_in(stored), dict)


@pytest.mark.parametrize(
    "line",
    [
        b"[" * 100_000,
        b"[]",
        b"{}",
        b"\xff",
        b'{"headers": {"a": {"__type__": "decimal", "__value__": "x"}}}',
    ],
    ids=lambda line: repr(line[:9]),
)
def test_a_whole_frame_around_something_else_is_unreadable(line):
    for stored in (packed := pack(line, b""), compact(packed)):
        assert load(stored) is None
        assert isinstance(emptied(stored), bytes) and isinstance(headers_in(stored), dict)


@pytest.mark.parametrize(
    ("body", "compression"),
    [
        *[(body, None) for body in (b"", b"7", b"[1]", b"[[], {}, 7]")],
        *[(b"x", method) for method in ("application/x-gzip", "unknown")],
    ],
)
def test_a_body_that_is_no_call_says_so(body, compression):
    message = replace(BLANK.with_id("id", compression=compression), body=body)
    with pytest.raises(ValueError, match="the job's stored arguments"):
        message.request(["json"])
