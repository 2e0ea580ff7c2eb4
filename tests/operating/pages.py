"""The admin's addresses, and what tests do there."""

JOBS, SCHEDULES, OVERVIEW = (
    f"/admin/celery_reliable/{name}/" for name in ("job", "schedule", "overview")
)
MARKUP = "<img src=x onerror=alert(1)>"


def act(page, action):
    page.select_option("select[name=action] >> nth=0", action)
    page.click("button[name=index] >> nth=0")
