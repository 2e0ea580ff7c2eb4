"""How pool processes reach the main process.

Celery's own pipes will not do: nobody reads them while the broker is away. Each process asks its
questions on sockets of its own, which threads answer. Notices share one pipe, and are read in
bulk by whoever needs to be up to date, so they wake nobody. A byte of shared memory says that the
worker is stopping.
"""

import copyreg
import io
import logging
import mmap
import os
import pickle
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import AuthenticationError, connection, reduction
from typing import Any, NoReturn, cast
from weakref import WeakSet

from billiard.process import current_process
from celery.exceptions import WorkerTerminate

from ..db.connections import close_djangos
from ..db.retries import delegates, for_another_process
from ..forks import at_fork
from ..integrations.protocols import App
from ..integrations.state import get_current_app

logger = logging.getLogger("celery_reliable")

#: Tells a new pool process the address, whether it is forked or spawned.
_VARIABLE = "RELIABLE_MAIN_PROCESS"
#: More than a pipe holds, so that a read never ends inside a notice.
_READ = 2**17
#: On Linux a socket needs no file, which whatever cleans the temporary folder could remove.
_ABSTRACT = "\0" if sys.platform == "linux" else ""


def _secret() -> bytes:
    """Random, and known only to the processes of one worker."""
    return bytes(current_process().authkey)


