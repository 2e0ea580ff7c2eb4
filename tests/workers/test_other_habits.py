"""Celery code from other people's projects, on real workers."""

import pytest
from celery import chord
from celery.exceptions import Reject
from celery.result import result_from_tuple

from celery_reliable import operations
from celery_reliable.models import Job
from tests.harness.waiting import wait_for
from tests.project.shop import habits, tasks
from tests.project.shop.journal import notes
from tests.project.shop.models import Entry
from tests.site import all_ended, ended, foreign, get, job, outcomes, runs, started


def written():
    return sorted(Entry.objects.values_list("name", flat=True))


def test_what_a_body_may_return(site, results):
    site.worker()
    one, many = habits.fan_out.delay("task"), habits.fan_out.delay("group")
    returned = [result_from_tuple(get(result), site.app) for result in (one, many)]
    wait_for(lambda: [result.result for result in (returned[0], *returned[1])] == [1, 1, 2])
    assert get((habits.opaque.s() | tasks.echo.si("needs no value"))()) == "needs no value"


@pytest.mark.brokers
def test_reject_and_the_manuals_recipe_for_requeueing(site, results):
    site.worker()
    with pytest.raises(Reject):
        get(tasks.work.delay("rejected", "reject"))
    assert outcomes(ended(habits.requeueing.delay())) == ["snoozed", "succeeded"]


@pytest.mark.databases("postgresql", "sqlite")
def test_a_body_that_leaves_atomic_open(site):
    site.configure(CELERY_RESULT_BACKEND="django-db")
    worker = site.worker(concurrency=1)
    assert get((habits.leaking.s("left open") | tasks.atomic.si("a", "write"))()) == "a"
    assert get((habits.atomic_leaking.s("committed") | tasks.atomic.si("b", "write"))()) == "b"
    assert written() == ["a", "b", "committed", "left open"]
    assert "left transaction.atomic() open" in worker.output


def test_a_plain_task_that_leaves_atomic_open(site):
    site.worker(concurrency=1)
    (habits.plain_leaking.s("rolled back") | tasks.atomic.si("a", "write"))()
    started("a"), all_ended()
    assert written() == ["a"]


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_forked_child_does_not_end_its_parents_job(site, results, pool):
    site.worker("-P", pool)
    for task in (habits.forking, habits.atomic_forking):
        for status, code in ((0, 0), (3, 3), ("a message", 1), ("raise", 1), ("return", 0)):
            result = task.delay(f"{task.name} {status}", status)
            assert (get(result), outcomes(result)) == (code, ["succeeded"])
    assert Entry.objects.count() == 10


@pytest.mark.in_turn("url", ["django-db", None, "django-db", None])
def test_with_autocommit_off(site, url):
    site.configure(CELERY_RESULT_BACKEND=url)
    site.worker(
        DATABASES={"default": site.settings["DATABASES"]["default"] | {"AUTOCOMMIT": False}}
    )
    ended(habits.with_commit_hook.delay("alone"))
    (tasks.atomic.si("first", "write+fail write") | tasks.atomic.si("second", "write"))()
    started("after alone"), started("second"), all_ended()
    assert written() == ["alone", "first", "second"]
    if not url:
        (tasks.plain.si("plain") | tasks.work.si("after plain"))()
        tasks.work.apply_async(("failing", "give_up"), link_error=tasks.work.si("errback"))
        started("after plain"), started("errback")


def test_a_call_from_a_bodys_event_loop_joins_its_transaction(site):
    site.worker()
    (
        ended(habits.looping.delay("kept", "ok")),
        ended(habits.looping.delay("undone", "fail"), "gave_up"),
    )
    all_ended()
    assert (runs("from kept"), runs("from undone")) == (1, 0)


def test_further_retries_and_next_batches_survive_a_crash(site):
    site.worker()
    habits.mailing.delay(["a!", "b!", "c!"], "die ok")
    habits.batches.delay(7, 0, "die ok")
    wait_for(lambda: len(notes("sent")) >= 3), started("page2"), all_ended()
    assert sorted(note["name"] for note in notes("sent")) == ["a!", "b!", "c!"]
    assert [run["name"] for run in notes("start") if run["name"] != "batch"] == [
        *("page0", "page0", "page1", "page2")
    ]


@pytest.mark.databases("postgresql", "mariadb")
def test_the_next_batch_does_not_start_beside_its_job(site):
    site.worker()
    first = habits.batches.delay(7, 1, "wait:go")
    started("page1"), ended(tasks.echo.delay())
    assert runs("page2") == 0
    site.open_gate("go")
    assert ended(notes("next")[0]["name"]).started_at >= ended(first).finished_at


