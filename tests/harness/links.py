"""A proxy on loopback between some processes and a server, so that only they lose touch."""

import selectors
import socket
import threading
from contextlib import contextmanager, suppress


class Link:
    """A connection that has stalled stays open, and forwards nothing ever again."""

    def __init__(self, target_port):
        self.target_port = target_port
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=128)
        self.port = self.listener.getsockname()[1]
        self.is_cut = self.is_closed = False
        #: Both ends of each connection, each with the other.
        self.ends = {}
        self.stalled = []
        self.lock = threading.Lock()
        self.selector = selectors.DefaultSelector()
        self.selector.register(self.listener, selectors.EVENT_READ)
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def stall(self):
        """The connections that are open now. New ones work."""
        with self.lock:
            for end in self.ends:
                self.selector.unregister(end)
            self.stalled += self.ends
            self.ends = {}

    @contextmanager
    def cut(self):
        """New connections stall too. Afterwards both sides see all of them closed."""
        self.is_cut = True
        self.stall()
        try:
            yield
        finally:
            self.is_cut = False
            self.drop_stalled()

    def drop_stalled(self):
        with self.lock:
            while self.stalled:
                self.stalled.pop().close()

    def _run(self):
        while not self.is_closed:
            events = self.selector.select(0.05)
            with self.lock:
                for key, _ in events:
                    if key.fileobj is self.listener:
                        self._accept()
                    elif key.fileobj in self.ends:
                        self._forward(key.fileobj)

    def _accept(self):
        near, _ = self.listener.accept()
        if self.is_cut:
            self.stalled.append(near)
            return
        try:
            far = socket.create_connection(("127.0.0.1", self.target_port))
        except OSError:
            near.close()
            return
        for end, other in ((near, far), (far, near)):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.ends[end] = other
            self.selector.register(end, selectors.EVENT_READ)

    def _forward(self, end):
        with suppress(OSError):
            if data := end.recv(2**16):
                self.ends[end].sendall(data)
                return
        for each in (self.ends[end], end):
            self.selector.unregister(each)
            del self.ends[each]
            each.close()

    def close(self):
        self.is_closed = True
        self.thread.join()
        self.stall()
        self.drop_stalled()
        self.selector.close()
        self.listener.close()
