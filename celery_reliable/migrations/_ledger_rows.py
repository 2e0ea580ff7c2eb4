"""The rows of 0003_ledger: from one wide table of jobs to a job with its keys and follow-up.

This knows both layouts by itself, so that it does the same whatever becomes of the ledger's code.
Each function may be interrupted and called again.
"""

import hashlib
import json
from collections import defaultdict
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from django.db.models import BinaryField, F, Func, Max, OuterRef, Subquery
from django.db.transaction import atomic

from celery_reliable.policy.errors import kind_of

#: Older builds of SQLite take at most 999 parameters.
BATCH = 900
#: The bytes of a message in which its line of headers nearly always ends.
HEAD = 4096
MAX_ID = 512
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

WAITING, RUNNING, STOPPING, HELD, SUCCEEDED, GAVE_UP, CANCELLED = 1, 3, 4, 6, 7, 8, 9
WAS_BEHIND = 5
ORIGINAL, ORDERING, IDEMPOTENCY, BREAKER = 1, 2, 4, 8

_CLAIMED = f"phase = {RUNNING} AND token IS NOT NULL AND started_at IS NOT NULL"
_OWING = "state IN ('succeeded', 'gave_up', 'cancelled') AND phase IN (1, 2, 4, 5, 6)"
_SOUND = f"""
    attempts >= 0 AND crashes >= 0 AND sends >= 0 AND (
        finished_at IS NULL AND (
            state = 'pending' AND phase IN (1, 2, 5, 6) OR state = 'running' AND {_CLAIMED}
        ) OR finished_at IS NOT NULL AND (
            state = 'succeeded' AND phase IN (7, 10) OR state = 'gave_up' AND phase = 8
            OR state = 'cancelled' AND (phase = 9 OR {_CLAIMED}) OR {_OWING}
        )
    )
"""
_PHASE = f"""
    CASE WHEN {_OWING} THEN
        CASE state WHEN 'succeeded' THEN {SUCCEEDED} WHEN 'gave_up' THEN {GAVE_UP} ELSE {CANCELLED} END
    WHEN state = 'cancelled' AND phase = {RUNNING} THEN {STOPPING}
    WHEN phase = {WAS_BEHIND} THEN {HELD} ELSE phase END
"""
_WAKE_AT = (
    f"CASE WHEN {_OWING} THEN finished_at WHEN phase = {WAS_BEHIND} THEN NULL ELSE wake_at END"
)
_ENDED_AT = "COALESCE(finished_at, started_at, enqueued_at)"
_CORRUPT = "its state, its phase and its counts did not fit together when the tables were upgraded"


def _if_sound(sound, corrupt):
    return f"CASE WHEN {_SOUND} THEN {sound} ELSE {corrupt} END"


#: Each new column of a job, from the old ones.
_JOB = {
    **{name: name for name in ("id", "task", "queue", "priority", "message", "revision", "worker")},
    **{name: name for name in ("enqueued_at", "due_at", "started_at")},
    **{name: name for name in ("schedule_id", "scheduled_for")},
    **{n: f"CASE WHEN {n} < 0 THEN 0 ELSE {n} END" for n in ("attempts", "crashes", "sends")},
    "stored_rules": "policy",
    "state": _if_sound("CASE WHEN phase = 10 THEN 'sent' ELSE state END", "'gave_up'"),
    "phase": _if_sound(_PHASE, GAVE_UP),
    "wake_at": _if_sound(_WAKE_AT, _ENDED_AT),
    "finished_at": _if_sound("finished_at", _ENDED_AT),
    "token": _if_sound(f"CASE WHEN {_OWING} THEN NULL ELSE token END", "NULL"),
    "expires_at": _if_sound("expires_at", "NULL"),
    "reason": _if_sound("reason", "'corrupt'"),
    "error": _if_sound("error", f"'{_CORRUPT}'"),
    "stored_result": _if_sound("result", "NULL"),
    "kinds": " + ".join(
        f"CASE WHEN {column} IS NULL THEN 0 ELSE {kind} END"
        for column, kind in (("line", ORDERING), ("key_digest", IDEMPOTENCY), ("breaker", BREAKER))
    ),
}
_READ = (
    *("id", "task", "queue", "priority", "policy", "retried", "arguments_digest", "phase"),
    *("reason", "due_at", "wake_at", "started_at", "held_since"),
    *("continuation_owed", "hook", "follow_ups", "follow_up_error"),
    *("idempotency_key", "key_digest", "held_key", "held_until"),
    *("ordering_key", "line", "turn", "turn_over", "breaker_key", "breaker"),
)
_ATTEMPT = (
    *("id", "task", "number", "worker", "started_at", "finished_at"),
    *("outcome", "error", "traceback"),
)