@pytest.mark.databases("postgresql", "sqlite")
def test_a_call_is_not_merged_into_a_cancelled_job_that_still_runs(site):
    site.worker()
    tasks.keyed.apply_async(("cancelled", "wait:go"), {"key": 1}, task_id="X")
    started("cancelled")
    operations.cancel("X")
    again = tasks.keyed.apply_async(("again",), {"key": 1}, task_id="X")
    ended(tasks.echo.delay())
    assert (again.duplicate, runs("again")) == (False, 0)
    site.open_gate("go")
    ended("X"), all_ended()
    assert started("again")["at"] > notes("end", "cancelled")[0]["at"]
    assert Job.objects.get(state="cancelled").history[-1].outcome == "cancelled"


def test_a_revoked_id_is_used_again(site, results):
    worker = site.worker()
    tasks.work.apply_async(("revoked",), task_id="X", countdown=60).revoke()
    wait_for(lambda: "flagged as revoked" in worker.output), ended("X", "cancelled")
    assert get(tasks.work.apply_async(("again",), task_id="X")) == "again"
    # A revoked stamp applies to every call that has it, and only an operator overrules that.
    site.app.control.revoke_by_stamped_headers({"batch": "7"}, reply=True, limit=1, timeout=10)
    for name in ("first", "second"):
        stamped = tasks.work.s(name).set(task_id="Y")
        stamped.stamp(batch="7")
        ended(stamped.delay(), "cancelled")
    operations.retry("Y")
    ended("Y")
    assert (runs("first"), runs("second")) == (0, 1)


def test_another_service_uses_an_id_again(site):
    worker = site.worker()
    send = "app.send_task('shop.once', ('a', 'fail ok'), task_id='X')"
    foreign(site, send)
    ended("X", "gave_up")
    foreign(site, send)
    started("a", 2), ended("X")
    foreign(site, send)
    wait_for(lambda: "its id belongs to job X" in worker.output)


SENDING_TWICE = """
from celery import signals
@signals.worker_init.connect(weak=False)
def arm(**_):
    import pytest
    from tests.calls.helpers import send_each_follow_up_twice
    send_each_follow_up_twice(pytest.MonkeyPatch())
"""


def test_the_link_of_a_job_runs_once_if_its_plain_replacement_is_sent_twice(site, results):
    site.worker("-P", "solo", prelude=SENDING_TWICE)
    tasks.replacing.apply_async((1, "plain"), link=tasks.work.si("link"))
    all_ended(), started("plain_add100", 2), ended(tasks.echo.delay()), all_ended()
    assert runs("link") == 1


def test_keys_after_a_plain_step_have_their_tenants_scope(site):
    scope = {"CELERY_RELIABLE_KEY_SCOPE": "tests.project.shop.habits.tenant_of_process"}
    site.worker(**scope)
    for name in "aba":
        canvas = f"plain.si({name * 2!r}, 'retry:0.01 ok') | keyed.si({name!r}, key=7)"
        code = f"os.environ['TENANT'] = {name!r}; ({canvas})()"
        assert site.script(code, **scope).popen.wait(30) == 0
    wait_for(lambda: Job.objects.count() == 3), all_ended()
    assert (runs("a"), runs("b")) == (1, 1)


def test_a_chord_member_whose_id_is_taken_is_counted(site, results):
    site.worker()
    ended(tasks.add.apply_async((0, 1), task_id="X"))
    member = tasks.add.s(0, 1).set(task_id="X")
    assert get(chord([member, tasks.add.s(0, 2)], tasks.add.s(3))()) == 6


def test_an_adopted_message_never_runs_without_its_protections(site):
    site.worker()
    foreign(
        site,
        "app.send_task('shop.booking', ({'no': 'id'},), task_id='no key')\n"
        "app.send_task('shop.booking', (1, 2), task_id='wrong arguments')\n"
        "app.send_task('shop.booking', ({'id': 1},), task_id='x' * 600)\n"
        "app.send_task('shop.booking', ({'id': 2},), task_id='a\\0b')\n"
        "app.send_task('shop.booking', ({'id': 3},), task_id='urgent', priority=1000)\n"
        "app.send_task('shop.booking', ({'id': 4},), task_id='late', headers={'eta': 'soon'})",
    )
    wait_for(lambda: len(notes("hook")) == 6), all_ended()
    assert (runs("booking"), {note["name"] for note in notes("hook")}) == (0, {"bad_call"})
    causes = {str(note["args"]): note["error"] for note in notes("hook")}
    assert "no value for {event[id]}" in causes["[{'no': 'id'}]"] == job("no key").error
    assert "512 characters" in causes["[{'id': 1}]"]
    assert "priority" in causes["[{'id': 3}]"]
