"""What a caller sees: keys, bad input, and cost."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from asgiref.sync import async_to_sync
from django.db import OperationalError, connection, transaction
from django.test.utils import CaptureQueriesContext
from kombu.exceptions import EncodeError

from celery_reliable import IdempotencyConflict, MessageTooLarge, operations, testing
from celery_reliable.broker.message import Message
from celery_reliable.ledger import retention, time_travel
from celery_reliable.models import Attempt, Job
from celery_reliable.policy.rules import load_rules
from tests.harness.waiting import free_port, wait_for
from tests.project.shop import habits, tasks
from tests.project.shop.journal import notes
from tests.project.shop.models import Entry
from tests.site import job, runs, use_database

pytestmark = [pytest.mark.databases, pytest.mark.usefixtures("db")]


def test_a_key_is_held_while_unfinished_and_for_its_ttl():
    first = tasks.keyed.delay("a", key=7)
    again = tasks.keyed.delay("b", key="7")
    assert (first.duplicate, again.duplicate, again.id) == (False, True, first.id)
    assert not tasks.singleton.delay("other task", key=7).duplicate
    testing.drain()
    assert tasks.keyed.delay("c", key=7).id == first.id
    assert not tasks.singleton.delay("no ttl", key=7).duplicate
    time_travel.let_pass(24 * 3600)
    assert not tasks.keyed.delay("d", key=7).duplicate


def test_giving_up_and_cancelling_free_the_key():
    tasks.keyed.delay("a", "give_up", key=1)
    testing.drain()
    second = tasks.keyed.delay("b", key=1)
    operations.cancel(second.id)
    assert [second.duplicate, tasks.keyed.delay("c", key=1).duplicate] == [False, False]


def test_purging_never_frees_a_key_early_and_spares_give_ups():
    held, failed = tasks.keyed.delay("held", key=1), tasks.work.delay("failed", "fail")
    for n in range(3):
        tasks.work.delay(f"n{n}", "fail ok")
    testing.drain(skip_waits=True)
    pending = tasks.work.delay("pending")
    purge = lambda **ages: sum(retention.purge_jobs(retention.ages(**ages)))  # noqa: E731
    assert purge(retention=3600, gave_up_retention=None) == 0
    wait_for(
        lambda: purge(retention=0, gave_up_retention=None) is not None and Job.objects.count() == 3
    )
    assert {row.id for row in Job.objects.all()} == {held.id, failed.id, pending.id}
    assert set(Attempt.objects.values_list("job__id", flat=True)) == {failed.id}
    time_travel.let_pass(24 * 3600)
    assert purge(retention=0, gave_up_retention=0) == 2


def test_keys_and_ids_that_a_collation_would_confuse():
    texts = ["a", "A", "a ", "á", "ß", "ss", "😀", "😁", "%s", "'; --", "x" * 500]
    assert not any(
        tasks.keyed.delay("n", key=key).duplicate for key in [*texts, "\0", "y" * 9999, "y" * 10000]
    )
    for text in texts:
        assert not tasks.echo.apply_async(task_id=text).duplicate
    testing.drain()
    assert [job(text).state for text in texts] == ["succeeded"] * len(texts)


def test_a_literal_key_with_other_arguments_leaves_the_transaction_usable():
    first = tasks.work.apply_async(("a",), idempotency_key="k")
    with transaction.atomic():
        assert tasks.work.apply_async(
            kwargs={"name": "a", "script": "ok"}, idempotency_key="k"
        ).duplicate
        with pytest.raises(IdempotencyConflict) as conflict:
            tasks.work.apply_async(("b",), idempotency_key="k")
        Entry.objects.create(name="still usable")
    assert (conflict.value.job_id, Job.objects.count(), Entry.objects.count()) == (first.id, 1, 1)


def test_an_id_is_one_job():
    tasks.work.apply_async(("a",), task_id="mine")
    assert tasks.work.apply_async(("a",), task_id="mine").duplicate
    with pytest.raises(IdempotencyConflict):
        tasks.work.apply_async(("b",), task_id="mine")


RACER = """
import json, random
note("ready", "racer"); wait_at("go")
ids = {}
for key in range(25):
    style = random.Random(f"{me}-{key}").choice(["bare", "atomic", "rollback"])
    if style != "bare":
        with transaction.atomic():
            keyed.delay("a", key=key)
            Entry.objects.create(name=style)
            transaction.set_rollback(style == "rollback")
    ids[key] = keyed.delay("a", key=key).id
