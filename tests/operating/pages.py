"""The admin's addresses, and what tests do there."""

import re
from collections import defaultdict
from html import unescape

from django.contrib.admin.utils import quote
from django.utils.html import strip_tags

JOBS, SCHEDULES, OVERVIEW = (
    f"/admin/celery_reliable/{name}/" for name in ("job", "schedule", "overview")
)
PAUSES, QUEUES, WORKERS, TASKS, ERRORS = (
    f"/admin/celery_reliable/{name}/" for name in ("pause", "queues", "workers", "tasks", "errors")
)
MARKUP = "<img src=x onerror=alert(1)>"


def act(page, action):
    page.select_option("select[name=action] >> nth=0", action)
    page.click("button[name=index] >> nth=0")


def job_page(job_id, page="change"):
    return f"{JOBS}{quote(getattr(job_id, 'id', job_id))}/{page}/"


def text(response):
    """What a person reads in the page's own part."""
    content = response.content.decode().partition('id="content-start"')[2].partition(">")[2]
    return " ".join(unescape(strip_tags(content.replace("<", " <"))).split())


def listed(client, address):
    """The ids on one page of the job list."""
    return [row.id for row in client.get(address).context_data["cl"].result_list]


def ask(client, action, query="", ids=()):
    """Choose an action for these jobs, or for all that match. Returns the page that follows."""
    post = {"action": f"{action}_jobs", "index": 0, "select_across": int(not ids)}
    return client.post(f"{JOBS}?{query}", post | {"_selected_action": ids or "any"}, follow=True)


def confirm(client, question):
    """Click Yes on that page."""
    fields = defaultdict(list)
    hidden = r'type="hidden" name="(\w+)" value="([^"]*)"'
    for name, value in re.findall(hidden, question.content.decode()):
        fields[name].append(unescape(value))
    return client.post(question.wsgi_request.get_full_path(), fields, follow=True)
