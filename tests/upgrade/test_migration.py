"""The rows that the migration makes of the released version's, whatever interrupts it."""

import json
import re
import signal
from datetime import UTC, datetime, timedelta

import pytest
from django.contrib.auth.models import Permission
from django.core.management import CommandError, call_command
from django.db import DatabaseError, connection
from django.db.migrations.exceptions import IrreversibleError
from django.db.migrations.loader import MigrationLoader

from celery_reliable.migrations import _ledger_rows
from celery_reliable.models import Attempt, BreakerState, FollowUp, Job, Key, Kind, Phase
from celery_reliable.policy import keys

from . import tables
from .tables import migrate

BEFORE = "0002"
#: Tables to which nothing is copied, and of which one stands for all.
LEFT_EMPTY = "chord|member|limit|declared|lane|pause|place|report|sent|tag|inbox|inter|summary"
KILLED_IN_THE_THIRD_BATCH = """
import django, os
django.setup()
from django.core.management import call_command
from django.db import connection
from celery_reliable.migrations import _ledger_rows

def watch(execute, sql, *rest, batches=[]):
    done = execute(sql, *rest)
    if "INSERT INTO" in sql and "new_job" in sql:
        batches.append(sql)
        if len(batches) == 3:
            os.kill(os.getpid(), 9)
    return done

_ledger_rows.BATCH = 6
with connection.execute_wrapper(watch):
    call_command("migrate", "celery_reliable", skip_checks=True)
"""


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(_ledger_rows, "BATCH", 6)
    monkeypatch.setattr(_ledger_rows, "HEAD", 64)


@pytest.mark.databases
def test_each_row_is_carried(ids):
    old = {row["id"]: row for row in tables.read("job")}
    attempts = tables.read("attempt")
    migrate()
    jobs = {name: Job.objects.filter(id=job_id).first() for name, job_id in ids.items()}
    in_order = sorted(old.values(), key=lambda r: (r["enqueued_at"], r["position"], r["id"]))
    assert [row["id"] for row in tables.read("job")] == [row["id"] for row in in_order]

    corrupt = {ids[name] for name in ("bad_phase", "bad_state", "bad_count")}
    for row in tables.read("job"):
        before = old[row["id"]]
        changed = {name for name in row.keys() & before.keys() if row[name] != before[name]}
        if row["id"] in corrupt:
            assert (row["state"], row["reason"]) == ("gave_up", "corrupt")
            assert FollowUp.objects.get(job=row["number"]).outcome_owed
            assert "message" not in changed
        elif before["phase"] in (1, 2, 4) and before["finished_at"]:
            assert changed <= {"phase", "wake_at", "token"}
            assert (row["wake_at"], row["token"]) == (row["finished_at"], None)
        else:
            expected = {(3, "cancelled"): {"phase"}, (5, "pending"): {"phase", "wake_at"}}
            expected[10, "succeeded"] = {"state"}
            assert changed == expected.get((before["phase"], before["state"]), set())
        assert row["kinds"] == sum({key.kind for key in Key.objects.filter(job=row["number"])})
    assert {job.phase for job in Job.objects.all()} == set(Phase) - {Phase.POSTPONED}
    assert jobs["running"].lease == pytest.approx(1, abs=0.3)  # draining takes some off

    assert jobs["retried"].rules.retried and not jobs["sent"].rules.retried
    assert jobs["key_held"].rules.arguments == old[ids["key_held"]]["arguments_digest"] is not None
    assert jobs["bad_rules"].stored_rules == "{not json"
    assert jobs["later"].stored_rules == old[ids["later"]]["policy"]
    assert jobs["succeeded"].parent_id is jobs["succeeded"].root_id is None
    assert Job.objects.get(parent_id=ids["succeeded"]).root_id == ids["succeeded"]

    assert list(Attempt.objects.order_by("id").values_list("id", "job__id", "traceback")) == [
        (row["id"], row["job_id"], row["traceback"]) for row in attempts
    ]
    assert [a.outcome for a in jobs["succeeded"].history] == ["failed", "snoozed", "succeeded"]
    failed, snoozed, _ = jobs["succeeded"].history
    assert (failed.error_class, snoozed.error_class) == ("ValueError", None)
    assert re.fullmatch(r"shop/tasks.py:\d+ in perform", failed.place)
    assert Job.objects.get(family=ids["succeeded"]).parent_id == ids["succeeded"]
    later = Attempt.objects.create(job=jobs["later"], number=1)
    assert later.id > attempts[-1]["id"]

    check_keys(jobs, old)
    check_follow_ups(jobs)


