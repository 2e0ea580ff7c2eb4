"""Finding jobs by what a person types. What no index serves is read only so far."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from django.db.models import Q, QuerySet, Value
from django.db.models.functions import Lower

from ..models import Job, Key, Phase, Tag
from ..policy.keys import digest
from ..policy.text import MAX_ERROR
from . import errors
from .jobs import distinct
from .words import clock

#: Names of tasks, and texts of errors, that are read.
MOST_TASKS, MOST_ERRORS = 500, 25_000
#: Jobs that are taken from the errors, and from each way of matching if there are several.
MOST_FOUND = 5_000
#: A shorter text would be the start of most ids.
_SHORTEST_START = 4
#: As Celery logs a call: ``task[id]``.
_IN_LOG = re.compile(r"\A\S+?\[(\S+)\]\Z")


class Found(NamedTuple):
    jobs: QuerySet[Job]
    #: What was not read, in sentences.
    notes: list[str]


def _spellings(term: str) -> set[str]:
    return {text for text in (term, term.strip()) if "\0" not in text}


def _has_key(term: str, model: Any = Key) -> Q:
    rows = model.objects.filter(digest__in=[digest(text) for text in _spellings(term)])
    return Q(number__in=rows.values("job"))


def with_key(jobs: QuerySet[Job], key: str) -> QuerySet[Job]:
    """Of any kind. A match gives data away."""
    return jobs.filter(_has_key(key))


def help_text(*, show_data: bool) -> str:
    data = "an error's text, or a whole tag or key" if show_data else "an error's class"
    return f"The start of an id, or part of a task's name or of {data}."


def search(jobs: QuerySet[Job], term: str, *, show_data: bool) -> Found:
    """Without `show_data`, nothing matches that would confirm a guess at the arguments."""
    notes: list[str] = []
    ways = [_has_key(term), _has_key(term, Tag)] if show_data else []
    spellings = _spellings(term)
    ids = spellings | {text.lower() for text in spellings if len(text) == 36}
    whole = Q(id__in=ids | {found for text in spellings for found in _IN_LOG.findall(text)})
    if Job.objects.filter(whole).exists():
        ways.append(whole)
    elif spellings and len(text := term.strip()) <= MAX_ERROR:
        ways += [*id_starts(text), _in_task(text, notes), _in_error(text, notes, show_data)]
    ways = [way for way in ways if Job.objects.filter(way).exists()]
    if len(ways) == 1:
        return Found(jobs.filter(*ways), notes)
    # No index serves an OR of these.
    newest = jobs.order_by("-enqueued_at").values_list("number", flat=True)
    each = [list(newest.filter(way)[:MOST_FOUND]) for way in ways]
    if any(len(numbers) == MOST_FOUND for numbers in each):
        notes.append(
            f"It matches in several ways, and only {MOST_FOUND:,} jobs of each are listed."
        )
    return Found(jobs.filter(number__in={n for numbers in each for n in numbers}), notes)


def id_starts(text: str) -> Iterator[Q]:
    """As a range, which every database serves from the index."""
    for start in {text, text.lower()} if len(text) >= _SHORTEST_START else ():
        yield Q(id__gte=start, id__lt=f"{start}\U0010ffff")


def _in_task(text: str, notes: list[str]) -> Q:
    names = list(distinct("task", MOST_TASKS + 1))
    if len(names) > MOST_TASKS:
        notes.append(f"Past the first {MOST_TASKS:,} tasks, only a whole name matches.")
    return Q(task__in={text, *(name for name in names if text.casefold() in name.casefold())})


def _in_error(text: str, notes: list[str], show_data: bool) -> Q:
    sources = [("failed attempts", errors.failures(), "finished_at", "job")]
    if show_data:  # some gave up with no attempt
        gave_up: Any = Job.objects.filter(phase=Phase.GAVE_UP)
        sources.append(("jobs that gave up", gave_up, "wake_at", "number"))
    # SQLite folds the case of ASCII alone.
    cases = {text} if text.isascii() else {text, text.lower(), text.upper(), text.capitalize()}
    contains = Q(*(Q(text__contains=Lower(Value(case))) for case in cases), _connector=Q.OR)
    found: set[int] = set()
    for name, rows, time, job in sources:
        rows, edge = errors.newest(rows, time, MOST_ERRORS)
        if edge:
            notes.append(
                f"Errors were searched in the newest {MOST_ERRORS:,} {name}, since {clock(edge)}."
            )
        rows = rows.alias(text=Lower("error" if show_data else "error_class"))
        matches = rows.filter(contains).order_by(f"-{time}")
        found.update(matches.values_list(job, flat=True)[:MOST_ERRORS])
    if len(found) > MOST_FOUND:
        notes.append(f"Only the newest {MOST_FOUND:,} jobs with such an error are listed.")
    return Q(number__in=sorted(found)[-MOST_FOUND:])
