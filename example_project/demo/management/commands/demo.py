import time
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import Any
from zipfile import ZipFile

from django.core.management import BaseCommand, CommandError
from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone
from documents import changes
from documents.models import Activity, Document, SearchEntry
from exports.tasks import archive_of, export_documents
from feeds.models import Feed
from webhooks.models import Delivery, Endpoint, Event
from webhooks.tasks import deliver, emit

from celery_reliable import operations
from celery_reliable.models import Job, Process, Schedule

from ...processes import Processes
from ...receiver import Receiver

DOCUMENTS, EDITS, BURST, PAGES = 3, 20, 8, 60
#: An endpoint's limits, as the settings have them for the demo.
AT_ONCE, STARTS, PERIOD = 2, 5, 5


class Command(BaseCommand):
    help = "Run real workers and beats, kill some, and check that nothing was lost or doubled."

    def handle(self, *args: Any, **options: Any) -> None:
        self.began, self.since = time.monotonic(), timezone.now()
        self.burst: list[str] = []
        with Receiver() as self.receiver, Processes(self.receiver, "503-200") as self.processes:
            for model in (Event, Endpoint, Feed, Document, Activity, SearchEntry, Schedule):
                model.objects.all().delete()  # of an earlier run
            self.say("Starting two workers and two beats.")
            alive = Process.objects.filter(seen_at__gt=self.since, kind="sweeper")
            self.wait("the workers and beats", lambda: alive.count() >= 4)
            self.failures()
            self.bursts()
            pending = Delivery.objects.filter(status="pending")
            self.wait("the deliveries", lambda: not pending.exists())
            self.wait("the documents", lambda: Activity.objects.count() >= 3 * DOCUMENTS)
            self.kills()
            operations.set_enabled(Schedule.objects.all(), False)
            self.wait("the last jobs", lambda: not self.unsettled().exists())
            self.tally()

    def failures(self) -> None:
        for answers in ("200", "503-drop-200", "500", "410"):
            self.endpoint(answers)
        emit(Event(type="invoice.paid"))
        self.say("An event goes to four endpoints: sound, flaky, broken and gone.")
        flaky = Delivery.objects.get(endpoint__url__contains="drop")
        again = deliver.delay(flaky.pk, flaky.endpoint_id)
        self.say(f"Enqueuing one delivery again gives the same job (duplicate={again.duplicate}).")
        for answers in ("200/feed", "404/feed"):
            Feed.objects.create(url=self.receiver.url(answers))
        self.say("Both beats race to fire the schedule that polls two feeds.")
        for number in range(DOCUMENTS):
            document = changes.create(Document(title=f"Report {number}"))
            changes.publish(document)
            changes.delete(document)
        self.say("Three documents are created, published and deleted, while their mirror fails.")

    def bursts(self) -> None:
        slow, self.burst_at = self.endpoint("slow"), time.monotonic()
        with transaction.atomic():
            for _ in range(BURST):
                event = Event.objects.create(type="invoice.sent")
                delivery = Delivery.objects.create(event=event, endpoint=slow)
                self.burst.append(deliver.delay(delivery.pk, slow.pk).id)
        self.say(f"{BURST} events go to one slow endpoint, all at once.")
        draft = Document.objects.create(title="Draft")
        for number in range(1, EDITS + 1):
            changes.edit(draft, body=f"version-{number}")
        self.say(f"A document is edited {EDITS} times, and a trigger enqueues each reindexing.")

    def kills(self) -> None:
        Endpoint.objects.update(enabled=False)
        self.endpoint("hang-200")
        emit(Event(type="invoice.refunded"))
        self.wait("a slow delivery", lambda: bool(self.receiver.statuses("hang")))
        Document.objects.bulk_create(Document(title=f"Page {n}") for n in range(PAGES))
        self.export = Job.objects.get(id=export_documents.delay(user_id=0).id)
        self.wait("the export", self.export.steps.filter(kind="loop").exists)
        running = self.jobs().filter(task__in=(deliver.name, self.export.task), state="running")
        victims = list(running)
        workers = sorted({job.worker.partition("@")[0] for job in victims})
        for name in (*workers, "beat1"):
            self.processes.kill(name)
        done, total, _ = Job.objects.get(id=self.export.id).progress
        self.say(f"SIGKILL for {', '.join(workers)} and beat1, in the middle of a delivery")
        self.say(f"  and of an export, which is at document {done} of {total}.")
        if len(workers) == 2:
            self.processes.worker("worker3")
        unfinished = self.jobs().filter(id__in=[job.id for job in victims], finished_at=None)
        self.wait("their recovery", lambda: not unfinished.exists())

    def endpoint(self, answers: str) -> Endpoint:
        endpoint = Endpoint.objects.create(
            url=self.receiver.url(answers), owner_email="owner@example.com"
        )
        self.receiver.secrets[f"/{answers}"] = endpoint.secret
        return endpoint

    def jobs(self) -> QuerySet[Job]:
        return Job.objects.filter(enqueued_at__gte=self.since).order_by("enqueued_at")

    def unsettled(self) -> QuerySet[Job]:
        return Job.objects.unsettled().filter(enqueued_at__gte=self.since)

    def say(self, text: str) -> None:
        self.stdout.write(f"{time.monotonic() - self.began:5.1f}s  {text}")
        self.stdout.flush()

    def wait(self, what: str, done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 60
        while not done():
            self.processes.check()
            self.narrate()
            if time.monotonic() > deadline:
                raise CommandError(f"Waited a minute for {what}: a job was lost.")
            time.sleep(0.1)
        self.narrate()

    def narrate(self) -> None:
        told = self.__dict__.setdefault("told", set())
        for job in self.jobs().filter(task=deliver.name).exclude(id__in=self.burst):
            lines = [
                f"attempt {a.number} {a.outcome} {a.error[:60]}"
                for a in job.history
                if a.finished_at
            ]
            for line in [*lines, *["gave up, and its owner was told"] * (job.hook == "done")]:
                if (job.id, line) not in told:
                    told.add((job.id, line))
                    self.say(f"  delivery ..{job.id[-4:]}: {line.strip()}")

    def tally(self) -> None:
        self.stdout.write(f"\n{'task':34}{'succeeded':>10}{'gave up':>9}{'attempts':>10}")
        for task in sorted(set(self.jobs().values_list("task", flat=True))):
            jobs = self.jobs().filter(task=task)
            states, attempts = Counter(job.state for job in jobs), sum(job.attempts for job in jobs)
            self.stdout.write(
                f"{task:34}{states['succeeded']:>10}{states['gave_up']:>9}{attempts:>10}"
            )
        accepted = Counter(
            r.path for r in self.receiver.requests if (r.method, r.status) == ("POST", 200)
        )
        fires = sorted(
            self.jobs().filter(schedule__isnull=False).values_list("scheduled_for", flat=True)
        )
        timelines: dict[int, list[str]] = {}
        for activity in Activity.objects.all():
            timelines.setdefault(activity.document_id, []).append(activity.verb)
        checks = {
            "every job ended": not self.jobs().exclude(state__in=("succeeded", "gave_up")).exists(),
            "each working endpoint accepted each event once": accepted
            == dict.fromkeys(("/200", "/503-drop-200", "/hang-200"), 1) | {"/slow": BURST},
            "the repeated key made no second job": self.jobs().filter(task=deliver.name).count()
            == 5 + BURST,
            "both failed deliveries ran their hook": Delivery.objects.filter(
                status="failed"
            ).count()
            == 2,
            "each document's effects happened once, in order": list(timelines.values())
            == [["created", "published", "deleted"]] * DOCUMENTS,
            f"{len(fires)} occurrences fired once each": {
                (b - a).total_seconds() for a, b in pairwise(fires)
            }
            == {2},
            "the sound feed was polled with conditional requests": self.receiver.statuses(
                "200/feed"
            )[-1:]
            == [304],
            **self.flow_control_checks(),
            "the killed export went on, and has each document once": self.export_is_whole(),
        }
        self.stdout.write("")
        for claim, holds in checks.items():
            self.stdout.write(f"{'ok    ' if holds else 'FAILED'}  {claim}")
        if not all(checks.values()):
            raise CommandError("A job was lost, an effect doubled or a limit broken.")

    def export_is_whole(self) -> bool:
        self.export.refresh_from_db()
        if not {"crashed", "succeeded"} <= {attempt.outcome for attempt in self.export.history}:
            return False
        wanted = [f"{document.pk}.json" for document in Document.objects.order_by("pk")]
        with ZipFile(archive_of(self.export.id)) as archive:
            return archive.namelist() == wanted and self.export.result == {"documents": len(wanted)}

    def flow_control_checks(self) -> dict[str, bool]:
        slow = [request for request in self.receiver.requests if request.path == "/slow"]
        arrivals = sorted(request.arrived_at for request in slow)
        most = max(sum(r.arrived_at <= at < r.answered_at for r in slow) for at in arrivals)
        # From the burst, because a request arrives an unknown time after its job has started.
        is_paced = all(at >= self.burst_at + n // STARTS * PERIOD for n, at in enumerate(arrivals))
        builds = sum(entry.times_built for entry in SearchEntry.objects.all())
        words = [entry.words for entry in SearchEntry.objects.all()]
        return {
            f"the slow endpoint had at most {AT_ONCE} requests at once": most <= AT_ONCE,
            f"it got at most {STARTS} more requests every {PERIOD} seconds": is_paced,
            f"{EDITS} edits took {builds} reindexing{'s' * (builds != 1)}": builds <= EDITS / 4,
            "the index has the last edit, and no deleted document": words
            == [f"draft version-{EDITS}"],
        }
