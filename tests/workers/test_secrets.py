"""Secrets under a real worker, whose statements and log differ from those of ``drain()``."""

from celery import chord

from celery_reliable.models import Job
from celery_reliable.policy.envelope import unpack
from tests.harness.waiting import wait_for
from tests.project.shop import tasks
from tests.project.shop.journal import notes
from tests.project.shop.payments import pay, pay_or_refund
from tests.site import all_ended, ended, job


def test_a_worker_logs_and_keeps_no_secret(site, results):
    succeeding, failing = pay.delay("hunter2", "fail echo"), pay_or_refund.delay("hunter3", "fail")
    foreign = site.app.send_task("shop.pay", ("hunter4", "fail ok"))
    first = tasks.keyed_add.s(0, 1).set(ignore_result=True)
    first.apply_async(countdown=0.5)
    waiting = (first | tasks.echo.s())()
    worker = site.worker(concurrency=1)
    for result in (succeeding, foreign):
        row = ended(result)
        assert b"hunter" not in b"".join(unpack(row.message)) + bytes(row.stored_result or b"")
    assert (succeeding.get(30), waiting.get(30)) == ({"card": "hunter2"}, 1)
    for line in ("retry: Retry in", "raised unexpected", "cannot refund", "{'card': '********'}"):
        wait_for(lambda line=line: line in worker.output)
    assert ("hunter" in worker.output, job(failing).state) == (False, "gave_up")
    wait_for(
        lambda: not Job.objects.filter(task="shop.keyed_add", stored_result__isnull=False).exists()
    )


def test_a_crash_after_a_success_keeps_the_secret_for_the_next_step(site, results):
    last = (pay.s("hunter2", "die_later") | pay.si("hunter3"))()
    site.worker(concurrency=1)
    assert last.get(30) == "paid"
    assert [note["card"] for note in notes("pay")] == ["hunter2", "hunter3"]
    wait_for(
        lambda: not any(b"hunter" in b"".join(unpack(row.message)) for row in Job.objects.all())
    )


def test_a_chords_failure_is_logged_without_its_members_secret(site, results):
    worker = site.worker(concurrency=1)
    chord([pay.s("hunter2", "fail")])(pay.s())
    wait_for(lambda: "ChordError" in worker.output)
    all_ended()
    assert "hunter2" not in worker.output
