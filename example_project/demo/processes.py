"""Starts the site's workers and beats, and is sure to end them."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from celery import current_app
from django.conf import settings
from django.core.management import CommandError, call_command

from .receiver import Receiver


class Processes(dict[str, subprocess.Popen[bytes]]):
    def __init__(self, receiver: Receiver, mirror_answers: str) -> None:
        if not os.environ.get("EXAMPLE_HURRY"):
            raise CommandError("Set EXAMPLE_HURRY=1, or use `make demo` and `make serve`.")
        mirror = settings.DOCUMENT_MIRROR_URL = receiver.url(mirror_answers)
        self.environment = os.environ | {"EXAMPLE_MIRROR_URL": mirror, "NO_PROXY": "127.0.0.1"}

    def __enter__(self) -> "Processes":
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        call_command("migrate", verbosity=0)
        with current_app.connection_for_write() as connection:  # the embedded broker's tables
            connection.ensure_connection(max_retries=1)
            current_app.amqp.default_queue(connection.default_channel).declare()
        for number in (1, 2):
            self.worker(f"worker{number}")
            self.celery(f"beat{number}", "beat")
        return self

    def __exit__(self, *error: object) -> None:
        for name in list(self):
            self.kill(name)

    def worker(self, name: str) -> None:
        self.celery(name, "worker", "-c", "2", "-n", f"{name}@example")

    def celery(self, name: str, *arguments: str) -> None:
        self.start(name, "-m", "celery", "-A", "config", *arguments, "-l", "info")

    def start(self, name: str, *arguments: str) -> None:
        with open(settings.VAR / f"{name}.log", "wb") as log:
            self[name] = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=Path(__file__).parent.parent,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def kill(self, name: str) -> None:
        process = self.pop(name)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def check(self) -> None:
        for name, process in self.items():
            if process.poll() is not None:
                raise CommandError(f"{name} has stopped. See {settings.VAR / name}.log")
