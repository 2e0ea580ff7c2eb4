"""Sending the events that jobs wait for."""

from django.db import transaction

from celery_reliable import send_event

from .journal import Follower
from .models import Sending

_waits = Follower("wait")


def send(name, payload):
    """In the caller's transaction."""
    send_event(name, payload)
    Sending.objects.create(name=name, payload=payload)


def send_the_rest():
    """For the waits that have begun. None is sent twice, so that a missed event stays missed."""
    for name in _waits.new_subjects():
        if not Sending.objects.filter(name=name).exists():
            with transaction.atomic():
                send(name, "last")
