"""A masked value is shown nowhere, is cut from errors, and goes when its job has succeeded."""

import json
import logging
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest
from celery.utils.saferepr import saferepr
from django.core.exceptions import ImproperlyConfigured
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django_celery_results.models import TaskResult

from celery_reliable import operations, reliable_task, testing
from celery_reliable.broker.message import Message
from celery_reliable.calls.collector import Collector
from celery_reliable.calls.secrets import cut_secrets
from celery_reliable.follow_ups import running
from celery_reliable.models import Attempt, BreakerState, FollowUp, Job, Key, Member, Schedule
from celery_reliable.reports import arguments
from tests.project.shop import tasks
from tests.project.shop.journal import notes
from tests.project.shop.payments import link_to, pay, pay_in_public, pay_once, pay_or_refund
from tests.site import fail_once, job

from .helpers import drain, send_each_follow_up_twice

#: Every spelling of it has the first word, and every spelling of its reverse has that reversed.
CARD = "hunter2 'é\":\\x"
STARS = "*" * 8


def leaks(text):
    return "hunter" in text or "retnuh" in text


def stored(*, but=()):
    """All that the ledger has, as text."""
    rows = [
        row
        for model in (Job, Attempt, BreakerState, Key, FollowUp, Member)
        for row in model.objects.values()
    ]
    cells = [value for row in rows for name, value in row.items() if name not in but]
    if "message" not in but:
        accept = ["json", "pickle", "msgpack"]
        messages = [Message.load(row.message) for row in Job.objects.all()]
        cells += [*messages, *(message.payload(accept) for message in messages)]
    return repr([bytes(cell) if isinstance(cell, memoryview) else cell for cell in cells])


def cards():
    return [note["card"] for note in notes("pay")]


@dataclass
class Login:
    user: str
    password: str


def test_arguments_are_masked_for_a_process_that_lacks_the_task(db):
    config = {"headers": [("Authorization", "hunter2")], "compass": "north"}
    pay.delay(CARD, config=config)
    pay.apply_async((1, "ok", Login("ada", "hunter2")), serializer="pickle")
    pay.apply_async((CARD, "private"), argsrepr="(<card>,)")
    Job.objects.update(task="elsewhere.pay")
    assert [arguments.of_job(row) for row in Job.objects.order_by("enqueued_at")] == [
        (
            f"('{STARS}',)",
            "{'config': {'headers': [(...)], 'compass': 'north'}}",
        ),
        (f"('{STARS}', 'ok', <Login {STARS}>)", "{}"),
        ("(<card>,)", "{}"),
    ]


@reliable_task(name="secrets.fetching", backoff=[0])
def fetching():
    token = "hunter" + "2"  # as from the settings, so the call does not have it
    try:
        raise OSError(f"Max retries exceeded with url: /v1?page=2&api_key={token} (Caused by X)")
    except OSError as error:
        raise ConnectionError(f"no answer from 'https://app:{token}@crm/?sig={token}'") from error


def test_credentials_in_an_errors_url_are_cut_though_the_call_does_not_have_them():
    result = fetching.delay()
    drain()
    error = f"ConnectionError: no answer from 'https://app:{STARS}@crm/?sig={STARS}'"
    assert (job(result).error, "hunter" + "2" in stored()) == (error, False)
    assert f"/v1?page=2&api_key={STARS} (Caused by X)" in job(result).history[0].traceback


def test_the_task_sent_event_is_masked(db):
    db.configure(CELERY_TASK_SEND_SENT_EVENT=True)
    with Collector() as collected:
        pay.apply_async((CARD,), producer=collected)
    assert [event["args"] for event, _ in collected[0].events] == [f"('{STARS}',)"]


