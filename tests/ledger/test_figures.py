"""The figures count each ended job and failed attempt once, whoever has summed up how far."""

import math
import random
from collections import Counter
from datetime import timedelta

import pytest

from celery_reliable.db.connections import private
from celery_reliable.ledger import figures, retention
from celery_reliable.models import Attempt, Job, Phase, Summary
from celery_reliable.reports import figures as reports
from tests.operating.rows import add_failures, add_jobs, ago, ended_as, numbered

pytestmark = pytest.mark.usefixtures("db")
#: Minutes ago. None is within a period of a window's edge.
AGES = (*range(55), *range(70, 1400, 90), 1600)


def history(seed):
    """Returns each job's age in minutes, task, queue, ending, wait and run."""
    draw, rows, jobs = random.Random(seed), [], []
    for number in range(300):
        age, task, queue = draw.choice(AGES), draw.choice("aAb"), draw.choice(("q", "r"))
        state = draw.choice(("succeeded",) * 4 + ("gave_up", "cancelled"))
        wait, run = (0.05 + draw.expovariate(1 / mean) for mean in (30, 2))
        start = (end := ago(minutes=age)) - timedelta(seconds=run)
        times = {"started_at": start, "due_at": start - timedelta(seconds=wait)}
        columns = {"task": task, "queue": queue, "message": b"", "stored_rules": ""}
        jobs.append(Job(id=str(number), **columns, **ended_as(state, end), **times))
        rows.append((age, task, queue, state, wait, run))
    Job.objects.bulk_create(jobs)
    for number in draw.sample(range(300), 30):
        age, task, queue, *_ = rows[number]
        add_failures(task, "KeyError", 1, ago(minutes=age), str(number))
        add_failures(task, "Snooze", 1, ago(minutes=age), str(number), outcome="snoozed")
        rows.append((age, task, queue, "failed", None, None))
    return rows


def check(rows):
    for window, minutes in (("hour", 60), ("day", 1440)):
        reading = reports.read(window)
        for kind, column in (("task", 1), ("queue", 2)):
            found = {row[kind]: row for row in reports.rows(reading, kind)}
            assert set(found) == {row[column] for row in rows}
            for name, row in found.items():
                own = [each for each in rows if each[column] == name and each[0] < minutes]
                counts = Counter(each[3] for each in own)
                assert (row["succeeded"], row["gave_up"], row["failed_attempts"]) == (
                    *(counts["succeeded"], counts["gave_up"], counts["failed"]),
                )
                attempts = counts["failed"] + counts["succeeded"]
                assert row["failure_rate"] == counts["failed"] / attempts
                ended = counts["succeeded"] + counts["gave_up"]
                assert ended / minutes / 1.09 < row["per_minute"] <= ended / minutes
                for part, index in (("wait", 4), ("run", 5)):
                    times = sorted(each[index] for each in own if each[3] == "succeeded")
                    for label, share in reports.QUANTILES.items():
                        exact = times[math.ceil(share * len(times)) - 1]
                        assert row[f"{part}_{label}"] == pytest.approx(exact, rel=0.06)


@pytest.mark.databases
def test_they_are_the_same_before_during_and_after_summing_up(monkeypatch):
    monkeypatch.setattr(figures, "STEP", 8)
    rows = history(1)
    check(rows)
    with private():
        steps = figures.sum_up()
        for _ in range(20):
            next(steps)
    check(rows)
    with private():
        assert len(list(figures.sum_up())) > 10
        assert list(steps) == []  # it has been overtaken
        assert list(figures.sum_up()) == []
    check(rows)
    # They outlive the jobs. Those of the last seconds may be uncommitted, and are not summed yet.
    Attempt.objects.filter(finished_at__lt=ago(seconds=45)).delete()
    Job.objects.filter(wake_at__lt=ago(seconds=45)).update(phase=Phase.CANCELLED, state="cancelled")
    check(rows)


def test_a_reader_starts_again_if_a_sweeper_moves_the_mark_under_it(monkeypatch):
    add_jobs("j", **ended_as("succeeded", ago(minutes=1)))
    read_mark = figures._read_mark

    def then_sum_up():
        monkeypatch.setattr(figures, "_read_mark", read_mark)
        before = read_mark()
        list(figures.sum_up())
        return before

    monkeypatch.setattr(figures, "_read_mark", then_sum_up)
    assert figures.read(figures.HOUR).table["task", "shop.echo"].counts["succeeded"] == 1


def test_a_reader_stops_far_from_the_mark_and_says_so(monkeypatch):
    monkeypatch.setattr(figures, "MOST_UNSUMMED", 4)
    for minutes in (30, 20, 10):
        add_jobs(*numbered(f"{minutes}-", 3), **ended_as("succeeded", ago(minutes=minutes)))
    reading = reports.read("hour")
    assert [row["succeeded"] for row in reports.rows(reading, "task")] == [6]
    assert "only until" in reports.coverage(reports.period(reading))
    list(figures.sum_up())
    reading = reports.read("hour")
    assert [row["succeeded"] for row in reports.rows(reading, "task")] == [9]
    assert "only until" not in reports.coverage(reports.period(reading))


def test_summaries_are_purged_once_no_window_has_them():
    for minutes in (1, 200):
        add_jobs(str(minutes), **ended_as("succeeded", ago(minutes=minutes)))
    list(figures.sum_up())
    before = [figures.read(window).table for window in (figures.HOUR, figures.DAY)]
    assert Summary.objects.count() == 8
    list(retention.purge_the_rest())
    assert Summary.objects.count() == 6
    assert [figures.read(window).table for window in (figures.HOUR, figures.DAY)] == before
