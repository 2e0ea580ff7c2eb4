"""A seeded walk over edits by every means, beats that start and stop, and changes of zone.

An enabled row that has occurrences left always gets its next fire, once.
"""

import os
import random
from collections import Counter, defaultdict
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import count, takewhile
from zoneinfo import ZoneInfo

import pytest
from cronsim import CronSim
from django.core import serializers
from django.core.exceptions import ValidationError
from django.db import connection, transaction
from django.db.models import Min

from celery_reliable import operations
from celery_reliable.models import Job, Schedule
from celery_reliable.models.schedule_definition import DEFINITION

HOUR = timedelta(hours=1)
FIXED, FOLLOWING = ("0 9 * * *", "30 22 * * *", "0 9 15 * *"), ("0 */6 * * *",)
ZONES = ("UTC", "America/New_York", "Asia/Tokyo")
NO_RULE = {"cron": "", "every": None, "at": None}
IN_CODE = {"code": {"task": "shop.echo", "schedule": 5 * 3600}}


def now():
    return datetime.now(UTC)


class Walk:
    def __init__(self, db, clock, start_beat, seed):
        self.db, self.clock, self.start_beat, self.rng = db, clock, start_beat, random.Random(seed)
        self.zone, self.beats, self.numbers = "UTC", [], count()
        self.fires, self.copies, self.dumps = defaultdict(list), [], []
        #: By row: the wall-clock times that have fired since a person last moved or paused it.
        self.walls = defaultdict(set)
        self.zone_changed, self.seen = False, Counter()

    def some_row(self):
        return self.rng.choice(list(Schedule.objects.order_by("name")))

    def some_rule(self):
        offset = timedelta(microseconds=self.rng.randrange(-(10**10), 6 * 10**10))
        rules = [{"cron": cron} for cron in (*FIXED, *FOLLOWING)]
        rules += [{"every": 7 * HOUR}, {"at": now() + offset}, {"at": now() - abs(offset) / 9}]
        return NO_RULE | self.rng.choice(rules)

    def some_change(self):
        switch = {"enabled": self.rng.random() < 0.6}
        return self.rng.choice(
            [
                *(switch, switch, self.some_rule(), self.some_rule() | switch),
                {"timezone": self.rng.choice(["", "", *ZONES])},
                {"ends_at": self.rng.choice([None, None, now() + 9 * HOUR, now() - HOUR])},
                {"starts_at": self.rng.choice([None, None, now() + 3 * HOUR])},
                {"priority": self.rng.randrange(9)},
            ]
        )

    def edit(self):
        row, change = self.some_row(), self.some_change()
        self.copies.append(Schedule.objects.get(pk=row.pk))
        rows = Schedule.objects.filter(pk=row.pk)
        self.walls[row.pk].clear()
        for name, value in change.items():
            setattr(row, name, value)
        self.rng.choice(
            [
                row.save,
                lambda: row.save(update_fields=change),
                lambda: rows.update(**change),
                lambda: Schedule.objects.bulk_update([row], change),
                lambda: Schedule.objects.update_or_create(name=row.name, defaults=change),
                lambda: operations.set_enabled(rows, not row.enabled),
            ]
        )()

    def switch_off_and_on(self):
        row = self.some_row()
        self.walls[row.pk].clear()
        for enabled in (False, True):
            if self.rng.random() < 0.5:
                operations.set_enabled(Schedule.objects.filter(pk=row.pk), enabled)
                continue
            with connection.cursor() as cursor:
                cursor.execute(
                    "UPDATE celery_reliable_schedule SET enabled = %s WHERE id = %s",
                    [enabled, row.pk],
                )

    def save_a_stale_copy(self):
        if self.copies:
            row = self.rng.choice(self.copies)
            if Schedule.objects.filter(pk=row.pk).exists():
                self.walls[row.pk].clear()
                row.save()

    def copy_a_row(self):
        row, old = self.some_row(), Schedule.objects.exclude(name="code").order_by("pk")
        history, row.pk, row.name = self.fires[row.pk], None, f"copy {next(self.numbers)}"
        if self.rng.random() < 0.7:
            row.save()
        else:  # which copies its history too
            Schedule.objects.bulk_create([row])
            self.fires[Schedule.objects.get(name=row.name).pk] = [*history]
        if old.count() > 4:
            old.first().delete()

    def dump_or_load(self):
        self.dumps.append(serializers.serialize("json", Schedule.objects.order_by("pk")))
        with transaction.atomic():
            for loaded in serializers.deserialize("json", self.rng.choice(self.dumps[-3:])):
                if stored := Schedule.objects.filter(pk=loaded.object.pk).first():
                    if any(getattr(stored, n) != getattr(loaded.object, n) for n in DEFINITION):
                        self.walls[stored.pk].clear()
                    loaded.save()

    def start_a_beat(self):
        if len(self.beats) < 2:
            self.beats.append(self.start_beat(IN_CODE))

    def stop_the_beats(self):
        while self.beats:
            self.beats.pop().stop()

    def change_the_zone(self):
        self.stop_the_beats()
        self.zone, self.zone_changed = self.rng.choice(ZONES), True
        self.db.configure(CELERY_TIMEZONE=self.zone)

    def let_time_pass(self):
        self.clock.shift(self.rng.random() * 9 * HOUR)

    def occurrences(self, row, after, until):
        """Worked out apart from the product."""
        start = max(after, (row.starts_at or after) - timedelta(microseconds=1))
        if row.cron:
            times = CronSim(row.cron, start.astimezone(ZoneInfo(row.timezone or self.zone)))
        elif row.every:
            first = row.starts_at or row.created_at
            times = (first + n * row.every for n in count())
        else:
            times = [row.at]
        until = min(until, row.ends_at or until)
        return [t for t in takewhile(until.__ge__, times) if row.enabled and t > start]

    def collect(self):
        """Takes the new fires. Their jobs go, or a job's id would hide a second fire."""
        new, rows = defaultdict(list), Schedule.objects.in_bulk()
        jobs = Job.objects.order_by("scheduled_for")
        for pk, time in jobs.values_list("schedule_id", "scheduled_for"):
            row = rows[pk]
            assert row.enabled
            assert all(time > earlier for earlier in self.fires[pk]), row.name
            self.fires[pk].append(time), new[pk].append(time)
            if row.cron in FIXED and not row.timezone and self.occurrences(row, time - HOUR, time):
                wall = time.astimezone(ZoneInfo(self.zone)).replace(tzinfo=None)
                assert wall not in self.walls[pk], row.name
                self.walls[pk].add(wall)
        jobs.delete()
        return new

    def run_punctually(self):
        self.start_a_beat()
        self.rng.choice(self.beats).tick()
        assert all(len(late) == 1 for late in self.collect().values())
        begin, end = now(), now() + self.rng.random() * 30 * HOUR
        rows = list(Schedule.objects.all())
        upcoming = Schedule.objects.filter(next_fire_at__lte=end)
        while due := upcoming.aggregate(due=Min("next_fire_at"))["due"]:
            self.clock.move_to(due + timedelta(seconds=1))
            self.rng.choice(self.beats).tick(reconcile=False)
        self.clock.move_to(max(end, now()))
        new = self.collect()
        for row in rows:
            expected = self.occurrences(row, begin, end)
            # When the clocks go back, a fixed time that has been today does not come again.
            may_skip_one = self.zone_changed and row.cron in FIXED and not row.timezone
            assert new[row.pk] in [expected, *[expected[1:]] * may_skip_one], vars(row)
            self.seen["fires"] += len(expected)
            if row.at and self.occurrences(row, row.at - HOUR, begin):
                assert row.at in self.fires[row.pk] or row.last_error, vars(row)
                self.seen["late"] += 1
        self.zone_changed &= end - begin < 15 * HOUR

    def run(self, steps):
        self.start_a_beat()
        for name in "abc":
            Schedule.objects.create(name=name, task="shop.echo", cron=self.rng.choice(FIXED))
        moves = [self.edit] * 6 + [self.run_punctually] * 3
        moves += [self.switch_off_and_on, self.save_a_stale_copy, self.copy_a_row]
        moves += [self.dump_or_load, self.stop_the_beats, self.change_the_zone, self.let_time_pass]
        for _ in range(steps):
            self.clock.shift(self.rng.random() * 100)
            with suppress(ValidationError):  # a refusal is fair
                self.rng.choice(moves)()


@pytest.mark.databases
@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 1))))
def test_an_enabled_row_always_gets_its_next_fire_once(db, clock, start_beat, database_kind, seed):
    walk = Walk(db, clock, start_beat, f"{database_kind} {seed}")
    walk.run(90)
    assert walk.seen["fires"] > 10