note("ids", json.dumps(ids))
"""


def test_eight_processes_race_on_each_key(db):
    racers = [db.script(f"me = {n}\n{RACER}") for n in range(8)]
    wait_for(lambda: len(notes("ready")) == 8, 90)
    db.open_gate("go")
    assert [racer.popen.wait(90) for racer in racers] == [0] * 8
    (agreed,) = {note["name"] for note in notes("ids")}
    assert set(json.loads(agreed).values()) == set(Job.objects.values_list("id", flat=True))
    assert Job.objects.count() == 25
    assert set(Entry.objects.values_list("name", flat=True)) == {"atomic"}


def test_bad_calls_raise_in_the_caller_and_store_nothing():
    for error, cause, call in (
        (TypeError, "missing", lambda: tasks.work.delay()),
        (TypeError, "unexpected", lambda: tasks.work.delay("a", colour="red")),
        (EncodeError, "not JSON serializable", lambda: tasks.echo.delay(object())),
        (EncodeError, "headers", lambda: tasks.echo.apply_async(headers={"a": object()})),
        (MessageTooLarge, "shop.echo", lambda: tasks.echo.delay("x" * 8 * 2**20)),
        (ValueError, "countdown of shop.echo", lambda: tasks.echo.apply_async(countdown="soon")),
        (ValueError, "eta of shop.echo", lambda: tasks.echo.apply_async(eta=5)),
        (ValueError, "512 characters", lambda: tasks.echo.apply_async(task_id="x" * 513)),
        (ValueError, "is empty", lambda: tasks.echo.apply_async(idempotency_key=" ")),
        (TypeError, "missing", lambda: tasks.work.delay_many([("a",), ()])),
        (TypeError, "tuples", lambda: tasks.work.delay_many(["a"])),
    ):
        with transaction.atomic():
            with pytest.raises(error, match=cause):
                call()
            assert not Job.objects.exists()


def test_a_message_just_under_the_limit_is_stored_whole():
    value = "it's " * (8 * 2**20 // 5 - 20_000)
    tasks.echo.delay(value)
    assert testing.enqueued()[0].args == (value,)
    if connection.vendor == "mysql":
        with pytest.raises(MessageTooLarge, match="max_allowed_packet"):
            tasks.echo.delay("'" * (8 * 2**20 - 200))  # each one is escaped


def test_an_unreachable_database_raises_in_the_caller(db):
    unreachable = {"PORT": free_port(), "NAME": "/nowhere/ledger"}
    use_database(db.settings["DATABASES"]["default"] | unreachable)
    with pytest.raises(OperationalError):
        tasks.echo.delay()


def test_countdown_and_eta_are_due_times():
    eta = datetime.now(UTC) + timedelta(days=400)
    assert job(tasks.echo.apply_async(eta=eta)).due_at == eta
    for countdown in (5400, "1h30m", timedelta(minutes=90)):
        row = job(tasks.echo.apply_async(countdown=countdown))
        assert row.due_at - row.enqueued_at == timedelta(minutes=90)
    assert testing.drain() == []


def test_async_views():
    async def view():
        return await tasks.work.adelay("a"), await tasks.work.aapply_async(("b",), queue="q")

    assert [job(result).queue == "q" for result in async_to_sync(view)()] == [False, True]


def test_delay_many_honours_keys_and_order():
    earlier = tasks.keyed.delay("earlier", key=3)
    results = tasks.keyed.delay_many([{"name": f"n{n}", "key": n % 600} for n in range(1200)])
    assert [r.id for r in results[:600]] == [r.id for r in results[600:]]
    assert (results[3].id, sum(r.duplicate for r in results)) == (earlier.id, 601)
    assert Job.objects.count() == 600
    Job.objects.all().delete()
    tasks.ordered.delay_many(tasks.ordered.s(f"n{n}", key=1) for n in range(20))
    testing.drain()
    assert [run["name"] for run in notes("start")] == [f"n{n}" for n in range(20)]


def test_manual_transactions():
    transaction.set_autocommit(False)
    try:
        tasks.work.delay("a")
        transaction.commit()
    finally:
        transaction.set_autocommit(True)
    testing.drain()
    assert runs("a") == 1


def test_enqueueing_is_one_statement():
    for _ in range(6):
        tasks.echo.delay()
    with CaptureQueriesContext(connection) as queries:
        tasks.echo.delay()
    assert [query["sql"].split()[0] for query in queries] == ["INSERT"]


def test_ordering_by_a_selected_time_can_use_its_index():
    rows = Job.objects.order_by("-wake_at").values_list("pk", "wake_at")
    with CaptureQueriesContext(connection) as queries:
        list(rows)
    assert "wake_at" in queries[0]["sql"].partition("ORDER BY")[2]


def test_format_1_stays_readable():
    """Users have stored this. Never change it; add a case for each new format."""
    message = Message.load(FORMAT_1)
    request = message.request(["json"])
    assert (request.id, request.args, request.kwargs) == ("job-1", ["a"], {"script": "ok"})
    policy = '{"waits":[60.0],"attempts":3,"jitter":0.1,"key_ttl":86400.0,"hook":true}'
    Job.objects.create(
        id="job-1", task="shop.work", queue="celery", message=FORMAT_1, stored_rules=policy
    )
    assert [(row.state, row.rules.backoff.waits) for row in testing.drain()] == [
        ("succeeded", (60, 60))
    ]


FORMAT_1 = (
    b"1 0090e293\n"
    b'{"content_type":"application/json","content_encoding":"utf-8","headers":{"lang":"py",'
    b'"task":"shop.work","id":"job-1","retries":0,"root_id":"job-1"},"properties":'
    b'{"correlation_id":"job-1","delivery_mode":2},"exchange":"","routing_key":"celery",'
    b'"declare":["celery"]}\n[["a"], {"script": "ok"}, {"callbacks": null, "chain": null}]'
)
FORMAT_2 = bytes.fromhex(
    "320a38ace8c40c0ea3690a2acec82fd02bcf2fca8625a5acfc245d4325d47480886f882c46f0620426cc14f470a7"
    "30549512954001ab549c5c94595002ca8bf9d94ab8821939506b63014bca6c93"
)


@pytest.mark.databases("postgresql")
def test_the_callers_connection_keeps_its_own_rules(db):
    use_database(
        db.settings["DATABASES"]["default"] | {"CONN_HEALTH_CHECKS": True, "CONN_MAX_AGE": None}
    )
    for _ in range(10):
        tasks.echo.delay()
    with db.database.down():
        connection.close_if_unusable_or_obsolete()  # as between two requests
    tasks.echo.delay()
    transaction.set_autocommit(False)
    tasks.echo.delay_many([()])
    with connection.cursor() as cursor:
        cursor.execute("SHOW idle_in_transaction_session_timeout")
        assert cursor.fetchone() == ("0",)


def test_format_2_stays_readable():
    assert Message.load(FORMAT_2) == Message.load(FORMAT_1)
    usual = load_rules('{"v":2}')
    assert (usual.backoff.waits, usual.backoff.jitter) == ((60, 300, 1800, 7200, 21600), 0.1)
    assert usual.key_ttl == 86400


def test_a_small_job_stores_little():
    row = Job.objects.get(id=tasks.add.delay(1234, 5).id)
    assert len(row.message) + len(row.stored_rules) < 280


def test_a_small_message_is_compressed_however_it_gets_into_its_row():
    with testing.no_broker():
        tasks.add.delay_many([(1, 2), (3, 4)])
        habits.insisting.delay("ignore")  # whose retry replaces its message
    testing.drain()
    messages = Job.objects.values_list("message", flat=True)
    assert [bytes(message)[:2] for message in messages] == [b"2\n"] * 3