def _dumps(app: App, value: Any) -> bytes:
    data = io.BytesIO()
    pickler = pickle.Pickler(data, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = copyreg.dispatch_table | {
        type(app): lambda _: (get_current_app, ()),  # Celery would make a new one
        memoryview: lambda view: (bytes, (bytes(view),)),
    }
    pickler.dump(value)
    return data.getvalue()


def _in_thread(target: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(None, target, "reliable-channel", arguments, daemon=True)
    thread.start()
    return thread


class Server:
    """Made before the pool starts."""

    def __init__(self, app: App) -> None:
        self.app, self.is_closed = app, False
        name = _ABSTRACT and f"{_ABSTRACT}celery_reliable-{os.urandom(8).hex()}"
        self.listener = connection.Listener(name or None, "AF_UNIX", backlog=128)
        self.address = name or str(self.listener.address)
        os.environ[_VARIABLE] = f"{os.getpid()} {self.address.removeprefix(_ABSTRACT)}"
        self.notices, self.pipe = os.pipe()
        os.set_blocking(self.notices, False)
        self.flag = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.flag.truncate(1)
        #: Each open socket, with the id of its process.
        self.peers: dict[connection.Connection, int] = {}
        #: Those whose questions are being answered.
        self.asking: set[connection.Connection] = set()
        self.serving: WeakSet[threading.Thread] = WeakSet()
        _servers.add(self)

    def start(self, answer: Callable[..., Any]) -> None:
        self.answer = answer
        self.accepting = _in_thread(self._accept)

    def unread(self) -> list[Any]:
        try:
            data = os.read(self.notices, _READ)
        except BlockingIOError:
            return []
        stream, found = io.BytesIO(data), []
        while stream.tell() < len(data):
            found.append(pickle.load(stream))
        return found

    def tell_of_stop(self) -> None:
        """Safe in a signal handler."""
        if not self.flag.closed:
            os.pwrite(self.flag.fileno(), b"\1", 0)

    def has_left(self, pid: int) -> bool:
        """Whether a process that has been in touch has ended, and has had all its answers."""
        return pid not in list(self.peers.values())

    def is_answering(self, pid: int) -> bool:
        return any(self.peers.get(peer) == pid for peer in list(self.asking))

    def _accept(self) -> None:
        while not self.is_closed:
            try:
                self.peers[peer := self.listener.accept()] = 0
                self.serving.add(_in_thread(self._serve, peer))
            except (OSError, RuntimeError) as error:  # out of files, or of threads
                logger.error("A pool process cannot reach the main process: %r", error)
                time.sleep(1)

    def _serve(self, peer: connection.Connection) -> None:
        self.app.set_current()
        with suppress(OSError, EOFError, AuthenticationError):
            connection.deliver_challenge(peer, _secret())
            connection.answer_challenge(peer, _secret())
            self.peers[peer] = pid = peer.recv()
            for handle in (self.pipe, self.flag.fileno()):
                reduction.send_handle(peer, handle, pid)
            os.set_blocking(peer.fileno(), True)  # a default socket timeout has changed that
            while True:
                question = peer.recv_bytes()
                self.asking.add(peer)
                answer = self._answer(question)
                self.asking.remove(peer)
                peer.send_bytes(answer)
        del self.peers[peer]
        peer.close()
        close_djangos()

    def _answer(self, question: bytes) -> bytes:
        with for_another_process() as callbacks:
            try:
                value = self.answer(*pickle.loads(question))
                return _dumps(self.app, (value, None, callbacks))
            except Exception as error:
                try:
                    pickle.loads(answer := _dumps(self.app, (None, error, callbacks)))
                except Exception:
                    answer = _dumps(self.app, (None, RuntimeError(repr(error)), []))
                return answer

    def close(self) -> None:
        self.is_closed = True
        with suppress(OSError):
            connection.Client(self.address).close()  # wakes the thread that accepts
        self.accepting.join(1)
        for peer in list(self.peers):
            with suppress(OSError), socket.socket(fileno=os.dup(peer.fileno())) as copy:
                copy.shutdown(socket.SHUT_RDWR)
        for thread in list(self.serving):
            thread.join(0.5)
        self.listener.close()
        os.environ.pop(_VARIABLE, None)
        _servers.discard(self)
        for end in (self.notices, self.pipe):
            os.close(end)
        self.flag.close()


class _Client:
    def __init__(self, app: App, address: str) -> None:
        self.app, self.address = app, address
        #: By whether questions are brief. Another may wait for the transaction of whoever asks one.
        self.locks = {False: threading.Lock(), True: threading.Lock()}
        self.idle: dict[bool, connection.Connection] = {}
        self.pipe: int | None = None
        #: All stay open, because the main process takes their closing for our end.
        self.lines: list[connection.Connection] = []

    def _connect(self) -> connection.Connection:
        line = connection.Client(self.address, "AF_UNIX", _secret())
        self.lines.append(line)
        line.send(os.getpid())
        self.pipe = reduction.recv_handle(line)
        os.set_inheritable(self.pipe, False)
        with open(reduction.recv_handle(line), "rb") as flag:
            self.flag = mmap.mmap(flag.fileno(), 1, access=mmap.ACCESS_READ)
        os.set_blocking(line.fileno(), True)
        return line

    @property
    def stopping(self) -> bool:
        """Only once it has told or asked something."""
        return bool(self.flag[0])

    def tell(self, notice: tuple[Any, ...]) -> None:
        """It must be small enough for a pipe to keep it in one piece."""
        try:
            if self.pipe is None:
                self.idle[False] = self._connect()
            os.write(cast(int, self.pipe), pickle.dumps(notice, pickle.HIGHEST_PROTOCOL))
        except (OSError, EOFError) as error:
            _end(error)

    def do_step(self, step: Callable[[], Any], patience: float) -> Any:
        return self.ask("step", step, patience, is_brief=not patience)

    def ask(self, question: str, *arguments: Any, is_brief: bool = False) -> Any:
        data = _dumps(self.app, (question, *arguments))
        with self.locks[is_brief]:
            try:
                # If a signal interrupts this, the socket is out of step and is not used again.
                line = self.idle.pop(is_brief, None) or self._connect()
                line.send_bytes(data)
                answer, self.idle[is_brief] = line.recv_bytes(), line
            except (OSError, EOFError) as error:
                _end(error)
        value, error_there, callbacks = pickle.loads(answer)
        for callback in callbacks:
            callback()
        if error_there:
            raise error_there
        return value


def _end(error: Exception) -> NoReturn:
    logger.critical("This pool process ends, as it cannot reach the main process: %r", error)
    raise WorkerTerminate(1)


_servers: WeakSet[Server] = WeakSet()
_clients: list[_Client] = []


def join_worker() -> None:
    """In a new pool process. From now on, the main process does its work on the ledger."""
    main, _, address = os.environ.get(_VARIABLE, "").partition(" ")
    if address and int(main) != os.getpid():
        del os.environ[_VARIABLE]
        _clients.append(client := _Client(get_current_app(), _ABSTRACT + address))
        delegates.append(client.do_step)


def to_main_process() -> _Client:
    return _clients[0]


def _close_inherited() -> None:
    """A socket that stayed open here would hide the end of the process that it belongs to."""
    lines = [each for server in _servers for each in server.peers]
    for each in (*lines, *(each for client in _clients for each in client.lines)):
        each.close()
    _servers.clear()
    _clients.clear()


at_fork(after_in_child=_close_inherited)
