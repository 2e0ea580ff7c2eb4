import os
import re
import signal
import subprocess
import sys

import httpx
import psutil
import pytest

from tests.harness.processes import Process
from tests.harness.waiting import answers, free_port, wait_for
from tests.site import ROOT

EXAMPLE = ROOT / "example_project"


@pytest.fixture
def environment(tmp_path):
    return os.environ | {"DJANGO_SETTINGS_MODULE": "config.settings", "EXAMPLE_VAR": str(tmp_path)}


def manage(environment, *arguments):
    command = [sys.executable, "manage.py", *arguments]
    done = subprocess.run(command, cwd=EXAMPLE, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_its_own_tests_and_migrations(environment):
    assert re.search(r"Ran \d\d+ tests", manage(environment, "test").stderr)
    manage(environment, "makemigrations", "--check", "--dry-run")


@pytest.mark.parametrize(
    "stack", ["embedded", pytest.param("postgresql and redis", marks=pytest.mark.repeat)]
)
def test_the_demo(environment, servers, stack):
    if stack != "embedded":
        database = servers("postgresql").new_database()
        environment["EXAMPLE_DATABASE_URL"] = "postgres://{USER}@{HOST}:{PORT}/{NAME}".format(
            **database
        )
        environment["EXAMPLE_BROKER_URL"] = servers("redis").url
    output = manage(environment | {"EXAMPLE_HURRY": "1"}, "demo").stdout
    assert ("crashed" in output, output.count("\nok ")) == (True, 12)


def test_serve(environment, tmp_path):
    port = free_port()
    command = [sys.executable, "manage.py", "serve", "--port", port]
    server = Process(
        command, tmp_path / "serve.log", cwd=EXAMPLE, env=environment | {"EXAMPLE_HURRY": "1"}
    )
    try:
        wait_for(lambda: "Password" in server.output and answers(port), 90)
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", follow_redirects=True, timeout=30
        ) as client:
            login = client.get("/").url
            form = {
                "username": "admin",
                "password": re.search(r"Password: (\S+)", server.output)[1],
            }
            form["csrfmiddlewaretoken"] = client.cookies["csrftoken"]
            assert "Overview" in client.post(login, data=form).text
            wait_for(lambda: "Delivered</td>" in client.get("/admin/webhooks/delivery/").text, 60)
        children = server.family()[1:]
        assert server.stop(signal.SIGINT) == 0
        wait_for(lambda: not any(map(psutil.pid_exists, children)))
    finally:
        server.kill()
