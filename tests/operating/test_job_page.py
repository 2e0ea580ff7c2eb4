"""A job's own page: its attempts, its arguments, its keys and its canvas."""

import re
from html import unescape

import pytest
from celery import chain, chord, group
from django.db import connection

from celery_reliable import ReliableTask, current_job, operations, reliable_task, testing
from celery_reliable.models import Intervention, Job
from celery_reliable.reports import canvas
from tests.operating.commands import run
from tests.operating.pages import JOBS, ask, confirm, job_page, listed, text
from tests.operating.rows import add_jobs, add_worker, running_on
from tests.project.shop import tasks
from tests.site import elsewhere

pytestmark = pytest.mark.usefixtures("db")


def shown(result):
    return run("jobs", "show", getattr(result, "id", result), "--json")


@pytest.mark.databases
def test_attempts_are_counted_and_an_operators_retry_is_marked_between_them(staff, monkeypatch):
    monkeypatch.setenv("LOGNAME", "deploy")
    result, client = (
        tasks.work.delay("a", "fail give_up give_up ok"),
        staff("view_job", "retry_job"),
    )
    testing.drain(skip_waits=True)
    assert "gave up , attempt 2 of 3" in text(client.get(job_page(result)))
    confirm(client, ask(client, "retry")), testing.drain()
    run("jobs", "retry", "--all", "--dry-run")
    run("jobs", "retry", "--all", "--afresh"), testing.drain()
    expected = ["Attempt 1", "Attempt 2", "Retried by user0", "Attempt 1"]
    expected += ["Retried afresh by deploy", "Attempt 1"]
    for page in (text(client.get(job_page(result))), run("jobs", "show", result.id)):
        assert re.findall(r"Attempt \d|Retried (?:afresh )?by \w+", page) == expected
    operations.delete(result.id)
    assert not Intervention.objects.exists()


def test_only_what_an_operator_has_done_is_marked():
    revoked, cancelled = tasks.echo.delay(), tasks.echo.delay()
    revoked.revoke(), operations.cancel(cancelled.id)
    with pytest.raises(operations.Refused):
        operations.cancel(cancelled.id, by="too late")
    assert shown(revoked)["changes"] == []
    assert [(row["change"], row["by"]) for row in shown(cancelled)["changes"]] == [
        ("cancelled", "")
    ]


def test_celerys_own_limit_on_retries_is_the_one_shown():
    result = tasks.celery_style.delay("a", "fail")
    testing.drain(skip_waits=True)
    assert (shown(result)["attempts"], shown(result)["most_attempts"]) == (3, 3)


def test_arguments_have_names_and_long_ones_are_whole_but_masked(staff):
    order = {"lines": [{"deep": [[{"note": "x" * 3000 + "END", "api_key": "hunter2"}]]}]}
    result = tasks.work.delay(order, host=7)
    page = staff().get(job_page(result))
    assert re.search(r"Arguments name \{.*xEND', 'api_key': '\*+'.* host 7 Job", text(page))
    assert "hunter2" not in page.text and "<details>" in page.text
    assert [each["name"] for each in shown(result)["arguments"]] == ["name", "host"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"argsrepr": "('<card>',)"}, [("name", "'<card>'"), ("script", "'ok'")]),
        ({"argsrepr": "a card"}, [("", "a card"), ("script", "'ok'")]),
        ({"serializer": "pickle"}, [("name", "'4111'"), ("script", "'ok'")]),
    ],
)
def test_a_callers_own_text_is_respected_and_nothing_is_unpickled(monkeypatch, options, expected):
    result = tasks.work.apply_async(("4111",), {"script": "ok"}, **options)
    monkeypatch.setattr("kombu.serialization.loads", pytest.fail)
    assert [tuple(each.values()) for each in shown(result)["arguments"]] == expected


