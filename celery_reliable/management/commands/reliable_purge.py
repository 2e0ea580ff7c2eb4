from typing import Any

from tqdm import tqdm

from ...conf import settings
from ...ledger import inbox, retention
from ...models import Phase
from ...reports.words import counted
from .. import base


class Command(base.Command):
    help = (
        "Delete old jobs and events now, as sweepers do every few minutes.\n"
        "A job that still holds its idempotency key, or owes a hook or a next step, always stays."
    )
    examples = """examples:
  reliable_purge --dry-run
  reliable_purge --older-than 2d --gave-up-older-than 90d"""

    def add_arguments(self, parser: Any) -> None:
        for option, text in (
            (
                "--older-than",
                "for succeeded, sent and cancelled jobs (default: CELERY_RELIABLE_RETENTION)",
            ),
            (
                "--gave-up-older-than",
                "for jobs that gave up (default: CELERY_RELIABLE_GAVE_UP_RETENTION)",
            ),
            ("--events-older-than", "for events (default: as for succeeded jobs)"),
        ):
            parser.add_argument(option, type=base.age, metavar="DURATION", help=text)
        parser.add_argument("--dry-run", action="store_true", help="only count")

    def handle(self, *args: Any, dry_run: bool, **options: Any) -> None:
        given = (options["older_than"], options["gave_up_older_than"])
        defaults = (settings().retention, settings().gave_up_retention)
        ages = retention.ages(
            *(d if g is None else g for g, d in zip(given, defaults, strict=True))
        )
        event_age = options["events_older_than"]
        event_age = ages.get(Phase.SUCCEEDED) if event_age is None else event_age
        total = sum(retention.purgeable(phase, age).count() for phase, age in ages.items())
        if dry_run:
            events = 0 if event_age is None else retention.purgeable_events(event_age, ages).count()
            self.say(f"{_both(total, events)} would be deleted.")
            return
        deleted = 0
        with tqdm(total=total, unit="job", delay=0.5, disable=None) as bar:
            for count in retention.purge_jobs(ages):
                deleted += count
                bar.update(count)
        events = sum(retention.purge_events(event_age))
        sum(retention.purge_the_rest())
        list(inbox.purge())
        self.say(f"{_both(deleted, events)} deleted.")


def _both(jobs: int, events: int) -> str:
    return counted(jobs, "job") + (f" and {counted(events, 'event')}" if events else "")