def check_keys(jobs, old):
    held, freed = (jobs[name].key(Kind.IDEMPOTENCY) for name in ("key_held", "key_freed"))
    assert held.held == held.gate == keys.held_key("shop.keyed", keys.digest("held"), None)
    assert (held.text, held.digest, bool(held.held_until)) == ("held", keys.digest("held"), True)
    assert (freed.held, freed.gate) == (None, keys.held_key("shop.keyed", freed.digest, None))

    places = {name: job.key(Kind.ORDERING) for name, job in jobs.items() if job}
    places = {name: key for name, key in places.items() if key}
    for name, key in places.items():
        assert key.gate == keys.ordering_gate(old[jobs[name].id]["line"])
        assert key.position == (None if name == "turn_over" else jobs[name].number)
        assert key.held == (key.gate if name in ("line0", "stopping") else None)
    looked_at = {key.text for key in places.values() if key.look_at}
    assert places["turn_over"].look_at and looked_at == {"line:line", "line:over", "line:stopping"}

    waiting = [jobs[f"guarded{number}"].key(Kind.BREAKER) for number in range(3)]
    assert any(key.look_at for key in waiting)
    for key in waiting:
        due = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=key.position)
        assert due == key.job.due_at <= key.waiting_since
        assert BreakerState.objects.get(id=key.gate).open_until
    assert jobs["sent_guarded"].key(Kind.BREAKER).position is None

    duplicate = jobs["duplicate"].key(Kind.ORIGINAL)
    assert (duplicate.text, duplicate.original) == (jobs["original"].id, jobs["original"].number)
    assert duplicate.position == jobs["duplicate"].number
    for name in ("replaced", "replacing"):
        record = Job.objects.get(former__task_id=jobs[name].id)
        assert record.former.replacement == jobs[name].number
        assert record.key(Kind.IDEMPOTENCY).held is None
        assert jobs[name].key(Kind.IDEMPOTENCY).held == old[record.id]["held_key"] is not None


def check_follow_ups(jobs):
    names = {job.number: name for name, job in jobs.items() if job}
    found = {
        names[row.job_id]: (row.is_owed, row.next_owed, row.outcome_owed, row.hook, row.failures)
        for row in FollowUp.objects.all()
    }
    assert found == {
        **dict.fromkeys(("gave_up", "key_freed"), (False, False, False, "done", 0)),
        **dict.fromkeys(("opener0", "opener1"), (False, False, False, "done", 0)),
        **dict.fromkeys(("bad_phase", "bad_state", "bad_count"), (True, False, True, "owed", 0)),
        "replacement_owed": (True, True, True, "", 1),
        "hook-raises": (True, False, False, "owed", 1),
        "next_owed": (True, True, True, "", 0),
        "hook_owed": (True, False, True, "owed", 0),
        "revoke_owed": (True, False, True, "", 0),
    }
    assert names[FollowUp.objects.get(hook_was_tried=True).job_id] == "hook-raises"
    replaced = FollowUp.objects.get(replacement__isnull=False)
    assert bytes(replaced.replacement) == bytes(jobs["replacement_owed"].stored_result)


