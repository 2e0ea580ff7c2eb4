"""Where a job's time goes in a pool child, and the least that it could take."""

import json
import os
import time
from functools import cache, wraps

import psycopg

from .body import CONFIG

moments = []


def timed(owner, name):
    """Note when each call begins and ends, and save the notes of 400 jobs."""
    original = getattr(owner, name)

    @wraps(original)
    def timing(*args, **kwargs):
        if not moments and name != "body":  # the notes start with a body
            return original(*args, **kwargs)
        moments.append(time.perf_counter())
        try:
            return original(*args, **kwargs)
        finally:
            moments.append(time.perf_counter())
            if len(moments) == 400 * 6:
                with open(f"{CONFIG['marks']}-{os.getpid()}", "w") as file:
                    json.dump(moments, file)

    setattr(owner, name, timing)


@cache
def _session():
    database = "postgresql://{USER}@{HOST}:{PORT}/{NAME}".format(**CONFIG["database"])
    connection = psycopg.connect(database, autocommit=True)
    connection.pgconn.prepare(b"bare", b"UPDATE bare SET n = n + 1 WHERE id = $1")
    return connection


def bare_commit(number):
    """The cheapest durable write: one narrow row, one index, prepared, straight on libpq."""
    assert _session().pgconn.exec_prepared(b"bare", [b"%d" % number]).command_tuples == 1
