"""The pure rules behind the console."""

import math
import random
import traceback
from collections import Counter

import pytest
from celery.utils.saferepr import saferepr

from celery_reliable.policy import envelope, errors, histograms
from celery_reliable.policy.reprs import split_repr


def frames(*paths):
    lines = (f'  File "{path}", line {n}, in f{n}\n    call()\n' for n, path in enumerate(paths, 1))
    return f"Traceback (most recent call last):\n{''.join(lines)}ValueError: no"


@pytest.mark.parametrize(
    ("paths", "place"),
    [
        (["/srv/r17/shop/tasks.py", "/srv/r17/shop/pay.py"], "shop/pay.py:2 in f2"),
        (["/a/shop/tasks.py", "/v/site-packages/requests/api.py"], "shop/tasks.py:1 in f1"),
        (["/a/t.py", "/usr/lib/python3.13/ssl.py", "<frozen os>"], "a/t.py:1 in f1"),
        (["C:\\a\\t.py", "C:\\v\\site-packages\\x.py"], "a/t.py:1 in f1"),
        (["/v/site-packages/shop/t.py", "/v/site-packages/lib/x.py"], "lib/x.py:2 in f2"),
        ([], ""),
    ],
)
def test_the_place_is_the_projects_last_line(paths, place):
    assert errors.place_of(frames(*paths)) == place


def test_the_place_is_found_in_a_real_traceback_of_a_group():
    try:
        raise ExceptionGroup("two", [ValueError(), KeyError()])
    except ExceptionGroup:
        place = errors.place_of(traceback.format_exc())
    assert place.startswith("unit/test_console_rules.py:") and place.endswith("of_a_group")


@pytest.mark.parametrize(
    ("outcome", "error", "kind"),
    [
        ("failed", "KeyError: 'a'", "KeyError"),
        ("crashed", "WorkerLostError: gone", "WorkerLostError"),
        ("failed", "hunter2: wrong", errors.OTHER),
        ("failed", "A" + "a" * 200, errors.OTHER),
        ("failed", "Retry: Retry in 1s", None),
        ("snoozed", "Snooze: 5m", None),
    ],
)
def test_what_counts_as_a_failure(outcome, error, kind):
    assert errors.kind_of(outcome, error, "")[0] == kind


@pytest.mark.parametrize("seed", range(20))
def test_a_quantile_is_within_five_percent(seed):
    draw = random.Random(seed)
    times = sorted(0.001 + draw.lognormvariate(0, 3) for _ in range(draw.randint(1, 500)))
    bins = Counter(math.floor(math.log(each) * histograms.SCALE) for each in times)
    for share in (0.5, 0.95):
        exact = times[math.ceil(share * len(times)) - 1]
        assert histograms.quantile(bins, share) == pytest.approx(exact, rel=0.05)
    assert histograms.quantile({}, 0.5) is None


@pytest.mark.parametrize("seed", range(5))
def test_a_repr_is_split_into_its_arguments_or_not_at_all(seed):
    draw, split = random.Random(seed), 0
    for _ in range(200):
        texts = ["".join(draw.choices("ab ,()[]'\"\\\n:é", k=draw.randint(0, 5))) for _ in range(3)]
        args = (texts[0], [1, {"k": texts[1]}], None)[: draw.randint(0, 3)]
        if (found := split_repr(saferepr(args))) is not None:
            assert found == [(None, repr(each)) for each in args]
            split += 1
        assert split_repr(saferepr({"x": texts[2]})) in (None, [("x", repr(texts[2]))])
    assert split > 150


@pytest.mark.parametrize("text", ["(<card>,)", "(1, 'cut...", "{1: 2}", "7", "+1" * 9000, "(\0)"])
def test_other_text_is_not_split(text):
    assert split_repr(text) is None


def test_headers_are_read_from_the_start_of_a_message_only_if_they_are_whole():
    for body, may_lack in ((b"small", 0), (b"large" * 400, 2000)):
        stored = envelope.compact(envelope.pack(b'{"headers": {"a": 1}}', body))
        found = [envelope.headers_in(stored[:length]) for length in range(len(stored) + 1)]
        assert found == [{}] * (len(stored) - may_lack) + [{"a": 1}] * (may_lack + 1)
        assert envelope.headers_in(b"3" + stored[1:]) == {}