def test_a_job_of_the_released_version_is_masked_and_runs(db):
    args, kwargs = ("hunter2", "fail ok"), {"config": [("X-Api-Key", "hunter3")]}
    result = pay.delay(None)
    message = Message.load(job(result).message).with_payload(args, kwargs, {})
    message.headers |= {"argsrepr": saferepr(args), "kwargsrepr": saferepr(kwargs)}
    Job.objects.update(message=message.dump())
    assert arguments.of_job(job(result)) == (
        f"('{STARS}', 'fail ok')",
        f"{{'config': [('X-Api-Key', '{STARS}')]}}",
    )
    drain()
    assert (job(result).state, leaks(stored(but=["message"]))) == ("succeeded", False)


def test_a_schedule_is_masked_and_its_own_reprs_hide_what_they_hide():
    link = {"task": "shop.pay", "args": ["hunter2"], "kwargs": {}, "immutable": True}
    shown = arguments.of_schedule("shop.pay", [CARD, "ok"], {"jwt": "hunter3"}, {"link": link})
    assert shown[:2] == (f"['{STARS}', 'ok']", f"{{'jwt': '{STARS}'}}")
    assert ("shop.pay" in shown[2], leaks(shown[2])) == (True, False)
    link |= {"task": "elsewhere", "options": {"argsrepr": "(<name>,)"}}
    assert not leaks(arguments.of_schedule("shop.echo", [], {}, {"link": link})[2])
    own = {"argsrepr": "(<name>,)", "kwargsrepr": "{'token': 'hunter2'}"}
    shown = arguments.of_schedule("elsewhere", ["hunter3"], {"a": "hunter4"}, own)
    assert (shown[0], leaks(str(shown))) == ("(<name>,)", False)


def test_a_calls_secrets_are_cut_from_a_text_even_if_the_call_is_invalid(db):
    options = {"headers": {"Authorization": "Bearer hunter3"}}
    cut = cut_secrets(f"{CARD!r}, hunter3, ok", db.app, "shop.pay", [CARD, "ok"], None, options)
    assert cut == f"'{STARS}', {STARS}, ok"
    assert cut_secrets("bad hunter2", db.app, "nowhere", "hunter2", [1], 7) == f"bad {STARS}"


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (("crad",), "'crad' names no parameter .the task has: card, cents."),
        ("card, cents", "'card, cents' names no parameter"),
        (True, "expected names of parameters"),
        ([0], "expected names of parameters"),
    ],
)
def test_wrong_secret_args(names, cause):
    def charge(card, cents): ...

    with pytest.raises(ImproperlyConfigured, match=f"option secret_args: {cause}"):
        reliable_task(secret_args=names)(charge)


def test_secret_args_may_be_one_name_and_may_name_what_stars_collect():
    @reliable_task(name="secrets.rest", secret_args="rest")
    def rest(first, *rest): ...

    @reliable_task(name="secrets.more", secret_args=["iban"])
    def more(**more): ...

    assert arguments.of_job(job(rest.delay(1, 2, 3)))[0] == f"(1, '{STARS}', '{STARS}')"
    assert arguments.of_job(job(more.delay(iban=1, n=2)))[1] == f"{{'iban': '{STARS}', 'n': 2}}"


@pytest.mark.databases
def test_errors_are_cut_and_a_job_that_gave_up_can_be_retried(caplog):
    caplog.set_level(logging.INFO)
    result = pay_or_refund.delay(CARD, "fail fail ok")
    testing.drain()
    row = job(result)
    assert row.error == f'ValueError: declined /pay?c={STARS} {{"c": "{STARS}"}}'
    assert f"KeyError: '{STARS}'" in row.history[0].traceback
    assert row.follow_up.error == f"RuntimeError: cannot refund {STARS}"
    assert not leaks(stored(but=["message"]))
    assert not leaks(caplog.text + str([vars(record) for record in caplog.records]))
    for line in ("retry: Retry in", "raised unexpected", "cannot refund", "KeyError"):
        assert line in caplog.text
    assert (notes("hook")[0]["card"], leaks(str(result.result))) == (CARD, True)
    operations.retry(result.id)
    drain()
    assert (cards(), job(result).state, leaks(stored())) == ([CARD] * 3, "succeeded", False)


