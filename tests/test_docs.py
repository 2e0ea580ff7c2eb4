"""The manual's snippets and commands run as they are written."""

import os
import re
import shlex
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from unittest import mock
from xml.etree import ElementTree

import griffe
import pytest
from celery import _state, current_app
from django.core.management import load_command_class
from django.urls import path

import celery_reliable
from celery_reliable import conf, http, testing
from celery_reliable.ledger.states import PENDING, TRANSITIONS
from celery_reliable.models import Job, State
from celery_reliable.tasks.options import OURS

from .harness.processes import Process
from .harness.servers import NotInstalled, program
from .harness.waiting import free_port, wait_for
from .project.shop import tasks
from .site import ROOT

COMMANDS = ROOT / "celery_reliable/management/commands"
PAGES = {file.name: file.read_text() for file in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
IN_A_PROJECT = ("quick-start.md", "testing.md")
SVG = {"": "http://www.w3.org/2000/svg"}


@pytest.fixture(autouse=True)
def forget_the_pages_tasks(monkeypatch):
    """Or a later test would meet them, under names like its own."""
    monkeypatch.setattr(_state, "_on_app_finalizers", set(_state._on_app_finalizers))
    yield
    for name, task in list(current_app.tasks.items()):
        if task.__module__ in (*PAGES, "readme"):
            del current_app.tasks[name]


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)^ *```", PAGES[page], re.S | re.M)
    return [textwrap.dedent(block) for block in found]


def commands(block):
    return [shlex.split(line.removeprefix("$ "), comments=True) for line in block.splitlines()]


@pytest.mark.parametrize(
    "page", [page for page in sorted(PAGES) if blocks(page, "python") and page not in IN_A_PROJECT]
)
def test_snippets(db, page):
    failed = tasks.work.delay("failed", "give_up")
    testing.drain()
    # What the manual leaves to the reader's own project. A page imports everything else.
    scope = dict.fromkeys(("gateway", "Entry", "notify"), mock.Mock())
    scope |= {"__name__": page, "urlpatterns": [], "path": path, "job_id": failed.id}
    scope["request"] = mock.Mock(headers={"Idempotency-Key": "abc"})
    for block in blocks(page, "python"):
        exec(block, scope)
    testing.drain(skip_waits=True)
    assert not Job.objects.exclude(pk=failed.id).exclude(state="succeeded").exists()


def test_the_readmes_example_runs_by_itself(db, capsys):
    (example,) = blocks("README.md", "python")
    exec(example, {"__name__": "readme"})
    assert [job.state for job in testing.drain()] == ["succeeded"]
    assert capsys.readouterr().out == "receipt for order 7\n"


def test_sql(db):
    with db.database.connect(db.settings["DATABASES"]["default"]["NAME"]) as connection:
        for statement in blocks("deploying.md", "sql"):
            assert connection.execute(statement).statusmessage


def test_the_table_of_transitions_is_the_state_machine():
    table = PAGES["architecture.md"].partition("| Event | From | To |\n")[2].partition("\n\n")[0]
    table = table.replace("pending", " ".join(phase.name for phase in PENDING)).upper()
    rows = [re.findall(r"\w+", line) for line in table.splitlines()[1:]]
    assert {event: (set(sources), target) for event, *sources, target in rows} == {
        event.name: ({source.name for source in sources}, target.name)
        for event, (sources, target) in TRANSITIONS.items()
    }


def test_the_drawing_of_the_states_is_the_state_machine():
    """An arrow joins the boxes on whose borders it starts and ends."""
    drawing = ElementTree.parse(ROOT / "docs/states.svg")
    boxes = {
        group.findtext("text", namespaces=SVG): group.find("rect", SVG)
        for group in drawing.iterfind("g[rect]", SVG)
    }

    def state_at(point):
        x, y = map(int, point.split(","))
        for state, box in boxes.items():
            left, top, width, height = (int(box.get(key)) for key in ("x", "y", "width", "height"))
            if left <= x <= left + width and top <= y <= top + height:
                return state
        return "nowhere"

    lines = [line.get("points").split() for line in drawing.iterfind("g/polyline", SVG)]
    drawn = [(state_at(points[0]), state_at(points[-1])) for points in lines]
    real = {
        (source.state.value, target.state.value)
        for sources, target in TRANSITIONS.values()
        for source in sources
        if source.state != target.state
    }
    assert sorted(drawn) == sorted({("nowhere", "pending"), *real})
    assert "](states.svg)" in PAGES["concepts.md"]
    assert re.findall(r"^\| `(\w+)` \|", PAGES["concepts.md"], re.M) == State.values


def test_the_quick_start_from_an_empty_folder(tmp_path):
    """Follows the page from top to bottom, on a free port. Then the page on testing goes on."""
    try:
        redis_server = program("redis-server", "redis-server")
    except NotInstalled as missing:
        pytest.skip(str(missing))
    (folder := tmp_path / "empty").mkdir()
    environment = {k: v for k, v in os.environ.items() if k != "DJANGO_SETTINGS_MODULE"}
    environment["PYTHONUNBUFFERED"] = "1"
    port, python = free_port(), sys.executable
    finishing = {"python": [python], "django-admin": [python, "-m", "django"]}
    lasting = {"celery": [python, "-m", "celery"], "redis-server": [redis_server]}
    skipped, printed, session = [], [], ""

    def run(*command):
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        logs = "".join(log.read_text() for log in tmp_path.glob("*.log"))
        assert done.returncode == 0, done.stdout + done.stderr + logs
        return done.stdout

    def append(block):
        with (folder / re.match(r"# (\S+\.py)\n", block)[1]).open("a") as file:
            file.write(block)

    def enter(name, *arguments):
        if name in finishing:
            printed.append(run(*finishing[name], *arguments))
        elif name in lasting:
            log = tmp_path / f"{arguments[2] if name == 'celery' else name}.log"
            process = Process([*lasting[name], *arguments], log, cwd=folder, env=environment)
            stack.callback(process.kill)
            ready = "Ready to accept|celery@.* ready|beat .* is starting"
            wait_for(lambda: re.search(ready, process.output) or not process.alive, 60)
            assert process.alive, process.output
        else:
            skipped.append(name)

    page = PAGES["quick-start.md"].replace("6379", str(port))
    with ExitStack() as stack:
        for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.S):
            if language == "pycon":
                session += block + "\n"
                continue
            if session:
                (tmp_path / "session.txt").write_text(session)
                shell = f"import doctest; print(doctest.testfile('{tmp_path}/session.txt', False))"
                output = run(python, "manage.py", "shell", "-c", shell)
                assert f"failed=0, attempted={session.count('>>>')}" in output
                session = ""
            if language == "python":
                append(block)
            else:
                for command in commands(block):
                    enter(*command)
        assert skipped == ["python3", "source", "pip"]  # test_packaging.py installs it
        assert any(re.search("send_receipt +succeeded", output) for output in printed), printed
        assert "the mail server is down" in (tmp_path / "worker.log").read_text()
        for command in commands("".join(blocks("commands.md", "console"))):
            enter(*command)

    for block in blocks("testing.md", "python"):
        append(block)
    assert "Found 2 test" in run(python, "manage.py", "test")

    (folder / "shop/models.py").write_text(
        "from django.db.models.signals import post_migrate\nfrom .tasks import send_receipt\n"
        "post_migrate.connect(lambda **_: send_receipt.delay(8), weak=False)"
    )
    (folder / "shop/tests.py").write_text(
        "from django.test import TestCase\nfrom .tasks import send_receipt\n"
        "from celery_reliable.testing import enqueued\nclass Eager(TestCase):\n"
        "    def test(self): assert not enqueued() and send_receipt.delay(7).successful()"
    )
    assert "Found 1 test" in run(python, "manage.py", "test", "--testrunner", "runner.Runner")


def test_every_page_is_in_the_navigation_and_the_readme():
    pages = sorted(set(PAGES) - {"README.md"})
    assert sorted(re.findall(r"[\w-]+\.md", (ROOT / "mkdocs.yml").read_text())) == pages
    assert [page for page in pages if f"(docs/{page})" not in PAGES["README.md"]] == ["index.md"]


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md", "celery_reliable"])
def test_links_into_the_manual_lead_somewhere(name):
    """`make docs` checks the pages' own links, but not those in docstrings."""
    if name.endswith(".md"):
        text, folder = (ROOT / name).read_text(), ROOT
    else:
        text, folder = "".join(f.read_text() for f in (ROOT / name).rglob("*.py")), ROOT / "docs"
    links = re.findall(r"\]\((?=[\w/-]+\.md|#)([^)#]*)#?([^)]*)\)", text)
    assert links
    for file, anchor in links:
        headings = re.findall(r"^#+ (.*)", (folder / (file or name)).read_text(), re.M)
        anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert anchor in ("", *anchors), (file, anchor)


def test_the_reference_describes_every_public_name_option_and_setting():
    package = griffe.load("celery_reliable", search_paths=[ROOT])
    shown = set(re.findall(r"^::: celery_reliable\.(\S+)", "".join(PAGES.values()), re.M))
    names = {*celery_reliable.__all__} - {"TaskOptions"}
    names |= {f"testing.{name}" for name in testing.__all__}
    names |= {f"http.{name}" for name in http.__all__}
    names |= {f"conf.Settings.{name.lower()}" for name in conf._PARSERS}
    assert names | {"tasks.option_types.ReliableOptions"} <= shown
    shown |= {f"tasks.option_types.ReliableOptions.{name}" for name in OURS}
    assert [name for name in shown if not package[name].docstring] == []


@pytest.mark.parametrize(
    "name", [path.stem.removeprefix("reliable_") for path in sorted(COMMANDS.glob("rel*.py"))]
)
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
