from typing import Any

from tqdm import tqdm

from ...conf import settings
from ...ledger import retention
from ...reports.words import counted
from .. import base


class Command(base.Command):
    help = (
        "Delete old jobs now, as sweepers do every few minutes.\n"
        "A job that still holds its idempotency key, or owes a hook or a next step, always stays."
    )
    examples = """examples:
  reliable_purge --dry-run
  reliable_purge --older-than 2d --gave-up-older-than 90d"""

    def add_arguments(self, parser: Any) -> None:
        for option, text in (
            (
                "--older-than",
                "for succeeded and cancelled jobs (default: CELERY_RELIABLE_RETENTION)",
            ),
            (
                "--gave-up-older-than",
                "for jobs that gave up (default: CELERY_RELIABLE_GAVE_UP_RETENTION)",
            ),
        ):
            parser.add_argument(option, type=base.age, metavar="DURATION", help=text)
        parser.add_argument("--dry-run", action="store_true", help="only count")

    def handle(self, *args: Any, dry_run: bool, **options: Any) -> None:
        given = (options["older_than"], options["gave_up_older_than"])
        defaults = (settings().retention, settings().gave_up_retention)
        ages = retention.ages(
            *(d if g is None else g for g, d in zip(given, defaults, strict=True))
        )
        total = sum(retention.purgeable(phase, age).count() for phase, age in ages.items())
        if dry_run:
            self.say(f"{counted(total, 'job')} would be deleted.")
            return
        deleted = 0
        with tqdm(total=total, unit="job", delay=0.5, disable=None) as bar:
            for count in retention.purge_jobs(ages):
                deleted += count
                bar.update(count)
        sum(retention.purge_the_rest())
        self.say(f"{counted(deleted, 'job')} deleted.")
