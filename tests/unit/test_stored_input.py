"""Any stored rules or value is read, or refused with a clear error. Random cases are seeded."""

import json
import math
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from types import SimpleNamespace

import pytest
from kombu.exceptions import ContentDisallowed, DecodeError

from celery_reliable import Backoff
from celery_reliable.broker.message import encode
from celery_reliable.integrations.values import load_value
from celery_reliable.policy.rules import BreakerRules, NewerRules, Rules, load_rules
from celery_reliable.policy.values import plain_text, typed

from .fuzzing import cases, mutated, outcome, random_value

APP = SimpleNamespace(conf=SimpleNamespace(accept_content=["json"], result_accept_content=None))
WRONG = [None, True, -1, 0, 2.5, 10**400, math.nan, math.inf, "", "x", [], [1], [[1, 2]], {}]
RULES = Rules(Backoff([1, 60, 60]), 9.5, BreakerRules(3, 1.5, 0), True, scope="a", arguments="b")


def test_any_rules():
    for rng in cases(1, 600):
        fields = json.loads(RULES.stored)
        fields[rng.choice(list(fields))] = rng.choice([*WRONG, rng.choices(WRONG, k=3)])
        text = rng.choice([json.dumps(fields), mutated(rng, RULES.stored)])
        if rules := outcome(
            load_rules, text, "rules (are unreadable|have version)", errors=(ValueError, NewerRules)
        ):
            assert load_rules(rules.stored) == rules
            assert hash(rules) and timedelta(seconds=rules.key_ttl) >= timedelta()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("key_ttl", math.nan), ("key_ttl", -1), ("key_ttl", 10**400), ("v", math.inf)],
        *[("breaker", [math.inf, 1, 1]), ("breaker", [1, math.nan, 1]), ("breaker", [1])],
        *[("scope", 5), ("place", []), ("attempts", "3"), ("attempts", 10**30), ("waits", None)],
    ],
    ids=lambda value: str(value)[:20],
)
def test_damaged_rules_name_the_field(name, value):
    with pytest.raises(ValueError, match=f"rules are unreadable: .*{name}"):
        load_rules(json.dumps(json.loads(RULES.stored) | {name: value}))


def test_rules_nested_without_end_are_unreadable():
    with pytest.raises(ValueError, match="rules are unreadable: they are not a JSON object"):
        load_rules("[" * 100_000)


def test_any_stored_value():
    def read(stored):
        try:
            return load_value(APP, stored)
        except (DecodeError, ContentDisallowed):  # as Celery raises them for a result
            return None

    for rng in cases(3, 400):
        content_type, encoding, data = encode(value := random_value(rng), "json")
        stored = f"{content_type} {encoding}\n".encode() + data
        assert typed(load_value(APP, stored)) == typed(value)
        outcome(read, mutated(rng, stored), "stored value is unreadable")


@pytest.mark.parametrize("stored", [b"", b"\xff utf-8\n1", b"application/json\n1"])
def test_a_value_without_its_first_line_is_unreadable(stored):
    with pytest.raises(ValueError, match="stored value is unreadable"):
        load_value(APP, stored)


@pytest.mark.parametrize("text", [plain_text, typed])
@pytest.mark.parametrize(("end", "sign"), [(datetime.min, 1), (datetime.max, -1)])
def test_an_instant_at_an_end_of_the_calendar_has_one_text(text, end, sign):
    hour = timedelta(hours=sign)
    time = end.replace(tzinfo=timezone(hour))
    same = (end + hour).replace(tzinfo=timezone(2 * hour))
    assert text(time) == text(same) != text(time + hour / 2)


@dataclass
class Link:
    rest: object


@pytest.mark.parametrize("text", [plain_text, typed])
def test_a_value_too_large_for_python_to_write_says_so(text):
    chain = None
    for _ in range(2000):
        chain = Link(chain)
    with pytest.raises(ValueError, match="nested too deeply"):
        text([chain])
    with pytest.raises(ValueError, match="too many digits"):
        text(10**5000)
