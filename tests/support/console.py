"""A browser's page on the console of a live region."""

import re
from contextlib import contextmanager

from playwright.sync_api import expect

from tests.support.up import PATIENCE_S

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"

expect.set_options(timeout=PATIENCE_S * 1000)


@contextmanager
def watched_page(browser, region):
    """An error in the page, a breach of policy or a request to elsewhere fails the test."""
    faults = []
    with browser.new_context(base_url=region.url, locale="en-US", timezone_id="UTC") as context:
        context.set_default_timeout(PATIENCE_S * 1000)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on(
            "console", lambda line: re.search("Security Policy|Trusted", line.text) and faults.append(line)
        )
        page.on("request", lambda request: request.url.startswith(region.url) or faults.append(request))
        yield page
    assert not faults


def enter(page, token, view="region"):
    page.goto("about:blank")  # a console that is open would reload itself for the token
    page.goto(f"/#token={token}")
    expect(page.get_by_role("navigation")).to_be_visible()
    page.goto(f"/#/{view}")


def row(page, text):
    return page.get_by_role("row").filter(has_text=text)


def legend(page):
    return page.get_by_role("group", name="Legend")