def test_a_key_leads_to_the_jobs_that_share_it(staff):
    first, second, _ = (
        tasks.ordered.delay(name, key=key) for name, key in zip("abc", (1, 1, 2), strict=True)
    )
    tasks.keyed.delay("the same text, in another kind of key", key="line:1")
    client, viewer = staff(), staff("view_job")
    (link,) = re.findall(rf'href="({JOBS}\?key=[^"]*)"', client.get(job_page(first)).text)
    assert "line" not in link
    assert listed(client, unescape(link)) == [second.id, first.id]
    assert listed(client, f"{JOBS}?key=1") == []
    assert "?key=" not in viewer.get(job_page(first)).text
    assert viewer.get(unescape(link)).status_code == 400


def test_stop_is_offered_only_where_the_pool_can_do_it(staff):
    add_worker("forks", pool="prefork", can_stop=True)
    add_worker("threads", pool="thread", can_stop=False)
    add_jobs("a", **running_on("forks")), add_jobs("b", **running_on("threads"))
    client = staff()
    assert ['value="stop_jobs"' in client.get(job_page(name)).text for name in "ab"] == [
        True,
        False,
    ]
    assert "thread pool cannot interrupt a body" in text(client.get(job_page("b")))
    operations.cancel("a"), operations.stop("a")
    assert 'value="stop_jobs"' not in client.get(job_page("a")).text
    assert "An operator has stopped it" in text(client.get(job_page("a")))


def step(name, script="ok"):
    """Its id is its name."""
    return tasks.work.si(name, script).set(task_id=name)


def tree(job_id):
    rows = shown(job_id)["canvas"]["rows"]
    return [
        "  " * row["depth"] + "then " * row["follows"] + (row["id"] or row["status"] or row["name"])
        for row in rows
    ]


CANVASES = {
    "chain": (lambda: step("a") | step("b") | step("c"), "a;then b;then c"),
    "group": (lambda: group(step("a"), step("b")), "group;  a;  b"),
    "chord": (
        lambda: chord([step("a"), step("b")], step("c") | step("d")),
        "chord;  a;  b;then c;then d",
    ),
    "chord in a chain": (
        lambda: step("a") | group(step("b"), step("c")) | step("d"),
        "a;then chord;  b;  c;then d",
    ),
    "chains in a chord": (
        lambda: chord([step("a") | step("b"), step("c") | step("d")], step("e")),
        "chord;  a;  then b;  c;  then d;then e",
    ),
    "two chords": (
        lambda: group(step("a"), step("b")) | step("c") | group(step("d"), step("e")) | step("f"),
        "chord;  a;  b;then c;then chord;  d;  e;then f",
    ),
    "chord in a chord": (
        lambda: chord([chord([step("a"), step("b")], step("c")), step("d")], step("e")),
        "chord;  chord;    a;    b;  then c;  d;then e",
    ),
    "failed chord in a chord": (
        lambda: chord([chord([step("a"), step("b")], step("c", "give_up")), step("d")], step("e")),
        "chord;  chord;    a;    b;  then c;  d;then not sent",
    ),
    "chord in a group": (
        lambda: group(chord([step("a"), step("b")], step("c")), step("d")),
        "group;  chord;    a;    b;  then c;  d",
    ),
    "long chain": (lambda: chain(*map(step, "abcdefghijkl")), ";then ".join("abcdefghijkl")),
    "errback": (lambda: step("a", "give_up").on_error(step("b")), "a;  b"),
    "failed chain": (
        lambda: step("a") | step("b", "give_up") | step("c") | step("d"),
        "a;then b;then not sent;then not sent",
    ),
    "failed chord": (
        lambda: chord([step("a"), step("b", "give_up")], step("c")),
        "chord;  a;  b;then not sent",
    ),
    "plain last step": (lambda: step("a") | tasks.plain.si("p"), "a;then no job"),
}


