import re
from collections.abc import Callable
from functools import partial
from typing import Any

from django.core.management.base import CommandError
from django.db.models import QuerySet
from tqdm import tqdm

from ... import operations
from ...db.clock import database_now
from ...ledger.rows import PAYLOAD
from ...models import Job
from ...reports import details, errors, periods, search, steps
from ...reports import jobs as reports
from ...reports.words import counted
from .. import base, filters, pausing, showing

_CHANGES: dict[str, tuple[Callable[[str], Job], str]] = {
    "retry": (operations.retry, "retried"),
    "run": (operations.run_now, "made due"),
    "cancel": (operations.cancel, "cancelled"),
    "stop": (operations.stop, "stopped"),
    "delete": (operations.delete, "deleted"),
}
_AFRESH = (operations.retry_afresh, "retried afresh")
#: By the prefix of their --since and --before.
_TIMES = {
    "": (periods.ended_or_enqueued, "ended, or if unfinished was enqueued,"),
    "ended_": (periods.ended, "ended"),
    "enqueued_": (periods.enqueued, "was enqueued"),
}
_BOUNDS = ("since", "before")
_FILTERS = (
    *("state", "task", "queue", "key", "tag", "error", "place", "worker"),
    *(time + end for time in _TIMES for end in _BOUNDS),
)


def state(text: str) -> str:
    return re.sub(r"[\s-]+", "_", text.strip().lower()).replace("canceled", "cancelled")


