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
