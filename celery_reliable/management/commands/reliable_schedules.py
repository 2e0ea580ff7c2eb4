from collections import Counter
from datetime import datetime
from typing import Any

from django.core.management.base import CommandError
from django.db.models import QuerySet

from ... import operations
from ...db.clock import database_now
from ...integrations.state import get_current_app
from ...integrations.tasks import load_tasks
from ...models import Schedule
from ...models.schedule_definition import blame
from ...models.schedule_fields import from_json
from ...policy.times import place, refuse_misleading_zone
from ...reports import schedules as reports
from ...reports.words import clock
from ...scheduling.checking import check_call, masked_name, unknown_task
from ...scheduling.importing import import_beat
from .. import base

_TIMES = ("at", "starts_at", "ends_at")
_TIMING = ("cron", "every", "timezone", *_TIMES)
_POLICIES = ("options", "queue", "priority", "jitter", "misfire", "overlap")
_MOST_PREVIEWED = 1000
_COLUMNS = {
    "NAME": "name",
    "TASK": "task",
    "WHEN": "description",
    "ZONE": "timezone",
    "STATE": "standing",
    "NEXT FIRE": "next_fire_at",
    "RUNS": "total_run_count",
    "LAST OUTCOME": "last_outcome",
    "ERROR": "last_error",
}
json_value = base.option_type(from_json)