class Command(base.Command):
    help = "List, inspect, retry, run, cancel, stop and delete jobs, or pause them."
    examples = """examples:
  reliable_jobs list --state gave_up --since 2h
  reliable_jobs show 019b76da-a800-7c1e-8f3a-5d2b9e41c7aa
  reliable_jobs retry --task shop.tasks.charge --since 1d --dry-run
  reliable_jobs list --enqueued-since "2027-01-31 09:00" --enqueued-before "2027-01-31 10:00"
  reliable_jobs retry --afresh 019b76da-a800-7c1e-8f3a-5d2b9e41c7aa
  reliable_jobs list --tag user:7 --state sleeping
  reliable_jobs list --search "connection refused"
  reliable_jobs retry --task shop.tasks.charge --error KeyError
  reliable_jobs cancel --key account:7
  reliable_jobs delete --state gave_up --before 30d
  reliable_jobs pause --task shop.tasks.export --reason "vendor outage"
  reliable_jobs resume --task shop.tasks.export"""

    def add_arguments(self, parser: Any) -> None:
        group = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
        listing = self.subcommand(group, "list", "List jobs, newest or soonest first.", reads=True)
        self._add_selection(listing)
        listing.add_argument("--search", metavar="TEXT", help=search.help_text(show_data=True))
        listing.add_argument("--limit", type=base.positive, default=50, help="default: 50")
        show = self.subcommand(
            group, "show", "Show a job, why it waits, its steps and its attempts.", reads=True
        )
        show.add_argument("id")
        text = f"how many of its latest steps to show (default: {steps.LISTED})"
        show.add_argument("--steps", type=base.positive, default=steps.LISTED, help=text)
        for name, (action, _) in _CHANGES.items():
            change = self.subcommand(group, name, action.__doc__ or "")
            self._add_selection(change)
            change.add_argument("--all", action="store_true", help="every job to which it applies")
            change.add_argument("--dry-run", action="store_true", help="change nothing")
            if name == "retry":
                text = "forget its steps and its progress, so that each step runs again"
                change.add_argument("--afresh", action="store_true", help=text)
        pausing.add_actions(self, group)

    def _add_selection(self, parser: Any) -> None:
        parser.add_argument("ids", nargs="*", metavar="ID")
        once = partial(parser.add_argument, action=filters.Once)
        once("--state", type=state, choices=list(reports.STATES))
        once("--task", type=str.strip, help="its name, or the last part of that")
        once("--queue", type=str.strip)
        once("--worker", type=str.strip, help="the one that last claimed it")
        text = "the class of its last attempt's error, as reliable_errors lists it"
        once("--error", type=str.strip, help=text)
        once("--place", type=str.strip, help="with --error: where that was raised")
        once("--key", help=reports.ANY_KEY)
        text = "a whole tag, in any tenant; give several for the jobs that have all of them"
        parser.add_argument("--tag", action="append", help=text)
        for prefix, (_, event) in _TIMES.items():
            for bound in _BOUNDS:
                text = f"{event} {bound} this time, or this long ago: '2027-01-31 09:30' or 2h"
                option = f"--{prefix.replace('_', '-')}{bound}"
                once(option, type=base.past, metavar="WHEN", help=text)

    def handle(self, *args: Any, action: str, **options: Any) -> None:
        if action == "show":
            job = Job.objects.defer("stored_result").get(
                id=self._find(options["id"], by_start=True)
            )
            found = details.details(job, database_now(), options["steps"])
            self.json(found) if options["json"] else showing.job(self, found)
        elif action == "list":
            self.list(options)
        elif action == "pause":
            pausing.pause(self, options)
        elif action == "resume":
            pausing.resume(self, options)
        else:
            self.change(action, options)

    def _find(self, text: str, *, by_start: bool = False) -> str:
        for job_id in (text, text.strip(), text.strip().lower()):
            if Job.objects.filter(id=job_id).exists():
                return job_id
        ids = Job.objects.order_by("id").values_list("id", flat=True)
        alike = sorted({it for way in search.id_starts(text.strip()) for it in ids.filter(way)[:2]})
        if by_start and len(alike) == 1:
            return str(alike[0])
        hint = f" Give a whole id, such as {alike[0]}." if alike else ""
        cause = "Several ids start with" if len(alike) > 1 else "There is no job"
        raise CommandError(f"{cause} {text!r}.{hint}")

    def _select(self, options: dict[str, Any]) -> QuerySet[Job]:
        jobs = Job.objects.defer(*PAYLOAD)
        if options["ids"]:
            jobs = jobs.filter(id__in=[self._find(text) for text in options["ids"]])
        if options["state"]:
            jobs = reports.in_state(jobs, options["state"])
        if options["key"] is not None:
            jobs = search.with_key(jobs, options["key"])
        if options["error"] is not None:
            jobs = errors.of_group(
                jobs, str(filters.meant(self, "error", options["error"])), options["place"]
            )
        elif options["place"] is not None:
            raise CommandError("--place needs --error.")
        if options["tag"]:
            jobs = reports.tagged(jobs, *options["tag"])
        for prefix, (within, _) in _TIMES.items():
            if bounds := {name: read() for name in _BOUNDS if (read := options[prefix + name])}:
                jobs = jobs.filter(within(**bounds))
        named = {
            name: filters.meant(self, name, options[name]) for name in ("task", "queue", "worker")
        }
        return jobs.filter(**{name: value for name, value in named.items() if value is not None})

    def list(self, options: dict[str, Any]) -> None:
        limit = options["limit"]
        rows = self._select(options)
        if (options["search"] or "").strip():
            rows, notes = search.search(rows, options["search"], show_data=True)
            for note in notes:
                self.note(note)
        jobs = [*rows.order_by(*reports.order_for(options["state"]))[: limit + 1]]
        found = details.summaries(jobs[:limit])
        if options["json"]:
            self.json(found)
        elif found:
            showing.jobs(self, found)
        else:
            self.say("No jobs match.")
        if len(jobs) > limit:
            self.note(f"More jobs match than these {limit:,}. Raise --limit to see them.")

    def change(self, name: str, options: dict[str, Any]) -> None:
        action, done = _AFRESH if options.get("afresh") else _CHANGES[name]
        if not (options["ids"] or options["all"] or any(options[n] is not None for n in _FILTERS)):
            raise CommandError(f"Say which jobs to {name}: give ids, a filter, or --all.")
        try:
            jobs = self._select(options)
        except CommandError as error:
            raise CommandError(f"{error} Nothing was changed.") from None
        if not (options["ids"] or options["state"]):
            jobs = jobs.filter(phase__in=operations.APPLIES_TO[action])

        with tqdm(total=jobs.count(), unit="job", delay=0.5, disable=None) as bar:
            summary = operations.for_each(
                action, jobs, bar.update, dry_run=options["dry_run"], by=base.os_user()
            )
        count = counted(summary.done, "job")
        self.say(f"{count} would be {done}." if options["dry_run"] else f"{count} {done}.")
        if summary.refused:
            reasons = "; ".join(f"{job_id}: {why}" for job_id, why in summary.reasons.items())
            if more := summary.refused - len(summary.reasons):
                reasons += f"; and {more:,} more"
            raise CommandError(f"{summary.refused:,} refused. {reasons}")
