"""Each check of the chaos run fails on a made-up record that breaks it."""

import re
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from chaos.exits import Exit
from chaos.features import MOST_FAILURES, Features
from chaos.flow_control import FlowControl
from chaos.journal import Entry, Follower
from chaos.promises import Promises
from chaos.record import JobRow, Record, Shown
from chaos.resuming import ITEMS, Resuming


def body(job, tags, start, end=None, last="return"):
    """In a process of its own, whose id is the job's first letter."""
    lines = [("start", start), (last, end or start + 0.01)]
    return [Entry(event, job, "claim", at, job[0], tuple(tags.split())) for event, at in lines]


def frozen(pid, start, end):
    return [Entry("freeze", pid, "-", start, "run"), Entry("thaw", pid, "-", end, "run")]


def call(name, at, key="document-1", kind="debounced", job_id="a"):
    return SimpleNamespace(name=name, kind=kind, key=key, job_id=job_id, at=at)


def record(parts, orders=()):
    entries = (entry for part in parts for entry in part)
    return FlowControl(sorted(entries, key=lambda entry: entry.at), orders)


def assert_reports(flow_control, words):
    assert [words in each for each in flow_control.violations()] == [True] * bool(words)


def unstoppable(job, at, pid):
    return [Entry("unstoppable", job, "-", at, f"{pid}/watchdog")]


TWO_BODIES = [body("a", "tenant-0", 5, 20), body("b", "tenant-0", 5, 20)]
FOUR_STARTS = [body(job, "vendor-0", 10 + n / 10) for n, job in enumerate("abcd")]
PAUSE = [Entry("pause", "queue", "-", 10, "run"), Entry("resume", "queue", "-", 20, "run")]


@pytest.mark.parametrize(
    ("more", "words"),
    [
        pytest.param([body("c", "tenant-0", 9)], "3 bodies", id="a third"),
        pytest.param([body("c", "tenant-1", 9)], "", id="another key"),
        pytest.param([body("c", "tenant-0", 1, 4.9, "alive")], "", id="killed before"),
        pytest.param([body("c", "tenant-0", 1, 5.1, "alive")], "3 bodies", id="killed after"),
        pytest.param([body("c", "tenant-0", 1, 8.9), frozen("c", 2, 8)], "", id="a moment"),
        pytest.param([body("c", "tenant-0", 1, 9.1), frozen("c", 2, 8)], "3 bodies", id="longer"),
        pytest.param(
            [body("c", "tenant-0", 1, 5.6), frozen("c", 4.5, 5.5)], "3 bodies", id="kept its lease"
        ),
        pytest.param([body("c", "tenant-0", 8.1), frozen("c", 2, 8)], "", id="late start"),
        pytest.param([body("c", "tenant-0", 8.1), frozen("d", 2, 8)], "3 bodies", id="not frozen"),
        pytest.param([body("c", "tenant-0", 1, 9), unstoppable("c", 4, "c")], "", id="unstoppable"),
        pytest.param(
            [body("c", "tenant-0", 1, 9), unstoppable("c", 6, "c")], "3 bodies", id="logged late"
        ),
        pytest.param(
            [body("c", "tenant-0", 1, 9), unstoppable("c", 4, "d")], "3 bodies", id="elsewhere"
        ),
        pytest.param(
            [body("c", "tenant-0", 9), unstoppable("c", 4, "c")], "3 bodies", id="a later attempt"
        ),
    ],
)
def test_the_check_of_a_concurrency(more, words):
    assert_reports(record([*TWO_BODIES, *more]), words)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        pytest.param([body("e", "vendor-0", 10.99)], "5 starts", id="a fifth"),
        pytest.param([body("e", "vendor-0", 11.01)], "", id="next window"),
        pytest.param([body("e", "vendor-0", 10.6), frozen("e", 9, 10.5)], "", id="late start"),
        pytest.param([body("e", "vendor-0", 10.6), frozen("e", 8, 9.5)], "5 starts", id="too late"),
        pytest.param(
            [body("e1", "other", 10.55), body("e2", "vendor-0", 10.6), frozen("e", 9, 10.5)],
            "5 starts",
            id="second start",
        ),
    ],
)
def test_the_check_of_a_rate(more, words):
    assert_reports(record([*FOUR_STARTS, *more]), words)


