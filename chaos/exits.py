"""Telling the deaths that a run ordered from any other exit."""

import re
import signal
from typing import NamedTuple

#: From ``asynloop`` in ``celery.worker.loops``, if a pool process is dead when it first consumes.
_POOL_FAILED = "WorkerLostError: Could not start worker processes"
#: A channel error, which Celery retries only with ``broker_channel_error_retry``.
_REDIS_FULL = "command not allowed when used memory > 'maxmemory'"


class Exit(NamedTuple):
    name: str
    #: Negative for a signal.
    status: int
    #: The end of its log.
    log: str
    #: The `poison` job wrote that it was about to kill this process.
    poisoned: bool = False
    #: The run had sent it SIGTERM.
    told_to_stop: bool = False
    #: The run had killed one of its pool processes.
    lost_child: bool = False
    #: The run had filled the broker during its life.
    met_full_broker: bool = False

    @property
    def fatal_error(self):
        """Celery's last such entry in the log, with its traceback."""
        found = re.findall(r"Unrecoverable error.*?(?=\n\[\d|\Z)", self.log, re.DOTALL)
        return found[-1].rstrip() if found else ""

    @property
    def cause(self):
        """None if nothing explains it."""
        if self.poisoned and self.status == -signal.SIGKILL:
            return "killed by poison"
        # Until a worker has started, it has no handler for the signal.
        if self.told_to_stop and self.status in (0, -signal.SIGTERM):
            return "stopped on SIGTERM"
        if self.status != 1 or "celery_reliable/" in self.fatal_error:
            return None
        error = self.fatal_error.rpartition("\n")[2]
        if self.lost_child and _POOL_FAILED in error:
            return "ended by Celery, as a pool process was killed during its start"
        if self.met_full_broker and _REDIS_FULL in error:
            return "ended by Celery, as a full Redis refused kombu's write"
        return None

    def __str__(self):
        end = self.fatal_error.splitlines() or self.log.splitlines()[-25:]
        # A traceback's lines of source would only hide its path.
        lines = "".join(f"\n           | {line}" for line in end if not line.startswith("    "))
        return f"{self.name} exited with status {self.status}. Its log ends:{lines}"
