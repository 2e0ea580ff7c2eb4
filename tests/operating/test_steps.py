"""What operators see of a job's steps, progress, result and tags, and retrying it afresh."""

import pickle
import re
from contextlib import suppress

import pytest
from celery import current_app
from django.core.management import CommandError
from django.db import connection
from django.test.utils import CaptureQueriesContext

from celery_reliable import GiveUp, current_job, operations, reliable_task
from celery_reliable.models import Job, Report, Step, Tag
from celery_reliable.reports import steps, values
from celery_reliable.testing import drain, no_broker
from tests.operating.commands import run
from tests.operating.pages import JOBS, MARKUP, ask, confirm, job_page, listed, text
from tests.operating.rows import add_jobs, ended_as
from tests.project.shop import tasks
from tests.resuming.helpers import as_body, given, given_secret

pytestmark = pytest.mark.usefixtures("db")

DATA, CARD = "s3cr3t", "4111222233334444"
unpickled = []


@reliable_task(name="operating.pay", secret_args="card", idempotency_key="{order}")
def pay(order, card):
    current_job().step("charge", lambda: card)
    return f"paid with {card}"


class Telltale:
    def __reduce__(self):
        return _unpickled, ()


def _unpickled():
    unpickled.append(True)


def started(body, task=given, args=(), **options):
    with as_body(body), no_broker():
        result = task.apply_async(args, **options)
        drain()
    return result.id


def shown(job_id, *options):
    return run("jobs", "show", job_id, "--json", *options)


def values_of(job_id):
    return [step["value"] for step in shown(job_id)["steps"]]


def half_done(job):
    job.step(f"charge {DATA}", lambda: {"receipt": f"{DATA}{MARKUP}"})
    job.checkpoint(DATA)
    with suppress(TimeoutError):
        job.wait_for(f"late {DATA}", timeout=0)
    for letter in job.iterate(f"lines {DATA}", "abcd"):
        if letter == "c":
            job.progress(1, 4, f"{DATA}{MARKUP}")
            job.sleep(f"{MARKUP}{DATA}", "1h")


@pytest.mark.databases
def test_the_page_and_the_command_show_steps_and_only_the_permission_shows_their_data(staff):
    asleep = started(half_done, tags=[f"user:{DATA}", MARKUP])
    waiting = started(lambda job: job.wait_for(f"paid {DATA}", timeout="3d"))
    done = started(lambda job: [DATA, MARKUP])
    found = shown(asleep)
    assert sorted((s["kind"], s["status"], s["value"]) for s in found["steps"]) == [
        ("checkpoint", "saved", repr(DATA)),
        ("loop", "unfinished", "2 items, resumes after 2"),
        ("sleep", "sleeping", None),
        ("step", "done", repr({"receipt": f"{DATA}{MARKUP}"})),
        ("wait", "timed out", None),
    ]
    assert found["progress"] == {"done": 1, "total": 4, "note": f"{DATA}{MARKUP}"}
    assert (sorted(found["tags"]), found["wait"]) == ([MARKUP, f"user:{DATA}"], "sleeping")
    trusted, viewer = staff(), staff("view_job", "run_job")
    for job_id, pattern, without_data in (
        (asleep, rf"Sleeping in .*{DATA}. until \d+.*1 of 4 \(25%\).*resumes after 2", "Sleeping"),
        (waiting, rf"Waiting for the event paid {DATA}, until \d{{4}}", "an event, until"),
        (done, rf"(?i)result +\['{DATA}', '<img", "Succeeded"),
    ):
        page, bare = trusted.get(job_page(job_id)), viewer.get(job_page(job_id))
        assert re.search(pattern, text(page))
        assert re.search(pattern, run("jobs", "show", job_id), re.S)
        assert MARKUP not in page.text
        assert (DATA in bare.text, without_data in text(bare)) == (False, True)
    for part in ('value="0.250"', "1 of 4", "timed out"):
        assert [part in c.get(job_page(asleep)).text for c in (trusted, viewer)] == [True, False]
    assert DATA not in viewer.get(JOBS).text
    assert listed(trusted, f"{JOBS}?tag=user:{DATA}") == [asleep]
    assert len(listed(trusted, f"{JOBS}?tag=")) == 3
    assert viewer.get(f"{JOBS}?tag=user:{DATA}").status_code == 400
    assert listed(viewer, f"{JOBS}?q=user:{DATA}") == []