@pytest.mark.parametrize(
    ("runs", "words"),
    [
        pytest.param([("old", 2, 4), ("new", 5)], "", id="one after the other"),
        pytest.param([("old", 2, 6), ("new", 5)], "2 bodies", id="overlap"),
        pytest.param([], "no whole run", id="no run"),
        pytest.param([("old", 5)], "no whole run", id="old arguments"),
        pytest.param([("new", 2)], "no whole run", id="before the call"),
        pytest.param([("new", 5, 6, "alive")], "no whole run", id="killed"),
        pytest.param([("new", 5), ("old", 6)], "older arguments", id="stale retry"),
        pytest.param([("undone", 4), ("new", 5)], "no committed call", id="rolled back"),
    ],
)
def test_the_check_of_a_debounce(runs, words):
    bodies = [body(name, f"document-1 {name}", *times) for name, *times in runs]
    assert_reports(record(bodies, [call("old", 1), call("new", 3)]), words)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        pytest.param([body("a", "queue", 10.9, 15), body("b", "queue", 20.1)], "", id="around it"),
        pytest.param([body("a", "queue", 11.1)], "paused for 1.1", id="during it"),
        pytest.param([body("a", "other", 15)], "", id="not covered"),
        pytest.param([body("a", "queue", 15.1), frozen("a", 10.5, 15)], "", id="late start"),
        pytest.param([body("a", "queue", 15.1), frozen("a", 12, 15)], "paused", id="frozen later"),
    ],
)
def test_the_check_of_a_pause(more, words):
    assert_reports(record([PAUSE, *more]), words)


def test_only_jobs_that_met_a_full_limit_count_as_having_waited():
    orders = [call(job, at, kind="limited", job_id=job) for job, at in (("c", 4), ("d", 29))]
    bodies = [*TWO_BODIES, body("c", "tenant-0", 21), body("d", "tenant-0", 30)]
    assert list(record(bodies, orders).pressure().values()) == [1, 0, 0, 0]


def attempt(claim, at, *lines, job="job"):
    """Of the order "n". Its lines are a second apart."""
    entries = [Entry("start", job, claim, at, "pid", ("n",))]
    for offset, (event, *tags) in enumerate(map(str.split, lines), 1):
        entries.append(Entry(event, "n", claim, at + offset, "pid", tuple(tags)))
    return entries


def resumed(attempts, kind=None, effects=0, payloads=()):
    entries = sorted((entry for each in attempts for entry in each), key=lambda entry: entry.at)
    sendings = [SimpleNamespace(name="n", payload=payload, at=0) for payload in payloads]
    return Resuming(entries, [call("n", 0, kind=kind)], [call("n", 0)] * effects, sendings)


RECORDED = attempt("a", 10, "ran s", "stepped s a")


@pytest.mark.parametrize(
    ("other", "words"),
    [
        pytest.param(attempt("b", 20, "stepped s a", "ran t"), "", id="passed over"),
        pytest.param(attempt("b", 20, "ran s"), "step s again", id="run again"),
        pytest.param(attempt("b", 5, "ran s"), "", id="killed before its record"),
        pytest.param(attempt("b", 11.5, "ran s"), "", id="begun before the record"),
        pytest.param(attempt("b", 11.5, "ran s", "stepped s b"), "another value", id="replaced"),
    ],
)
def test_the_check_of_a_step(other, words):
    assert_reports(resumed([RECORDED, other]), words)


@pytest.mark.parametrize(
    ("effects", "resumes_at", "words"),
    [(1, 3, ""), (1, 0, ""), (1, 4, "missed the items [40]"), (0, 3, "0 times"), (2, 3, "2 times")],
)
def test_the_checks_of_an_atomic_step_and_a_loop(effects, resumes_at, words):
    items = [f"item {item}" for item in ITEMS]
    attempts = [attempt("a", 0, *items[:3]), attempt("b", 10, *items[resumes_at:])]
    assert_reports(resumed(attempts, "stepped", effects), words)


@pytest.mark.parametrize(("again", "words"), [(0.4, ""), (0.1, "slept for only 0.100")])
def test_the_check_of_a_sleep(again, words):
    assert_reports(resumed([attempt("a", 0, "sleep"), attempt("b", again, "wait")]), words)


@pytest.mark.parametrize(
    ("committed", "received", "words"),
    [
        pytest.param(["x", "y"], ["x", "x"], "", id="the first"),
        pytest.param(["x"], [], "missed its event", id="missed"),
        pytest.param(["x", "y"], ["y"], "got ['y']", id="the second"),
        pytest.param(["x", "y"], ["x", "y"], "got ['x', 'y']", id="another in a retry"),
        pytest.param([], ["x"], "got ['x']", id="rolled back"),
    ],
)
def test_the_check_of_an_event(committed, received, words):
    attempts = [attempt(str(n), n, f"received {payload}") for n, payload in enumerate(received)]
    assert_reports(resumed(attempts, "waiting", payloads=committed), words)


