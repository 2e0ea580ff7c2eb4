from typing import Any

from ...reports import errors
from .. import base, filters


class Command(base.Report):
    help = "Show failures, grouped by task, class and place. Those that were seen last come first."
    examples = """examples:
  reliable_errors
  reliable_errors --since 2h --json
  reliable_jobs retry --task shop.tasks.charge --error KeyError    # a whole group"""

    def add_arguments(self, parser: Any) -> None:
        super().add_arguments(parser)
        text = "since this time, or this long ago: '2027-01-31 09:30' or 2h"
        parser.add_argument("--since", type=base.past, metavar="WHEN", help=text)
        text = "its name, or the last part of that"
        parser.add_argument("--task", type=str.strip, action=filters.Once, help=text)
        parser.add_argument("--limit", type=base.positive, default=50, help="default: 50")

    def read(self, options: dict[str, Any]) -> dict[str, Any]:
        since = options["since"] and options["since"]()
        task = filters.meant(self, "task", options["task"])
        return errors.read(since, options["limit"], task=task, show_data=True)

    def show(self, report: dict[str, Any]) -> None:
        if not report["groups"]:
            self.say("No failures match.")
            return
        self.table(
            ("TASK", "ERROR", "PLACE", "COUNT", "GAVE UP", "FIRST SEEN", "LAST SEEN", "LATEST"),
            [
                (
                    *(row["task"], row["error"], row["place"]),
                    *(f"{row['count']:,}", f"{row['gave_up']:,}"),
                    *(row["first_seen"], row["last_seen"], base.shortened(row["message"], 60)),
                )
                for row in report["groups"]
            ],
        )
        for note in errors.coverage(report):
            self.note(note)
