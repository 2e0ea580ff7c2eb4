from django.contrib.auth.models import Permission, User

from celery_reliable import operations
from celery_reliable.models import Pause
from tests.ledger.helpers import sweep
from tests.operating.pages import OVERVIEW, PAUSES, job_page
from tests.project.shop import flow


def test_pausing_and_resuming(page, shot):
    limited = flow.hourly.delay_many([("h", "ok", 0, "acme.example")] * 5)[-1]
    flow.forwards.apply_async(("f", "ok", 1, "globex"), countdown=0.001)
    operations.pause(key="one:globex", reason="one:globex is migrating", by="deploy")
    page.goto(f"{PAUSES}add/")
    page.fill("[name=name]", "shop.exprot")
    page.fill("[name=reason]", "vendor outage")
    page.click(".reliable-form button")
    shot("pause-questioned")
    page.check("[name=anyway]")
    page.click(".reliable-form button")
    assert Pause.objects.get(task="shop.exprot").paused_by == "user0"
    sweep()
    for name in ("trusted", "operator"):
        for title, address in (("overview", OVERVIEW), ("job", job_page(limited)), ("all", PAUSES)):
            assert page.goto(address).ok
            shot(f"pauses-{title}-{name}")
        User.objects.update(is_superuser=False)
        permissions = Permission.objects.filter(codename__in=("view_job", "pause_jobs"))
        User.objects.get().user_permissions.set(permissions)
    page.click("tr:has-text('(hidden)') >> text=Resume")
    shot("pause-resume")
    page.click(".reliable-form button")
    assert [str(pause) for pause in Pause.objects.all()] == ["task shop.exprot"]
