"""Each change and its jobs commit together, or not at all."""

from django.conf import settings
from django.db import transaction

from .models import Document
from .tasks import record_activity, reindex, update_mirror


@transaction.atomic
def create(document: Document) -> Document:
    document.save()
    record_activity.delay(document.pk, "created", document.title)
    reindex.delay(document.pk)
    return document


def edit(document: Document, **fields: str) -> None:
    """A trigger enqueues its reindexing: see the migration ``0003_reindex_trigger``."""
    if fields:
        Document.objects.filter(pk=document.pk).update(**fields)


@transaction.atomic
def publish(document: Document) -> None:
    if Document.objects.filter(pk=document.pk, published=False).update(published=True):
        _announce(document, "published")


@transaction.atomic
def delete(document: Document) -> None:
    if Document.objects.filter(pk=document.pk).delete()[0]:
        _announce(document, "deleted")
        reindex.delay(document.pk)


def _announce(document: Document, verb: str) -> None:
    if settings.DOCUMENT_MIRROR_URL:
        update_mirror.delay(document.pk)
    record_activity.delay(document.pk, verb, document.title)
