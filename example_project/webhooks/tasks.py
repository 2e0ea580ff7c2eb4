from typing import Any

from django.conf import settings
from django.core.mail import send_mail
from django.db import transaction

from celery_reliable import Breaker, Concurrency, GivenUpJob, GiveUp, Rate, reliable_task

from .addresses import ForbiddenURL
from .models import Delivery, Endpoint, Event
from .sending import send


class NotAccepted(Exception):
    pass


@transaction.atomic
def emit(event: Event) -> None:
    """Deliver an event to every enabled endpoint. Calling it again adds nothing."""
    event.save()
    for endpoint in Endpoint.objects.filter(enabled=True):
        delivery, _ = Delivery.objects.get_or_create(
            event=event, endpoint=endpoint, defaults={"owner_email": endpoint.owner_email}
        )
        if delivery.status == Delivery.Status.PENDING:
            deliver.delay(delivery.pk, endpoint.pk)


def tell_owner(task: Any, job: GivenUpJob) -> None:
    """A hook can run twice. Mailing before the mark risks a second mail, and never a missed one."""
    delivery_id = job.arguments["delivery_id"]
    pending = Delivery.objects.filter(pk=delivery_id, status=Delivery.Status.PENDING)
    for delivery in pending:
        text = f"We gave up on {delivery.event} after {job.attempts} attempts. {job.error}"
        send_mail("A webhook could not be delivered", text, None, [delivery.owner_email])
    pending.update(status=Delivery.Status.FAILED)


@reliable_task(
    backoff=settings.WEBHOOK_BACKOFF,
    idempotency_key="{delivery_id}",
    breaker=Breaker("endpoint:{endpoint_id}", cool_off=settings.WEBHOOK_COOL_OFF),
    limits=[
        Concurrency("endpoint:{endpoint_id}", settings.WEBHOOK_CONCURRENCY),
        Rate("endpoint:{endpoint_id}", settings.WEBHOOK_RATE),
    ],
    give_up_on=(ForbiddenURL, Delivery.DoesNotExist),
    on_give_up=tell_owner,
    soft_time_limit=30,
)
def deliver(delivery_id: int, endpoint_id: int) -> None:
    delivery = Delivery.objects.select_related("event", "endpoint").get(pk=delivery_id)
    if delivery.status == Delivery.Status.DELIVERED:
        return
    if delivery.endpoint is None or not delivery.endpoint.enabled:
        raise GiveUp("the endpoint was deleted or disabled")
    status = send(delivery, delivery.endpoint)
    if status == 410:
        Endpoint.objects.filter(pk=endpoint_id).update(enabled=False)
        raise GiveUp("the endpoint answered 410 Gone, and is now disabled")
    if not 200 <= status < 300:
        raise NotAccepted(f"HTTP {status}")
    Delivery.objects.filter(pk=delivery_id).update(status=Delivery.Status.DELIVERED)
