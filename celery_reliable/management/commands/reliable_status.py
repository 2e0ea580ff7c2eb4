from datetime import datetime
from typing import Any

from django.core.management.base import CommandError

from ...reports import overview, pauses, waits
from ...reports.words import capped, relative, span, when
from .. import base

#: Each list of the report, with the column under each heading.
_TABLES = {
    "pauses": {
        "PAUSED": "kind",
        "NAME": "name",
        "HELD JOBS": "held",
        "BY": "paused_by",
        "SINCE": "paused_at",
        "REASON": "reason",
    },
    "waiting_keys": {"KEY": "key", "KIND": "gate", "WAITING JOBS": "waiting", "ALLOWS": "allows"},
    "overdue": {"QUEUE": "queue", "OLDEST DUE JOB": "id", "TASK": "task", "WAITING FOR": "seconds"},
    "without_workers": {"QUEUE WITH NO WORKER": "queue"},
    "long_running": {
        "LONG-RUNNING JOB": "id",
        "TASK": "task",
        "WORKER": "worker",
        "FOR": "seconds",
    },
    "expired_leases": {"JOB WITH AN EXPIRED LEASE": "id", "TASK": "task", "WORKER": "worker"},
    "failing_tasks": {
        "FAILING TASK": "task",
        "FAILURES IN A DAY": "failures",
        "LATEST ERROR": "error",
    },
    "failing_follow_ups": {
        "FAILING FOLLOW-UP": "id",
        "TRIES": "follow_ups",
        "ERROR": "follow_up_error",
    },
    "open_breakers": {"OPEN BREAKER": "key", "HELD JOBS": "held", "COOL-OFF ENDS": "open_until"},
    "broken_schedules": {"BROKEN SCHEDULE": "name", "ERROR": "last_error"},
    "late_schedules": {"LATE SCHEDULE": "name", "LATE BY": "seconds"},
}


class Command(base.Command):
    help = "Show what the ledger holds and what is stuck. With --check, act as a health probe."
    examples = """examples:
  reliable_status
  reliable_status --json
  reliable_status --check --max-overdue 10m --max-running 6h"""

    def add_arguments(self, parser: Any) -> None:
        parser.add_argument("--json", action="store_true", help="print JSON")
        parser.add_argument(
            "--check",
            action="store_true",
            help="exit with 1 if no sweeper lives, a schedule is broken or a limit is passed",
        )
        text = f"list every row, and not only the first {overview.LISTED} of each table"
        parser.add_argument("--all", action="store_true", help=text)
        for option, default, text in (
            ("--max-overdue", "5m", "how long a due job, or a row of the SQL inbox, may wait"),
            ("--max-running", "1h", "how long an attempt may run"),
            ("--max-late", "1m", "how late a schedule may be"),
        ):
            parser.add_argument(
                option,
                type=base.duration,
                default=default,
                metavar="DURATION",
                help=f"{text} (default: {default})",
            )

    def handle(self, *args: Any, **options: Any) -> None:
        limits = overview.Limits(
            options["max_overdue"], options["max_running"], options["max_late"]
        )
        report = overview.read(
            limits,
            cap=overview.COUNT_CAP if options["check"] else None,
            listed=None if options["all"] else overview.LISTED,
            show_data=True,
        )
        if options["json"]:
            self.json(report)
        elif not options["check"]:
            self.show(report)
        elif not report["problems"]:
            self.say("OK")
        if options["check"] and report["problems"]:
            raise CommandError(" ".join(report["problems"]))

    def show(self, report: dict[str, Any]) -> None:
        now = report["now"]
        among = {f"  {waits.WAITS[name]}": n for name, n in report["suspended"].items() if n}
        counts = {"pending": 0} | among | report["jobs"] | {"sent (plain tasks)": report["sent"]}
        if rows := report["inbox"]["rows"]:
            counts["in the SQL inbox"] = rows
        self.table(("STATE", "JOBS"), [(state, f"{count:,}") for state, count in counts.items()])
        seen = [
            (
                kind,
                (row := report[f"{kind}s"])["alive"],
                row["last_seen"] and relative(row["last_seen"], now),
            )
            for kind in ("sweeper", "beat")
        ]
        self.say()
        self.table(("PROCESS", "ALIVE", "LAST SEEN"), seen)
        for name, columns in _TABLES.items():
            if cells := [
                [_cell(row, key, now) for key in columns.values()] for row in report[name]
            ]:
                self.say()
                self.table(list(columns), cells)
            if note := overview.footnote(report, name):
                self.say(f"... {note}{' (see --all)' if report['more'][name] else ''}")
        for name, lines in (
            ("WARNINGS", report["warnings"].values()),
            ("PROBLEMS", report["problems"]),
        ):
            if lines:
                self.say()
                self.table([name], [[line] for line in lines])


def _cell(row: dict[str, Any], key: str, now: datetime) -> object:
    if key == "seconds":
        return span(row[key])
    if key == "open_until":
        return relative(row[key], now)
    if key == "paused_at":
        return when(row[key], now)
    if key == "held" and "paused_at" in row:
        return capped(row[key], pauses.MOST_HELD)
    if key in ("held", "waiting"):
        return f"{row[key]:,}"
    return base.shortened(row[key], 100) if key.endswith(("error", "reason")) else row[key]
