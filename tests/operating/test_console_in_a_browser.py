"""An operator's round, on a laptop and on a phone."""

import pytest
from celery import chord
from django.contrib.sessions.models import Session
from playwright.sync_api import expect

from celery_reliable import testing
from celery_reliable.models import Job, Pause
from tests.operating.pages import ERRORS, JOBS, OVERVIEW, act, job_page
from tests.operating.rows import add_jobs, add_worker, ago, running_on
from tests.project.shop import tasks

LONG = "a note that goes on " * 40


@pytest.fixture
def shop(db):
    tasks.echo.delay_many([(number,) for number in range(5)])
    tasks.once.delay_many([(f"card {number}", "other") for number in range(3)])
    charge = tasks.keyed.si(LONG, "fail", key="order-17").set(task_id="charge")
    (tasks.add.si(1, 2) | chord([tasks.add.si(3, 4), charge], tasks.echo.si())).delay()
    testing.drain(skip_waits=True)
    tasks.patient.delay("invoice 9", "fail")
    testing.drain()
    tasks.work.apply_async(("reminder",), countdown=7200)
    tasks.work.apply_async(("export",), queue="reports")
    Job.objects.filter(queue="reports").update(due_at=ago(minutes=9), wake_at=ago(minutes=9))
    add_worker("celery@web-1.shop.example", db.queue, "q", pool="prefork")
    add_worker("celery@web-2.shop.example", "reports", seen=ago(minutes=10), pool="gevent")
    add_jobs("hung", attempts=1, **running_on("celery@web-1.shop.example"))


@pytest.mark.parametrize("width", [1280, 375])
def test_an_operators_round(page, shot, shop, width):
    def look(name):
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name
        shot(f"console-{name}")

    def open_tab(name):
        page.click(f".reliable-tabs >> text={name}")
        expect(page.locator(".reliable-tabs [aria-current]")).to_have_text(name)
        look(name.lower())

    page.set_viewport_size({"width": width, "height": 800})
    page.goto(OVERVIEW)
    expect(page.locator("#reliable-problems")).to_contain_text("reports")
    expect(page.locator("#reliable-problems")).to_be_in_viewport()
    look("overview")

    open_tab("Queues")
    first = page.locator("#reliable-queues tbody tr").first
    expect(first).to_contain_text("No worker consumes it")
    page.click("[aria-label='Pause reports']")
    look("pause")
    page.click(".reliable-form button")
    expect(page.locator("#reliable-queues")).to_contain_text("by user0")
    look("queues-paused")
    open_tab("Pauses"), open_tab("Schedules"), open_tab("Queues")
    page.click("[aria-label='Resume reports']")
    page.click(".reliable-form button")
    expect(page.locator("[aria-label='Pause reports']")).to_be_visible()
    assert not Pause.objects.exists()

    open_tab("Workers")
    expect(page.locator("#reliable-workers tr:has-text('web-2')")).to_contain_text("silent")
    page.click("#reliable-workers >> text=shop.echo")
    expect(page.locator(".reliable-buttons button")).to_have_text(["Cancel", "Stop"])
    look("running")
    page.click("button:text('Stop')")
    look("stop")
    page.click("text=Yes, stop")
    expect(page.locator("#reliable-attempts")).to_contain_text("Stopped by user0")

    open_tab("Tasks")
    page.click("text=Last day")
    page.click("tr:has-text('shop.once') >> text=100.0%")
    expect(page.locator("#reliable-errors tbody tr")).to_have_count(1)
    page.click("text=Retry all")
    look("retry-group")
    page.click("text=Yes, retry")
    expect(page.locator(".messagelist")).to_contain_text("3 jobs retried")
    assert page.url.endswith(f"{ERRORS}?task=shop.once")
    open_tab("Errors")

    open_tab("Jobs")
    assert page.locator(".results").evaluate("it => it.scrollWidth <= it.clientWidth")
    page.click(".reliable-views >> text=Retrying")
    expect(page.locator("#result_list tbody tr")).to_contain_text(["Next run in"])
    look("retrying")
    page.check("#action-toggle")
    act(page, "run_jobs")
    page.click("text=No, go back")
    assert page.url.endswith(f"{JOBS}?state=retrying")

    page.click(".reliable-views >> text=Gave up")
    page.fill("#searchbar", "BOOM")
    page.keyboard.press("Enter")
    page.click("#result_list >> text=shop.keyed")
    expect(page.locator("#reliable-why")).to_contain_text("attempt 3 of 3")
    expect(page.locator("#reliable-canvas [aria-current]")).to_contain_text("shop.keyed")
    room = page.locator("#reliable-attempts").bounding_box()["width"]
    assert page.locator("#reliable-attempts pre").last.bounding_box()["width"] > 0.9 * room > 290
    look("job")
    page.click("#reliable-arguments summary")
    expect(page.locator("#reliable-arguments pre")).to_contain_text(LONG.strip())
    page.click("text=Back to the list")
    expect(page.locator("#searchbar")).to_have_value("BOOM")
    page.goto(job_page("charge"))
    page.click("[title='Jobs with this key']")
    expect(page.locator("#result_list tbody tr")).to_have_count(1)
    look("key")


def test_the_overview_refreshes_itself_and_says_when_it_cannot(page, shot):
    def after_a_refresh(locator, condition):
        page.clock.fast_forward("02:00")
        expect(page.locator(locator)).to_contain_text(condition)

    page.clock.install()
    page.goto(OVERVIEW)
    expect(page.locator("#reliable-stale")).to_be_hidden()
    tasks.echo.delay_many([()] * 7)
    after_a_refresh(".reliable-tile.pending", "7")
    Session.objects.all().delete()
    after_a_refresh("#reliable-stale", "may be out of date")
    expect(page.locator("#reliable-stale")).to_be_visible()
    expect(page.locator(".reliable-tile.pending")).to_contain_text("7")
    shot("console-stale")