@pytest.mark.parametrize("name", CANVASES)
def test_a_canvas_is_the_same_tree_from_each_of_its_jobs(name):
    make, expected = CANVASES[name]
    make().apply_async()
    testing.drain()
    for job in Job.objects.all():
        assert tree(job.id) == expected.split(";"), job.id


def test_what_a_body_enqueued_is_indented_and_a_lone_job_has_no_tree(staff):
    (step("a", "enqueue:x") | step("b")).delay(), step("alone").delay()
    testing.drain()
    called = Job.objects.exclude(id__in=("a", "b", "alone")).get().id
    assert (tree("b"), tree("alone")) == (["a", f"  {called}", "then b"], [])
    page = staff("view_job").get(job_page("b"))
    assert "then shop.work (this job) succeeded" in text(page) and job_page(called) in page.text


@pytest.mark.databases
def test_a_large_canvas_is_shown_around_the_job(monkeypatch):
    monkeypatch.setattr(canvas, "AROUND", 2)
    chain(step(name) for name in "abcdefghi").delay()
    testing.drain()
    assert tree("e")[:5] == ["a", "c", "then d", "then e", "then f"]
    assert shown("e")["canvas"]["is_cut"]


@pytest.mark.parametrize("script", ["enqueue:x", "enqueue:x+give_up"])
def test_one_job_that_a_body_enqueued_is_not_its_next_step(script):
    step("a", script).delay()
    testing.drain()
    assert tree("a") == ["a", f"  {Job.objects.get(parent_id='a').id}"]


@reliable_task(name="page.twice", autoretry_for=(OSError,), retry_kwargs={"max_retries": 1})
def twice():
    raise OSError


def test_max_retries_does_not_count_where_the_backoff_ends_sooner(db):
    def idle(): ...

    options = {"base": ReliableTask, "shared": False, "backoff": [60], "max_retries": 9}
    result = db.app.task(name="page.mixed", **options)(idle).delay()
    assert shown(result)["most_attempts"] == 2


@reliable_task(name="page.napping")
def napping():
    current_job().sleep("nap", "1h")


def test_the_count_of_attempts_agrees_with_their_list(staff):
    limited, asleep, client = twice.delay(), napping.delay(), staff()
    testing.drain()
    assert "retrying, attempt 2 of 2 is next" in text(client.get(job_page(limited)))
    assert "sleeping, no attempt used" in text(client.get(job_page(asleep)))


def test_a_secret_that_was_named_after_the_call_is_masked_in_lists_too(db, staff):
    def pay(card, api_key): ...

    def define(**options):
        db.configure()
        return db.app.task(name="page.pay", base=ReliableTask, shared=False, **options)(pay)

    result = define().delay("4111111111111111", api_key="sk_live_abc")
    define(secret_args=["card"])
    for output in (staff().get(JOBS).text, run("jobs", "list"), run("jobs", "show", result.id)):
        assert result.id in output and "41111111" not in output


def test_a_job_says_that_no_worker_consumes_its_queue(db):
    result = tasks.echo.delay()
    assert "No worker consumes that queue" in shown(result)["why"]
    add_worker("w", db.queue)
    assert "No worker" not in shown(result)["why"]


def test_a_cancelled_job_says_in_lists_that_its_body_still_runs(staff):
    add_jobs("hung", **running_on("w"))
    operations.cancel("hung")
    assert "cancelled still running" in text(staff().get(JOBS))
    assert "cancelled (still running)" in run("jobs", "list")


@pytest.mark.databases("sqlite")
def test_an_action_that_is_locked_out_is_refused(staff):
    client, result = staff(), tasks.echo.delay()
    question = ask(client, "cancel", ids=[result.id])
    with connection.cursor() as cursor:
        cursor.execute("PRAGMA busy_timeout = 10")
    with elsewhere(lambda: Job.objects.update(sends=1)):
        assert (
            "not cancelled: the database failed (database is locked)"
            in confirm(client, question).text
        )
    assert Job.objects.get().state == "pending"
