from typing import Any

from ...db.clock import database_now
from ...reports import workers
from ...reports.words import span
from .. import base


class Command(base.Report):
    help = "Show the workers and beats, and what each worker is running."
    examples = """examples:
  reliable_workers
  reliable_workers --json"""

    def read(self, options: dict[str, Any]) -> dict[str, Any]:
        now = database_now()
        return {"now": now, "workers": workers.read(now)}

    def show(self, report: dict[str, Any]) -> None:
        if not (rows := report["workers"]):
            self.say(workers.NONE)
            return
        self.table(
            ("NAME", "ROLE", "STATUS", "SEEN", "VERSION", "POOL", "SLOTS IN USE", "QUEUES"),
            [
                (
                    *(row["name"], row["role"], row["status"]),
                    workers.seen_in_words(row, report["now"]),
                    *(row["version"], row["pool"], workers.slots_in_words(row)),
                    ", ".join(row["queues"]),
                )
                for row in rows
            ],
        )
        if running := [
            (row["name"], each["id"], each["task"], span(each["seconds"]))
            for row in rows
            for each in row["running"]
        ]:
            self.say()
            self.table(("WORKER", "RUNNING", "TASK", "FOR"), running)
