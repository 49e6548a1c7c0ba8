import pytest
from playwright.sync_api import expect

from tests.server.browser import open_browser
from tests.server.site import site_in_thread


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with open_browser() as browser:
        yield browser


@pytest.fixture
def site():
    with site_in_thread(maxConcurrent=2, maxChildrenPerAgent=2000) as site:
        yield site


@pytest.fixture
def page(browser):
    """It fails the test on a script error, a breach of the CSP, or a token outside its header."""
    with browser.new_context(color_scheme="light", ignore_https_errors=True) as context:
        page, faults, requests = context.new_page(), [], []
        page.on("pageerror", faults.append)
        page.on("console", lambda m: "Failed to load" in m.text or faults.append(m.text))
        page.on("request", lambda r: requests.append((r.url, r.headers.get("referer"))))
        yield page
    assert faults == []
    for url, referrer in requests:
        assert url.startswith(("http://127.0.0.1:", "https://127.0.0.1:"))
        assert "token" not in url
        assert not referrer
