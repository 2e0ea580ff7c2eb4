import json
import sys
from pathlib import Path

import pytest

from ..harness.processes import Process
from ..site import Site, use_database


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
