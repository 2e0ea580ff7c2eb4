"""Throughput, failures and durations, by task and by queue."""

from typing import Any

from ..ledger import figures
from ..ledger.figures import Figures, Reading
from ..policy.histograms import quantile
from .words import clock, span

WINDOWS = figures.WINDOWS
#: The name of the row that has the rest, where rows are limited.
OTHERS = "(others)"
#: The durations of a row, and the share of the successes that each is about.
QUANTILES = {"median": 0.5, "p95": 0.95}

Row = dict[str, Any]


def read(window: str) -> Reading:
    return figures.read(WINDOWS[window])


def rows(reading: Reading, kind: str, most: int | None = None) -> list[Row]:
    """Of each "task" or "queue", the busiest first. Those past `most` become one row."""
    found = [(name, it) for (its_kind, name), it in reading.table.items() if its_kind == kind]
    found.sort(key=lambda pair: (-pair[1].counts.total(), pair[0]))
    if most is not None and found[most:]:
        rest = Figures()
        for _, each in found[most:]:
            rest.add(each.stored)
        found[most:] = [(OTHERS, rest)]
    return [{kind: name, **row(reading, it)} for name, it in found]


def row(reading: Reading, it: Figures) -> Row:
    succeeded, gave_up, failed = (it.counts[name] for name in ("succeeded", "gave_up", "failed"))
    minutes = (reading.until - reading.since).total_seconds() / 60
    return {
        "succeeded": succeeded,
        "gave_up": gave_up,
        "failed_attempts": failed,
        "per_minute": (succeeded + gave_up) / minutes,
        "failure_rate": failed / (failed + succeeded) if failed + succeeded else None,
        **{
            f"{part}_{name}": quantile(bins, share)
            for part, bins in (("wait", it.waits), ("run", it.runs))
            for name, share in QUANTILES.items()
        },
    }


def period(reading: Reading) -> Row:
    return {"since": reading.since, "until": reading.until, "is_behind": reading.is_behind}


def coverage(period: Row) -> str:
    if not period["is_behind"]:
        return f"Counted since {clock(period['since'])}."
    return (
        f"Counted from {clock(period['since'])} only until {clock(period['until'])}. "
        "A running worker or beat adds the rest."
    )


def in_words(row: Row) -> dict[str, str]:
    """The figures of a row. Durations get two digits, which is as exact as they are."""
    rate, pace = row["failure_rate"], row["per_minute"]
    times = [f"{part}_{name}" for part in ("wait", "run") for name in QUANTILES]
    return {
        **{name: f"{row[name]:,}" for name in ("succeeded", "gave_up", "failed_attempts")},
        "per_minute": f"{pace:,.0f}" if pace >= 10 else f"{pace:.2g}",
        "failure_rate": "-" if rate is None else "<0.1%" if 0 < rate < 0.001 else f"{rate:.1%}",
        **{name: _duration(row[name]) for name in times},
    }


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return "<1ms" if seconds < 0.001 else span(round(float(f"{seconds:.2g}"), 3))
