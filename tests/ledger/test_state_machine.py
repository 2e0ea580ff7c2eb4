"""Seeded random walks over the ledger, in which stale workers keep trying to write."""

import random
from collections import Counter
from contextlib import suppress
from itertools import product
from types import SimpleNamespace

import pytest
from django.db import DatabaseError, connection, transaction

from celery_reliable import operations, testing
from celery_reliable.enqueue.next_steps import running_attempt
from celery_reliable.ledger import attempts, claims, follow_ups, recovery, states, time_travel
from celery_reliable.ledger.attempts import AttemptResult, Success
from celery_reliable.ledger.claims import Claim, ClaimRequest
from celery_reliable.maintenance import duties
from celery_reliable.models import FollowUp, Job, Key, Kind, Outcome, Phase, State
from celery_reliable.policy.deaths import APART_AFTER
from celery_reliable.policy.text import Failure
from tests.project.shop import tasks
from tests.site import job

ENDED = ("succeeded", "gave_up", "cancelled")


class Walk(duties.Sweep):
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.ids, self.claims = [], []
        #: The model: the one claim of each job that may still write.
        self.valid = {}
        self.successes = Counter()
        self.count = 0

    def enqueue(self):
        task = self.rng.choice([tasks.work, tasks.keyed, tasks.ordered_once, tasks.guarded_line])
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
            self.successes.update(attempts.succeed([Success(c, c.token.encode()) for c in chosen]))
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
        with suppress(operations.Refused):
            action(self.rng.choice(self.ids[-8:]))

    def check(self):
        rows = {row.number: row for row in Job.objects.defer("message")}
        running = {row.id: row.token for row in rows.values() if row.phase in states.CLAIMED}
        assert running == {job_id: claim.token for job_id, claim in self.valid.items()}
        kinds = Counter()
        for key in Key.objects.all():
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
            if row.state == "succeeded":  # with the result of its own claim
                assert bytes(row.result).decode() == row.token


@pytest.mark.in_turn("seed", range(6))
def test_invariants_hold_and_every_job_ends(db, seed):
    walk = Walk(seed)
    steps = {
        walk.enqueue: 2,
        walk.enqueue_own_key: 1,
        walk.deliver: 7,
        walk.finish: 4,
        walk.sweep: 2,
        walk.wait: 1,
        walk.intervene: 1,
    }
    with testing.no_broker():
        walk.enqueue()
        for step in walk.rng.choices(list(steps), list(steps.values()), k=350):
            step()
            walk.check()
        time_travel.let_pass(60)
        walk.sweep()
    testing.drain(skip_waits=True)
    assert len(walk.claims) > 10
    assert not Job.objects.unsettled().exists()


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
