from demo.testing import ReceiverTestCase
from django.db import connection, transaction
from django.test import TestCase

from celery_reliable.testing import assert_enqueued, crashing, drain, enqueued

from . import changes
from .models import Activity, Document, SearchEntry
from .tasks import record_activity


def timeline(document):
    return list(Activity.objects.filter(document_id=document.pk).values_list("verb", flat=True))


class DocumentTests(ReceiverTestCase):
    def test_a_change_that_rolls_back_has_no_effects(self):
        with self.assertRaises(RuntimeError), transaction.atomic():
            document = changes.create(Document(title="Draft"))
            assert_enqueued(record_activity, document.pk, "created", "Draft")
            raise RuntimeError
        self.assertEqual(enqueued(), [])

    def test_effects_keep_their_order_while_the_mirror_fails(self):
        self.enterContext(self.settings(DOCUMENT_MIRROR_URL=self.receiver.url("503-200-404")))
        first = changes.create(Document(title="First"))
        changes.publish(first)
        other = changes.create(Document(title="Other"))
        drain()
        self.assertEqual((timeline(first), timeline(other)), (["created"], ["created"]))
        drain(skip_waits=True)
        changes.delete(first)
        drain()
        self.assertEqual(timeline(first), ["created", "published", "deleted"])
        self.assertEqual(
            [request.method for request in self.receiver.requests], ["PUT", "PUT", "DELETE"]
        )

    def test_a_crash_does_not_double_an_activity(self):
        document = changes.create(Document(title="Once"))
        with crashing(record_activity):
            (job,) = drain()
        self.assertEqual((job.attempts, timeline(document)), (2, ["created"]))


class IndexTests(TestCase):
    def index(self):
        return list(SearchEntry.objects.values_list("words", "times_built").order_by("document_id"))

    def test_a_burst_of_edits_is_indexed_once_after_the_wait(self):
        document = changes.create(Document(title="Plan"))
        changes.create(Document(title="Other"))
        for body in ("one", "two", "three"):
            changes.edit(document, body=body)
        drain()
        self.assertEqual(self.index(), [])
        drain(skip_waits=True)
        self.assertEqual(self.index(), [("plan three", 1), ("other", 1)])

    def test_a_change_in_sql_is_indexed_too_if_it_changes_the_text(self):
        Document.objects.create(title="Plan")
        for change, expected in (("published = TRUE", []), ("body = 'B'", [("b plan", 1)])):
            with connection.cursor() as cursor:
                cursor.execute(f"UPDATE documents_document SET {change}")
            drain(skip_waits=True)
            self.assertEqual(self.index(), expected)

    def test_later_changes_reach_the_index_too(self):
        document = changes.create(Document(title="Plan"))
        drain(skip_waits=True)
        changes.edit(document, title="Budget")
        drain(skip_waits=True)
        self.assertEqual(self.index(), [("budget", 2)])
        changes.delete(document)
        drain(skip_waits=True)
        self.assertEqual(self.index(), [])
