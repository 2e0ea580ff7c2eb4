"""Reads the record of a run that has ended, and makes every check."""

from collections import defaultdict

from django.apps import apps
from django.conf import settings
from django.db.models import Q

from celery_reliable.models import Attempt, Job

from . import journal
from .feature_tasks import native
from .features import SECRET, WITH_RESULT, Features
from .flow_control import FlowControl
from .models import Effect, Order, Sending, StepEffect
from .promises import Promises
from .record import JobRow, Record, Shown
from .resuming import Resuming


def check(occurrences, ended_before_upgrade):
    """Returns each promise's violations, and how many calls put each check to the test."""
    record = read(occurrences)
    record.ended_before_upgrade = ended_before_upgrade
    promises, features = Promises(record), Features(record)
    flow_control = FlowControl(record.entries, record.orders)
    step_effects, sendings = _rows(StepEffect, "name"), _rows(Sending, "name", "payload", "at")
    resuming = Resuming(record.entries, record.orders, step_effects, sendings)
    report = promises.violations() | {
        "9. A limit holds": flow_control.violations(),
        "10. Finished work is kept": resuming.violations(),
        "An inbox row gave one job": resuming.inbox_violations(),
        "Ordered jobs kept their order": promises.out_of_order(),
    }
    pressure = flow_control.pressure() | resuming.pressure() | features.pressure()
    return report | features.violations(), pressure


def read(occurrences):
    record = Record(
        jobs={row[0]: JobRow(*row) for row in Job.objects.values_list(*JobRow._fields).iterator()},
        orders=_rows(Order, "name", "kind", "key", "job_id", "at"),
        effects=_rows(Effect, "name", "job_id", "claim"),
        entries=journal.read(),
        occurrences=occurrences,
        unsettled=set(Job.objects.unsettled().values_list("id", flat=True)),
        setbacks=_setbacks(),
        leaks=list(_leaks()),
    )
    record.shown = dict(_shown([order.job_id for order in record.of_kind(*WITH_RESULT)]))
    if settings.HAS_RESULTS:
        results = apps.get_model("django_celery_results", "TaskResult").objects
        record.backend = dict(results.values_list("task_id", "status"))
    return record


def _rows(model, *columns):
    return list(model.objects.order_by("pk").values_list(*columns, named=True).iterator())


def _setbacks():
    outcomes = defaultdict(list)
    for job_id, outcome in Attempt.objects.values_list("job__id", "outcome"):
        outcomes[job_id].append(outcome)
    return dict(outcomes)


def _shown(job_ids):
    jobs = Job.objects.select_related("report").prefetch_related("tag_rows")
    for first in range(0, len(job_ids), 500):
        for job in jobs.filter(id__in=job_ids[first : first + 500]):
            result = job.result
            if job.task == native.module_path:
                own = native.get_result(job.id)
                result = own.return_value if own.status == "SUCCESSFUL" else own.status
            # Only the tags by which it can be found.
            tags = (t for t in job.tags if Job.objects.tagged(t).filter(id=job.id).exists())
            progress = job.progress and (job.progress.done, job.progress.total)
            yield job.id, Shown(result, tuple(tags), progress, job.arguments)


def _leaks():
    in_error = Q(error__contains=SECRET)
    for job_id in Job.objects.filter(in_error).values_list("id", flat=True):
        yield f"the error of {job_id}"
    attempts = Attempt.objects.filter(in_error | Q(traceback__contains=SECRET))
    for job_id in attempts.values_list("job__id", flat=True):
        yield f"an attempt of {job_id}"
    for path in journal.path().parent.glob("*.log"):
        with open(path, errors="replace") as log:
            yield from (f"{path.name}: {line.strip():.200}" for line in log if SECRET in line)
