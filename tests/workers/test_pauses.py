"""Pauses, as the bodies see them."""

import io
import json
import time
from datetime import UTC, datetime, timedelta

import pytest
from django.core.management import call_command

from celery_reliable import operations
from celery_reliable.ledger import dispatch
from celery_reliable.models import Job, Phase, Schedule
from tests.harness.waiting import wait_for
from tests.project.shop import flow, tasks
from tests.project.shop.journal import notes
from tests.site import LEASE, all_ended, ended, job, runs, started
from tests.workers.flow import held, on, order, received, states

pytestmark = pytest.mark.usefixtures("with_flow")


def all_held():
    wait_for(lambda: not Job.objects.unsettled().exclude(phase=Phase.HELD).exists(), 60)


def overdue():
    call_command("reliable_status", "--json", stdout=(out := io.StringIO()))
    return json.loads(out.getvalue())["overdue"]


@pytest.mark.parametrize(
    ("database_kind", "broker_kind", "kind"),
    [("postgresql", "rabbitmq", "task"), ("mariadb", "redis", "queue"), ("sqlite", "redis", "key")],
)
def test_a_pause_stops_jobs_whose_messages_are_out(site, kind):
    target = {kind: {"task": tasks.guarded.name, "queue": site.queue, "key": "vendor"}[kind]}
    other = f"{site.queue}-other"
    worker = site.worker("-Q", f"{site.queue},{other}", concurrency=1)
    running = tasks.guarded.delay("running", "wait", host="vendor")
    started("running")
    sent = [tasks.guarded.delay(f"n{n}", host="vendor") for n in range(10)]
    wait_for(lambda: received(worker, sent[0]) and site.depth())  # some are prefetched

    operations.pause(**target, reason="outage")
    site.open_gate("running")
    ended(running)
    sent.append(tasks.guarded.delay("n10", host="vendor"))
    sent.append(tasks.guarded.apply_async(["n11"], {"host": "vendor"}, countdown=0.2))
    held(*sent)
    wait_for(lambda: not site.depth())
    # Others go on. This one waits for longer than a lost message would, to be sent again.
    ended(tasks.work.apply_async(["other"], queue=other, countdown=LEASE))
    assert order() == ["running", "other"]
    assert {(job(each).attempts, job(each).phase) for each in sent} == {(0, Phase.HELD)}
    assert max(received(worker, each) for each in sent) == 1
    assert overdue() == []

    operations.resume(**target)
    all_ended()
    assert order()[2:] == [f"n{n}" for n in range(12)]
    assert {(job(each).attempts, job(each).state) for each in sent} == {(1, "succeeded")}


@on("sqlite redis")
def test_paused_jobs_give_up_their_places_before_a_worker_gets_their_messages(site):
    """Nobody reads their queue."""
    site.worker()
    paused = flow.single.apply_async(["paused"], {"key": 1}, queue=f"{site.queue}-unread")
    held(behind := flow.single.delay("behind", key=1))
    operations.pause(queue=f"{site.queue}-unread")
    ended(behind)
    assert (job(paused).phase, overdue()) == (Phase.HELD, [])


NOTE_BATCHES = """
from celery import signals
@signals.worker_init.connect(weak=False)
def watch(**_):
    from celery_reliable.ledger import admission
    from tests.project.shop.journal import note
    admit = admission.admit
    admission.admit = lambda jobs: note("batch", "", size=len(jobs)) or admit(jobs)
"""


@on("postgresql redis")
def test_a_backlog_stops_within_a_second_and_resumes_in_order_and_in_batches(site):
    site.worker(concurrency=1, prelude=NOTE_BATCHES)
    names = [f"n{n}" for n in range(3 * dispatch.BATCH)]
    # Short bodies, so that the worker claims ahead.
    flow.noted.delay_many({"name": name} for name in names[:500])
    started("n50")
    operations.pause(task=flow.noted)
    paused_at = time.time()
    # With a countdown they are not published, which spares the worker as many stale messages.
    flow.noted.delay_many(({"name": name} for name in names[500:]), countdown=0.2)
    all_held()
    assert max(run["at"] for run in notes("start")) < paused_at + 1
    assert len(order()) <= 500
    assert set(Job.objects.unsettled().values_list("attempts", flat=True)) == {0}

    before = order()
    operations.resume(task=flow.noted)
    all_ended(120)
    assert order()[len(before) :] == [name for name in names if name not in before]
    assert max(batch["size"] for batch in notes("batch")) <= dispatch.BATCH


@on("mariadb rabbitmq")
def test_misfire_and_overlap_keep_their_meaning_under_a_pause(site):
    def add(name, **fields):
        return Schedule.objects.create(name=name, task="shop.work", args=[name], **fields)

    operations.pause(task=tasks.work)
    piling = add("piling", cron="* * * * * *", misfire="skip")
    skipping = add("skipping", cron="* * * * * *", overlap="skip")
    # Four occurrences of each of these were missed, the latest half an hour ago.
    first = datetime.now(UTC) - timedelta(hours=3.5)
    late = {
        misfire: add(misfire, every="1h", starts_at=first, next_fire_at=first, misfire=misfire)
        for misfire in ("latest", "all", "skip")
    }
    worker = site.worker(wait=False)
    beat = site.beat()
    worker.ready()
    wait_for(lambda: piling.jobs.count() >= 3 and skipping.skips.filter(reason="overlap").exists())
    operations.set_enabled(Schedule.objects.all(), False)
    beat.kill()
    all_held()
    fired = {row.name: row.jobs.count() for row in (piling, skipping, *late.values())}
    assert fired == {"piling": fired["piling"], "skipping": 1, "latest": 1, "all": 4, "skip": 0}
    assert (order(), overdue(), piling.skips.count()) == ([], [], 0)

    operations.resume(task=tasks.work)
    all_ended()
    assert ({name: runs(name) for name in fired}, states()) == (fired, {"succeeded"})
