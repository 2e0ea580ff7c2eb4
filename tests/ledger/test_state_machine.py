"""Seeded random walks over the ledger, in which stale workers keep trying to write."""

import random
import time
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import product
from types import SimpleNamespace

import pytest
from django.db import DatabaseError, connection, transaction

from celery_reliable import operations, testing
from celery_reliable.broker.message import Message
from celery_reliable.enqueue.next_steps import running_attempt
from celery_reliable.follow_ups.results import dump_result
from celery_reliable.ledger import attempts, claims, follow_ups, recovery, states, time_travel
from celery_reliable.ledger.attempts import AttemptResult, Success
from celery_reliable.ledger.claims import Claim, ClaimRequest
from celery_reliable.ledger.limits import starts
from celery_reliable.ledger.pauses import SentSearch
from celery_reliable.maintenance import duties
from celery_reliable.models import (
    FollowUp,
    Job,
    Key,
    Kind,
    Lane,
    Limit,
    Outcome,
    Pause,
    Phase,
    Place,
    State,
)
from celery_reliable.models.key import NO_JOB
from celery_reliable.policy.deaths import APART_AFTER
from celery_reliable.policy.text import Failure
from tests.project.shop import flow, tasks
from tests.site import job

ENDED = ("succeeded", "gave_up", "cancelled")


class Walk(duties.Sweep):
    tasks = (tasks.work, tasks.keyed, tasks.ordered_once, tasks.guarded_line)

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.ids, self.claims = [], []
        #: The model: the one claim of each job that may still write.
        self.valid = {}
        self.successes = Counter()
        self.count = 0

    def enqueue(self):
        task = self.rng.choice(self.tasks)
        options = self.rng.choice([{}, {}, {"countdown": 5}, {"expires": 30}])
        call = {"key": self.rng.randrange(2), "host": "h"}
        self.ids.append(task.apply_async((f"n{len(self.ids)}",), call, **options).id)

    def enqueue_own_key(self):
        """From a body, which may have lost its claim."""
        keyed = [claim for claim in self.claims[-4:] if claim.holds_key]
        claim = keyed and self.rng.choice(keyed)
        if row := claim and Job.objects.filter(number=claim.number).first():
            token = running_attempt.set(SimpleNamespace(claim=claim))
            self.ids.append(tasks.keyed.delay("next", key=row.idempotency_key).id)
            running_attempt.reset(token)

    def deliver(self):
        """Any messages may arrive at any time, also twice in one batch."""
        requests = []
        for job_id in self.rng.choices(self.ids[-8:], k=self.rng.choice((1, 1, 3))):
            for row in Job.objects.filter(id=job_id):
                self.count += 1
                kinds = self.rng.choice((row.kinds, row.kinds, 0))
                ahead = self.rng.random() < 0.3 and row.rules.backoff.attempts > 1
                token = f"t{self.count}"
                request = ClaimRequest(row.id, row.revision, token, "w", 10, kinds, ahead)
                if row.state not in ENDED:
                    requests.append(request)
                elif follow_ups.claim(request):
                    follow_ups.finish(row.number, request.token, None, None)
        early = claims.claim_if_open([each for each in requests if each.ahead]).values()
        assert all(claim.attempts == 1 and not claim.deaths for claim in early)
        for claim in (*early, *claims.claim([each for each in requests if not each.ahead])):
            if isinstance(claim, Claim):
                assert claim.job_id not in self.valid
                self.valid[claim.job_id] = claim
                self.claims.append(claim)
                self.started(claim)

    def started(self, claim):
        pass

    def finish(self):
        how = self.rng.choice(["succeed", "fail", "snooze", "crash", "hand back", "give back"])
        recent = (
            list(
                {claim.number: claim for claim in self.rng.choices(self.claims[-4:], k=2)}.values()
            )
            if self.claims
            else []
        )
        chosen = recent[: 2 if how == "succeed" else 1]
        stale = [claim.number for claim in chosen if self.valid.get(claim.job_id) is not claim]
        before = self.rows(stale)
        if how == "succeed":
            results = [Success(each, dump_result(each.token, "json")) for each in chosen]
            self.successes.update(attempts.succeed(results))
        for claim in chosen:
            self.end_otherwise(claim, how)
            if claim.number not in stale:
                del self.valid[claim.job_id]
        assert self.rows(stale) == before

    def end_otherwise(self, claim, how):
        if how == "crash":
            recovery.record_crash(claim.job_id, claim.token, Failure("died"))
        elif how == "give back":
            recovery.give_back(claim.job_id, claim.token)
        elif how == "snooze":
            result = AttemptResult(Outcome.SNOOZED, Failure(""), 1)
            attempts.record(claim.job_id, claim.token, result)
        elif how == "fail":
            wait = claim.rules.wait_after_failure(claim.attempts)
            result = AttemptResult(Outcome.FAILED, Failure("no"), wait, counts_against_breaker=True)
            attempts.record(claim.job_id, claim.token, result)
        else:  # also after a success that was refused, as an attempt does
            recovery.hand_back(claim.job_id, claim.token, "stopped")

    def rows(self, numbers):
        keys = Key.objects.filter(job__in=numbers).order_by("id").values()
        return [*Job.objects.filter(number__in=numbers).order_by("number").values(), *keys]

    def sweep(self):
        duties.do_due(self, duties.read_due_work())

    def recovered(self, row):
        self.valid.pop(row.id, None)

    def wait(self):
        time_travel.let_pass(self.rng.choice((1, 1, 11)))

    def intervene(self):
        action = self.rng.choice(
            [operations.cancel, operations.retry, operations.run_now, operations.delete]
        )
        some = Job.objects.filter(id__in=self.rng.choices(self.ids[-8:], k=self.rng.choice((1, 4))))
        operations.for_each(action, some.filter(phase__in=operations.APPLIES_TO[action]))

    def check(self):
        rows = {row.number: row for row in Job.objects.defer("message")}
        running = {row.id: row.token for row in rows.values() if row.phase in states.CLAIMED}
        assert running == {job_id: claim.token for job_id, claim in self.valid.items()}
        kinds = Counter()
        for key in Key.objects.exclude(job=NO_JOB):
            row = rows[key.job_id]
            kinds[row.number] |= key.kind
            if key.kind == Kind.ORDERING:
                assert (key.position is None) == (row.phase >= Phase.SUCCEEDED)
            if key.kind == Kind.IDEMPOTENCY and row.phase != Phase.SUCCEEDED:
                assert (key.held is None) == (row.phase > Phase.SUCCEEDED)
            if row.id in running and key.kind in (Kind.ORDERING, Kind.IDEMPOTENCY):
                assert key.held == key.gate  # which is unique
        for row in rows.values():
            assert row.kinds == kinds[row.number]
            assert (row.state == "succeeded") == self.successes[row.number] <= 1
            run_apart = row.deaths >= APART_AFTER and row.rules.backoff.attempts > 1
            assert 0 <= row.attempts <= row.rules.backoff.attempts + run_apart
            if row.state == "succeeded" and not row.rules.watched:  # with its own claim's result
                assert bytes(row.stored_result) == dump_result(row.token, "json")

    def go(self, length, **more):
        steps = {"enqueue": 2, "deliver": 7, "finish": 4, "sweep": 2, "wait": 1, "intervene": 1}
        steps |= more
        with testing.no_broker():
            self.enqueue()
            for step in self.rng.choices(list(steps), list(steps.values()), k=length):
                getattr(self, step)()
                self.check()
            for pause in Pause.objects.all():
                operations.resume(**{pause.kind: pause.name})
            time_travel.let_pass(60)
            self.sweep()
        testing.drain(skip_waits=True)
        assert len(self.claims) > 10
        assert not Job.objects.unsettled().exists()