@pytest.mark.parametrize(("jobs", "count"), [("", 0), ("aa", None), ("ab", 2)])
def test_the_check_of_an_inbox_row(jobs, count):
    attempts = [attempt(str(n), n, job=job) for n, job in enumerate(jobs)]
    expected = [f"n gave {count} jobs"] * (count is not None)
    assert resumed(attempts, "inbox").inbox_violations() == expected


def line(event, subject="a", claim="claim", at=10):
    return Entry(event, subject, claim, at, "pid", ("n",))


def effect(name="n", job_id="a", claim="claim"):
    return SimpleNamespace(name=name, job_id=job_id, claim=claim)


def one_job(kind, key="", job=None, **changes):
    """The order "n" of this kind, whose job "a" ran and succeeded, but for the changes."""
    jobs = {"a": JobRow("a", **job or {})}
    parts = {"jobs": jobs, "orders": [call("n", 0, key, kind)], "entries": [line("start")]}
    return Record(**parts | changes)


def two_jobs(kind, key="", **changes):
    orders = [call("n", 0, key, kind), call("m", 0, key, kind, "b")]
    jobs, entries = {"a": JobRow("a"), "b": JobRow("b")}, [line("start"), line("start", "b")]
    return Record(**{"jobs": jobs, "orders": orders, "entries": entries} | changes)


def fired(*jobs):
    rows = {job: JobRow(job, schedule_id=1) for job in jobs}
    return Record(rows, [], [effect("s@1")], [line("start", job) for job in jobs], ["s@1"])


GAVE_UP, CANCELLED = {"state": "gave_up"}, {"state": "cancelled"}
CHAIN = [effect(f"n/{step}") for step in range(3)]
CANCEL = [line("start"), line("cancel")]


@pytest.mark.parametrize(
    ("made_up", "broken"),
    [
        pytest.param(one_job("plain"), "", id="plain"),
        pytest.param(one_job("plain", jobs={}), "1", id="committed, and no job"),
        pytest.param(one_job("plain", orders=[]), "1", id="rolled back, and a job"),
        pytest.param(one_job("plain", orders=[], jobs={}), "1", id="rolled back, and a run"),
        pytest.param(one_job("plain", job={"state": "pending"}), "2", id="stuck"),
        pytest.param(one_job("plain", unsettled={"a"}), "2", id="owes a follow-up"),
        pytest.param(one_job("expiring", job=CANCELLED | {"reason": "expired"}), "", id="expired"),
        pytest.param(one_job("plain", job=CANCELLED | {"reason": "expired"}), "2", id="no expiry"),
        pytest.param(one_job("doomed", job=CANCELLED, entries=CANCEL), "", id="cancelled"),
        pytest.param(one_job("doomed", entries=CANCEL), "2", id="cancelled, and succeeded"),
        pytest.param(one_job("atomic", job={"token": "new"}, effects=[effect()]), "3", id="stale"),
        pytest.param(one_job("plain", entries=[]), "4", id="never ran"),
        pytest.param(one_job("adelay", effects=[effect()]), "", id="one effect"),
        pytest.param(one_job("adelay"), "4", id="no effect"),
        pytest.param(one_job("atomic", effects=[effect()] * 2), "4", id="two effects"),
        pytest.param(one_job("failing", job=GAVE_UP, entries=[line("hook")]), "", id="hook"),
        pytest.param(one_job("failing", job=GAVE_UP), "5", id="no hook"),
        pytest.param(one_job("fragile", effects=[effect()]), "5", id="retried before its hook"),
        pytest.param(two_jobs("keyed", "k", effects=[effect("k")]), "6", id="two for a key"),
        pytest.param(fired("a"), "", id="one fire"),
        pytest.param(fired("a", "b"), "7", id="two fires"),
        pytest.param(Record(occurrences=["s@1"]), "47", id="no fire"),
        pytest.param(one_job("chain", effects=CHAIN), "", id="whole chain"),
        pytest.param(one_job("chain", effects=CHAIN[:2]), "8", id="broken chain"),
        pytest.param(one_job("awaited"), "8", id="an async body's call"),
    ],
)
def test_the_checks_of_promises_1_to_8(made_up, broken):
    report = Promises(made_up).violations()
    assert "".join(promise[0] for promise, found in report.items() if found) == broken


@pytest.mark.parametrize(("names", "keys"), [("nm", []), ("mn", ["k"])])
def test_the_check_of_order(names, keys):
    made_up = two_jobs("ordered", "k", effects=[effect(name) for name in names])
    assert Promises(made_up).out_of_order() == keys


