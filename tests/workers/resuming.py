"""For the tests of bodies that use `current_job()`."""

import pytest
from django.conf import settings

from celery_reliable.ledger.steps import sleep_of
from celery_reliable.models import Kind, Phase
from tests.harness.waiting import wait_for
from tests.project.shop import resumable
from tests.project.shop.journal import notes
from tests.project.shop.models import Entry
from tests.site import job

SET_UP = "import django; django.setup()\n"


def start(site, pool="prefork", **options):
    """A worker that knows these tasks, which would slow every other's start."""
    imports = [*settings.CELERY_IMPORTS, resumable.__name__]
    return site.worker("-P", pool, CELERY_IMPORTS=imports, **options)


def on(*pairs):
    """Each is a database and a pool. All but the first are repeats."""
    first, *others = map(str.split, pairs)
    repeats = (pytest.param(*other, marks=pytest.mark.repeat) for other in others)
    return pytest.mark.parametrize(("database_kind", "pool"), [first, *repeats])


def noted(event, name, detail=None):
    return [each[detail or event] for each in notes(event, name)]


def reached(name, point, times=1):
    wait_for(lambda: noted("at", name, "point").count(point) >= times, what=f"{name} at {point}")


def recorded(result):
    return {step.name: step.value for step in job(result).steps.all()}


def written():
    return sorted(Entry.objects.values_list("name", flat=True))


def suspended(*results):
    def is_suspended(row):  # an event's gate holds a job only when it has been due
        return sleep_of(row) or (row.phase == Phase.HELD and row.key(Kind.EVENT))

    for result in results:
        wait_for(lambda: is_suspended(job(result)), what=f"{result} to wait")  # noqa: B023