class FlowWalk(Walk):
    """With limits, debounces and pauses, checked against a model that only the claims feed."""

    tasks = (
        flow.single,
        flow.forwards,
        flow.single_line,
        flow.paced,
        flow.bounded,
        flow.debounced_single,
    )
    PAUSES = (("task", "shop.forwards"), ("task", "shop.bounded"), ("key", "one:1"))

    def __init__(self, seed):
        super().__init__(seed)
        self.skipped, self.paused = 0, set()
        self.starts, self.last_call, self.in_use = defaultdict(list), {}, {}

    def enqueue(self):
        task, key, host = self.rng.choice(self.tasks), self.rng.randrange(2), self.rng.randrange(2)
        options = self.rng.choice([{}, {}, {}, {"countdown": 5}, {"expires": 30}])
        name = f"n{len(self.ids)}"
        result = task.apply_async((name,), {"key": key, "host": host}, **options)
        assert result.duplicate == (result.id in self.last_call)
        assert result.id not in self.valid
        self.ids.append(result.id)
        self.last_call[result.id] = name

    def deliver(self):
        sent = Job.objects.filter(phase=Phase.SENT).order_by("number").values_list("id", flat=True)
        self.ids += sent[:2]
        super().deliver()

    def started(self, claim):
        row = Job.objects.get(number=claim.number)
        (name,), call, _ = Message.load(row.message).payload(["json"])
        assert name == self.last_call[row.id]
        assert ("task", row.task) not in self.paused
        if claim.kinds & Kind.ORIGINAL:  # it has been superseded, and runs no body
            return
        one, of_host = f"one:{call['key']}", f"one:{call['host']}"
        debounce = (row.task, call["key"])
        self.in_use[claim.token] = keys = {
            "shop.forwards": {one, of_host},
            "shop.bounded": {debounce},
            "shop.debounced_single": {debounce, of_host},
            "shop.paced": set(),
        }.get(row.task, {one})
        assert self.paused.isdisjoint(("key", key) for key in keys)
        others = [each.token for each in self.valid.values() if each is not claim]
        assert all(keys.isdisjoint(self.in_use.get(token, ())) for token in others)
        if row.task == "shop.paced":
            times, now = self.starts[call["host"]], time.time() + self.skipped
            if self.rng.random() < 0.7:
                starts.record([starts.Start(claim.number, claim.token, 0)])
            times.append((now, claim.token))
            recent = [at for at, _ in times if at > now - 60]
            assert len(recent) <= 4 and sum(at > now - 10 for at in recent) <= 2

    def end_otherwise(self, claim, how):
        for times in (
            self.starts.values() if how == "give back" and claim.job_id in self.valid else ()
        ):
            times[:] = [each for each in times if each[1] != claim.token]
        super().end_otherwise(claim, how)

    def wait(self):
        time_travel.let_pass(seconds := self.rng.choice((1, 1, 11)))
        self.skipped += seconds

    def pause(self):
        kind, name = target = self.rng.choice([*self.PAUSES, *sorted(self.paused) * 2])
        (operations.resume if target in self.paused else operations.pause)(**{kind: name})
        self.paused ^= {target}
        list(SentSearch().hold()) if self.rng.random() < 0.5 else None

    def check(self):
        super().check()
        placed = Job.objects.filter(has_places=True, phase__lt=Phase.SUCCEEDED)
        unused = set(Place.objects.filter(started_by=None).values_list("job", flat=True))
        assert unused <= set(placed.values_list("number", flat=True))
        assert not placed.filter(phase__in=(Phase.HELD, Phase.POSTPONED)).exists()
        waiting = Key.objects.filter(kind=Kind.LIMITS, position__isnull=False)
        lanes = dict(Lane.objects.values_list("id", "waits_at"))
        assert set(waiting.values_list("gate", flat=True)) <= lanes.keys()
        assert set(lanes.values()) <= {each.pk for each in Limit.objects.filter(has_queue=True)}


