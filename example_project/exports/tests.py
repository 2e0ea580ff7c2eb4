import io
import json
import logging
import tempfile
from pathlib import Path
from unittest import mock
from zipfile import ZipFile

from django.contrib.auth.models import Permission, User
from django.test import Client, TestCase
from documents.models import Document

from celery_reliable import operations
from celery_reliable.models import Job, Step
from celery_reliable.testing import crashing, drain

from . import tasks


class ExportTests(TestCase):
    def setUp(self):
        self.root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.enterContext(self.settings(EXPORT_ROOT=self.root))
        logging.disable()  # these tests fail jobs on purpose
        self.addCleanup(logging.disable, logging.NOTSET)
        Document.objects.bulk_create(Document(title=title) for title in "ABC")
        self.owner = self.log_in("owner")
        self.owner.post("/exports/")
        self.job = Job.objects.get()
        self.address = f"/exports/{self.job.id}.zip"

    def log_in(self, name):
        user, client = User.objects.create(username=name), Client()
        user.user_permissions.add(Permission.objects.get(codename="view_document"))
        client.force_login(user)
        return client

    def titles(self):
        with ZipFile(io.BytesIO(self.owner.get(self.address).getvalue())) as archive:
            return [json.loads(archive.read(name))["title"] for name in archive.namelist()]

    def fail_at_the_third(self):
        with mock.patch.object(tasks, "render", side_effect=['{"title": "old"}'] * 2 + [OSError]):
            drain()

    def test_the_owner_sees_a_progress_bar_and_then_the_result(self):
        self.assertContains(self.owner.get("/exports/"), "Waiting to start")
        self.fail_at_the_third()
        self.assertContains(self.owner.get("/exports/"), '<progress value="2" max="3"')
        self.assertEqual(self.owner.get(self.address).status_code, 404)
        drain(skip_waits=True)
        self.assertContains(self.owner.get("/exports/"), "Download 3 documents")
        self.assertEqual(self.titles(), ["old", "old", "C"])  # it went on where it had failed

    def test_nobody_else_sees_it(self):
        drain()
        other = self.log_in("other")
        self.assertContains(other.get("/exports/"), "You have none yet")
        self.assertEqual(other.get(self.address).status_code, 404)
        self.assertEqual(Client().get(self.address).status_code, 302)

    def test_documents_that_come_again_are_in_the_archive_once(self):
        self.fail_at_the_third()
        Step.objects.filter(name="documents").delete()  # as if it was killed before it could save
        drain(skip_waits=True)
        self.assertEqual(self.titles(), ["A", "B", "C"])

    def test_a_crash_after_the_parts_are_removed_does_not_empty_the_archive(self):
        with crashing(tasks.export_documents):
            drain()
        self.assertEqual(self.titles(), ["A", "B", "C"])
        self.assertEqual([file.suffix for file in self.root.iterdir()], [".zip"])

    def test_a_worker_that_was_frozen_while_packing_does_not_spoil_the_archive(self):
        drain()
        with self.assertRaises(FileNotFoundError):
            tasks.pack(self.root / self.job.id, tasks.archive_of(self.job.id))
        self.assertEqual(self.titles(), ["A", "B", "C"])

    def test_an_export_that_starts_afresh_has_no_document_that_is_gone(self):
        self.fail_at_the_third()
        operations.cancel(self.job.id)
        self.assertContains(self.owner.get("/exports/"), "did not finish")
        Document.objects.filter(title="A").delete()
        operations.retry(self.job.id, afresh=True)
        drain()
        self.assertEqual(self.titles(), ["B", "C"])
