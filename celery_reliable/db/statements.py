"""Runs the few hand-written statements on a job's hot path."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from ..exceptions import MessageTooLarge
from .clock import LATER, NOW
from .connections import PRIVATE_ALIAS, connection

#: A connection that has run this many is likely to be kept, so preparing pays.
_PREPARE_AFTER = 5
LARGE = 2**18


def execute(sql: str, params: Sequence[object], *, prepare: bool = True) -> Any:
    """Run `sql`, in which ``{now}`` is the database's time and ``{later}`` adds a parameter."""
    current = connection()
    sql = _dialect(sql, current.vendor) if prepare else _dialect.__wrapped__(sql, current.vendor)
    cursor = _prepared_cursor(current) if prepare and current.vendor == "postgresql" else None
    if cursor is None:
        cursor = current.cursor()
        cursor.execute(sql, params)
        return cursor
    raw = current.connection
    # Django leaves preparing off, in case of PgBouncer.
    threshold, raw.prepare_threshold = raw.prepare_threshold, 0
    try:
        cursor.execute(sql, params)
    finally:
        raw.prepare_threshold = threshold
    return cursor


def require_room(value: bytes) -> None:
    """MySQL answers a statement that is too large by dropping the connection."""
    if len(value) <= LARGE or connection().vendor != "mysql":
        return
    (limit,) = execute("SELECT @@max_allowed_packet", ()).fetchone()
    needed = len(connection().connection.literal(value)) + 2**16
    if needed > limit:
        raise MessageTooLarge(f"This needs a max_allowed_packet of {needed:,}, not {limit:,}")


@lru_cache(maxsize=256)
def _dialect(sql: str, vendor: str) -> str:
    return sql.format(now=NOW[vendor], later=LATER[vendor])


def _prepared_cursor(current: Any) -> Any:
    current.close_if_health_check_failed()
    raw = current.connection
    if not hasattr(raw, "prepare_threshold") or raw.closed:  # also psycopg2, and no connection
        return None
    if current.queries_logged and current.alias != PRIVATE_ALIAS:  # keep the log readable
        return None
    raw.reliable_uses = getattr(raw, "reliable_uses", 0) + 1
    if raw.reliable_uses == _PREPARE_AFTER:
        with current.cursor() as cursor:
            # A pooler makes up the process id that it announces.
            cursor.execute("SELECT pg_backend_pid()")
            raw.reliable_direct = cursor.fetchone()[0] == raw.info.backend_pid
            if raw.reliable_direct and current.alias == PRIVATE_ALIAS:
                # A plan that was made for an empty table is kept while the table grows.
                cursor.execute("SET enable_seqscan = off")
    if not getattr(raw, "reliable_direct", False):
        return None
    return current._prepare_cursor(current.Database.Cursor(raw))
