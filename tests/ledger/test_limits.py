"""Concurrency and rate limits, on the ledger itself."""

from datetime import timedelta

import pytest
import time_machine
from django.db import connection
from django.test.utils import CaptureQueriesContext

from celery_reliable import Rate, operations, testing
from celery_reliable.db.clock import database_now
from celery_reliable.ledger import attempts, dispatch, recovery, retention, time_travel
from celery_reliable.ledger.attempts import Success
from celery_reliable.ledger.limits import declared, starts
from celery_reliable.maintenance import duties
from celery_reliable.models import Job, Key, Lane, Limit, Phase, Place, Reason
from celery_reliable.policy.limits import parse_concurrency, parse_rate
from celery_reliable.reports.jobs import explain
from tests.project.shop import flow
from tests.project.shop.tasks import scripted
from tests.site import job, locked_elsewhere

from .helpers import claim, finish, order, sent, sweep

pytestmark = [pytest.mark.databases, pytest.mark.usefixtures("db")]

weekly = scripted("weekly", limits=[flow.ONE, Rate("{host}", "1/7d")])
daily = scripted("daily", limits=[flow.ONE, Rate("{host}", "1000000/d")])
large = scripted("large", limits=[Rate("large", "1001/h")])
lambdas = scripted(
    "lambdas",
    limits=[Rate(lambda key, **_: key, "2/h"), Rate(lambda host, **_: host, "10/s")],
)


def many(task, count, prefix="n", **keys):
    return task.delay_many({"name": f"{prefix}{n}", **keys} for n in range(count))


def deploy(task, *quotas):
    declared.declare(dict.fromkeys(task.reliable.limits.fixed(), quotas))


def test_only_jobs_with_a_place_are_sent_and_each_end_passes_one_on_in_order():
    results = many(flow.capped, 8, key=1)
    other = flow.capped.delay("other", key=2)
    assert sent() == [*results[:3], other]
    assert claim(results[5]) is None
    why = explain(job(results[5]), database_now(), show_data=True).text
    assert why == "Held by the concurrency limit tenant:1, which allows 3 at once."
    assert "tenant" not in explain(job(results[5]), database_now(), show_data=False).text
    with pytest.raises(operations.Refused, match="limit"):
        operations.run_now(results[5].id)
    finish(results[1])
    assert sent() == [results[0], *results[2:4], other]
    testing.drain()
    assert [name for name in order() if name != "other"] == [f"n{n}" for n in (0, *range(2, 8))]
    assert not (Place.objects.exists() or Lane.objects.exists())


@pytest.mark.in_turn("how", ["cancel", "postpone", "give back", "expire"])
def test_a_place_that_is_not_used_passes_on(how):
    first = flow.single.apply_async(["first"], {"key": 1}, expires=3600)
    second = flow.single.delay("second", key=1)
    if how == "cancel":
        operations.cancel(first.id)
    elif how == "postpone":
        dispatch.postpone(first.id, Reason.UNKNOWN_TASK, "nobody knows it")
    elif how == "expire":
        time_travel.let_pass(3601)
    else:
        recovery.give_back(first.id, claim(first).token), operations.cancel(first.id)
    sweep()
    assert sent() == [second]
    assert claim(first) in (None, job(first))


def test_a_rate_counts_a_message_until_a_period_after_its_start():
    results = many(flow.hourly, 5, host="v")
    time_travel.let_pass(5 * 3600), sweep()
    assert sent() == results[:2]
    testing.drain()
    time_travel.let_pass(3590)
    testing.drain()
    assert order() == ["n0", "n1"]
    time_travel.let_pass(11)
    testing.drain()
    assert order() == ["n0", "n1", "n2", "n3"]
    testing.drain(skip_waits=True)
    assert len(order()) == 5


def test_a_start_that_nobody_tells_of_counts_from_the_end_of_its_lease():
    first, second, third = many(flow.hourly, 3, host="v")
    finish(first), finish(second)
    time_travel.let_pass(3605), sweep()
    assert sent() == []
    time_travel.let_pass(6), sweep()
    assert sent() == [third]