class Command(base.Command):
    help = "List, add, switch, run and preview schedules, or import django-celery-beat's."
    examples = """examples:
  reliable_schedules add nightly shop.tasks.settle --cron "30 2 * * *" --timezone Europe/Paris
  reliable_schedules add poll feeds.tasks.poll --every 90s --args '[7]' --overlap skip
  reliable_schedules preview --cron "0 9 * * mon#1"
  reliable_schedules disable nightly
  reliable_schedules import-beat --dry-run"""

    def add_arguments(self, parser: Any) -> None:
        group = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
        self.subcommand(group, "list", "List the schedules.", reads=True)

        add = self.subcommand(group, "add", "Add a schedule. It waits for its next occurrence.")
        add.add_argument("name")
        add.add_argument("task", help="the task's full name")
        self._add_timing(add)
        # Django keeps the name "args" for itself.
        add.add_argument(
            "--args",
            dest="arguments",
            type=json_value,
            default=[],
            metavar="JSON",
            help="such as '[7]'",
        )
        for name in ("kwargs", "options"):
            add.add_argument(
                f"--{name}", type=json_value, default={}, metavar="JSON", help="an object"
            )
        add.add_argument("--description", default="", help="what it is for")
        add.add_argument("--queue", default="")
        add.add_argument("--priority", type=int)
        add.add_argument("--jitter", metavar="DURATION", help="delay each job by up to this much")
        add.add_argument("--misfire", default="latest", help="latest (default), all or skip")
        add.add_argument("--overlap", default="allow", help="allow (default) or skip")
        add.add_argument("--disabled", action="store_true")

        for name, text in (
            ("enable", "Switch schedules on. Each waits for its next occurrence."),
            ("disable", "Switch schedules off."),
            ("remove", "Delete schedules. Their jobs stay."),
            ("run", "Send what a fire would, now. The next occurrence is left alone."),
        ):
            change = self.subcommand(group, name, text)
            change.add_argument("names", nargs="+", metavar="NAME")
            change.add_argument("--dry-run", action="store_true", help="change nothing")

        preview = self.subcommand(
            group, "preview", "Show the next fires of a schedule or a timing.", reads=True
        )
        preview.add_argument("name", nargs="?")
        self._add_timing(preview)
        preview.add_argument("--count", type=base.positive, default=5, help="default: 5")
        preview.add_argument("--after", type=base.timestamp, metavar="TIME", help="default: now")

        importing = self.subcommand(
            group, "import-beat", "Copy django-celery-beat's rows. Safe to repeat.", reads=True
        )
        importing.add_argument("--dry-run", action="store_true", help="change nothing")

    def _add_timing(self, parser: Any) -> None:
        parser.add_argument("--cron", default="", help='such as "30 2 * * mon-fri"')
        parser.add_argument("--every", metavar="DURATION", help="such as 90s or 1h30m")
        parser.add_argument(
            "--timezone", default="", help="an IANA zone (default: the Celery app's)"
        )
        for name in _TIMES:
            text = "such as '2027-01-31 09:30', in the schedule's zone"
            read = base.end if name == "ends_at" else base.timestamp
            parser.add_argument(f"--{name.replace('_', '-')}", type=read, metavar="TIME", help=text)

    def handle(self, *args: Any, action: str, **options: Any) -> None:
        self.app = get_current_app()
        if "names" in options:
            self.change(action, self._named(options["names"]), dry_run=options["dry_run"])
        else:
            getattr(self, f"handle_{action.replace('-', '_')}")(options)

    def _named(self, names: list[str]) -> QuerySet[Schedule]:
        ids = []
        for name in names:
            exact = Schedule.objects.filter(name__in=(name, name.strip()))
            alike = (
                row
                for row in Schedule.objects.only("name", "declared")
                if masked_name(self.app, row).casefold() == name.strip().casefold()
            )
            found = list(exact[:1]) or list(alike)
            if len(found) != 1:
                raise CommandError(
                    f"There is {'more than one' if found else 'no'} schedule {name!r}."
                )
            ids.append(found[0].pk)
        return Schedule.objects.filter(pk__in=ids)

    def _timed(self, options: dict[str, Any]) -> Schedule:
        schedule = Schedule(**{name: options[name] for name in _TIMING})
        for name in _TIMES:
            setattr(schedule, name, _in_zone(options[name], schedule))
        return schedule

    def handle_list(self, options: dict[str, Any]) -> None:
        schedules = list(Schedule.objects.order_by("name"))
        reports.bring_up_to_date(schedules)
        jobs = reports.last_jobs(schedules)
        rows = [reports.summary(schedule, jobs.get(schedule.pk)) for schedule in schedules]
        if options["json"]:
            self.json(rows)
        elif rows:
            for row, schedule in zip(rows, schedules, strict=True):
                if schedule.next_fire_at:
                    row["next_fire_at"] = clock(schedule.next_fire_at, reports.zone_of(schedule))
                    row["next_fire_at"] += " (asked again)" * schedule.is_custom
                if row["unknown_task"]:
                    row["task"] += " (unknown here)"
            self.table(list(_COLUMNS), [[row[name] for name in _COLUMNS.values()] for row in rows])
        else:
            self.say("There are no schedules.")

    def handle_add(self, options: dict[str, Any]) -> None:
        schedule = self._timed(options)
        for name in ("name", "task", "description", "kwargs", *_POLICIES):
            setattr(schedule, name, options[name])
        schedule.args, schedule.enabled = options["arguments"], not options["disabled"]
        schedule.clean()
        load_tasks(self.app)
        check_call(self.app, schedule)
        schedule.full_clean(exclude=["created_at", "edited"])
        schedule.save()
        next_fire = schedule.next_fire_at and clock(schedule.next_fire_at, schedule.zone)
        self.say(f"Added {schedule}: {schedule.describe()}. Next fire: {next_fire or 'none'}.")
        if note := unknown_task(self.app, schedule.task):
            self.say(note)

    def change(self, action: str, schedules: QuerySet[Schedule], *, dry_run: bool) -> None:
        for schedule in schedules:
            if dry_run:
                self.say(f"Would {action} {schedule}.")
            elif action == "run":
                self.say(f"Sent {schedule} as job {operations.run_schedule(schedule).id}.")
            elif action == "remove":
                schedule.delete()
                self.say(f"Removed {schedule}. {reports.after_deleting(schedule)}".strip())
            else:
                operations.set_enabled(schedules.filter(pk=schedule.pk), action == "enable")
                schedule.refresh_from_db()
                note = reports.after_enabling(schedule, database_now()) if schedule.enabled else ""
                self.say(f"{action.capitalize()}d {schedule}. {note}".strip())

    def handle_preview(self, options: dict[str, Any]) -> None:
        if bool(options["name"]) == any(options[name] for name in _TIMING):
            raise CommandError("Give either a schedule's name, or --cron, --every or --at.")
        if options["count"] > _MOST_PREVIEWED:
            raise CommandError(f"--count is at most {_MOST_PREVIEWED}.")
        schedule = self._named([options["name"]]).get() if options["name"] else self._timed(options)
        schedule.clean()
        now = database_now()
        if not schedule.pk:
            schedule.take_over(None, now)
            with blame("timezone"):
                refuse_misleading_zone(schedule.timezone)
        if after := _in_zone(options["after"], schedule):
            times = schedule.upcoming(options["count"], after)
        else:
            times = reports.preview(schedule, options["count"], now)
        if options["json"]:
            self.json([time.isoformat() for time in times])
            return
        for line in reports.preview_lines(schedule, times):
            self.say(line)
        if schedule.every and not (schedule.pk or schedule.starts_at):
            self.say("That is if it were added now. --starts-at fixes the times.")

    def handle_import_beat(self, options: dict[str, Any]) -> None:
        rows = list(import_beat(self.app, dry_run=options["dry_run"]))
        totals = Counter(row.outcome for row in rows)
        if options["json"]:
            self.json([row._asdict() for row in rows])
            return
        self.table(("NAME", "OUTCOME", "DETAIL"), rows)
        verb = "would be imported" if options["dry_run"] else "imported"
        self.say(
            f"{totals['imported']} {verb}, {totals['exists']} there already, "
            f"{totals['not carried']} not carried."
        )


def _in_zone(time: datetime | None, schedule: Schedule) -> datetime | None:
    if time is None or time.tzinfo:
        return time
    try:
        return place(time, schedule.zone)
    except ValueError as error:
        raise CommandError(error) from None
