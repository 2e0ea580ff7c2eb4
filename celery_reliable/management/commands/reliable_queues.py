from typing import Any

from ...db.clock import database_now
from ...reports import figures, queues
from ...reports.words import span
from .. import base


class Command(base.Report):
    help = "Show each queue's backlog, throughput and workers."
    examples = """examples:
  reliable_queues
  reliable_queues --json
  reliable_jobs pause --queue mail    # and resume"""

    def read(self, options: dict[str, Any]) -> dict[str, Any]:
        return queues.read(database_now())

    def show(self, report: dict[str, Any]) -> None:
        self.table(
            ("QUEUE", "WAITING", "RUNNING", "OLDEST DUE", "PER MINUTE", "PAUSED", "WORKERS"),
            map(_cells, report["queues"]),
        )
        self.note(figures.coverage(report))


def _cells(row: dict[str, Any]) -> list[object]:
    return [
        row["queue"],
        queues.waiting_in_words(row),
        f"{row['running']:,}",
        row["oldest_due"] and span(row["oldest_due"]["seconds"]),
        figures.in_words(row)["per_minute"],
        row["pause"] and f"holds {row['pause']['held']:,}",
        base.shortened(", ".join(row["workers"]), 80) or "NO WORKER",
    ]