def test_a_start_that_is_told_again_counts_from_then():
    running = claim(flow.hourly.delay("a", host="v"))
    with time_machine.travel(database_now(), tick=False):
        for ages in ([0.4], [0.3, 0.1]):
            starts.record([starts.Start(running.number, running.token, age) for age in ages])
        assert 0.09 < (database_now() - Place.objects.get().started_by).total_seconds() < 0.11


def test_retries_count_and_a_claim_that_is_given_back_does_not():
    result = flow.hourly.delay("a", "fail fail ok", host="v")
    recovery.give_back(result.id, claim(result).token)
    for _ in range(3):
        testing.drain(), time_travel.let_pass(1)
    assert (order(), job(result).phase) == (["a", "a"], Phase.HELD)


def test_every_rate_of_a_key_holds_whichever_task_declares_it():
    flow.hourly.delay("hourly", host="v")
    many(flow.rated, 5, host="v")
    testing.drain(), time_travel.let_pass(60), testing.drain()
    assert order() == ["hourly", "n0"]


def test_jobs_that_wait_for_their_tenant_are_in_nobodys_way_at_their_vendor():
    busy = many(flow.export, 300, key="busy", host="v")
    others = [flow.export.delay(f"t{n}", key=n, host="v") for n in range(9)]
    assert sent() == [*busy[:3], *others[:7]]
    [finish(each, tell=True) for each in others[:7]]
    time_travel.let_pass(1.1)
    with CaptureQueriesContext(connection) as queries:
        sweep()
    assert (sent(), len(queries) < 60) == ([*busy[:3], *others[7:]], True)


def test_jobs_of_one_key_start_in_their_order_whatever_their_other_limits():
    holder = flow.single.delay("holder", key="shared")
    for n in range(30):
        (flow.forwards, flow.backwards)[n % 2].delay(f"n{n}", key="shared", host=n % 13)
    finish(holder)
    testing.drain()
    assert order() == [f"n{n}" for n in range(30)]


def test_a_job_that_waits_for_one_limit_has_no_place_in_another():
    blocker = flow.single.delay("blocker", key="b")
    both = flow.forwards.delay("both", key="a", host="b")
    free = flow.single.delay("free", key="a")
    assert sent() == [blocker, free]
    finish(blocker)
    assert sent() == [free]
    later = flow.single.delay("later", key="b")
    assert sent() == [free, later]
    finish(free), finish(later)
    assert sent() == [both]


def test_jobs_that_a_breaker_stops_leave_the_queue_of_their_limit_together():
    flow.single_guarded.delay("opener", "fail", key=1, host="down")
    many(flow.single_guarded, 200, key=1, host="down")
    flow.single.delay("behind", key=1)
    testing.drain(limit=15)
    assert order() == ["opener", "behind"]
    operations.reset_breaker("down")
    sweep()
    assert len(sent()) == 1


def test_a_key_follows_the_newest_value_that_a_call_has_given_it():
    old = many(flow.tiered, 6, key=1, host=2)
    late = flow.tiered.apply_async(["late"], {"key": 1, "host": 1}, countdown=5)
    flow.tiered.delay("raises", key=1, host=4), sweep()
    assert sent() == old[:4]
    time_travel.let_pass(6), sweep()
    assert (sent(), job(late).phase) == (old[:4], Phase.HELD)
    running = claim(old[2])
    flow.tiered.delay("lowers", key=1, host=2), sweep()
    assert sent() == old[:1]
    attempts.succeed([Success(running)]), sweep()
    assert sent() == old[:2]
    assert job(flow.tiered.delay("unlimited", key=1, host=None)).phase == Phase.SENT


def test_waiting_jobs_follow_a_deploy_with_no_further_call():
    results = many(flow.deployed, 8)
    later = flow.deployed.apply_async(["later"], countdown=60)
    deploy(flow.deployed, parse_concurrency(5)), sweep()
    assert sent() == results[:5]
    deploy(flow.deployed, parse_concurrency(1)), sweep()
    assert sent() == results[:1]
    # A key that has been purged, or never used, follows it too.
    Place.objects.all().delete(), Lane.objects.all().delete(), Limit.objects.all().delete()
    Job.objects.exclude(id=later.id).delete()
    time_travel.let_pass(61), sweep()
    assert Limit.objects.get().quotas == (parse_concurrency(1),)


