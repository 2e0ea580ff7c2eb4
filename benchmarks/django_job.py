"""The empty job, declared through Django's tasks API."""

from django.tasks import task

from .body import body


@task
def job(number):
    body(number)