def test_values_are_masked_by_name_and_with_the_jobs_own_secrets(monkeypatch):
    def body(job):
        job.step("login", lambda: {"password": "hunter22", "echo": "said hunter22", "id": 7})
        job.step("fetch_token", lambda: "abcdef")
        job.step("charge", lambda: "x" * 980 + CARD + "y" * 5000)  # where it is shortened
        job.progress(1, note="GET https://x.example/?token=abcdef")
        job.sleep("s", "1h")

    job_id = started(body, given_secret, [CARD])
    login, token, charge, _ = values_of(job_id)
    assert login == repr({"password": "********", "echo": "said ********", "id": 7})
    assert (token, "x********y" in charge, len(charge) <= 2000) == ("'********'", True, True)
    assert not re.search("4111|abcdef|hunter", run("jobs", "show", job_id))
    with monkeypatch.context() as patch:  # without its task, secret_args are not known
        patch.delitem(current_app.tasks, given_secret.name)
        assert values_of(job_id)[2] == values.WITHHELD
    Job.objects.update(message=b"damaged")
    assert values_of(job_id)[2] == values.WITHHELD


def test_a_masked_tag_is_no_link_as_its_text_would_find_nothing(staff):
    page = staff().get(job_page(started(half_done, given_secret, [CARD], tags=[CARD, "user:7"])))
    assert "Tags ******** user:7" in text(page)
    assert re.findall(r'\?tag=([^"]*)', page.text) == ["user%3A7"]


def test_half_of_a_surrogate_pair_in_the_arguments_is_spelled_out(staff):
    page = staff().get(job_page(tasks.work.delay("\ud800", script="\udfff")))
    assert r"Arguments name '\ud800' script '\udfff'" in text(page)


def test_a_result_that_may_have_a_secret_is_not_shown_once_the_arguments_are_erased():
    keyed = started(None, pay, [1, CARD])
    assert CARD in Job.objects.get(id=keyed).result
    assert (shown(keyed)["result"], values_of(keyed)) == (values.WITHHELD, [values.ERASED])
    assert shown(started(lambda job: "clean", given_secret, [CARD]))["result"] == "'clean'"


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (b"application/x-python-serialize binary\n" + pickle.dumps(Telltale()), "bytes of pickle"),
        (b"application/json utf-8\n{", values.UNREADABLE),
        (b"application/json utf-8\n" + b"[" * 200_000, values.UNREADABLE),
        (b"\xff\x00", values.UNREADABLE),
        (b'application/json utf-8\n"' + b"x" * values.MOST_BYTES + b'"', "too large to show"),
    ],
    ids=["pickle", "cut off", "deep", "noise", "large"],
)
def test_a_value_that_is_not_plain_is_described(staff, monkeypatch, stored, expected):
    monkeypatch.setitem(current_app.conf, "accept_content", ["json", "pickle"])
    job_id = started(lambda job: [job.step("a", int), [None for _ in job.iterate("b", "c")]])
    Job.objects.update(stored_result=stored)
    Step.objects.update(stored_value=stored)
    Report.objects.update(state="PROGRESS", stored_meta=stored)
    for output in (text(staff().get(job_page(job_id))), run("jobs", "show", job_id)):
        assert output.count(expected) == 4
    assert not unpickled


