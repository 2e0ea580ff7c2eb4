"""Installed elsewhere, from a wheel and from a git URL, it follows the quick start."""

import os
import re
import shutil
import site as site_packages
import subprocess
import sys

import pytest

from tests.harness.processes import Process
from tests.harness.waiting import wait_for
from tests.site import ROOT

FILES = {
    "settings.py": """
INSTALLED_APPS = ["celery_reliable"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3"}}
CELERY_BROKER_URL = "sqla+sqlite:///broker.sqlite3"
""",
    "shop.py": """
from celery import Celery  # type: ignore[import-untyped]
import celery_reliable

app = Celery("shop")
app.config_from_object("django.conf:settings", namespace="CELERY")

@celery_reliable.reliable_task(backoff=["1s"])
def greet(name: str) -> None:
    print("hello", name, "from", celery_reliable.__file__)
""",
    "calls.py": "from shop import greet\ngreet.delay('ada')\ngreet.delay(7)\n",
}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_migrates_and_runs_a_job(tmp_path, source):
    checkout, project = tmp_path / "checkout", tmp_path / "project"
    shutil.copytree(ROOT / "celery_reliable", checkout / "celery_reliable")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, checkout)
    project.mkdir()
    python = tmp_path / "venv/bin/python"
    environment = os.environ | {"DJANGO_SETTINGS_MODULE": "settings", "PYTHONPATH": str(project)}

    def run(*command, cwd=project, check=True):
        done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", cwd=checkout)
        (requirement,) = checkout.glob("dist/*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
            run("git", *arguments, cwd=checkout)
        requirement = f"git+file://{checkout}"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    (installed,) = tmp_path.glob("venv/lib/*/site-packages")
    # Borrow the dependencies, which come after the installed copy on the path.
    (installed / "dependencies.pth").write_text("\n".join(site_packages.getsitepackages()))
    for name, text in FILES.items():
        (project / name).write_text(text)

    run(python, "-m", "django", "migrate")
    run(python, "-m", "django", "shell", "-c", "from shop import greet; greet.delay('ada')")
    command = [python, "-m", "celery", "-A", "shop", "worker", "-c", "1"]
    worker = Process(command, tmp_path / "worker.log", cwd=project, env=environment)
    try:
        wait_for(lambda: "succeeded" in run(python, "-m", "django", "reliable_jobs", "list"), 60)
        assert str(installed) in worker.output
    finally:
        worker.kill()
    assert (installed / "celery_reliable/templates/admin/celery_reliable/job.html").exists()
    if source == "wheel":
        report = run(
            sys.executable, "-m", "mypy", "--python-executable", python, "calls.py", check=False
        )
        assert re.findall(r"(\S+): error: Argument 1 to \"delay\"", report) == ["calls.py:3"], (
            report
        )
