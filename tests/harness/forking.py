"""Starts Celery's commands from a process that has imported the libraries, in half the time.

The suite starts hundreds. None of the package or the project is imported beforehand.
"""

import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

LIBRARIES = """
    asyncio celery.app.amqp celery.app.control celery.app.task celery.apps.beat celery.apps.worker
    celery.backends.redis celery.backends.rpc celery.bin.celery celery.concurrency.prefork
    celery.fixups.django celery.worker.components celery.worker.consumer celery.worker.control
    celery.worker.request croniter django.core.checks django.core.management django.db.migrations
    django.db.models django.http django.template django.urls django.utils.log kombu.transport.pyamqp
    kombu.transport.redis psycopg pydantic.main pymysql
""".split()


@cache
def _server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"C_FORCE_ROOT": "1"}  # Celery reads it at import
    return subprocess.Popen([sys.executable, "-P", __file__], env=environment, **pipes)


class Forked:
    """As much of ``Popen`` as the tests use, for ``python -m celery``."""

    def __init__(self, command, *, stdout, env, cwd, **_):
        self.status = Path(f"{stdout.name}.status")
        self.status.unlink(missing_ok=True)
        order = [command[2:], stdout.name, str(self.status), env, str(cwd)]
        print(json.dumps(order), file=_server().stdin, flush=True)
        self.pid = int(_server().stdout.readline())

    def poll(self):
        with suppress(FileNotFoundError, ValueError):
            return int(self.status.read_text())
        return None

    returncode = property(poll)

    def wait(self, timeout=60):
        give_up_at = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > give_up_at:
                raise subprocess.TimeoutExpired("celery", timeout)
            time.sleep(0.005)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)


def _wait_for_order():
    """Returns only in a new process. Its parent stays to write down how it ends."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        arguments, log, status, environment, folder = json.loads(line)
        if os.fork():
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if pid := os.fork():
            Path(status).write_text(str(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
            os._exit(0)
        os.setsid()
        print(os.getpid(), flush=True)
        return arguments, log, environment, folder
    sys.exit()


def _become(arguments, log, environment, folder):
    with open(os.devnull) as nothing, open(log, "ab") as output:
        for number, file in enumerate((nothing, output, output)):
            os.dup2(file.fileno(), number)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.argv, sys.path[:0] = arguments, [folder, environment["PYTHONPATH"]]
    runpy.run_module("celery", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    for name in LIBRARIES:
        import_module(name)
    gc.freeze()
    _become(*_wait_for_order())
