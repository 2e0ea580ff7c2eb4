"""What each feature costs on PostgreSQL, counted on the wire, where BEGIN and COMMIT count too."""

from functools import partial

import pytest
from celery.app.trace import build_tracer
from django.db import DataError, connection

from celery_reliable import Breaker, reliable_task
from celery_reliable.broker.message import MARK
from celery_reliable.db import connections
from celery_reliable.db.clock import Now
from celery_reliable.execution.slot import SoleSlot
from celery_reliable.execution.tracing import claim_request_for, trace
from celery_reliable.ledger import interventions, recovery
from celery_reliable.ledger.claims import ClaimRequest
from celery_reliable.models import Job, Lease
from tests.project.shop import tasks


def task(name, **options):
    def empty(n): ...

    return reliable_task(name=f"statements.{name}", **options)(empty)


#: To enqueue, and to run. With its gate open, a job needs at most twice a plain one's.
STATEMENTS = {
    "plain": (task("plain"), 1, 2),
    "breaker": (task("breaker", breaker=Breaker("{n}")), 2, 2),
    "ordering key": (task("ordered", ordering_key="{n}"), 2, 3),
    "both": (task("both", ordering_key="{n}", breaker=Breaker("{n}")), 2, 3),
    "idempotency key": (task("keyed", idempotency_key="{n}"), 2, 3),
    "chain of two": (lambda n: (tasks.add.s(n, 1) | tasks.add.s(2))(), 1, 7),
}


def work(site):
    """What a worker's pool does with each message."""
    with site.app.connection_for_read() as broker:
        while message := broker.default_channel.basic_get(site.queue, no_ack=True):
            request, (args, kwargs, canvas) = dict(message.headers), message.decode()
            request |= canvas | {"delivery_info": {}}
            task = site.app.tasks[request["task"]]
            job_id = request["id"]
            claim_request = claim_request_for(task, job_id, request[MARK], job_id[-12:], "w")
            request[MARK] = SoleSlot(site.app, claim_request, follow_up=False)
            tracer = build_tracer(task.name, task, app=site.app)
            trace(task, tracer, request["id"], args, kwargs, request)


def test_only_the_clearing_of_a_mark_commits_without_waiting_for_the_disk(db):
    with connection.cursor() as cursor:
        cursor.execute("""
            CREATE TABLE waits (id serial, marked bool, setting text);
            CREATE FUNCTION note_wait() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                INSERT INTO waits (marked, setting)
                VALUES (NEW.look_at IS NOT NULL, current_setting('synchronous_commit'));
                RETURN NEW;
            END $$;
            CREATE TRIGGER note_wait AFTER UPDATE ON celery_reliable_key
            FOR EACH ROW EXECUTE FUNCTION note_wait()
        """)
        try:
            STATEMENTS["idempotency key"][0].delay_many([(1,), (2,)]), work(db)
            cursor.execute("SELECT marked, setting FROM waits ORDER BY id")
            assert cursor.fetchall() == [(True, "on"), (False, "off")] * 2
        finally:
            cursor.execute("DROP FUNCTION note_wait CASCADE; DROP TABLE waits")


def test_the_statements_of_each_feature(db, tmp_path):
    def count(wrapper, action):
        with open(tmp_path / "trace", "w") as log:
            wrapper.connection.pgconn.trace(log.fileno())
            action()
            wrapper.connection.pgconn.untrace()
        return (tmp_path / "trace").read_text().count("\tCommandComplete\t")

    tasks.echo.delay(), work(db)
    with connections.private():
        kept = connections.connection()
    found = {}
    for number, (name, (call, *_)) in enumerate(STATEMENTS.items()):
        for n in range(10 * number, 10 * number + 6):  # until its statements are prepared
            found[name] = (
                count(connection, partial(getattr(call, "delay", call), n)),
                count(kept, partial(work, db)),
            )
    assert found == {name: tuple(counts) for name, (_, *counts) in STATEMENTS.items()}
    assert set(Job.objects.values_list("state", flat=True)) == {"succeeded"}


def test_a_nul_does_not_cut_an_id_short(db):
    job_id = tasks.echo.delay().id
    with pytest.raises(DataError, match="NUL"), connections.private():
        interventions.cancel(f"{job_id}\0x")
    assert Job.objects.get().state == "pending"


@pytest.mark.databases
def test_a_renewal_opens_no_transaction(db):
    """A link that stalled inside one would keep the lease's row from the next connection."""
    request, seen = ClaimRequest("job", 0, "token", "worker", 60), []

    def watch(execute, sql, params, many, context):
        seen.append(context["connection"].in_atomic_block)
        return execute(sql, params, many, context)

    with connections.private(), connections.connection().execute_wrapper(watch):
        recovery.renew([], [request._replace(token=str(n)) for n in range(500)] + [request])
        recovery.renew([request], [])
    assert set(seen) == {False}
    renewed = Lease.objects.get(until__gt=Now(50))
    assert (renewed.token, bool(renewed.job_id), Lease.objects.count()) == ("token", False, 501)
