"""From version 0.1.0 to this one under load, by the changelog's steps."""

import io
import subprocess
import sys
import tarfile
import time

from django.core.management import call_command
from django.db import connection

from celery_reliable.models import Job
from tests.harness.waiting import wait_for

from .celery import app
from .journal import has_started
from .supervisor import ROOT

RELEASE = "1e16b74"


def unpack_release(folder):
    command = ["git", "-C", ROOT, "archive", RELEASE, "celery_reliable"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        sys.exit(f"The history does not reach commit {RELEASE}: {archive.stderr.decode()}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def upgrade(cluster):
    """Returns the ids of the jobs that had succeeded by then."""
    supervisor = cluster.supervisor
    cluster.thaw_all()
    _kill_workers_in_bodies(cluster)

    def messages():
        supervisor.restart_the_dead()
        return sum(map(cluster.broker.depth, app.conf.task_queues))

    before = messages()
    wait_for(lambda: messages() >= before + 50, 120, "a backlog", interval=0.2)
    supervisor.stop("producer")
    pending, running = (Job.objects.filter(state=s).count() for s in ("pending", "running"))
    print(f"Upgrading: {pending} jobs pending, {running} cut off, {messages()} messages")
    if not running:
        sys.exit("No job was cut off, so the upgrade would prove too little")

    ended = set(Job.objects.filter(state="succeeded").values_list("id", flat=True))
    began = time.monotonic()
    call_command("migrate", verbosity=0)
    call_command("check")
    connection.close()
    print(f"The migration took {time.monotonic() - began:.0f} s", flush=True)
    supervisor.release = None
    supervisor.start_all()
    return ended


def _kill_workers_in_bodies(cluster):
    """The beats go first, or their sweepers would recover those jobs before the migration."""
    job_ids = []

    def ordered():
        return Job.objects.filter(id__in=job_ids).values_list("id", flat=True)

    def in_a_body():
        cluster.supervisor.restart_the_dead()
        if not ordered().exclude(state="succeeded"):  # they may end before the order returns
            job_ids.extend(cluster.order_slow(3))
        return any(map(has_started, ordered().filter(state="running")))

    wait_for(in_a_body, 1800, "a slow job to reach the front of the backlog")
    cluster.supervisor.stop("beat", "worker")