def digest(*parts):
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def _object(text):
    """The JSON object in `text`, or None if it is damaged."""
    with suppress(ValueError, TypeError, RecursionError):
        found = json.loads(text)
        return found if isinstance(found, dict) else None
    return None


def _head(length):
    return Func("message", 1, length, function="SUBSTR", output_field=BinaryField())


def _is_id(value):
    return isinstance(value, str) and 0 < len(value) <= MAX_ID and value.isprintable()


class Rows:
    def __init__(self, connection, old, new, now):
        """`old` and `new` have the historical models of each layout, by name."""
        self.connection, self.old, self.new, self.now = connection, old, new, now
        self.old_jobs, self.jobs = self._all(old["Job"]), self._all(new["Job"])
        self.keys, self.follow_ups = self._all(new["Key"]), self._all(new["FollowUp"])

    def _all(self, model):
        return model._base_manager.using(self.connection.alias)

    def _table(self, model):
        return self.connection.ops.quote_name(model._meta.db_table)

    def _execute(self, sql, params):
        with self.connection.cursor() as cursor:
            cursor.execute(sql, params)

    def copy_jobs(self):
        last = self.jobs.order_by("-number").values_list("number", "id", named=True).first()
        while True:
            with atomic(self.connection.alias):
                self._insert_after(last and last.id)
                rows = self.jobs.filter(number__gt=last.number if last else 0).order_by("number")
                batch = list(rows.values_list("number", "id", "phase", "reason", named=True))
                if not batch:
                    return
                self._complete(batch)
            last = batch[-1]

    def _insert_after(self, job_id):
        """Messages and results stay in the database, which numbers the jobs in this order."""
        old = self._table(self.old["Job"])
        time, place = (
            f"(SELECT {n} FROM {old} WHERE id = %s)" for n in ("enqueued_at", "position")
        )
        after = f"""
            WHERE enqueued_at >= {time}
            AND (enqueued_at > {time} OR position > {place} OR position = {place} AND id > %s)
        """
        self._execute(
            f"""
            INSERT INTO {self._table(self.new["Job"])} ({", ".join(_JOB)})
            SELECT {", ".join(_JOB.values())} FROM {old} {"" if job_id is None else after}
            ORDER BY enqueued_at, position, id LIMIT {BATCH}
            """,
            [] if job_id is None else [job_id] * 5,
        )

    def _complete(self, batch):
        """Give jobs that were just inserted what SQL cannot work out."""
        rows = self.old_jobs.filter(pk__in=[job.id for job in batch]).annotate(head=_head(HEAD))
        olds = {old.id: old for old in rows.values_list(*_READ, "head", named=True)}
        keys, follow_ups, changes, watched = [], [], [], set()
        for job in batch:
            old = olds[job.id]
            stored, lineage = _stored_rules(old), self._lineage(old)
            if stored != old.policy or any(lineage):
                changes.append((stored, *lineage, lineage[1], job.number))
            keys += self._keys(job, old, watched)
            follow_ups += self._follow_up(job, old)
        self.keys.bulk_create(keys)
        self.follow_ups.bulk_create(follow_ups)
        owed = {follow_up.job_id for follow_up in follow_ups if follow_up.next_owed}
        if replaced := [j.number for j in batch if j.number in owed and j.reason == "replaced"]:
            result = Subquery(self.jobs.filter(number=OuterRef("job")).values("stored_result"))
            self.follow_ups.filter(job__in=replaced).update(replacement=result)
        if changes:
            with self.connection.cursor() as cursor:
                cursor.executemany(
                    f"UPDATE {self._table(self.new['Job'])} "
                    "SET stored_rules = %s, parent_id = %s, root_id = %s, family = %s WHERE number = %s",
                    changes,
                )

    def _lineage(self, old):
        """The ids of its parent and its root, from the second line of its message."""
        head, length = bytes(old.head or b"") if not isinstance(old.head, str) else b"", HEAD
        while len(head) == length and head.count(b"\n") < 2 and length < 2**20:
            length *= 16
            head = bytes(self.old_jobs.filter(pk=old.id).values_list(_head(length), flat=True)[0])
        if b'"parent_id":"' in head:
            with suppress(LookupError, TypeError, AttributeError):
                headers = _object(head.split(b"\n", 2)[1])["headers"]
                parent, root = headers["parent_id"], headers.get("root_id")
                if _is_id(parent):
                    return parent, root if _is_id(root) else None
        return None, None

    def _keys(self, job, old, watched):
        """`watched` has the gates that a key of this batch already has looked at."""

        def key(kind, text, key_digest, gate, **place):
            made = self.new["Key"](job_id=job.number, kind=kind, text=text, gate=gate, **place)
            made.digest = key_digest
            return made

        def look_once(gate):
            first = gate not in watched
            watched.add(gate)
            return self.now if first else None

        is_open = job.phase < SUCCEEDED
        if old.line is not None:
            gate, place = digest("ordering", old.line), {}
            if is_open:
                place["position"] = job.number
                if old.turn == old.line and old.started_at:
                    place["held"] = gate
            if old.turn_over or (old.turn and not is_open):
                place["look_at"] = self.now
            elif job.phase == HELD:
                place["look_at"] = look_once(gate)
            yield key(ORDERING, old.ordering_key, old.line, gate, **place)
        if old.key_digest is not None:
            scope = (_object(old.policy) or {}).get("scope")
            gate = old.held_key or digest(old.task, old.key_digest, *[scope] * (scope is not None))
            place = {"held": None if job.phase == GAVE_UP else old.held_key}
            place["held_until"] = old.held_until
            yield key(IDEMPOTENCY, old.idempotency_key, old.key_digest, gate, **place)
        if old.breaker is not None:
            place = {}
            if job.phase == old.phase == HELD:
                place["position"] = max((old.due_at - EPOCH) // timedelta(microseconds=1), 0)
                place |= {"waiting_since": old.held_since, "look_at": look_once(old.breaker)}
            yield key(BREAKER, old.breaker_key, old.breaker, old.breaker, **place)

    def _follow_up(self, job, old):
        if job.phase < SUCCEEDED:
            return
        owed, hook, rules = old.continuation_owed, old.hook, {}
        newly_corrupt = job.reason == "corrupt" and old.reason != "corrupt"
        if newly_corrupt or old.phase < SUCCEEDED:
            rules = _object(old.policy) or {}
            when = {"phase": WAITING, "wake_at": max(old.wake_at, self.now)}
            if newly_corrupt:
                owed, when["wake_at"] = True, self.now
                hook = hook or ("owed" if rules.get("hook") else "")
        elif hook in ("done", "failed"):
            owed, when = False, {"phase": SUCCEEDED, "wake_at": old.wake_at}
        else:
            return
        goes_on = job.phase == SUCCEEDED and (rules.get("canvas") or job.reason == "replaced")
        refused = old.follow_up_error.startswith("the broker did not take it")
        crashed = old.follow_up_error.startswith("WorkerLostError")
        yield self.new["FollowUp"](
            job_id=job.number,
            queue=old.queue,
            priority=old.priority,
            **when,
            outcome_owed=owed,
            next_owed=bool(owed and goes_on),
            hook=hook,
            hook_was_tried=bool(old.follow_ups and not (owed or refused or crashed)),
            failures=old.follow_ups,
            error=old.follow_up_error,
            refused=refused,
        )

    def copy_attempts(self):
        """They keep their ids, and so their order."""
        old, new = self.old["Attempt"], self.new["Attempt"]
        insert = f"""
            INSERT INTO {self._table(new)} (job, {", ".join(_ATTEMPT)})
            SELECT j.number, {", ".join(f"a.{name}" for name in _ATTEMPT)}
            FROM {self._table(old)} a JOIN {self._table(self.new["Job"])} j ON j.id = a.job_id
            WHERE a.id > %s AND a.id <= %s
        """
        last = self._all(new).aggregate(last=Max("id"))["last"] or 0
        ids = self._all(old).order_by("id").values_list("id", flat=True)
        while batch := list(ids.filter(id__gt=last)[:BATCH]):
            self._execute(insert, [last, batch[-1]])
            last = batch[-1]

    def classify_attempts(self):
        attempts, last = self._all(self.new["Attempt"]), 0
        rows = attempts.filter(place=None).order_by("pk")
        rows = rows.values_list("pk", "outcome", "error", "traceback")
        while batch := list(rows.filter(pk__gt=last)[:BATCH]):
            alike = defaultdict(list)
            for pk, *texts in batch:
                alike[kind_of(*texts)].append(pk)
            for (error_class, place), ids in alike.items():
                attempts.filter(pk__in=ids).update(error_class=error_class, place=place)
            last = batch[-1][0]

    def copy_breakers(self):
        old, new = self.old["BreakerState"], self.new["BreakerState"]
        kept = ("id", self.connection.ops.quote_name("key"), "failures", "open_until", "changed_at")
        with atomic(self.connection.alias):
            self._execute(f"DELETE FROM {self._table(new)}", [])
            self._execute(
                f"""
                INSERT INTO {self._table(new)} (probe_job, {", ".join(kept)})
                SELECT j.number, {", ".join(f"b.{name}" for name in kept)} FROM {self._table(old)} b
                LEFT JOIN {self._table(self.new["Job"])} j ON j.id = b.probe
                """,
                [],
            )

    def link_jobs(self):
        """What a job says of another by its id, once both have their numbers."""
        rows = self.old_jobs.filter(duplicate_of__isnull=False).order_by("pk")
        rows = rows.values_list("id", "duplicate_of", "revision", named=True)
        batch = list(rows[: BATCH // 2])
        while batch:
            with atomic(self.connection.alias):
                self._link(batch)
            batch = list(rows.filter(pk__gt=batch[-1].id)[: BATCH // 2])

    def _link(self, batch):
        named = self.jobs.filter(id__in={name for old in batch for name in old[:2]})
        jobs = {j.id: j for j in named.values_list("id", "number", "phase", "reason", named=True)}
        numbers = [jobs[old.id].number for old in batch]
        former_ids = self._all(self.new["FormerId"])
        done = {
            *former_ids.filter(job__in=numbers).values_list("job", flat=True),
            *self.keys.filter(job__in=numbers, kind=ORIGINAL).values_list("job", flat=True),
        }
        records, duplicates = [], []
        for old in batch:
            job, other = jobs[old.id], jobs.get(old.duplicate_of)
            if job.number in done:
                continue
            suffix = f"~{old.revision}"
            if old.id == old.duplicate_of[: MAX_ID - len(suffix)] + suffix:
                record = self.new["FormerId"](job_id=job.number, task_id=old.duplicate_of)
                records.append(record)
                if other and job.reason == "replaced":
                    record.replacement = other.number
                    self._hand_over_key(job, other)
            else:
                key = self.new["Key"](job_id=job.number, kind=ORIGINAL, text=old.duplicate_of)
                key.gate = str(other.number if other else 0)
                key.position = job.number if job.phase < SUCCEEDED else None
                duplicates.append(key)
        former_ids.bulk_create(records)
        self.keys.bulk_create(duplicates)
        self._add_kind([key.job_id for key in duplicates], ORIGINAL)

    def _hand_over_key(self, record, replacement):
        for key in self.keys.filter(job=record.number, kind=IDEMPOTENCY):
            # The failure of its replacement freed the key, and a retry of that takes it again.
            if key.held or (key.held_until and replacement.phase in (GAVE_UP, CANCELLED)):
                self.keys.filter(pk=key.pk).update(held=None, held_until=None)
                key.pk, key.job_id = None, replacement.number
                self.keys.bulk_create([key])
                self._add_kind([replacement.number], IDEMPOTENCY)

    def _add_kind(self, numbers, kind):
        self.jobs.filter(number__in=numbers).update(kinds=F("kinds").bitor(kind))


def _stored_rules(old):
    """Two columns have become rules."""
    if not (old.retried or old.arguments_digest) or (rules := _object(old.policy)) is None:
        return old.policy
    moved = {"arguments": old.arguments_digest, "retried": old.retried}
    return json.dumps(rules | {n: v for n, v in moved.items() if v}, separators=(",", ":"))
