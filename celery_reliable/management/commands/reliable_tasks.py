from typing import Any

from ...reports import figures
from .. import base

_COLUMNS = {
    "SUCCEEDED": "succeeded",
    "GAVE UP": "gave_up",
    "PER MINUTE": "per_minute",
    "FAILURE RATE": "failure_rate",
    "MEDIAN WAIT": "wait_median",
    "P95 WAIT": "wait_p95",
    "MEDIAN RUN": "run_median",
    "P95 RUN": "run_p95",
}


class Command(base.Report):
    help = "Show each task's throughput, failure rate, and wait and run time."
    examples = """examples:
  reliable_tasks
  reliable_tasks --window day --json"""

    def add_arguments(self, parser: Any) -> None:
        super().add_arguments(parser)
        text = "the last hour (the default), or the last day"
        parser.add_argument(
            "--window", type=_window, choices=list(figures.WINDOWS), default="hour", help=text
        )

    def read(self, options: dict[str, Any]) -> dict[str, Any]:
        reading = figures.read(options["window"])
        return {**figures.period(reading), "tasks": figures.rows(reading, "task")}

    def show(self, report: dict[str, Any]) -> None:
        self.table(
            ("TASK", *_COLUMNS),
            [
                (row["task"], *map(figures.in_words(row).get, _COLUMNS.values()))
                for row in report["tasks"]
            ],
        )
        self.note(figures.coverage(report))


def _window(text: str) -> str:
    text = text.strip().lower()
    return {"1h": "hour", "60m": "hour", "1d": "day", "24h": "day"}.get(text, text)