def test_a_deploy_may_change_the_period_of_a_rate():
    many(flow.deployed_rate, 8)
    testing.drain()
    deploy(flow.deployed_rate, parse_rate("5/m"))
    testing.drain()
    assert len(order()) == 5
    time_travel.let_pass(61), testing.drain()
    assert len(order()) == 8


def test_a_retry_with_new_arguments_moves_to_their_limits():
    blocker = flow.single.delay("blocker", key="b")
    running = claim(blocker)
    moving = flow.moving_tenant.delay("a", "b")
    flow.single.delay("behind", key="a")
    testing.drain()
    assert (order(), job(moving).limit_keys) == (["at a", "behind"], ["one:b"])
    attempts.succeed([Success(running)])
    testing.drain()
    assert order()[2:] == ["at b"]


@pytest.mark.databases("postgresql", "mariadb")
def test_a_job_that_is_locked_is_passed_over_and_gets_a_place_later():
    first, second, third = many(flow.single, 3, key=1)
    with locked_elsewhere(second):
        finish(first), finish(third)
    assert sent() == []
    testing.drain(skip_waits=True)
    assert order() == ["n1"]


def test_idle_keys_and_old_starts_are_purged():
    def purge():
        sum(retention.purge_the_rest())
        return Place.objects.count(), sorted(Limit.objects.values_list("text", flat=True))

    flow.hourly.delay("a", host="v"), flow.moving_tenant.delay("x", "y")
    flow.single.delay("backs off", "fail", key=7)
    testing.drain()
    Job.objects.filter(state="pending").update(wake_at=database_now() + timedelta(days=9))
    assert purge() == (1, ["one:7", "one:x", "one:y", "vendor:v"])
    time_travel.let_pass(3601)
    assert purge()[0] == 0
    time_travel.let_pass(86400)
    assert purge() == (0, ["one:7"])
    assert Key.objects.count() == Key.objects.filter(job__in=Job.objects.all()).count()


def test_jobs_that_wait_for_a_concurrency_limit_cost_the_sweeper_nothing():
    many(flow.capped, 10, key=1), sweep()
    assert duties.read_due_work().seconds_to_next() is None


def test_lanes_whose_jobs_and_other_limits_are_gone_are_in_nobodys_way():
    finish(weekly.delay("first", key="x", host="v"), tell=True)
    for n in range(12):
        operations.cancel(weekly.delay("cancelled", key=n, host="v").id)
    sweep(), time_travel.let_pass(2 * 86400), list(retention.purge_the_rest())
    last = weekly.delay("last", key="y", host="v")
    time_travel.let_pass(6 * 86400), sweep()
    assert (sent(), Lane.objects.count(), duties.read_due_work().times) == ([last], 0, {})


def test_a_rate_goes_on_during_long_bodies_whose_starts_were_not_told():
    first, second, third = many(flow.hourly, 3, host="v")
    claim(first), claim(second)
    Job.objects.filter(phase=Phase.RUNNING).update(wake_at="2100-01-01 00:00Z")
    time_travel.let_pass(3700), sweep()
    assert sent() == [third]


def test_a_large_rate_with_room_is_not_counted_at_each_end():
    results = many(daily, 4, key=1, host="v")
    with CaptureQueriesContext(connection) as queries:
        [finish(each) for each in results]
    assert not [query for query in queries if 'MIN("' in query["sql"].replace("`", '"')]


@pytest.mark.databases("postgresql")
def test_a_large_rate_is_exact_and_passes_on_the_place_of_a_cancelled_job():
    results = many(large, 1003)
    finish(results[0], tell=True)
    operations.cancel(results[1].id), time_travel.let_pass(0.1), sweep()
    assert sent() == results[2:-1]


def test_each_callable_key_has_its_own_quotas():
    lambdas.delay("a", key=1, host="v")
    declared.declare(lambdas.reliable.limits.fixed())
    quotas = {limit.text: [*map(str, limit.quotas)] for limit in Limit.objects.all()}
    assert quotas == {"1": ["2/h"], "v": ["10/s"]}
