"""Sending the events that jobs wait for."""

from django.db import transaction

from celery_reliable import send_event

from .models import Order, Sending


def send(name, payload):
    """In the caller's transaction."""
    send_event(name, payload)
    Sending.objects.create(name=name, payload=payload)


def send_the_rest():
    """Only those that no producer has sent, so that a missed event stays missed."""
    waits = Order.objects.filter(kind="waiting").values_list("name", flat=True)
    for name in set(waits) - set(Sending.objects.values_list("name", flat=True)):
        with transaction.atomic():
            send(name, "last")
