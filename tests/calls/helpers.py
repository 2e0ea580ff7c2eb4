from kombu.exceptions import OperationalError

from celery_reliable import testing
from celery_reliable.follow_ups import follow_up
from tests.project.shop.journal import notes


def drain():
    return testing.drain(skip_waits=True, limit=200)


def names(event):
    return [note["name"] for note in notes(event)]


def send_each_follow_up_twice(monkeypatch):
    """As after a crash between sending the next step and recording that."""
    send, seen = follow_up.FollowUp._send, set()

    def sent_and_lost(self, *args):
        send(self, *args)
        if self.request.id not in seen:
            seen.add(self.request.id)
            raise OperationalError("lost")

    monkeypatch.setattr(follow_up.FollowUp, "_send", sent_and_lost)
