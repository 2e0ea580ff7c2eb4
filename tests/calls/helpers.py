from kombu.exceptions import OperationalError

from celery_reliable import testing
from celery_reliable.follow_ups.successors import Successors
from tests.project.shop.journal import notes


def drain():
    return testing.drain(skip_waits=True, limit=200)


def names(event):
    return [note["name"] for note in notes(event)]


def send_each_follow_up_twice(monkeypatch):
    """As for a plain next step, after a crash between sending it and recording that."""
    send, seen = Successors.send, set()

    def sent_and_lost(self):
        batch = send(self)
        if self.request.id not in seen:
            seen.add(self.request.id)
            raise OperationalError("lost")
        return batch

    monkeypatch.setattr(Successors, "as_jobs", lambda self: None)
    monkeypatch.setattr(Successors, "send", sent_and_lost)
