"""Seeded random walks over the ledger, in which stale workers keep trying to write."""

import random
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import pytest

from celery_reliable import operations, testing
from celery_reliable.enqueue.next_steps import running_attempt
from celery_reliable.ledger import (
    agenda,
    breakers,
    claims,
    due,
    follow_ups,
    lines,
    recovery,
    time_travel,
)
from celery_reliable.ledger.claims import AttemptResult, Claim, ClaimRequest
from celery_reliable.models import Job, Outcome, Phase
from celery_reliable.policy.text import Failure
from tests.project.shop import tasks

ENDED = ("succeeded", "gave_up", "cancelled")


class Walk:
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
        keyed = [claim for claim in self.claims[-4:] if claim.key]
        row = keyed and Job.objects.filter(pk=self.rng.choice(keyed).job_id).first()
        if row:
            claim = next(claim for claim in keyed if claim.job_id == row.pk)
            token = running_attempt.set(SimpleNamespace(claim=claim, passes_key=True))
            self.ids.append(tasks.keyed.delay("next", key=row.idempotency_key).id)
            running_attempt.reset(token)

    def deliver(self):
        """Any message may arrive at any time."""
        row = Job.objects.filter(pk=self.rng.choice(self.ids[-8:])).first()
        if row and row.held_key not in (None, row.scoped_key):
            return  # none is sent before the job has inherited its key
        self.count += 1
        ticket = row and ClaimRequest(row.pk, row.revision, f"t{self.count}", "w", 10)
        if row and row.state in ENDED and follow_ups.claim(ticket):
            follow_ups.continued(row.pk, ticket.token, hook_next=False)
        elif row and isinstance(claim := claims.claim(ticket), Claim):
            assert row.pk not in self.valid
            self.valid[row.pk] = claim
            self.claims.append(claim)

    def finish(self):
        if not self.claims:
            return
        claim = self.rng.choice(self.claims[-4:])
        before = Job.objects.filter(pk=claim.job_id).values().first()
        how = self.rng.choice(["succeed", "fail", "snooze", "crash", "hand back"])
        if how == "succeed" and claims.succeed(claim, None):
            self.successes[claim.job_id] += 1
        elif how == "crash":
            recovery.record_crash(claim.job_id, claim.token, Failure("died"))
        elif how == "snooze":
            claims.set_back(
                claim.job_id, claim.token, AttemptResult(Outcome.SNOOZED, Failure(""), 1)
            )
        elif how == "fail":
            wait = claim.rules.wait_after_failure(claim.attempts)
            setback = AttemptResult(
                Outcome.FAILED, Failure("boom"), wait, counts_against_breaker=True
            )
            claims.set_back(claim.job_id, claim.token, setback)
        else:
            recovery.hand_back(claim.job_id, claim.token)
        if self.valid.get(claim.job_id) is claim:
            del self.valid[claim.job_id]
        else:
            assert Job.objects.filter(pk=claim.job_id).values().first() == before

    def sweep(self):
        for job_id, token in list(recovery.expired().values_list("pk", "token")):
            assert recovery.recover_expired(job_id, token)
            assert not recovery.recover_expired(job_id, token)
            self.valid.pop(job_id, None)
        for job_id in (*agenda.expired_jobs(), *agenda.held_too_long()):
            due.end_overdue(job_id)
        for line in list(lines.unpassed()):
            lines.advance(line)
        for breaker in agenda.breakers_to_tend():
            breakers.tend(breaker)
        for line, arrivals in due.take().arrivals.items():
            lines.advance(line, arrivals)

    def wait(self):
        time_travel.let_pass(self.rng.choice((1, 1, 11)))

    def intervene(self):
        action = self.rng.choice(
            [operations.cancel, operations.retry, operations.run_now, operations.delete]
        )
        with suppress(operations.Refused):
            action(self.rng.choice(self.ids[-8:]))

    def check(self):
        rows = list(Job.objects.defer("message"))
        running = [row for row in rows if row.phase == Phase.RUNNING]
        assert {row.pk: row.token for row in running} == {
            pk: c.token for pk, c in self.valid.items()
        }
        assert all(
            count == 1 for count in Counter(row.line for row in running if row.line).values()
        )
        holders = [
            row for row in rows if row.key_digest and (row.state not in ENDED or row in running)
        ]
        assert len({row.held_key for row in holders} - {None}) == len(holders)
        keys = [row.held_key for row in running if row.key_digest]
        assert keys == [row.scoped_key for row in running if row.key_digest]
        for row in rows:
            assert (row.state == "succeeded") == self.successes[row.pk] <= 1
            assert (row.state in ENDED) == (row.finished_at is not None)
            assert 0 <= row.attempts <= row.rules.backoff.attempts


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
        for step in walk.rng.choices(list(steps), list(steps.values()), k=400):
            step()
            walk.check()
        time_travel.let_pass(60)
        walk.sweep()
    testing.drain(skip_waits=True)
    assert len(walk.claims) > 10
    assert not Job.objects.unsettled().exists()
