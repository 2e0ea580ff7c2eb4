"""`Limits` is the one gate of all the limits that a job has. `ledger.limits` does its work."""

from collections import Counter
from collections.abc import Sequence

from ...db.base import Statement
from ...db.clock import Now
from ...db.statements import execute, one_of, unindexed
from ...models import Job, Key, Kind, Lane, Limit, Place
from ...policy.quotas import Given, limits_of, load_terms
from ..limits import declared, lanes
from ..limits.locked import LockedLimits
from .base import Gate, Look, Mark, Verdict, Wait, Why, Words, turn_of

_THEIR_PLACES = "celery_reliable_place WHERE job IN ({numbers})"


class _Named(Gate):
    """Its keys name a job's limits, and say what kind each is."""

    def wait(self, job: Job, key: Key) -> Wait | None:
        return None

    @classmethod
    def why(cls, job: Job, key: Key, words: Words) -> Why | None:
        return None


class Concurrency(_Named):
    kind = Kind.CONCURRENCY
    is_exclusive = True


class Rate(_Named):
    kind = Kind.RATE
    counts_starts = True

    @classmethod
    def on_start(cls, lease: float) -> list[Statement]:
        unused = "job IN ({numbers}) AND " + unindexed("period > 0 AND started_by IS NULL")
        sql = f"UPDATE celery_reliable_place SET started_by = {{later}} WHERE {unused}"
        return [Statement(sql, [float(lease)])]

    @classmethod
    def after_attempt(cls, job: Job, verdict: Verdict) -> None:
        if verdict is not Verdict.WORKS:  # which may be in the body's own transaction
            Place.objects.filter(job=job.number, started_by__gt=Now()).update(started_by=Now())


class Limits(Gate):
    kind = Kind.LIMITS
    marks_each_end = is_shared = True

    @classmethod
    def maybe_closed_to_job(cls, kinds: int) -> str:
        # On its own row, which PostgreSQL reads again if the claim had to wait for its lock.
        return f"(NOT has_places AND (kinds & {cls.kind.value}) > 0)"

    def __init__(self, jobs: Sequence[Job], keys: Sequence[Key]) -> None:
        self.limits = limits = LockedLimits()
        self.placed: list[int] = []
        self.turns: dict[int, int | None] = {}
        self.joined: dict[str, tuple[lanes.Turn, Sequence[str], str]] = {}
        self.left: set[str] = set()
        wanting = {job.number: job for job in jobs if not job.has_places}
        if not wanting:
            return
        keys = [key for key in keys if key.job_id in wanting]
        limits.lock_or_add([key for key in keys if key.kind in _KINDS])
        terms = {key.job_id: load_terms(key.terms) for key in keys if key.kind == self.kind}
        deployed = declared.read({term.source for its in terms.values() for term in its})
        newest: dict[tuple[str, str], Given] = {}
        for number in sorted(terms):
            for limit, source, quotas in terms[number]:
                own = Given(wanting[number].enqueued_at.timestamp(), quotas)
                offers = (own, newest.get((limit, source)), deployed.get(source))
                newest[limit, source] = max(filter(None, offers), key=lambda each: each.at)
        for (limit, source), given in newest.items():
            limits.give(limit, source, given)
        limits.take_back_excess()
        demand = Counter(limit for its in terms.values() for limit in limits_of(its))
        limits.count(
            {limits[id]: count for id, count in demand.items() if not limits[id].has_queue}
        )

    def _closed(self, key: Key) -> str | None:
        """The limit that is full, or at which others are waiting already."""
        own = map(self.limits.__getitem__, limits_of(load_terms(key.terms)))
        return next((limit.id for limit in own if limit.has_queue or not limit.room), None)

    def wait(self, job: Job, key: Key) -> Wait | None:
        # Its limits' locks keep a release from missing it, so it needs no mark.
        return None if job.has_places or not self._closed(key) else Wait(needs_look=False)

    def decided(self, job: Job, key: Key, *, admitted: bool, held_here: bool) -> None:
        ids = limits_of(load_terms(key.terms))
        if held_here and key.position is None:
            turn = self.turns[key.pk] = turn_of(job)
            self.joined.setdefault(key.gate, ((turn, job.number), ids, self._closed(key) or ""))
        elif admitted and not job.has_places:
            self.limits.take(job.number, ids)
            self.placed.append(job.number)
            job.has_places = True
        elif not admitted and job.has_places:
            self.stand_aside(job)
            self.left.add(key.gate)
        if not held_here and key.position is not None:
            self.turns[key.pk] = None

    def save(self) -> None:
        if self.placed:
            sql, numbers = one_of("number", self.placed)
            execute(f"UPDATE celery_reliable_job SET has_places = TRUE WHERE {sql}", numbers)
        self.set_positions(self.turns)
        lanes.join(self.joined, self.limits)
        self.limits.save()
        for lane in self.left:  # or all that a pause or a breaker stops would leave one by one
            lanes.ask_again(lane)

    @classmethod
    def on_start(cls, lease: float) -> list[Statement]:
        # As for an ordering key.
        sql, params = cls.update("look_at = NULL")
        return [Statement(f"{sql} AND {unindexed('look_at IS NOT NULL')}", params)]

    @classmethod
    def on_end(cls, key_ttl: float | None) -> list[Statement]:
        # A success must not touch its rates' places, which change while an `AtomicTask` runs.
        unused = unindexed("started_by IS NULL") if key_ttl is None else "period = 0"
        return [
            Statement(f"DELETE FROM {_THEIR_PLACES} AND {unused}"),
            cls.update("position = NULL, look_at = {now}"),
        ]

    @classmethod
    def stand_aside(cls, job: Job) -> None:
        if job.has_places:
            job.has_places = False
            Job.objects.filter(number=job.number).update(has_places=False)
            Place.objects.filter(job=job.number).exclude(started_by__lte=Now()).delete()
        Key.objects.filter(job=job.number, kind=cls.kind).update(position=None, look_at=Now())

    @classmethod
    def rejoin(cls, numbers: Sequence[int]) -> bool:
        Job.objects.filter(number__in=numbers).update(has_places=False)
        return True

    @classmethod
    def look_at_all(cls, marks: Sequence[Mark]) -> dict[str, Look]:
        ids = {term.limit for each in marks for term in load_terms(each.terms)}
        return {marks[0].gate: Look(woken=lanes.release(ids))}

    @classmethod
    def why(cls, job: Job, key: Key, words: Words) -> Why | None:
        lane = Lane.objects.filter(id=key.gate).first() if key.position is not None else None
        if lane is None or (limit := Limit.objects.filter(id=lane.waits_at).first()) is None:
            return None
        kind = "rate" if limit.quotas[0].period else "concurrency"
        named = f"the {kind} limit {limit.text}" if words.show_data else f"a {kind} limit"
        return Why(f"Held by {named}, which allows {' and '.join(map(str, limit.quotas))}.")


_KINDS = (Kind.CONCURRENCY, Kind.RATE)