@pytest.mark.parametrize("script", ["long", "pop", "new_card", "conflict"])
def test_other_ways_into_an_error(script, caplog):
    caplog.set_level(logging.INFO)
    result = pay.delay(CARD, script, {"api_key": "hunter3"})
    drain()
    assert STARS in job(result).history[0].error
    assert not leaks(stored(but=["message"]) + caplog.text)


def test_a_replayed_hooks_error_is_cut(caplog):
    result = pay_or_refund.delay(CARD, "fail")
    drain()
    assert job(result).hook == "failed"
    assert not leaks(stored(but=["message"]) + caplog.text)


def test_an_eager_calls_log_is_cut(caplog):
    assert leaks(str(pay.apply((CARD, "fail")).result))
    assert ("declined" in caplog.text, leaks(caplog.text)) == (True, False)


def test_a_bad_calls_error_is_cut():
    (tasks.echo.s(1) | pay.si(CARD).set(eta=CARD))()
    taken = {"idempotency_key": f"order {CARD}"}
    pay.apply_async((CARD,), **taken)
    (tasks.echo.s(1) | pay.si(CARD, "ok ok").set(**taken))()
    errors = [row.error for row in drain() if row.reason == "bad_call"]
    assert [STARS in error for error in errors] == [True, True]
    assert not leaks(stored(but=["message"]))


def test_keys_are_shown_without_the_secret_and_still_tell_calls_apart():
    first, other = pay_once.delay(CARD, "fail ok"), pay_once.delay(CARD + "2", "fail ok")
    assert (job(first).idempotency_key, other.duplicate) == (f"{STARS}:fail ok", False)
    assert not leaks(stored(but=["message"]))
    drain()
    assert (pay_once.delay(CARD, "fail ok").id, leaks(stored())) == (first.id, False)


@pytest.mark.databases
@pytest.mark.parametrize("backend", ["django-db", None])
def test_a_success_erases_the_secret(db, backend):
    accepted = ["json", "pickle", "msgpack"]
    db.configure(CELERY_ACCEPT_CONTENT=accepted, CELERY_RESULT_BACKEND=backend)
    results = [
        pay.apply_async((CARD, "echo"), shadow=CARD, headers={"copy": CARD}),
        pay.apply_async((CARD,), serializer="pickle", compression="gzip"),
        pay.apply_async((CARD,), serializer="msgpack", argsrepr=repr((CARD,))),
        tasks.echo.apply_async(headers={"Authorization": CARD}),
        tasks.work.delay("ignored", "ignore", CARD),
        tasks.atomic.delay("atomic", "ok", CARD),
        (tasks.echo.s(1) | tasks.echo.s() | pay.si(CARD))(),
    ]
    with testing.no_broker():
        assert {row.state for row in drain()} == {"succeeded"}
    assert (cards(), leaks(stored())) == ([CARD] * 4, False)
    assert arguments.of_job(job(results[0])) == (f"('{STARS}', 'echo')", "{}")
    assert not backend or results[0].result == {"card": CARD}


def test_the_secret_stays_until_the_follow_up_is_done(monkeypatch):
    fail_once(monkeypatch, running.FollowUpRun, "succeeded", testing.Crash())
    send_each_follow_up_twice(monkeypatch)
    result = (pay.s(CARD, "echo") | pay.s() | pay.si(CARD[::-1]))()
    drain()
    assert (cards(), result.result) == ([CARD, {"card": CARD}, CARD[::-1]], "paid")
    assert not leaks(stored())


@pytest.mark.databases
def test_a_replaced_job_keeps_no_secret(monkeypatch):
    send_each_follow_up_twice(monkeypatch)
    pay.delay(CARD, "replace", pay.si(CARD[::-1]))
    pay.delay(CARD, "replace", pay.si(CARD) | tasks.plain.si("plain"))
    drain()
    assert (len(cards()), Job.objects.filter(reason="replaced").count()) == (4, 2)
    assert not leaks(stored())


