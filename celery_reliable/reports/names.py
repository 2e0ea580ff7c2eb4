"""Which task, queue or key a person means. A pause of a misspelt name would stop nothing."""

import difflib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..calls.kinds import is_reliable
from ..enqueue.calls import is_usable
from ..integrations.protocols import App, Task
from ..integrations.state import get_current_app
from ..integrations.tasks import load_tasks
from ..ledger.interventions import Refused
from ..ledger.pauses import Target
from ..models import BreakerState, Job, Key, Kind, Limit, Pause, Process, Reason, Schedule
from ..models.base import MAX_NAME
from ..policy.keys import digest
from . import errors, pauses
from .jobs import distinct

KINDS = ("task", "queue", "key")
#: Names that are read from each table, to look for similar ones among them.
_READ = 500
_SUGGESTED = 3
#: Comparing takes time in the square of the length.
_COMPARED = 100


class Match(NamedTuple):
    """With `is_known`, the name that was meant. Without, the name that was typed."""

    target: Target
    is_known: bool
    similar: Sequence[str] = ()

    @property
    def doubt(self) -> str:
        return f"No {self.target.kind} {self.target.name!r} is known.{_ask(self.similar)}"


def look_up(kind: str, typed: str, *, literally: bool = False) -> Match:
    """Only for a reader who may see keys, if it is one. Raises `Refused` if it is no name."""
    spellings = _spellings(kind, typed)
    app = get_current_app()
    in_code = declared(app, kind)
    for name in spellings:
        if name in in_code or _is_stored(Target(kind, name)):
            return Match(Target(kind, name), is_known=True)
    name, known = spellings[-1], in_code | set(_stored(kind))
    meant = _meant(kind, name, known)
    if len(meant) == 1 and not literally:
        return Match(Target(kind, meant[0]), is_known=True)
    return Match(Target(kind, name), is_known=False, similar=meant or _similar(name, known))


def worker_or_error(kind: str, typed: str) -> str:
    """The name as it is stored, if only one is meant."""
    if kind == "worker":
        known = set(Process.objects.values_list("name", flat=True))
        forms = {name: (name, *name.split("@", 1)) for name in known}
    else:
        known = {*Reason.values, *errors.classes()}
        forms, typed = {name: (name,) for name in known}, typed.rpartition(".")[2]
    meant = [name for name in known if typed.casefold() in map(str.casefold, forms[name])]
    return meant[0] if len(meant) == 1 and typed not in known else typed


def to_resume(kind: str, typed: str) -> Pause:
    """Raises `Refused`, which says what is paused, with its keys."""
    spellings = _spellings(kind, typed)
    for name in spellings:
        if pause := Pause.objects.filter(pk=Target(kind, name).id).first():
            if kind == "key":
                pause.key = name  # in clear, so that it is cut from the logged reason
            return pause
    name, alike = spellings[-1], list(Pause.objects.filter(**{f"{kind}__isnull": False}))
    known = {pause.name for pause in alike}
    # A whole name stands for itself, and not for a longer or differently spelt one.
    is_whole = name in declared(get_current_app(), kind) or _is_stored(Target(kind, name))
    meant = [] if is_whole else _meant(kind, name, known)
    # A long key is listed with its middle cut out, and may be copied from there.
    if len(found := [pause for pause in alike if pause.name in (name, *meant)]) == 1:
        return found[0]
    paused = pauses.in_words(show_data=True)
    rest = f"Paused now: {paused}." if paused else "Nothing is paused."
    raise Refused(
        f"The {kind} {name!r} is not paused.{_ask(meant or _similar(name, known))} {rest}"
    )


def not_covered(target: Target) -> str:
    """What a person who pauses this would expect to stop, and does not."""
    tasks = load_tasks(get_current_app())
    if target.kind == "task" and target.name in tasks and not is_reliable(tasks[target.name]):
        return (
            f"The task {target.name} is a plain Celery task. The pause holds its schedules' "
            "fires, but other calls of it still run."
        )
    own = (task for name, task in tasks.items() if not name.startswith("celery."))
    if target.kind == "queue" and not all(map(is_reliable, own)):
        return "Calls of plain Celery tasks on this queue still run, unless a schedule makes them."
    return ""


