"""A short chaos run, and proof that its checker can fail."""

import re
import subprocess
import sys

import pytest

from tests.site import ROOT

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def chaos(servers):
    servers("postgresql"), servers("redis")  # skip if they are not installed

    def run(arguments):
        command = [sys.executable, "-m", "chaos", *arguments.split()]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    return run


def test_a_short_run_keeps_every_promise(chaos):
    done = chaos("--jobs 700 --faults 23 --rate 15")
    assert done.returncode == 0, done.stdout + done.stderr
    assert ", 0 claimed ahead" not in done.stdout
    # Not the rate, which a machine that is busy with other tests may never reach.
    assert not re.search(r" 0 (waited for a (concurrency|resume)|were merged)", done.stdout)
    assert not re.search(r" 0 (passed over|came from the inbox)", done.stdout)


@pytest.mark.repeat
@pytest.mark.parametrize(
    ("arguments", "promise"),
    [
        ("--without token --only freeze_past_lease --faults 3", "BROKEN 3."),
        ("--without sweeper --only kill --faults 2 --settle 5", "BROKEN 2."),
        ("--without retries --only flush_broker --faults 1 --jobs 300 --rate 60", "BROKEN 8."),
    ],
    ids=["token", "sweeper", "retries"],
)
def test_the_checker_notices_a_missing_safeguard(chaos, arguments, promise):
    done = chaos(f"--jobs 50 --rate 10 {arguments}")
    assert (done.returncode, promise in done.stdout) == (1, True), done.stdout + done.stderr
