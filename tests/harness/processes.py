import os
import signal
import subprocess
from contextlib import suppress

import psutil


class Process:
    """A process that we started, with its descendants."""

    def __init__(self, command, log, start=subprocess.Popen, **options):
        self.log = log
        with open(log, "ab") as output:
            self.popen = start(
                [str(part) for part in command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **options,
            )
        self.pid = self.popen.pid

    @property
    def alive(self):
        return self.popen.poll() is None

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def family(self):
        with suppress(psutil.NoSuchProcess):
            if self.alive:
                return [self.pid, *(c.pid for c in psutil.Process(self.pid).children(True))]
        return []

    def signal_all(self, number):
        for pid in self.family():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def freeze(self):
        self.popen.send_signal(signal.SIGSTOP)  # first, so that it starts no more children
        self.signal_all(signal.SIGSTOP)

    def resume(self):
        self.signal_all(signal.SIGCONT)

    def kill(self):
        self.freeze()
        self.signal_all(signal.SIGKILL)
        self.popen.wait()

    def stop(self, number=signal.SIGTERM, timeout=60):
        self.popen.send_signal(number)
        return self.popen.wait(timeout)
