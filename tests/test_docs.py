"""The manual's snippets and commands run as they are written."""

import os
import re
import shlex
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from unittest import mock

import httpx
import pytest
from django.core.management import load_command_class
from django.db import transaction
from django.urls import path

import celery_reliable
from celery_reliable import testing
from celery_reliable.ledger.states import PENDING, TRANSITIONS
from celery_reliable.models import Job

from .harness.processes import Process
from .harness.waiting import wait_for
from .project.shop import tasks
from .site import ROOT

PAGES = {file.name: file.read_text() for file in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
IN_A_PROJECT = ("quick-start.md", "testing.md")
CELERY_APP = """
import os
from celery import Celery
os.environ.setdefault("DJANGO_SETTINGS_MODULE", "mysite.settings")
app = Celery("mysite")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()
"""


@celery_reliable.reliable_task
def charge(order_id, cents): ...


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)^ *```", PAGES[page], re.S | re.M)
    return [textwrap.dedent(block) for block in found]


def commands(page):
    lines = "".join(blocks(page, "console")).splitlines()
    return [shlex.split(line.removeprefix("$ "), comments=True) for line in lines]


@pytest.mark.parametrize(
    "page", [page for page in sorted(PAGES) if blocks(page, "python") and page not in IN_A_PROJECT]
)
def test_snippets(db, page):
    failed = tasks.work.delay("failed", "give_up")
    testing.drain()
    # What the manual leaves to the reader's own project.
    scope = {name: getattr(celery_reliable, name) for name in celery_reliable.__all__}
    scope |= dict.fromkeys(("gateway", "Entry", "notify"), mock.Mock())
    scope |= {"__name__": page, "INSTALLED_APPS": [], "urlpatterns": [], "path": path}
    scope |= {"httpx": httpx, "tell_support": lambda task, job: None, "job_id": failed.id}
    scope |= {"transaction": transaction, "charge": charge, "order_id": 7, "cents": 100}
    scope["request"] = mock.Mock(headers={"Idempotency-Key": "abc"})
    for block in blocks(page, "python"):
        exec(block, scope)
    testing.drain()
    assert not Job.objects.exclude(pk=failed.id).exclude(state="succeeded").exists()


def test_sql(db):
    with db.database.connect(db.settings["DATABASES"]["default"]["NAME"]) as connection:
        for statement in blocks("deploying.md", "sql"):
            assert connection.execute(statement).statusmessage


def test_the_state_diagram_is_the_state_machine():
    (diagram,) = blocks("architecture.md", "mermaid")
    kind, *lines = diagram.splitlines()
    drawn = [
        line.replace("pending -->", f"{phase.name.lower()} -->")
        for line in lines
        for phase in (PENDING if "pending -->" in line else PENDING[:1])
    ]
    real = [
        f"    {source.name} --> {target.name}: {event.name}".lower()
        for event, (sources, target) in TRANSITIONS.items()
        for source in sources
    ]
    assert (kind, sorted(drawn)) == ("stateDiagram-v2", sorted(real))


def test_the_quick_start_in_a_new_project(servers, tmp_path):
    environment = {k: v for k, v in os.environ.items() if k != "DJANGO_SETTINGS_MODULE"}

    def run(*arguments):
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("-m", "django", "startproject", "mysite", ".")
    run("manage.py", "startapp", "shop")
    install, sqlite, task, call = blocks("quick-start.md", "python")
    own = f"INSTALLED_APPS += ['shop']\nCELERY_BROKER_URL = {servers('redis').url!r}\n"
    with (tmp_path / "mysite/settings.py").open("a") as settings:
        settings.write(f"{own}CELERY_TASK_DEFAULT_QUEUE = 'quick-start'\n{install}{sqlite}")
    (tmp_path / "mysite/celery.py").write_text(CELERY_APP)
    (tmp_path / "mysite/__init__.py").write_text("from .celery import app")
    (tmp_path / "shop/tasks.py").write_text(task)

    with ExitStack() as stack:
        for program, *arguments in commands("quick-start.md") + commands("commands.md"):
            if program == "python":
                run(*arguments)
            elif program == "celery":
                command = [sys.executable, "-m", "celery", *arguments]
                log = tmp_path / f"{arguments[-1]}.log"
                stack.callback(Process(command, log, cwd=tmp_path, env=environment).kill)
        run("manage.py", "shell", "-c", f"{call}send_receipt.delay(-1)")
        for line in ("receipt for 7", "No receipt for order -1"):
            wait_for(lambda line=line: line in (tmp_path / "worker.log").read_text(), 60)
        assert run("manage.py", "reliable_jobs", "list").count("send_receipt") == 2

    test, test_settings, runner = blocks("testing.md", "python")
    with (tmp_path / "mysite/settings.py").open("a") as settings:
        settings.write(test_settings)
    (tmp_path / "shop/mail.py").write_text("send = print")
    (tmp_path / "shop/tasks.py").write_text(
        "from . import mail\n" + task.replace("print", "mail.send")
    )
    (tmp_path / "shop/tests.py").write_text(
        "from unittest import mock\nfrom django.test import TestCase\n"
        f"from .tasks import send_receipt\ncheckout = send_receipt.delay\n{test}"
    )
    assert "Found 1 test" in run("manage.py", "test")

    (tmp_path / "runner.py").write_text(runner)
    (tmp_path / "shop/models.py").write_text(
        "from django.db.models.signals import post_migrate\nfrom .tasks import send_receipt\n"
        "post_migrate.connect(lambda **_: send_receipt.delay(8), weak=False)"
    )
    (tmp_path / "shop/tests.py").write_text(
        "from django.test import TestCase\nfrom .tasks import send_receipt\n"
        "from celery_reliable.testing import enqueued\nclass Eager(TestCase):\n"
        "    def test(self): assert not enqueued() and send_receipt.delay(7).successful()"
    )
    assert "Found 1 test" in run("manage.py", "test", "--testrunner", "runner.Runner")


@pytest.mark.parametrize("name", ["status", "jobs", "schedules", "sweep", "purge"])
def test_the_command_reference_has_every_option(name):
    def options(parser):
        for action in parser._actions:
            yield from action.option_strings
            if isinstance(action.choices, dict):
                for subcommand in action.choices.values():
                    yield from options(subcommand)

    command = load_command_class("celery_reliable", f"reliable_{name}")
    common = {"-h", "--help", "-v", "--settings", *command.suppressed_base_arguments}
    (section,) = re.findall(rf"## reliable_{name}\n(.*?)(?=\n## |\Z)", PAGES["commands.md"], re.S)
    real = set(options(command.create_parser("manage.py", name))) - common
    assert set(re.findall(r"--[a-z][a-z-]+", section)) == real
