"""Two tasks share an ordering key, so a document's effects happen in the order of its changes."""

import httpx
from django.conf import settings

from celery_reliable import AtomicTask, Debounce, reliable_task
from celery_reliable.http import check_response

from .models import Activity, Document, SearchEntry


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


@reliable_task(debounce=Debounce("{document_id}", wait=settings.REINDEX_WAIT, max_wait="5m"))
def reindex(document_id: int) -> None:
    """Runs once after a burst of edits. An edit made meanwhile gives one more run after this."""
    document = Document.objects.filter(pk=document_id).first()
    if document is None:
        SearchEntry.objects.filter(document_id=document_id).delete()
        return
    entry, _ = SearchEntry.objects.get_or_create(document_id=document_id)
    entry.words = " ".join(sorted(set(f"{document.title} {document.body}".lower().split())))
    entry.times_built += 1
    entry.save()
