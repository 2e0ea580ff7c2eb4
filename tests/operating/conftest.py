import os
import shutil

import pytest
from django.contrib.auth.models import Permission, User
from django.db import connections
from django.test import Client
from playwright.sync_api import sync_playwright

from tests.harness.waiting import answers, free_port, wait_for


@pytest.fixture
def staff(db):
    """Makes a logged-in client that has just these permissions, or all of them."""
    User.objects.all().delete()

    def log_in(*permissions):
        name = f"user{User.objects.count()}"
        user = User.objects.create_user(
            name, password="pw", is_staff=True, is_superuser=not permissions
        )
        user.user_permissions.set(Permission.objects.filter(codename__in=permissions))
        client = Client()
        client.force_login(user)
        return client

    return log_in


@pytest.fixture
def page(db, staff, monkeypatch):
    """Chromium, logged in to the admin. Fails on a script error, a dialog or an outside request."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("Chromium is not installed (Debian: apt-get install chromium)")
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")  # Playwright runs an event loop here
    staff()
    port, faults = free_port(), []
    address = f"http://127.0.0.1:{port}"
    serve = ["runserver", f"127.0.0.1:{port}", "--noreload", "--insecure"]
    db.spawn("-m", "django", *serve, "--settings", "tests.project.web_settings")
    wait_for(lambda: answers(port))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        page = browser.new_page(base_url=address, viewport={"width": 1400, "height": 900})
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda r: r.url.startswith(address) or faults.append(r.url))
        page.goto("/admin/")
        page.fill("[name=username]", "user0")
        page.fill("[name=password]", "pw")
        page.click("[type=submit]")
        yield page
        browser.close()
        connections.close_all()  # in an event loop Django has others, which a later test would find
    assert not faults


@pytest.fixture
def shot(page):
    """With SCREENSHOTS set to a folder, saves the page in both themes."""

    def save(name):
        for theme in ("dark", "light") if os.environ.get("SCREENSHOTS") else ():
            page.emulate_media(color_scheme=theme)
            page.screenshot(
                path=f"{os.environ['SCREENSHOTS']}/{name}-{page.viewport_size['width']}-{theme}.png",
                full_page=True,
                animations="disabled",
            )

    return save