def aged(column, seconds, **more):
    times = {"enqueued_at": 0, column: seconds}
    return {name: datetime.fromtimestamp(at, UTC) for name, at in times.items()} | more


def showing(kind, result="n", **shown):
    return one_job(kind, shown={"a": Shown(result, **shown)})


TAGS = ("chaos", "order:n")
REPLACED = {"a": JobRow("a"), "a~1": JobRow("a~1", reason="replaced")}


@pytest.mark.parametrize(
    ("made_up", "words"),
    [
        (one_job("guarded", setbacks={"a": ["failed"] * MOST_FAILURES + ["crashed"]}), ""),
        (one_job("guarded", setbacks={"a": ["failed"] * (MOST_FAILURES + 1)}), "it was down"),
        (one_job("many"), ""),
        (two_jobs("many"), "other arguments"),
        (one_job("delayed", "10"), ""),
        (one_job("delayed", "10.5"), "0.500 s early"),
        (one_job("stale"), "expired before it was due"),
        (one_job("expiring", job=aged("started_at", 0.9)), ""),
        (one_job("expiring", job=aged("started_at", 1.1)), "claimed after 1.1"),
        (one_job("expiring", job=aged("finished_at", 1.1, reason="expired")), ""),
        (one_job("expiring", job=aged("finished_at", 0.9, reason="expired")), "after only 0.9"),
        (showing("awaited"), ""),
        (showing("awaited", None), "the result None"),
        (one_job("awaited", ended_before_upgrade={"a"}), ""),
        (showing("native", "FAILED"), "the result 'FAILED'"),
        (showing("tracked", tags=TAGS, progress=(3, 3)), ""),
        (showing("tracked", tags=TAGS[:1], progress=(3, 3)), "the tags"),
        (showing("tracked", tags=TAGS, progress=(2, 3)), "the progress"),
        (one_job("replacing", jobs=REPLACED, shown={"a": Shown("n")}), ""),
        (showing("replacing"), "replaced 0 times"),
        (showing("secretive", arguments={}), ""),
        (showing("secretive", "another word"), "the result"),
        (showing("secretive", arguments={"word": "x"}), "still has its arguments"),
        (Record(leaks=["a log"]), "a secret is in a log"),
        (one_job("doomed", entries=CANCEL), ""),
        (one_job("doomed", entries=CANCEL, effects=[effect()]), "its writes committed"),
        (one_job("fragile", entries=[line("retried", "1")]), ""),
        (one_job("fragile", entries=[line("retried", "1")] * 2), "2 retries for 1"),
        (one_job("plain", backend={"a": "SUCCESS"}), ""),
        (one_job("plain", backend={"a": "RETRY"}), "RETRY there"),
        (one_job("failing", job=GAVE_UP, backend={}), "None there"),
    ],
)
def test_the_checks_of_features(made_up, words):
    found = [each for some in Features(made_up).violations().values() for each in some]
    assert [words in each for each in found] == [True] * bool(words)


@pytest.mark.parametrize(
    ("status", "known", "cause"),
    [
        (-9, {"poisoned": True}, "killed by poison"),
        (0, {"told_to_stop": True}, "stopped on SIGTERM"),
        (1, {"lost_child": True}, None),
        (-9, {}, None),
        (0, {}, None),
        (1, {"poisoned": True, "told_to_stop": True}, None),
    ],
)
def test_only_an_exit_that_the_run_ordered_has_a_cause(status, known, cause):
    ended = Exit("worker0", status, "first\nlast", **known)
    assert ended.cause == cause
    assert re.search(rf"status {status}\..*last", str(ended), re.DOTALL)


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("lost_child", "WorkerLostError: Could not start worker processes"),
        ("met_full_broker", "OutOfMemoryError: command not allowed when used memory > 'maxmemory'"),
    ],
)
def test_celery_may_end_a_worker_only_after_that_fault_and_in_its_own_code(fault, error):
    def cause(package, **faults):
        log = f'[1] Unrecoverable error\n  File "{package}/a.py"\n{error}\n[2] Stopping'
        return Exit("worker0", 1, log, **faults).cause

    assert cause("celery", **{fault: True})
    assert not cause("celery")
    assert not cause("celery_reliable", **{fault: True})


def test_a_follower_reads_each_whole_line_once(tmp_path, monkeypatch):
    monkeypatch.setenv("CHAOS_FOLDER", str(tmp_path))
    follower, seen = Follower("wait"), []
    for text in ("wait a -\nstart b -\nwait c", "d -\n", ""):
        with open(tmp_path / "journal", "a") as journal:
            journal.write(text)
        seen.append(follower.new_subjects())
    assert seen == [["a"], ["cd"], []]
