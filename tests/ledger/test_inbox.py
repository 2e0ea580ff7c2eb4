"""Rows that SQL writes into the inbox."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from decimal import Decimal

import pytest
import time_machine
from celery import signals
from django.db import OperationalError, connection, transaction
from django.db.models import F
from django.test.utils import CaptureQueriesContext

from celery_reliable import Concurrency, ReliableTask, operations, reliable_task
from celery_reliable.db.connections import connection as ledgers_connection
from celery_reliable.db.connections import private
from celery_reliable.db.support import dialect_of
from celery_reliable.enqueue import inbox as reading
from celery_reliable.enqueue.inbox import InboxReader
from celery_reliable.ledger import dispatch, inbox
from celery_reliable.maintenance import duties
from celery_reliable.models import Inbox, Job, Phase, Reason
from celery_reliable.reports import errors
from celery_reliable.reports.arguments import of_job
from celery_reliable.reports.jobs import explain
from celery_reliable.testing import drain, no_broker
from tests.ledger.helpers import order
from tests.project.shop import tasks
from tests.project.shop.journal import note, notes
from tests.site import elsewhere

SECRET = "hunter2-4242"
#: What the key of `inbox.custom` does, if anything, when it is given its call's name.
while_keying = []


def insert(task, args=None, kwargs=None, **more):
    texts = [v if isinstance(v, str | bytes | None) else json.dumps(v) for v in (args, kwargs)]
    columns = ", ".join(["task", "args", "kwargs", *more])
    values = [task, *texts, *more.values()]
    with connection.cursor() as cursor:
        marks = ", ".join(["%s"] * len(values))
        cursor.execute(f"INSERT INTO celery_reliable_inbox ({columns}) VALUES ({marks})", values)


def key_of(name, card=None):
    for hook in while_keying:
        hook(name, card)
    return "line:k"


@reliable_task(name="inbox.custom", ordering_key=key_of, secret_args="card")
def custom(name, card=None):
    note("start", name)


@reliable_task(name="inbox.bare")
def bare():
    note("start", "bare")


@reliable_task(name="inbox.pay", secret_args="card")
def pay(order_id, card): ...


@reliable_task(
    name="inbox.new",
    ordering_key="line:{key}",
    limits=[Concurrency("new", 1)],
    tags=["new:{name}"],
    secret_args="card",
)
def new(name, key="k", card=None):
    note("start", name)


class Literal(ReliableTask):
    def apply_async(self, args=None, kwargs=None, **options):
        return super().apply_async(args, kwargs, idempotency_key="one", **options)


@reliable_task(name="inbox.literal", base=Literal)
def literal(name): ...


@pytest.fixture(autouse=True)
def no_hooks():
    yield
    while_keying.clear()


class Service:
    """A sweeper, in a process that lacks some of the tasks."""

    def __init__(self, app, *lacks):
        self.app, self.lacks, self.reader = app, lacks, InboxReader(app)

    def inbox_reader(self):
        return self.reader

    def sweep(self):
        """Returns how many rows it has dealt with, or None if it saw no reason to look."""
        (duty,) = (each for each in duties.TIMED if each.name == "read_inbox")
        removed = {name: self.app.tasks.pop(name) for name in self.lacks}
        try:
            with no_broker(), private():
                work = duties.read_due_work()
                return duty.step(self) if duty.is_also_due(self, work) or work.has(duty) else None
        finally:
            self.app.tasks.update(removed)


@pytest.fixture
def slow_clock(monkeypatch):
    """No lease or grace ends by itself, however busy the machine is."""
    monkeypatch.setattr(inbox, "LEASE", 600)
    monkeypatch.setattr(inbox, "GRACE", 600)
    monkeypatch.setattr(reading, "_SLICE", 600)


def let_time_pass():
    Inbox.objects.update(passed_at=F("passed_at") - timedelta(seconds=601), taken_until=None)


def stored():
    return [job.arguments.get("name") for job in Job.objects.order_by("number")]


TRIGGERS = {
    "postgresql": """
        CREATE OR REPLACE FUNCTION enqueue() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO celery_reliable_inbox (task, args, kwargs) VALUES
                ('shop.ordered', json_build_array(NEW.name), jsonb_build_object('key', 7));
            RETURN NULL;
        END $$;
        CREATE TRIGGER enqueue AFTER INSERT ON watched FOR EACH ROW EXECUTE FUNCTION enqueue()""",
    "mariadb": """
        CREATE TRIGGER enqueue AFTER INSERT ON watched FOR EACH ROW
        INSERT INTO celery_reliable_inbox (task, args, kwargs)
        VALUES ('shop.ordered', JSON_ARRAY(NEW.name), JSON_OBJECT('key', 7))""",
    "sqlite": """
        CREATE TRIGGER enqueue AFTER INSERT ON watched BEGIN
            INSERT INTO celery_reliable_inbox (task, args, kwargs)
            VALUES ('shop.ordered', json_array(NEW.name), json_object('key', 7));
        END""",
}


@contextmanager
def watched_table(database_kind):
    """Each name that is inserted into `watched` is a call of `shop.ordered`."""
    with connection.cursor() as cursor:
        any_text = dialect_of(connection).any_text()[1]
        cursor.execute(f"CREATE TABLE watched (name {any_text})")
        try:
            cursor.execute(TRIGGERS[database_kind])
            yield cursor
        finally:
            cursor.execute("DROP TABLE watched")


@pytest.mark.databases
def test_a_triggers_rows_run_once_and_in_order(db, database_kind):
    with watched_table(database_kind) as cursor:
        with transaction.atomic():
            cursor.execute("INSERT INTO watched VALUES ('undone')")
            transaction.set_rollback(True)
        cursor.execute("INSERT INTO watched VALUES ('c'), ('a {now} %s'), ('é😀')", None)
        drain()
        cursor.execute("INSERT INTO celery_reliable_inbox (task) VALUES ('inbox.bare')")
    insert(" inbox.bare  ", "", " "), insert("inbox.bare", "null", "{}")
    with time_machine.travel("2001-01-01", tick=False):
        drain()
    assert order() == ["c", "a {now} %s", "é😀", "bare", "bare", "bare"]
    assert [job.ordering_key for job in Job.objects.filter(task="shop.ordered")] == ["line:7"] * 3
    assert (Job.objects.count(), Inbox.objects.count()) == (6, 0)


@pytest.mark.databases
def test_a_row_is_a_call_like_any_other(db):
    db.configure(CELERY_TASK_ROUTES={"shop.keyed": {"queue": "routed"}})
    for name, tenant in (("a", None), ("merged", " "), ("b", "7  "), ("merged", "7")):
        insert("shop.keyed", [name], {"key": 1}, tenant=tenant)
    for name in ("older", "newer"):
        insert("shop.debounced", [name], {"key": 1})
    insert("inbox.new", ["new"]), insert("shop.plain", ["plain"])
    drain(skip_waits=True)
    assert sorted(order()) == ["a", "b", "new", "newer", "plain"]
    keyed = Job.objects.filter(task="shop.keyed").order_by("number")
    assert [(job.queue, job.rules.scope) for job in keyed] == [("routed", None), ("routed", "7")]
    job = Job.objects.tagged("new:new").get()
    assert (job.limit_keys, job.ordering_key) == (["new"], "line:k")
    assert Job.objects.get(task="shop.plain").phase == Phase.FORWARDED


@pytest.mark.filterwarnings("ignore::celery.exceptions.AlwaysEagerIgnored")
def test_eager_mode_does_not_make_a_sweeper_run_a_body(db):
    db.configure(CELERY_TASK_ALWAYS_EAGER=True)
    insert("shop.ordered", ["a"], {"key": 1}), insert("shop.plain", ["b"])
    assert (Service(db.app).sweep(), order()) == (2, [])
    assert Job.objects.get(task="shop.ordered").ordering_key == "line:1"


def broken_router(name, args, *_, **__):
    if list(args or ())[:1] == ["unroutable"]:
        raise LookupError(f"no route for {args}")


def broken_key(name, card):
    if name == "unkeyable":
        raise KeyError(card)


def test_a_key_or_a_router_that_exits_does_not_end_the_sweepers_thread(db):
    db.configure(CELERY_TASK_ROUTES=[lambda *_, **__: sys.exit(3)])
    while_keying.append(lambda *_: sys.exit(3))
    insert("inbox.custom", ["a"]), insert("inbox.bare")
    with ThreadPoolExecutor() as thread:
        assert thread.submit(Service(db.app).sweep).result() == 2
    assert [(job.reason, "SystemExit(3)" in job.error) for job in Job.objects.all()] == [
        (Reason.BAD_CALL, True)
    ] * 2


BAD = [
    (None, None, "task is NULL or empty"),
    ("", None, "task is NULL or empty"),
    ("x" * 70_000, None, "over 255 characters"),
    ("inbox.bare" + " " * 2000 + "x", None, "over 255 characters"),
    ("inbox\n.bare", None, "cannot be printed"),
    (f"postgres://app:{SECRET}@db \x01", None, "cannot be printed"),
    ("inbox.pay", f'[7, "{SECRET}"', "args is not JSON: Expecting ',' delimiter"),
    ("inbox.pay", f'{{"card": "{SECRET}"}}', "is a JSON object, and must be an array"),
    ("inbox.pay", "[NaN]", "not finite"),
    ("inbox.pay", "[" * 30_000 + "]" * 30_000, "nested more than 200"),
    ("inbox.pay", "[" * 300 + "]" * 300, "nested more than 200"),
    ("inbox.pay", [7, SECRET + "x" * 100_000], "MAX_MESSAGE_BYTES is 100,000"),
    ("inbox.pay", [SECRET], "missing 1 required"),
    ("inbox.pay", [7, SECRET, 8], "but 3 were given"),
    ("inbox.custom", ["unkeyable", SECRET], "KeyError: '********'"),
    ("inbox.custom", ["unroutable", SECRET], "no route for"),
    ("inbox.literal", ["other"], "with other arguments"),
    ("shop.plain", [], "missing 1 required"),
    ("nobodys", f'["{SECRET}', "not JSON"),
    ("inbox.custom", [{"__type__": "other", "__value__": SECRET}], "__type__"),
    ("inbox.pay", [{"__type__": "datetime", "__value__": SECRET}, 1], "__type__"),
    ("shop.plain", [{"__type__": "other", "__value__": SECRET}], "__type__"),
]
NOT_IN_POSTGRESQL = [
    ("inbox.bare\0", None, "cannot be printed"),
    ("inbox.bare", "[]\0", "not JSON"),
]
ONLY_IN_SQLITE = [(b"\xff", None, "cannot be printed"), ("inbox.bare", b'["\xff"]', "not UTF-8")]


@pytest.mark.databases
def test_bad_rows_give_up_say_why_and_hold_nothing_up(db, database_kind, caplog):
    db.configure(CELERY_TASK_ROUTES=[broken_router], CELERY_RELIABLE_MAX_MESSAGE_BYTES=100_000)
    while_keying.append(broken_key)
    bad = BAD + NOT_IN_POSTGRESQL * (database_kind != "postgresql")
    bad += ONLY_IN_SQLITE * (database_kind == "sqlite")
    insert("inbox.literal", ["first"]), insert("inbox.custom", ["before"])
    for task, args, _ in bad:
        insert(task, args)
    insert("inbox.bare", None, [1]), insert("inbox.bare", tenant="t" * 256)
    insert("inbox.custom", ["after"])
    drain()
    assert (order(), Inbox.objects.count(), Job.objects.unsettled().count()) == (
        ["before", "after"],
        0,
        0,
    )
    jobs = list(Job.objects.filter(reason=Reason.BAD_CALL).order_by("number"))
    reasons = [why for *_, why in bad] + ["must be an object", "tenant is over 255"]
    assert [(w, j.error) for w, j in zip(reasons, jobs, strict=True) if w not in j.error] == []
    shown = [(j.task, j.error, bytes(j.stored_result), of_job(j)) for j in jobs]
    assert [each for each in shown if SECRET in str(each)] == [] and SECRET not in caplog.text
    assert jobs[6].arguments == {"inbox_args": bad[6][1], "inbox_kwargs": None}
    assert jobs[14].arguments == {"name": "unkeyable", "card": SECRET}
    assert jobs[19].arguments["inbox_args"] == json.dumps(bad[19][1])


def test_a_key_gets_a_typed_value_as_the_body_does(db):
    seen = []
    while_keying.append(lambda name, card: seen.append(card))
    insert("inbox.custom", ["a", {"__type__": "decimal", "__value__": "1.50"}]), drain()
    assert seen == [Decimal("1.50")]


def test_a_bad_rows_hook_runs(db):
    insert("shop.work", ["a"], {"unexpected": 1})
    drain()
    assert [each["event"] for each in notes(name="a") if each["event"] in ("start", "hook")] == [
        "hook"
    ]


def test_a_database_error_in_a_key_is_tried_again_but_not_for_ever(db, slow_clock):
    def fail(name, card):
        if name in failing:
            raise OperationalError("too many connections")

    failing, service = {"a", "c", "d"}, Service(db.app)
    while_keying.append(fail)
    for name in "abcde":
        insert("inbox.custom", [name])
    insert("shop.work", ["other"])
    assert (service.sweep(), service.sweep(), stored()) == (1, 0, ["other"])
    failing.remove("a")
    for _ in range(reading.MOST_FAILURES):
        let_time_pass(), service.sweep()
    assert stored() == ["other", "a", "b"]
    let_time_pass(), service.sweep(), drain()
    assert (stored()[3:], sorted(order())) == (["c", "d", "e"], ["a", "b", "e", "other"])


@pytest.mark.databases
def test_a_call_is_built_outside_any_transaction_and_stored_once(db, slow_clock):
    def overtake(name, card):
        assert not ledgers_connection().in_atomic_block
        while_keying.clear()
        seen.append(Service(db.app).sweep())
        let_time_pass()  # as if this one were frozen
        insert("inbox.custom", ["c"])
        seen.append(Service(db.app).sweep())

    seen = []
    while_keying.append(overtake)
    insert("inbox.custom", ["a"]), insert("inbox.custom", ["b"])
    assert (Service(db.app).sweep(), seen, stored()) == (0, [0, 3], ["a", "b", "c"])


def test_a_row_stays_if_its_job_is_not_stored(db, monkeypatch):
    def lose_the_database(*_):
        raise OperationalError("the server has gone")

    insert("inbox.bare")
    with monkeypatch.context() as patch, pytest.raises(OperationalError):
        patch.setattr(inbox, "owe_nothing", lose_the_database)
        Service(db.app).sweep()
    assert (Job.objects.count(), Inbox.objects.count()) == (0, 1)


def test_slow_calls_leave_the_sweeper_time_for_its_other_duties(db, slow_clock, monkeypatch):
    monkeypatch.setattr(reading, "_SLICE", 0)
    insert("inbox.custom", ["a"]), insert("inbox.custom", ["b"])
    assert [Service(db.app).sweep() for _ in range(3)] == [1, 1, None]


@pytest.mark.databases("postgresql", "mariadb")
def test_open_transactions_hold_up_only_what_must_follow_them(db, slow_clock):
    service = Service(db.app)
    with elsewhere(lambda: insert("inbox.custom", ["late"])):
        for name in "abc":
            insert("inbox.custom", [name])
        assert service.sweep() == 3
    assert service.sweep() == 1

    insert("inbox.custom", ["locked"]), insert("inbox.new", ["behind"]), insert("shop.work", ["x"])
    first = Inbox.objects.order_by("id").first().id
    with elsewhere(lambda: Inbox.objects.select_for_update().get(id=first)):
        assert service.sweep() == 1
    assert service.sweep() == 2

    with elsewhere(lambda: tasks.keyed.delay("holder", key=1)):
        insert("shop.keyed", ["merged"], {"key": 1}), insert("shop.work", ["y"])
        assert service.sweep() == 1
    let_time_pass()
    assert service.sweep() == 1
    assert stored() == ["a", "b", "c", "late", "x", "locked", "behind", "holder", "y"]


@pytest.mark.databases
def test_more_than_a_batch_of_held_rows_keeps_back_only_what_must_follow_them(
    db, slow_clock, monkeypatch
):
    def fail(name, card):
        raise OperationalError("too many connections")

    monkeypatch.setattr(inbox, "BATCH", 3)
    while_keying.append(fail)
    for name in "abcd":
        insert(" inbox.custom" if name == "b" else "inbox.custom", [name])
    for name in "efgh":
        insert("inbox.new", [name])
    insert("shop.work", ["other"])
    service = Service(db.app)
    assert (service.sweep(), service.sweep(), stored()) == (1, 0, ["other"])
    while_keying.clear(), let_time_pass(), drain()
    assert stored() == ["other", *"abcdefgh"]


@pytest.mark.databases("postgresql", "mariadb")
def test_a_locked_key_with_more_than_a_batch_of_rows_holds_up_no_other_task(db, monkeypatch):
    monkeypatch.setattr(inbox, "BATCH", 2)
    with elsewhere(lambda: tasks.keyed.delay("holder", key=1)):
        for key in (1, 2, 3):
            insert("shop.keyed", ["behind"], {"key": key})
        insert("shop.work", ["other"])
        assert (Service(db.app).sweep(), stored()) == (1, ["other"])


@pytest.mark.databases
def test_sweepers_that_race_keep_the_order(db, monkeypatch):
    def sweep():
        reader = InboxReader(db.app)
        while Inbox.objects.exists():
            with private():
                reader.read()
        connection.close()

    monkeypatch.setattr(inbox, "BATCH", 7)
    monkeypatch.setattr(inbox, "LEASE", 0)  # so that all of them build the same rows
    rows = [("inbox.custom", "inbox.new")[n % 3 == 0] for n in range(80)]
    Inbox.objects.bulk_create(Inbox(task=task, args=f"[{n}]") for n, task in enumerate(rows))
    threads = [threading.Thread(target=sweep) for _ in range(3)]
    with no_broker():
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert stored() == list(range(80))


@pytest.mark.databases
def test_a_sweeper_leaves_a_task_that_it_does_not_know_to_one_that_does(db, slow_clock):
    old, deployed = Service(db.app, "inbox.new"), Service(db.app)
    insert("inbox.new", ["a"]), insert("inbox.custom", ["b"]), insert("shop.work", ["unordered"])
    assert (old.sweep(), old.sweep(), deployed.sweep()) == (1, 0, 2)
    assert stored() == ["unordered", "a", "b"]


@pytest.mark.databases
def test_a_task_that_nobody_knows_waits_as_a_job(db, slow_clock, monkeypatch):
    monkeypatch.setattr(inbox, "BATCH", 4)
    monkeypatch.setattr(reading, "_LOOK_EVERY", 600)
    old, deployed = Service(db.app, "inbox.new"), Service(db.app)
    insert("inbox.new", ["a", "k", SECRET]), insert("inbox.custom", ["behind"])
    assert old.sweep() == 0
    let_time_pass()
    for name in ("cancelled", "deleted", "b", "c", "d"):
        insert("inbox.new", [name])
    insert("inbox.custom", ["last"])
    assert [old.sweep() for _ in range(4)] == [4, 4, 0, None]

    first, cancelled, deleted, *_ = Job.objects.filter(task="inbox.new").order_by("number")
    assert (first.state, first.attempts, "knows its task" in first.error) == ("pending", 0, True)
    assert SECRET not in str(of_job(first))
    operations.cancel(cancelled.id), operations.cancel(deleted.id), operations.delete(deleted.id)
    list(inbox.purge())
    assert Inbox.objects.count() == 5

    insert("inbox.new", ["e"])
    assert [deployed.sweep() for _ in range(4)] == [4, 2, 0, None]
    drain()
    assert order() == ["behind", "last", "a", "b", "c", "d", "e"]
    job = Job.objects.get(id=first.id)
    assert (job.ordering_key, job.tags) == ("line:k", ["new:a"])
    assert Job.objects.filter(task="inbox.new").count() == 6


def test_a_sweeper_that_was_busy_finds_the_rows_that_have_begun_to_wait(db, monkeypatch):
    monkeypatch.setattr(reading, "_LOOK_EVERY", 600)
    monkeypatch.setattr(inbox, "GRACE", 0)
    old, busy = Service(db.app, "inbox.new"), Service(db.app)
    insert("nobodys"), old.sweep(), old.sweep()
    assert (busy.sweep(), busy.sweep()) == (0, None)
    insert("inbox.new", ["a"]), old.sweep(), old.sweep()
    assert (Inbox.objects.filter(waits_for="inbox.new").count(), busy.sweep()) == (1, 1)


@pytest.mark.databases
def test_nobody_can_start_a_placeholder_as_it_has_no_keys(db, monkeypatch):
    monkeypatch.setattr(inbox, "GRACE", 0)
    old, deployed = Service(db.app, "inbox.new"), Service(db.app)
    insert("inbox.new", ["a"]), old.sweep(), old.sweep()
    job = Job.objects.get()
    assert "as soon as one that knows" in explain(job, job.enqueued_at, show_data=False).text
    with pytest.raises(operations.Refused, match="knows its task"):
        operations.run_now(job.id)
    operations.cancel(job.id)
    for rows in (1, 0):  # before and after a sweeper that knows the task has seen the row
        with pytest.raises(operations.Refused, match="insert the row again"):
            operations.retry(job.id)
        assert Service(db.app).sweep() == rows
    operations.delete(job.id), list(inbox.purge())
    assert (deployed.sweep(), Job.objects.count(), Inbox.objects.count()) == (None, 0, 0)


def test_a_row_gives_up_when_any_unknown_job_would(db):
    insert("nobodys"), drain()
    job = Job.objects.get()
    assert timedelta(days=2.9) < job.wake_at - job.enqueued_at < timedelta(days=3.1)
    Job.objects.update(wake_at=F("enqueued_at"))
    assert len(dispatch.take_due(Phase.POSTPONED)[1]) == 1
    assert dispatch.postpone(job.id, Reason.UNKNOWN_TASK, "unknown").state == "gave_up"
    (group,) = errors.read(None, 10, task=None, show_data=True)["groups"]
    assert (group["gave_up"], group["can_be_retried"]) == (1, False)


@pytest.mark.databases
def test_an_empty_inbox_costs_no_query_and_a_batch_only_a_few(db, slow_clock):
    def count(rows):
        Inbox.objects.bulk_create(Inbox(task="inbox.bare") for _ in range(rows))
        with no_broker(), CaptureQueriesContext(connection) as queries:
            assert duties.do_due(duties.Sweep(), duties.read_due_work()) == rows
        Job.objects.all().delete()
        return len(queries)

    assert count(0) == 1
    assert count(2) == count(100)


def test_a_call_is_announced_once(db):
    def announced(sender, **_):
        heard.append(sender)

    heard = []
    signals.before_task_publish.connect(announced)
    try:
        insert("inbox.bare"), drain()
    finally:
        signals.before_task_publish.disconnect(announced)
    assert heard == ["inbox.bare"]
