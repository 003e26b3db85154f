import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.dashboard.visitor import Visitor
from tests.web.conftest import serve  # noqa: F401
from tests.web.server import ADMIN_TOKEN

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--test-third-party-cookie-phaseout",
]
PATIENCE = 90_000


@pytest.fixture
def drain(drain):
    """Deliver all that is due. A failure is final, or with `retries` is retried in an hour."""
    return lambda retries=0, **settings: drain(
        max_attempts=retries + 1, retry_initial=3600, retry_max=3600, **settings
    )


@pytest.fixture
def site(serve):  # noqa: F811
    return serve().url


@pytest.fixture
def operator(site):
    return Visitor(site).sign_in(ADMIN_TOKEN)


@pytest.fixture
def acme(admin):
    """A customer of a shop that has three event types."""
    admin.event_types.put("order.paid", "A buyer paid.", {"order": "A-1", "total": 1990})
    admin.event_types.put("order.shipped", "An order left <b>the</b> warehouse.", {"order": "A-1"})
    admin.event_types.put("refund.issued", "Money went back.")
    return admin.for_tenant("acme")


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        missing = pytest.fail if os.environ.get("CI") else pytest.skip
        missing("there is no Chromium on PATH: install it, as with `apt-get install chromium`")
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS)


@pytest.fixture
def page(browser):
    with browser.new_context(ignore_https_errors=True) as context:
        context.set_default_timeout(PATIENCE)
        yield context.new_page()
