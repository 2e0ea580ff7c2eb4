import secrets
import time
from contextlib import suppress
from typing import Any

from django.contrib.auth.models import User
from django.core.management import BaseCommand
from documents.models import Document
from feeds.models import Feed
from webhooks.models import Endpoint, Event
from webhooks.tasks import emit

from ...processes import Processes
from ...receiver import Receiver

OWNER = "demo@example.com"


class Command(BaseCommand):
    help = "Run the site, workers, beats and a flaky receiver on loopback until Ctrl+C."

    def add_arguments(self, parser: Any) -> None:
        parser.add_argument("--port", type=int, default=8000)

    def handle(self, *args: Any, port: int, **options: Any) -> None:
        with (
            suppress(KeyboardInterrupt),
            Receiver() as receiver,
            Processes(receiver, "flaky") as processes,
        ):
            admin, _ = User.objects.get_or_create(
                username="admin", is_staff=True, is_superuser=True
            )
            admin.set_password(password := secrets.token_urlsafe(12))
            admin.save()
            # The receiver has a new port each time.
            Endpoint.objects.filter(owner_email=OWNER).delete()
            Feed.objects.filter(url__endswith="/demo-feed").delete()
            for answers in ("200", "flaky", "500"):
                Endpoint.objects.create(url=receiver.url(answers), owner_email=OWNER)
            Feed.objects.create(url=receiver.url("200/demo-feed"))
            if not Document.objects.exists():  # something to export
                Document.objects.bulk_create(Document(title=f"Page {n}") for n in range(200))
            processes.start(
                "site", "manage.py", "runserver", f"127.0.0.1:{port}", "--noreload", "--insecure"
            )
            self.stdout.write(
                f"Site:     http://127.0.0.1:{port}/\nUser:     admin\nPassword: {password}"
            )
            self.stdout.write(f"Exports:  http://127.0.0.1:{port}/exports/")
            self.stdout.write(
                f"Receiver: {receiver.url('503-200')} (a path lists its answers in turn)"
            )
            self.stdout.write("An event is emitted every five seconds. Ctrl+C stops everything.")
            self.stdout.flush()
            while True:
                emit(Event(type="invoice.paid"))
                time.sleep(5)
                processes.check()