def test_many_steps_are_shown_a_page_at_a_time(staff):
    add_jobs("long", **ended_as("gave_up"))
    number, value = Job.objects.get().number, b"application/json utf-8\n1"
    Step.objects.bulk_create(
        Step(job_id=number, digest=str(n), kind="step", name=f"n{n}.", stored_value=value)
        for n in range(1, 251)
    )
    client = staff()
    with CaptureQueriesContext(connection) as queries:
        page = client.get(job_page("long"))
    assert len(queries) < steps.LISTED / 2
    seen = re.findall(r"n(\d+)\.", text(page))
    assert (len(seen), "Steps 151 to 250 of 250." in text(page)) == (100, True)
    while link := re.search(r'href="(\?skip=\d+)[^"]*">Earlier', page.text):
        page = client.get(job_page("long") + link[1])
        seen = re.findall(r"n(\d+)\.", text(page)) + seen
    assert seen == [str(n) for n in range(1, 251)]
    for skip in ("-1", "x", "9" * 30, "9999"):
        assert "of 250." in text(client.get(f"{job_page('long')}?skip={skip}"))
    assert [step["name"] for step in shown("long", "--steps", "2")["steps"]] == ["n249.", "n250."]
    assert "and 150 earlier steps" in run("jobs", "show", "long")


def charge_and_give_up(job):
    job.step(f"charge {DATA}", int)
    job.progress(1)
    raise GiveUp("no")


def test_the_admin_retries_with_or_without_the_steps_and_says_which(staff):
    kept, _, _ = (started(charge_and_give_up) for _ in range(3))
    add_jobs("plain", **ended_as("gave_up"))
    trusted, operator, viewer = staff(), staff("view_job", "retry_job"), staff("view_job")
    offered = [(operator, kept), (operator, "plain"), (viewer, kept)]
    assert ["Retry afresh" in text(c.get(job_page(j))) for c, j in offered] == [True, False, False]
    question = ask(trusted, "retry", ids=[kept])
    assert re.search(f"1 recorded step of 1 job will be kept.*charge {DATA}", text(question))
    confirm(trusted, question)
    question = ask(operator, "retry_afresh", "state=gave_up")
    assert re.search("Retry 3 jobs afresh.*2 recorded steps of 2 jobs will be forg", text(question))
    assert DATA not in question.text
    assert confirm(viewer, question).status_code == 403
    assert "3 jobs retried afresh" in confirm(operator, question).text
    assert Job.objects.filter(task=given.name, state="pending").count() == 3
    for model in (Step, Report):
        assert list(model.objects.values_list("job__id", flat=True)) == [kept]


def test_commands_pick_by_tag_in_every_tenant_and_retry_afresh():
    both, one, other = (started(charge_and_give_up, tags=t) for t in (["a", "b"], ["a"], ["c"]))
    Tag.objects.filter(job__id=one).update(scope="of a tenant")
    for tags, ids in ((["a"], [one, both]), (["a", " b"], [both]), ([""], []), (["\0"], [])):
        found = run("jobs", "list", "--json", *(f"--tag={tag}" for tag in tags))
        assert [row["id"] for row in found] == ids
    rehearsed = run("jobs", "retry", "--afresh", "--tag", "a", "--dry-run")
    assert (rehearsed, Step.objects.count()) == ("2 jobs would be retried afresh.\n", 3)
    assert run("jobs", "retry", "--afresh", "--tag", "a") == "2 jobs retried afresh.\n"
    assert list(Step.objects.values_list("job__id", flat=True)) == [other]
    with pytest.raises(CommandError, match="only a job that gave up"):
        run("jobs", "retry", "--afresh", both)
    operations.delete(other)
    assert (Step.objects.count(), Report.objects.count(), Tag.objects.count()) == (0, 0, 3)


def test_run_now_is_offered_for_a_sleep_and_not_for_an_event(staff):
    def nap(job):
        job.sleep("nap", "1h")

    asleep, waiting, client = started(nap), started(lambda job: job.wait_for("e")), staff()
    assert ["Run now" in text(client.get(job_page(j))) for j in (asleep, waiting)] == [True, False]
    question = ask(client, "run")
    assert re.search("Run now 1 job.*It waits for an event", text(question))
    with as_body(nap), no_broker():
        confirm(client, question)
        drain()
    assert [shown(job_id)["state"] for job_id in (asleep, waiting)] == ["succeeded", "pending"]
