"""The empty job, declared through Django's tasks API."""

from django.tasks import signals, task

from .body import CONFIG, body

if CONFIG["django_tasks"] == "watched":
    signals.task_finished.connect(lambda **_: None, weak=False)


@task
def job(number):
    body(number)
