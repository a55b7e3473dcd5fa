"""Each file's `REGION` runs live beside one Chromium, and is idle at the start of each test."""

import pytest

from tests.support.browser import chromium
from tests.support.console import watched_page
from tests.support.live_region import live_region
from tests.support.up import eventually

ENDED = {"cancelled", "failed", "succeeded"}


@pytest.fixture(scope="module")
def running_region(request, tmp_path_factory):
    with live_region(tmp_path_factory.mktemp("home"), request.module.REGION) as region:
        yield region


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def region(running_region):
    yield running_region
    for job in running_region.roster():
        if job["state"] not in ENDED and not job["parents"]:
            running_region.call("DELETE", f"/v1/jobs/{job['id']}")
    eventually(lambda: running_region.call("GET", "/v1/region")["jobs"].keys() <= ENDED)
    eventually(lambda: not running_region.call("GET", "/v1/holdings")["holdings"])


@pytest.fixture
def page(browser, region):
    with watched_page(browser, region) as page:
        yield page
