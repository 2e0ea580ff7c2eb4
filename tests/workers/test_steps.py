"""Recorded steps, through crashes, errors, lost leases, deploys and an operator's retry."""

from celery_reliable import operations
from celery_reliable.models import Job, Report, SentEvent, Step, Tag
from tests.harness.waiting import wait_for
from tests.project.shop import resumable
from tests.project.shop.journal import notes
from tests.project.shop.resumable import ATOMIC, STEPS, stepping, stepping_once
from tests.site import ended, job, outcomes, runs, started

from .resuming import SET_UP, noted, on, reached, recorded, start, written

#: Where an attempt may end, and the steps that then run in both attempts together.
POINTS = {f"after {step}": STEPS for step in STEPS} | {"in c": "abccde"}
IN_TRANSACTIONS = {"in b": "abbcde", "uncommitted d": "abcdde"}


def ran(name):
    return "".join(noted("step", name))


def last_values(name, steps=STEPS):
    pids = {each["step"]: each["pid"] for each in notes("step", name)}
    return [[step, pids[step]] for step in steps]


def once_each(names):
    return sorted(f"{name}: {step}" for name in names for step in ATOMIC)


@on("postgresql prefork", "sqlite prefork")
def test_no_recorded_step_runs_again_after_a_crash_or_an_error(site, pool):
    site.configure(CELERY_RELIABLE_LEASE=30)
    points = POINTS | IN_TRANSACTIONS
    sent = {
        (how, point): stepping.delay(f"{how} {point}", {point: how})
        for how in ("crash", "fail")
        for point in points
    }
    start(site, pool, concurrency=4)
    for (how, point), result in sent.items():
        name, row = f"{how} {point}", ended(result)
        assert (ran(name), row.result) == (points[point], last_values(name)), name
        # A crash that follows a new record is free, and an error is not.
        expected = ("crashed", 1) if how == "crash" else ("failed", 2)
        assert (outcomes(result)[0], row.attempts, runs(name)) == (*expected, 2), name
    assert written() == once_each(map(" ".join, sent))


@on("postgresql threads", "mariadb gevent", "sqlite prefork")
def test_a_worker_that_lost_its_lease_records_nothing_and_stops_at_its_next_step(
    site, database_kind, pool
):
    frozen = start(site, pool, concurrency=10)
    pause = "wait:resumed wait:second"
    # On SQLite, a frozen transaction is an outage.
    points = POINTS if database_kind == "sqlite" else POINTS | IN_TRANSACTIONS
    sent = {point: stepping.delay(point, {point: pause}) for point in points}
    careless = resumable.recording.delay("careless", {"top": pause})
    polling = resumable.until_stopped.delay("polling")
    for point in points:
        reached(point, point)
    reached("careless", "top"), wait_for(lambda: notes("going"))
    site.freeze(frozen)
    second = start(site, "threads", concurrency=10)
    for point in points:  # two of them only once the frozen transactions are ended
        reached(point, point, 2)
    reached("careless", "top", 2), started("polling", 2)

    def everything():
        tables = (list(model.objects.order_by("pk").values()) for model in (Job, Step, Report))
        return *tables, written(), notes("step")

    before = everything()
    site.open_gate("resumed")
    frozen.resume()
    if pool == "threads":  # other pools may stop the bodies first
        wait_for(lambda: len(notes("end")) == len(points) + 2)
        assert noted("stopped", "polling", "told") == [True]
        assert noted("end", "careless", "error") == ["Interruption"]
    assert frozen.stop() == 0
    assert (everything(), notes("swallowed")) == (before, [])

    site.open_gate("second"), site.open_gate("polling")
    for point, result in sent.items():
        row = ended(result)
        assert (ran(point), row.result) == (points[point], last_values(point)), point
        assert (outcomes(row), row.attempts) == (["crashed", "succeeded"], 1), point
    assert written() == once_each(points)
    assert (ended(careless).progress.done, recorded(careless)) == (second.pid, {"": second.pid})
    assert (ended(polling).attempts, noted("stopped", "polling", "told")[-1]) == (2, False)


@on("postgresql gevent")
def test_steps_are_kept_by_name_when_a_deploy_kills_their_worker_and_changes_them(site, pool):
    old = start(site, pool, concurrency=5)
    sent = {step: stepping_once.delay(step, {f"after {step}": "wait"}) for step in STEPS}
    for step in STEPS:
        reached(step, f"after {step}")
    old.kill()
    new = "dxcea"  # one is added, one removed, and the others are in another order
    start(site, "solo", prelude=f"os.environ['SHOP_STEPS'] = {new!r}")
    for name, result in sent.items():
        row, before = ended(result), STEPS[: STEPS.index(name) + 1]
        assert ran(name) == before + "".join(step for step in new if step not in before)
        assert row.result == last_values(name, new)
        assert (outcomes(row), set(recorded(row))) == (["crashed", "succeeded"], {*before, *new})


@on("postgresql prefork", "mariadb prefork")
def test_steps_in_a_bodys_own_threads_commit_once_through_crashes(site, pool):
    result = resumable.stepping_in_threads.delay("t", {"after 9": "crash", "after 29": "crash"})
    start(site, pool)
    names = [f"{number:03}" for number in range(40)]
    assert (ended(result).result, written(), runs("t")) == (names, names, 3)


@on("postgresql prefork")
def test_a_thread_that_waits_for_the_bodys_transaction_does_not_block_the_body(site, pool):
    start(site, pool)
    assert ended(resumable.awaited_by_its_thread.delay()).result == "the thread's"


@on("postgresql solo")
def test_an_operators_retry_resumes_or_starts_afresh(site, pool):
    start(site, pool)
    for name, steps in {"resumed": "abccde", "afresh": "abcabcde"}.items():
        result = stepping_once.delay(name, {"in c": "fail"})
        assert set(recorded(ended(result, "gave_up"))) == {"a", "b"}
        operations.retry(result.id, afresh=name == "afresh")
        assert (result.get(timeout=30), ran(name)) == (last_values(name), steps)
    assert written() == sorted([*once_each(["resumed", "afresh"]), "afresh: b"])


@on("postgresql prefork")
def test_going_past_a_limit_gives_up_at_once_and_stores_no_half(site, pool):
    fewer = "from celery_reliable.resuming import records; records.MOST_RECORDS = 20"
    start(site, pool, prelude=SET_UP + fewer, CELERY_RELIABLE_MAX_MESSAGE_BYTES=280_000)
    errors = {
        "large step": "The value of step 'bad' is 300,0",
        "opaque step": "The value of step 'bad' cannot be stored as json",
        "many": "at most 20 steps, and 'step 19' is one more",
        "large payload": "The payload of event 'bad' is 300,0",
        "opaque payload": "The payload of event 'bad' cannot be stored as json",
        "tags": "at most 50 tags, not 51",
    }
    sent = {name: resumable.overdoing.delay(name) for name in errors}
    for name, result in sent.items():
        row = ended(result, "gave_up")
        assert errors[name] in row.error
        assert len(recorded(row)) == (20 if name == "many" else 1)
    for name in ("large step", "opaque step", "many"):
        assert (job(sent[name]).reason, runs(name)) == ("not_retryable", 1)
    assert (written(), Job.objects.count()) == ([], len(sent))
    assert (SentEvent.objects.count(), Tag.objects.count()) == (0, 0)
