"""Any format string, with any argument, gives a key or a clear error. Random cases are seeded."""

import inspect
from datetime import date
from decimal import Decimal

import pytest

from celery_reliable.policy.keys import compile_key
from celery_reliable.policy.values import unchanged

from .fuzzing import cases, mutated, outcome

SIGNATURE = inspect.signature(lambda a, b=2: None)
VALUES = [7, -1, 2**40, 10**400, 0.5, float("nan"), float("inf"), None, True, "", "x\0\ud800"]
VALUES += [b"x", [1], {"id": 3}, date(2027, 1, 31), Decimal("1.5"), Decimal("sNaN")]
VALUES += [Decimal("1e999999999999"), Decimal("1e-999999999999")]
SPECS = ["", "d", "05d", "c", "x", "n", "f", ".2f", ",.3%", "e", "*^9", ">9.3s", "%F", "%Y-%m"]


def compiled(template):
    return compile_key(template, SIGNATURE, escape=False)


def key(template, value):
    return compiled(template)(SIGNATURE.bind(value, 2), unchanged)


def test_any_template_and_value():
    for rng in cases(1, 1500):
        path = rng.choice(["", "", "", "[id]", "[0]", ".real", "!r", "!s"])
        template = f"{{{{n:{{a{path}:{rng.choice(SPECS)}}}/{{b}}"
        template = rng.choice([template, mutated(rng, template)])
        if outcome(compiled, template, "format string|no parameter|empty|at most|field"):
            value = rng.choice(VALUES)
            found = outcome(lambda text, a=value: key(text, a), template, "no value|cannot write")
            assert found is None or len(found) < 10**6


def test_a_field_with_a_format_is_written_as_python_writes_it():
    for value in (7, 0.5, "x", Decimal("1.50"), date(2027, 1, 31)):
        for spec in [*SPECS[1:], "10000", ".10000f", "20270131-%H"]:
            try:
                expected = format(value, spec)
            except ValueError:
                expected = None
            found = outcome(lambda text, a=value: key(text, a), f"{{a:{spec}}}", "cannot write")
            assert found == expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        *[(text, "not a format string") for text in ("{a", "a}", "{a.}", "{a[0]x}", "{a!x}")],
        ("{a[99999999999999999999]}", "not a format string"),
        ("{a [0]}", "names no parameter"),
        ("{a:{b}}", "a field inside"),
        *[
            (f"{{a:{spec}}}", "at most 10,000")
            for spec in ("10001", ".999999999f", "\n>+0999999999,d", "٩" * 9, "999999999\0x")
        ],
    ],
)
def test_a_wrong_template_is_refused_before_any_call(template, cause):
    with pytest.raises(ValueError, match=cause):
        compiled(template)


@pytest.mark.parametrize(
    ("spec", "value"),
    [
        *[("d", None), ("d", "secret"), ("c", 2**40), ("f", 10**400)],
        *[(".2f", Decimal("1e10001")), ("%", Decimal("1e10001")), ("f", Decimal("1e-10001"))],
    ],
    ids=lambda value: str(value)[:10],
)
def test_a_value_that_does_not_fit_its_format_names_the_field(spec, value):
    with pytest.raises(ValueError, match=f"cannot write .*{{a:{spec}}}") as refusal:
        key(f"{{a:{spec}}}", value)
    assert "secret" not in str(refusal.value)


def test_a_decimal_far_from_one_is_a_key_where_its_text_is_short():
    assert key("{a:.2f}", Decimal("1e-999999")) == "0.00"
    assert key("{a:e}", Decimal("1e999999")) == "1e+999999"


@pytest.mark.parametrize("given", ["{a!r}", lambda a, b: "constant"])
def test_a_list_that_holds_itself_is_refused(given):
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="holds itself"):
        key(given, loop)


def test_a_format_with_half_a_surrogate_pair_says_so():
    with pytest.raises(ValueError, match="the format is not valid Unicode"):
        key("{a:\udfff>9}", Decimal(1))
