"""Run by the released version: leaves jobs in every state, and their ids in ids.json."""

import json
import time
from datetime import timedelta
from unittest import mock

import django
from celery import chain, chord
from django.core.management import call_command
from django.utils import timezone

from tests.project.celery import app

django.setup()

from celery_reliable.task.follow_up import FollowUp  # noqa: E402
from celery_reliable.task.results import dump_result  # noqa: E402

from celery_reliable import operations, testing  # noqa: E402
from celery_reliable.broker import dispatch  # noqa: E402
from celery_reliable.ledger import claims, due, lines  # noqa: E402
from celery_reliable.models import Job, Outcome, Reason, Schedule  # noqa: E402
from celery_reliable.policy.text import Failure  # noqa: E402
from tests.project.shop import journal, tasks  # noqa: E402

ids = {}


def call(name, task, script="ok", countdown=None, **kwargs):
    ids[name] = task.apply_async((name, script), kwargs, countdown=countdown).id
    return ids[name]


def claim(job_id):
    """As a worker that is never heard of again."""
    job = Job.objects.get(pk=job_id)
    if job.line:
        lines.advance(job.line)
    made = claims.claim(claims.Ticket(job_id, job.revision, job_id[-32:], "old@test", 1))
    assert isinstance(made, claims.Claim), made
    return made


def ended_jobs():
    call("succeeded", tasks.work, "fail snooze enqueue:child")
    call("gave_up", tasks.once, "fail ok")
    call("retried", tasks.once, "fail ok")
    call("key_held", tasks.keyed, key="held")
    call("key_freed", tasks.keyed, "give_up ok", key="freed")
    operations.cancel(call("cancelled", tasks.work))
    ids["replaced"] = tasks.posting.delay("replaced", tasks.add.si(1, 2)).id
    for number in range(2):
        call(f"opener{number}", tasks.skipping, "fail", host="down")
    plain = Schedule.objects.create(name="plain", task="shop.plain", args=["forwarded"], every="1d")
    ids["forwarded"] = operations.run_schedule(plain).id
    for name in ("bad_phase", "bad_state", "bad_count"):
        call(name, tasks.work)
    testing.drain(skip_waits=True)


def waiting_jobs():
    call("later", tasks.work, countdown=3600)
    call("backing_off", tasks.patient, "fail ok")
    claim(call("running", tasks.work))
    claim(call("stopping", tasks.ordered, key="stopping"))
    operations.cancel(ids["stopping"])
    call("behind_stopping", tasks.ordered, key="stopping")
    claim(call("line0", tasks.ordered, key="line"))
    for result in tasks.ordered.delay_many([(f"line{n}", "ok", "line") for n in (1, 2, 3)]):
        ids[f"line{sum(name.startswith('line') for name in ids)}"] = result.id
    turn_over = claim(call("turn_over", tasks.ordered, key="over"))
    call("next_in_turn", tasks.ordered, key="over")

    claim(call("original", tasks.keyed, key="shared"))
    steps = chain(tasks.keyed.si("original", key="shared"), tasks.echo.s())()
    ids["duplicate"], ids["after_duplicate"] = steps.parent.id, steps.id
    ids["replacing"] = tasks.posting.delay("replacing", tasks.add.si(3, 4).set(countdown=3600)).id
    members = [tasks.add.si(0, 5), tasks.add.si(0, 6).set(countdown=3600)]
    callback = chord(members, tasks.add.s(7))()
    ids["callback"], ids["last_member"] = callback.id, callback.parent.results[1].id
    testing.drain()
    return turn_over


def owing_jobs(turn_over):
    """Nothing may drain after these, or they would be done."""
    ids["replacement_owed"] = tasks.replacing.delay(1, "task").id
    call("hook-raises", tasks.once, "fail")
    for number in range(3):
        call(f"guarded{number}", tasks.guarded, "needs:host", host="flaky")
    # Follow-ups that have failed must stay owed, however long the breaker takes to open.
    with (
        mock.patch.object(FollowUp, "_send", side_effect=ConnectionError),
        mock.patch("celery_reliable.ledger.follow_ups.growing", return_value=3600),
    ):
        while Job.objects.filter(phase=6).count() < 3:
            testing.drain()
            time.sleep(0.06)
    soon = timezone.now() + timedelta(seconds=1)
    Job.objects.filter(follow_ups__gt=0).update(wake_at=soon)

    claims.succeed(turn_over, None)
    steps = chain(tasks.add.si(1, 20), tasks.add.s(300))()
    ids["next_owed"], ids["next"] = steps.parent.id, steps.id
    claims.succeed(claim(ids["next_owed"]), dump_result(21, "json"), owed=True)
    failing = claim(call("hook_owed", tasks.once))
    result = claims.Setback(Outcome.FAILED, Failure("ValueError: boom"), None)
    claims.set_back(failing.job_id, failing.token, result)
    operations.cancel(call("revoke_owed", tasks.work))
    operations.retry(ids["retried"])


def jobs_on_the_broker():
    dispatch.send_due(app, [ids["hook_owed"], ids["retried"]])
    call("sent", tasks.work)
    call("sent_ordered", tasks.ordered, key="sent")
    call("sent_keyed", tasks.keyed, key="sent")
    call("sent_guarded", tasks.guarded, host="sound")
    tasks.plain.delay("sent_plain")
    due.postpone(call("postponed", tasks.work), Reason.UNKNOWN_TASK, "no worker knows it")
    call("bad_rules", tasks.keyed, key="bad_rules")


def damage():
    for name, fields in {
        "bad_phase": {"phase": 77},
        "bad_state": {"state": "what"},
        "bad_count": {"attempts": -1},
        "bad_rules": {"policy": "{not json"},
    }.items():
        Job.objects.filter(pk=ids[name]).update(**fields)


def schedules():
    Schedule.objects.create(name="often", task="shop.work", args=["scheduled"], every="1s")
    Schedule.objects.create(name="skips", task="shop.echo", every="1s", misfire="skip")
    testing.fire_schedules(timezone.now())
    missed = timezone.now() - timedelta(hours=1)
    Schedule.objects.filter(name="skips").update(next_fire_at=missed)


assert hasattr(Job, "policy"), "this is not the released version"
call_command("migrate", run_syncdb=True, verbosity=0)
with testing.no_broker():
    ended_jobs()
    owing_jobs(waiting_jobs())
jobs_on_the_broker()
damage()
schedules()
(journal.folder() / "ids.json").write_text(json.dumps(ids))
