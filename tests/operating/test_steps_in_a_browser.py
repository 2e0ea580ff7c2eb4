import pytest
from django.contrib.auth.models import Permission, User
from playwright.sync_api import expect

from celery_reliable import GiveUp
from celery_reliable.models import Job, Step
from tests.operating.pages import JOBS, MARKUP, OVERVIEW, job_page
from tests.operating.test_steps import half_done, started


@pytest.fixture
def jobs(db):
    def give_up(job):
        job.step("quote", lambda: [{"line": n, "text": MARKUP} for n in range(200)])
        job.step("charge", lambda: {"id": "ch_81", "client_secret": "abcdef"})
        raise GiveUp("out of stock")

    started(lambda job: job.wait_for("paid:81", timeout="3d"))
    return started(half_done, tags=["user:7", MARKUP]), started(give_up)


def test_reading_steps_and_retrying_afresh(jobs, page, shot):
    asleep, failed = jobs
    for address, name in ((OVERVIEW, "overview"), (JOBS, "list"), (job_page(asleep), "sleeping")):
        assert page.goto(address).ok
        shot(f"steps-{name}")
    assert page.eval_on_selector("progress", "bar => bar.position") == 0.25
    laptop = page.viewport_size
    page.set_viewport_size({"width": 390, "height": 844})
    shot("steps-phone")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.set_viewport_size(laptop)
    page.click("a.reliable-tag:has-text('onerror')")
    expect(page.locator("#result_list tbody tr")).to_have_count(1)
    page.goto(job_page(failed))
    page.click("#reliable-steps summary")
    shot("steps-gave-up")
    page.click("button:text('Retry afresh')")
    shot("steps-afresh")
    page.click("button:text('Yes, retry afresh')")
    expect(page.locator(".messagelist")).to_contain_text("retried")
    assert Job.objects.get(id=failed).state == "pending"
    assert not Step.objects.filter(job__id=failed).exists()
    User.objects.update(is_superuser=False)
    User.objects.get().user_permissions.set(Permission.objects.filter(codename="view_job"))
    assert page.goto(job_page(asleep)).ok
    shot("steps-without-data")