def test_duplicates_of_an_erased_job_are_still_recognised():
    for _ in "12":
        pay.apply_async((CARD,), task_id="X", link=pay.si(CARD[::-1]))
        drain()
    assert cards() == [CARD, CARD[::-1]]
    for _ in "12":
        result = (pay_once.s(CARD, "echo") | pay.s())()
        drain()
        assert (cards()[-1], result.result) == ({"card": CARD}, "paid")
    assert (len(cards()), leaks(stored())) == (5, False)


@pytest.mark.parametrize("how", ["return", "replace"])
def test_a_guess_at_a_secret_never_costs_a_duplicate_its_result(how):
    for _ in "12":
        result = (link_to.s("cat.png", how) | tasks.echo.s())()
        drain()
        assert result.result == "https://cdn/cat.png"
        TaskResult.objects.all().delete()  # as result_expires does


def test_a_duplicate_whose_result_is_gone_gives_up_and_does_not_return_none():
    pay_once.delay(CARD, "echo")
    drain()
    TaskResult.objects.all().delete()
    result = (tasks.echo.s(1) | pay_once.si(CARD, "echo"))()
    drain()
    assert (result.state, "kept no result" in job(result).error) == ("FAILURE", True)


def test_a_result_that_has_a_secret_as_a_key_is_dropped():
    tasks.echo.apply_async(({"usage": {"hunter_two": 3}},), headers={"token": "hunter_two"})
    (row,) = drain()
    assert (row.state, row.stored_result) == ("succeeded", None)


def test_public_args_are_not_masked():
    result = pay_in_public.delay(CARD, "ok", {"key": "cat.png"})
    assert arguments.of_job(job(result))[0] == f"('{STARS}', 'ok', {{'key': 'cat.png'}})"
    with pytest.raises(ImproperlyConfigured, match="public_args: 'card' is in secret_args too"):
        reliable_task(name="both", secret_args="card", public_args="card")(lambda card: None)


def test_a_later_steps_arguments_are_named_as_it_will_be_called():
    first = (tasks.echo.s(48213) | link_to.s(48213))().parent
    assert arguments.of_job(job(first))[0] == "(48213,)"


@pytest.mark.databases
def test_a_scheduled_plain_task_keeps_no_secret_once_it_is_sent():
    call = {"args": [1], "kwargs": {"config": {"token": CARD}}}
    Schedule.objects.create(name="s", task="shop.pay_plainly", every=3600, **call)
    testing.fire_schedules(datetime.now(UTC) + timedelta(minutes=90))
    assert {row.status for row in drain()} == {"sent"}
    assert (notes("pay")[0]["config"], leaks(stored())) == ({"token": CARD}, False)


def test_an_adopted_call_keeps_no_secret(db):
    with testing.run_immediately():
        db.app.send_task("shop.pay", (CARD, "fail ok"))
    assert (cards(), leaks(stored())) == ([CARD] * 2, False)


def test_assertions_see_the_real_arguments_of_pending_jobs():
    pay.delay(CARD)
    pay.apply_async((CARD, "later"), countdown=60)
    testing.assert_enqueued(pay, CARD)
    testing.drain()
    assert [call.args for call in testing.enqueued(pay)] == [(CARD, "later")]


def test_a_job_without_secrets_keeps_its_call_and_costs_no_more():
    result = tasks.echo.delay({"sort_key": "name", "token": None})
    before = job(result).message
    with CaptureQueriesContext(connection) as queries:
        testing.drain()
    writes = [q["sql"] for q in queries if q["sql"].strip().startswith("UPDATE")]
    assert (
        len([sql for sql in writes if "celery_reliable_job SET" in sql]) == 3
    )  # sent, claimed, succeeded
    assert bytes(job(result).message) == bytes(before)
    assert json.loads(job(result).stored_rules).keys() <= {
        *("v", "waits", "attempts", "jitter", "key_ttl", "watched")
    }