@pytest.mark.databases
def test_odd_rows_are_carried(db):
    migrate(BEFORE)
    now = datetime.now(UTC).replace(tzinfo=None).isoformat(" ", "microseconds")
    plain = {"task": "t", "message": b"", "policy": "{}", "enqueued_at": now}
    ended = {"state": "succeeded", "phase": 7, "finished_at": now}
    keyed = {"key_digest": "d" * 32, "held_until": now}
    headers = {"padding": "x" * 5000, "parent_id": "parent", "root_id": "root"}
    line = json.dumps({"headers": headers}, separators=(",", ":")).encode()
    rows = {
        # More calls at one instant than fit in a batch.
        **{f"tie{9 - place}": {"position": place // 2} for place in range(8)},
        "orphan": {"duplicate_of": "purged"},
        "alone~3": ended
        | keyed
        | {"duplicate_of": "alone", "revision": 3, "reason": "replaced", "held_key": "h" * 32},
        "failed~0": ended | keyed | {"duplicate_of": "failed", "reason": "replaced"},
        "failed": ended | {"state": "gave_up", "phase": 8, "hook": "failed", "follow_ups": 24},
        "refused": ended | {"phase": 1, "follow_up_error": "the broker did not take it: no"},
        "scoped": keyed | {"policy": '{"scope":"tenant"}'},
        "unclaimed": keyed | {"state": "running", "phase": 3, "held_key": "i" * 32},
        "unfinished": {"state": "succeeded", "phase": 7},
        "list": {"policy": "[]", "retried": True},
        "long 😀": {"message": b"1 0\n" + line + b"\n\xff", "error": "😀 100%"},
        "garbled": {"message": b'1 0\n\xff"parent_id":"'},
    }
    for job_id, fields in rows.items():
        tables.write("job", [plain | {"id": job_id} | fields])
    attempt = {"task": "t", "number": 1, "worker": "", "outcome": "", "error": "", "traceback": ""}
    tables.write("attempt", [attempt | {"job_id": name} for name in [*["gone"] * 7, "failed"]])
    tables.write("breakerstate", [{"id": "b", "key": "😀", "failures": 5, "probe": "orphan"}])
    migrate()
    jobs = {job.id: job for job in Job.objects.order_by("number")}
    assert jobs.keys() == rows.keys()
    assert [name[3] for name in jobs if name.startswith("tie")] == list("89674523")
    assert jobs["orphan"].key(Kind.ORIGINAL).original == 0
    assert jobs["alone~3"].former.replacement is None
    assert jobs["alone~3"].key(Kind.IDEMPOTENCY).held == "h" * 32
    assert jobs["failed"].key(Kind.IDEMPOTENCY).held is None  # for a retry to take again
    assert (jobs["failed"].hook, jobs["failed"].owed) == ("failed", None)
    assert jobs["refused"].owed.refused
    assert jobs["scoped"].key(Kind.IDEMPOTENCY).gate == keys.held_key("t", "d" * 32, "tenant")
    assert jobs["unclaimed"].reason == jobs["unfinished"].reason == "corrupt"
    assert jobs["unclaimed"].key(Kind.IDEMPOTENCY).held is None
    assert jobs["list"].stored_rules == "[]"
    long = jobs["long 😀"]
    assert (long.parent_id, long.root_id, long.error) == ("parent", "root", "😀 100%")
    assert Attempt.objects.get().job_id == jobs["failed"].number
    breaker = BreakerState.objects.get()
    assert (breaker.key, breaker.failures, breaker.probe_job) == ("😀", 5, jobs["orphan"].number)


def outcome():
    """The tables, but for gaps in the numbering and the time of the migration."""
    found = tables.everything()
    ranks = {row["number"]: rank for rank, row in enumerate(found["job"], 1)}
    for row in found["job"]:
        row["number"] = ranks[row["number"]]
    for row in found["key"]:
        del row["id"]
        row["look_at"] = bool(row["look_at"])
        if row["kind"] != Kind.BREAKER:
            row["position"] = ranks.get(row["position"])
        if row["kind"] == Kind.ORIGINAL:
            row["gate"] = ranks[int(row["gate"])]
            row["queued_gate"] = row["queued_gate"] and ranks[int(row["queued_gate"])]
    for row in found["followup"]:
        del row["wake_at"]
    for row in found["formerid"]:
        row["replacement"] = ranks[row["replacement"]]
    for table in ("key", "followup", "formerid", "attempt"):
        for row in found[table]:
            row["job"] = ranks[row["job"]]
    return found, definitions()


def definitions():
    with connection.cursor() as cursor:
        if connection.vendor == "sqlite":
            cursor.execute("SELECT name, sql FROM sqlite_master")
            return dict(cursor.fetchall())
        read = connection.introspection.get_constraints
        return {name: read(cursor, tables.PREFIX + name) for name in tables.names()}


class Interrupted(Exception):
    pass


@pytest.mark.databases
def test_an_interrupted_migration_is_repeated_with_the_same_outcome(site, ids):
    migrate(BEFORE)
    saved = {table: tables.read(table) for table in ("job", "attempt", "breakerstate")}
    migrate()
    expected = outcome()

    def restore():
        tables.empty("job")
        migrate(BEFORE)
        for table, rows in saved.items():
            tables.write(table, rows)

    restore()
    killed = site.spawn("-c", KILLED_IN_THE_THIRD_BATCH)
    assert killed.popen.wait(60) == -signal.SIGKILL, killed.output
    assert len(tables.read("new_job")) == 12
    migrate()
    assert outcome() == expected

    restore()
    seen = set()

    def stop_after_each_new_write(execute, sql, *rest):
        done = execute(sql, *rest)
        shape = re.sub(r"VALUES .*|IN \(.*", "", " ".join(str(sql).split()))
        shape = re.sub(rf"{tables.PREFIX}({LEFT_EMPTY}).*", "", re.sub(r"INDEX \S+ ON", "", shape))
        writes = shape.startswith(("ALTER", "CREATE", "DROP", "INSERT", "UPDATE", "DELETE"))
        if writes and shape not in seen:
            seen.add(shape)
            raise Interrupted
        return done

    # The command would spend most of the time on working out these states.
    loader = MigrationLoader(connection)
    step = loader.get_migration("celery_reliable", "0003_ledger")
    (operation,) = step.operations
    states = [loader.project_state((step.app_label, step.name), at_end) for at_end in (False, True)]
    while True:
        try:
            with (
                connection.execute_wrapper(stop_after_each_new_write),
                connection.schema_editor(atomic=False) as editor,
            ):
                operation.database_forwards(step.app_label, editor, *states)
            break
        except Interrupted:
            if "job" in tables.names():  # which any process may then write to
                assert len(tables.read("job")) == len(saved["job"])
    assert len(seen) > 40
    migrate()
    assert outcome() == expected


@pytest.mark.databases
def test_it_goes_back_only_without_jobs(db):
    migrate()
    row = {"id": "one", "task": "t", "message": b"", "stored_rules": "{}"}
    with pytest.raises(DatabaseError, match="reliable_job_phase"):
        tables.write("job", [row | {"state": "running"}])
    tables.write("job", [row])
    with pytest.raises(IrreversibleError, match="Restore a backup"):
        migrate(BEFORE)
    assert (Job.objects.get().id, "step" in tables.names()) == ("one", True)
    tables.empty("job")
    migrate("zero")
    assert tables.names() == []


@pytest.mark.databases
def test_a_foreign_key_to_jobs_stops_it_before_it_starts(db):
    migrate(BEFORE)
    job_id = Job._meta.get_field("id").db_type(connection)
    with connection.cursor() as cursor:
        cursor.execute(
            f"CREATE TABLE invoice (job {job_id}, "
            "FOREIGN KEY (job) REFERENCES celery_reliable_job (id))"
        )
    with pytest.raises(CommandError, match="invoice"):
        migrate()
    assert "job" in tables.names()


@pytest.mark.databases("sqlite")
def test_permissions_stay(db):
    call_command("migrate", "auth", verbosity=0)
    migrate(BEFORE)
    rows = Permission.objects.values_list("pk", "codename", "content_type", "content_type__model")
    before = set(rows.all())
    migrate()
    assert set(rows.exclude(codename__in=("view_job_data", "pause_jobs", "stop_job"))) == before
    assert {"retry_job", "reset_breaker"} <= {row[1] for row in before}


def test_postgresql_has_its_tables_tuned_and_keeps_no_temporary_name(db):
    migrate()
    with connection.cursor() as cursor:
        cursor.execute("""
            SELECT c.relname, c.reloptions, toast.reloptions FROM pg_class c
            LEFT JOIN pg_class toast ON toast.oid = c.reltoastrelid WHERE c.relname ~ 'reliable'
        """)
        options = {name.removeprefix(tables.PREFIX): rest for name, *rest in cursor.fetchall()}
    assert not [name for name in options if re.search(r"(^|_)(old|new)_|pkey\d", name)]
    for table in ("job", "key", "followup", "member", "limit", "lane"):
        for found in options[table]:
            assert "autovacuum_vacuum_scale_factor=0.01" in found
    with connection.cursor() as cursor:
        cursor.execute("""
            SELECT attname FROM pg_attribute
            WHERE attrelid = 'celery_reliable_job'::regclass AND attcompression = 'l'
        """)
        assert sorted(cursor.fetchall()) == [("message",), ("stored_result",)]
