from typing import Any

from django.core.management.base import CommandError

from ...reports import overview
from ...reports.words import relative, span
from .. import base


class Command(base.Command):
    help = "Show what the ledger holds and what is stuck. With --check, act as a health probe."
    examples = """examples:
  reliable_status
  reliable_status --json
  reliable_status --check --max-overdue 10m --max-running 6h"""

    def add_arguments(self, parser: Any) -> None:
        parser.add_argument("--json", action="store_true", help="print JSON")
        parser.add_argument("--check", action="store_true", help="exit with 1 if anything is wrong")
        for option, default, text in (
            ("--max-overdue", "5m", "how long a due job may wait for a worker"),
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
        report = overview.read(limits, cap=overview.COUNT_CAP if options["check"] else None)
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
        counts = report["jobs"] | {"sent (plain tasks)": report["sent"]}
        self.table(("STATE", "JOBS"), [(state, f"{count:,}") for state, count in counts.items()])
        seen = [
            (
                kind,
                (row := report[f"{kind}s"])["alive"],
                row["last_seen"] and relative(row["last_seen"], now),
            )
            for kind in ("sweeper", "beat")
        ]
        sections: dict[tuple[str, ...], list[Any]] = {
            ("PROCESS", "ALIVE", "LAST SEEN"): seen,
            ("QUEUE", "OLDEST DUE JOB", "TASK", "WAITING FOR"): [
                (r["queue"], r["id"], r["task"], span(r["seconds"])) for r in report["overdue"]
            ],
            ("FAILING TASK", "FAILURES IN A DAY", "COMMONEST ERROR"): [
                (r["task"], r["failures"], r["error"][:100]) for r in report["failing_tasks"]
            ],
            ("FAILING FOLLOW-UP", "TRIES", "ERROR"): [
                (r["id"], r["follow_ups"], r["follow_up_error"][:100])
                for r in report["failing_follow_ups"]
            ],
            ("OPEN BREAKER", "HELD JOBS", "COOL-OFF ENDS"): [
                (r["key"], r["held"], relative(r["open_until"], now))
                for r in report["open_breakers"]
            ],
            ("PROBLEMS",): [(problem,) for problem in report["problems"]],
        }
        for headings, rows in sections.items():
            if rows:
                self.say()
                self.table(headings, rows)