@pytest.mark.in_turn("seed", range(3))
def test_invariants_hold_and_every_job_ends(db, seed):
    Walk(seed).go(350, enqueue_own_key=1)


@pytest.mark.in_turn("seed", range(3))
def test_limits_debounces_and_pauses_hold_and_strand_nothing(db, seed):
    FlowWalk(seed).go(220, enqueue=4, deliver=5, sweep=3, pause=1)
    assert not (Place.objects.filter(started_by=None) or Key.objects.exclude(position=None))


@pytest.mark.databases
def test_a_job_moves_only_as_the_table_allows(db):
    row = job(tasks.echo.delay())
    with pytest.raises(states.WrongPhase):
        states.move(states.Event.RETRY, row)
    for columns in (
        {"state": "what"},
        {"phase": Phase.SUCCEEDED},
        {"phase": Phase.SUCCEEDED, "state": "succeeded"},
        {"phase": Phase.RUNNING, "state": "running"},
        {"wake_at": None},
        {"attempts": -1},
        {"crashes": -1},
        {"sends": -1},
    ):
        with pytest.raises(Exception, match=r"(?i)constraint"), transaction.atomic():
            Job.objects.update(**columns)


@pytest.mark.databases
def test_the_database_takes_only_the_state_and_the_end_that_fit_a_phase(db):
    row = job(tasks.echo.delay())
    Job.objects.update(token="t", started_at=row.enqueued_at)
    taken = set()
    for phase, state, ended in product(range(12), [*State.values, ""], (False, True)):
        with suppress(DatabaseError), transaction.atomic():
            Job.objects.update(phase=phase, state=state, finished_at=row.due_at if ended else None)
            taken.add((phase, state, ended))
    assert taken == {(p, p.state, p.state not in ("pending", "running")) for p in Phase}


@pytest.mark.databases
def test_django_can_read_the_tables_back(db):
    with connection.cursor() as cursor:
        columns = connection.introspection.get_table_description(cursor, Job._meta.db_table)
        connection.introspection.get_constraints(cursor, FollowUp._meta.db_table)
    assert len(columns) == len(Job._meta.concrete_fields)