def _spellings(kind: str, typed: str) -> list[str]:
    """Spaces around a key may be part of it."""
    if not (name := typed.strip()):
        raise Refused(f"The name of the {kind} is empty.")
    if kind != "key" and not is_usable(name, MAX_NAME):
        raise Refused(f"The name of a {kind} is up to {MAX_NAME} characters of plain text.")
    return [typed, name] if kind == "key" and typed != name else [name]


def _meant(kind: str, name: str, known: Collection[str]) -> list[str]:
    """Never another key: one that differs in case may be another customer's."""
    if kind == "key":
        return []
    folded = name.casefold()
    whole = [other for other in known if other.casefold() == folded]
    short = [other for other in known if kind == "task" and other.casefold().endswith(f".{folded}")]
    return sorted(whole or short)


def _similar(name: str, known: Collection[str]) -> list[str]:
    """By whole names, and by their last parts: "exprot" is like "shop.tasks.export"."""
    forms: dict[str, list[str]] = {}
    for other in sorted(known):
        folded = other.casefold()[-_COMPARED:]
        for form in {folded, folded.rpartition(".")[2], folded.rpartition(":")[2]}:
            forms.setdefault(form, []).append(other)
    close = difflib.get_close_matches(name.casefold()[-_COMPARED:], forms, _SUGGESTED, cutoff=0.75)
    return list(dict.fromkeys(other for form in close for other in forms[form]))[:_SUGGESTED]


def _ask(similar: Sequence[str]) -> str:
    return f" Did you mean {' or '.join(similar)}?" if similar else ""


def _is_stored(target: Target) -> bool:
    if Pause.objects.filter(pk=target.id).exists():
        return True
    if target.kind != "key":
        return Job.objects.filter(**{target.kind: target.name}).exists()
    its = digest(target.name)
    limits = [digest(kind, target.name) for kind in ("concurrency", "rate")]
    return (
        Key.objects.filter(digest=its).exists()
        or Limit.objects.filter(pk__in=limits).exists()
        or BreakerState.objects.filter(pk=its).exists()
    )


def _stored(kind: str) -> Iterator[str]:
    if kind != "key":
        yield from distinct(kind, _READ)
        return
    for rows in (
        Key.objects.exclude(kind=Kind.EVENT).order_by("-id").values_list("text", "digest"),
        Limit.objects.values_list("text", "digest"),
        BreakerState.objects.values_list("key", "id"),
    ):
        # One that is shortened or masked would match nothing if it were typed.
        yield from (text for text, its in rows[:_READ] if digest(text) == its)


def declared(app: App, kind: str) -> set[str]:
    """The names in the project's code and in its schedules."""
    tasks = load_tasks(app)
    if kind == "key":
        return {key for task in tasks.values() if is_reliable(task) for key in _fixed_keys(task)}
    names = [name.strip() for name in Schedule.objects.values_list(kind, flat=True).distinct()]
    if kind == "task":
        return {*names, *tasks} - {""}
    queues = [*app.amqp.queues, *(getattr(task, "queue", None) for task in tasks.values())]
    every = (getattr(queue, "name", queue) for queue in (*queues, *_routed(app.conf.task_routes)))
    return {name for name in (*names, *every) if name and isinstance(name, str)}


def _fixed_keys(task: Task) -> Iterator[str]:
    limits = task.limits if isinstance(task.limits, list | tuple) else [task.limits]
    for option in (*limits, task.breaker, task.debounce, task.ordering_key):
        if isinstance(key := getattr(option, "key", option), str) and "{" not in key:
            yield key


def _routed(routes: Any) -> Iterator[object]:
    """The queues of ``task_routes``, except for those that a function chooses."""
    for router in routes if isinstance(routes, list | tuple) else [routes]:
        pairs = router.items() if isinstance(router, Mapping) else router
        for _, route in pairs if isinstance(router, Mapping | list | tuple) else ():
            yield route.get("queue") if isinstance(route, Mapping) else route
