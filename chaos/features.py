"""What single features promise, beyond the ten promises that hold for their jobs too."""

from collections import Counter

from .record import JobRow, Shown
from .resuming import DRIFT

#: A service is down for `DOWN` seconds from the moment when `CALLERS` jobs are enqueued for it.
DOWN, CALLERS = 4, 4
#: Of its breaker.
FAILURES, COOL_OFF = 2, 1.5
#: Those before the breaker opens, one of each job that is under way then, and the probes.
MOST_FAILURES = FAILURES - 1 + CALLERS + int(DOWN / COOL_OFF)
COUNTDOWN, EXPIRES = 1.5, 1
PAGES = 3
#: How each secret argument begins.
SECRET = "open-sesame-"
#: The kinds of order whose job returns the order's name.
WITH_RESULT = ("awaited", "native", "tracked", "secretive", "replacing")
_IN_BACKEND = {"succeeded": "SUCCESS", "gave_up": "FAILURE", "cancelled": "REVOKED"}


class Features:
    def __init__(self, record):
        self.record, self.starts = record, record.lines("start")
        self.failures = Counter()
        for order in record.of_kind("guarded"):
            self.failures[order.key] += record.setbacks.get(order.job_id, []).count("failed")

    def violations(self):
        checks = {
            "An open breaker held its jobs": self._breakers,
            "Each call of delay_many got its own job": self._batches,
            "No job started before its countdown, or after it expired": self._times,
            "Results, tags and progress are those of the job": self._shown,
            "A job was replaced once": self._replacements,
            "Secret arguments were cut and erased": self._secrets,
            "A cancel undid its job, and a bulk retry reached each job once": self._interventions,
        }
        if self.record.backend is not None:
            checks["The result backend has each job's outcome"] = self._backend
        return {promise: list(check()) for promise, check in checks.items()}

    def pressure(self):
        """How much each check had to check."""
        record, cancelled = self.record, self.record.lines("cancel")
        kinds = {
            "many": "came from delay_many",
            "adelay": "came from adelay",
            "delayed": "had a countdown",
            "awaited": "were async",
            "native": "were Django's",
            "tracked": "had tags",
            "replacing": "were replaced",
            "secretive": "had a secret",
        }
        return {
            "opened a breaker": sum(count >= FAILURES for count in self.failures.values()),
            "expired": sum(job.reason == "expired" for job in record.jobs.values()),
            **{words: len(record.of_kind(kind)) for kind, words in kinds.items()},
            "were cancelled": len(cancelled),
            "of those after their start": len(cancelled.keys() & self.starts.keys()),
            "were retried in bulk": self._retried(),
        }

    def _job(self, order):
        return self.record.jobs.get(order.job_id) or JobRow(order.job_id, state="missing")

    def _retried(self):
        return sum(int(done) * len(lines) for done, lines in self.record.lines("retried").items())

    def _breakers(self):
        for service, count in self.failures.items():
            if count > MOST_FAILURES:
                yield f"{service} was called {count} times while it was down"

    def _batches(self):
        for order in self.record.of_kind("many", "guarded", "ordered"):
            if any(order.name not in line.tags for line in self.starts.get(order.job_id, ())):
                yield f"the job of {order.name} ran with other arguments"

    def _times(self):
        for order in self.record.of_kind("delayed"):
            for line in self.starts.get(order.job_id, ())[:1]:
                if (early := float(order.key) - line.at) > DRIFT:
                    yield f"{order.name} started {early:.3f} s early"
        for order in self.record.of_kind("stale"):
            if order.job_id in self.starts:
                yield f"{order.name} ran, though it expired before it was due"
        for order in self.record.of_kind("expiring", "stale"):
            job = self._job(order)
            if job.reason == "expired":
                if (age := (job.finished_at - job.enqueued_at).total_seconds()) < EXPIRES - DRIFT:
                    yield f"{order.name} expired after only {age:.3f} s"
            # A job that was claimed in time and then crashed may run again later.
            elif job.started_at and job.id not in self.record.setbacks:
                age = (job.started_at - job.enqueued_at).total_seconds()
                if age > EXPIRES + DRIFT:
                    yield f"{order.name} was claimed after {age:.3f} s"

    def _shown(self):
        for order in self.record.of_kind(*WITH_RESULT):
            shown = self.record.shown.get(order.job_id, Shown())
            # Version 0.1.0 kept a return value only for a backend or a next step.
            not_kept = shown.result is None and order.job_id in self.record.ended_before_upgrade
            if shown.result != order.name and not not_kept:
                yield f"{order.name} ({order.kind}) has the result {shown.result!r}"
            if order.kind == "tracked" and shown.tags != ("chaos", f"order:{order.name}"):
                yield f"{order.name} has the tags {shown.tags}"
            if order.kind == "tracked" and shown.progress != (PAGES, PAGES):
                yield f"{order.name} has the progress {shown.progress}"

    def _replacements(self):
        replaced = Counter(j.called_as for j in self.record.jobs.values() if j.reason == "replaced")
        for order in self.record.of_kind("replacing"):
            if replaced[order.job_id] != 1:
                yield f"{order.name} was replaced {replaced[order.job_id]} times"

    def _secrets(self):
        yield from (f"a secret is in {place}" for place in self.record.leaks)
        for order in self.record.of_kind("secretive"):
            if self.record.shown.get(order.job_id, Shown()).arguments:
                yield f"{order.name} still has its arguments"

    def _interventions(self):
        cancelled = self.record.lines("cancel")
        for order in self.record.of_kind("doomed"):
            if order.job_id in cancelled and self.record.made[order.name]:
                yield f"{order.name} was cancelled, and its writes committed"
        if (done := self._retried()) != (failed := len(self.record.of_kind("fragile"))):
            yield f"{done} retries for {failed} jobs that gave up"

    def _backend(self):
        for job in self.record.jobs.values():
            stores = job.reason != "replaced" and not job.task.endswith(".brief")
            if stores and (found := self.record.backend.get(job.id)) != _IN_BACKEND.get(job.state):
                yield f"{job.task} {job.id} is {job.state} ({job.reason}), and {found} there"
