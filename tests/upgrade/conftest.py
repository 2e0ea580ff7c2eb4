import io
import json
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from ..harness.processes import Process
from ..site import ROOT, Site, use_database

RELEASE = "1e16b74"


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A folder with the released package, and the project that its tests ran."""
    command = ["git", "-C", ROOT, "archive", RELEASE, "celery_reliable", "tests"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        pytest.skip(f"the history does not reach commit {RELEASE}: {archive.stderr.decode()}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


class OldSite(Site):
    def old(self, *arguments):
        """Start a process of the released version."""
        log = self.folder / f"process{len(self.processes)}.log"
        environment = self.environment() | {"PYTHONPATH": str(self.release)}
        command = [sys.executable, *arguments]
        self.processes.append(Process(command, log, env=environment, cwd=self.folder))
        return self.processes[-1]

    def write_old_data(self):
        """Returns the ids of the jobs, by name."""
        process = self.old(Path(__file__).with_name("last_day.py"))
        assert process.popen.wait(90) == 0, process.output
        return json.loads((self.folder / "ids.json").read_text())


@pytest.fixture
def db(servers, database_kind, release, tmp_path):
    """A database of its own, with no tables."""
    server = servers(database_kind)
    shared_file = getattr(server, "path", None)
    config = server.new_database()
    server.path = shared_file  # which SQLite's outages in other tests lock
    use_database(config)
    site = OldSite(tmp_path, server, config)
    site.release = release
    yield site
    site.close()


@pytest.fixture
def ids(site, results):
    return site.write_old_data()
