"""Both tasks share an ordering key, so a document's effects happen in the order of its changes."""

import httpx
from django.conf import settings

from celery_reliable import AtomicTask, reliable_task
from celery_reliable.http import check_response

from .models import Activity, Document


@reliable_task(base=AtomicTask, ordering_key="document:{document_id}")
def record_activity(document_id: int, verb: str, title: str) -> None:
    Activity.objects.create(document_id=document_id, verb=verb, title=title)


@reliable_task(ordering_key="document:{document_id}", backoff=settings.DOCUMENT_BACKOFF)
def update_mirror(document_id: int) -> None:
    """Make the public mirror match the document as it is now, which is safe to repeat."""
    url = f"{settings.DOCUMENT_MIRROR_URL}/{document_id}"
    content = (
        Document.objects.filter(pk=document_id, published=True).values("title", "body").first()
    )
    response = httpx.put(url, json=content) if content else httpx.delete(url)
    if content or response.status_code != 404:
        check_response(response)
