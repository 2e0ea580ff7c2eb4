"""Telling the deaths that a run ordered from any other exit."""

import signal
from typing import NamedTuple

#: From ``asynloop`` in ``celery.worker.loops``, if a pool process is dead when it first consumes.
_POOL_FAILED = "WorkerLostError: Could not start worker processes"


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

    @property
    def cause(self):
        """None if nothing explains it."""
        if self.poisoned and self.status == -signal.SIGKILL:
            return "killed by poison"
        # Until a worker has started, it has no handler for the signal.
        if self.told_to_stop and self.status in (0, -signal.SIGTERM):
            return "stopped on SIGTERM"
        if self.lost_child and self.status == 1 and self.log.rstrip().endswith(_POOL_FAILED):
            return "ended by Celery, as a pool process was killed during its start"
        return None

    def __str__(self):
        lines = "".join(f"\n           | {line}" for line in self.log.splitlines()[-25:])
        return f"{self.name} exited with status {self.status}. Its log ends:{lines}"
