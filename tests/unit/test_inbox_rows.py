"""Reading an inbox row's texts, which may hold anything."""

import json
import random

import pytest

from celery_reliable.policy.inbox import read_arguments, read_text

SECRET = "hunter2-4242"


def random_value(rng, depth=0):
    leaves = [None, True, rng.randrange(-(10**20), 10**20), rng.random(), SECRET, 'é\0😀"\\']
    size = range(rng.randrange(4))
    match rng.randrange(4) if depth < 4 else 0:
        case 1:
            return [random_value(rng, depth + 1) for _ in size]
        case 2:
            return {f"k{n}": random_value(rng, depth + 1) for n in size}
    return rng.choice(leaves)


def damaged(rng, text):
    pieces = [b"", b"\0", b"\xff", b'"', b"\\", b",", b" ", b"NaN", b"e999"]
    pieces += [b"[" * 5000, b"9" * 5000]
    start = rng.randrange(len(text) + 1)
    return text[:start] + rng.choice(pieces) + text[start + rng.randrange(3) :]


@pytest.mark.parametrize("seed", range(3))
def test_any_text_is_read_as_json_or_refused_without_being_quoted(seed):
    rng, refused = random.Random(seed), 0
    for _ in range(500):
        args, kwargs = [random_value(rng), SECRET], {"k": random_value(rng)}
        texts = [json.dumps(v, ensure_ascii=rng.random() < 0.5).encode() for v in (args, kwargs)]
        assert read_arguments(*texts) == (args, kwargs)
        texts[which] = damaged(rng, texts[which := rng.randrange(2)])
        try:
            found = read_arguments(*texts)
        except ValueError as error:
            refused += 1
            assert str(error).startswith(f"The row's {('args', 'kwargs')[which]} ")
            assert SECRET[:7] not in str(error) and error.__context__ is None
        else:
            assert found == tuple(map(json.loads, texts))
            json.dumps(found, allow_nan=False)
        try:
            name = read_text("task", given := damaged(rng, b"shop.tasks.send"))
        except ValueError as error:
            assert str(error).isprintable()
        else:
            assert name.encode() == given.strip() and name.isprintable() and len(name) <= 255
    assert 100 < refused < 450
