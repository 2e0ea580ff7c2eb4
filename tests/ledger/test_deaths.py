"""What a job is charged when its whole worker goes silent."""

import itertools

import pytest

from celery_reliable import operations, testing
from celery_reliable.ledger import claims, openings, recovery, time_travel
from celery_reliable.ledger.claims import Claim, ClaimRequest
from celery_reliable.maintenance import duties
from celery_reliable.models import Job, Opening, Phase
from celery_reliable.reports.jobs import explain
from tests.project.shop import tasks
from tests.site import job, outcomes

pytestmark = [pytest.mark.databases, pytest.mark.usefixtures("db", "no_broker")]
tokens = map("t{}".format, itertools.count())


@pytest.fixture
def no_broker(db):
    with testing.no_broker():
        yield


def request(result, **more):
    row = job(result)
    return ClaimRequest(row.id, row.revision, next(tokens), "w", 10, row.kinds, **more)


def claim(result, **more):
    return claims.claim([request(result)], **more)[0]


def claim_ahead(result):
    return next(iter(claims.claim_if_open([request(result, ahead=True)]).values()), None)


def worker_dies(sweep=None):
    time_travel.let_pass(11)
    duties.RECOVER_JOBS.step(sweep or duties.Sweep())


def counts(result):
    return Job.objects.values_list("state", "attempts", "crashes").get(id=result.id)


def test_a_claim_made_ahead_is_charged_from_the_second_run_or_once_it_is_seen_running():
    unseen, seen = tasks.work.delay("a"), tasks.work.delay("b")
    claim_ahead(unseen)
    recovery.renew([claim_ahead(seen)._replace(lease=0)], [])
    worker_dies()
    assert (counts(unseen), counts(seen)) == (("pending", 0, 0), ("pending", 1, 1))
    assert claim_ahead(unseen) is None
    claim(unseen), worker_dies()
    assert (counts(unseen), outcomes(unseen)) == (("pending", 1, 1), ["handed_back", "crashed"])


def test_a_claim_that_is_given_back_leaves_no_trace_and_is_not_made_ahead_again():
    kept, cancelled = tasks.ordered.delay("a", key=1), tasks.keyed.delay("b", key=1)
    made = [claim_ahead(kept), claim_ahead(cancelled)]
    operations.cancel(cancelled.id)
    for each in made:
        recovery.give_back(each.job_id, each.token)
    assert (counts(kept), outcomes(kept), claim_ahead(kept)) == (("pending", 0, 0), [], None)
    assert (job(cancelled).phase, job(cancelled).attempts) == (Phase.CANCELLED, 0)
    assert not tasks.keyed.delay("c", key=1).duplicate


def test_jobs_that_have_died_twice_run_apart():
    result = tasks.work.delay("a")
    for _ in range(2):
        assert isinstance(claim(result, may_run_apart=lambda: False), Claim)
        worker_dies(), time_travel.let_pass(1)
    assert claim(result, may_run_apart=lambda: False).phase == Phase.WAITING
    assert claim(result, may_run_apart=lambda: True).attempts == 3
    worker_dies()
    assert counts(result) == ("gave_up", 3, 3)


@pytest.mark.parametrize("count", [1, 2])
def test_a_job_that_only_ever_died_in_company_gets_its_run_apart(count):
    results = [tasks.patient.delay(f"n{n}") for n in range(count)]  # two attempts each
    for _ in range(2):
        list(map(claim, results)), worker_dies()
    assert {counts(each)[0] for each in results} == {"pending" if count > 1 else "gave_up"}
    list(map(claim, results)), worker_dies()
    assert {counts(each)[0] for each in results} == {"gave_up"}


def test_a_neighbour_on_its_last_attempt_runs_apart_and_an_only_attempt_gives_up():
    last, only = tasks.work.delay("a"), tasks.once.delay("b")
    Job.objects.filter(id=last.id).update(attempts=2)
    claim(last), claim(only), worker_dies()
    assert (counts(last)[0], counts(only)[0]) == ("pending", "gave_up")
    waiting = claim(last, may_run_apart=lambda: False)
    assert "no other such job" in explain(waiting, waiting.now, show_data=False).text


@pytest.mark.databases("postgresql", "mariadb")
def test_an_ordered_job_is_charged_only_for_silences_that_its_worker_does_not_explain():
    result = tasks.ordered.delay("a", key=1)
    claim(result), worker_dies()
    assert counts(result) == ("pending", 0, 0)
    second = claim(result)
    worker_dies()
    assert counts(result) == ("pending", 1, 1)
    for _ in range(2):
        recovery.forgive(second, "w", "it was cut off")
        assert (counts(result), job(result).deaths) == (("pending", 0, 0), 1)
    assert outcomes(result) == ["crashed", "handed_back"]
    only = tasks.ordered_once.delay("b", key=2)
    claim(only), worker_dies()
    assert counts(only) == ("gave_up", 1, 1)


def test_a_sweeper_never_recovers_what_its_own_worker_holds():
    own, other = tasks.work.delay("a"), tasks.work.delay("b")
    held, gone, sweep = claim(own), claim(other), duties.Sweep()
    sweep.own_tokens = lambda: {held.token}
    worker_dies(sweep)
    assert (counts(own)[0], counts(other)[0]) == ("running", "pending")
    assert recovery.lost([held, gone]) == [gone]


def test_only_openings_that_never_end_add_up():
    for _ in range(3):
        assert openings.begin("a")
        openings.end("a")
    assert not Opening.objects.exists()
    assert [openings.begin("a") for _ in range(3)] == [True, True, False]
