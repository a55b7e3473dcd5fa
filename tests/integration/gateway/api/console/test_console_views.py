"""Chromium drives the console of a live region. An error in a page, or a breach of policy, fails a test."""

import re
import time
from datetime import UTC, datetime

import pytest
from playwright.sync_api import Error, expect

from tests.support.console import MARKUP, enter, legend, row
from tests.support.up import TWO_HALLS, eventually

REGION = TWO_HALLS | {
    "tenants": [{"name": "apples", "floor": {"gpus": 8}}, {"name": "zebra"}],
    "spine": [],
    "switches": [{"name": "ocs", "ports": {"a": 2, "b": 2}, "port_gbps": 400, "reconfigure_s": 0}],
}


def colour_at_middle(page):
    return page.locator("canvas").evaluate(
        "it => [...it.getContext('2d').getImageData(it.width / 2 - 14, it.height / 2 - 4, 1, 1).data]"
    )


def test_a_submitted_job_appears_without_a_reload(page, region):
    enter(page, region.token)
    expect(legend(page)).to_have_text("Free 32")
    assert region.token not in page.url
    page.evaluate("window.isSamePage = true")

    region.submit("first", 8, tenant="apples")
    expect(legend(page)).to_have_text("Free 24Running 8")
    page.get_by_role("link", name="Jobs", exact=True).click()
    expect(row(page, "first")).to_contain_text("running")
    region.submit("second", 32, "queued", tenant="zebra")
    expect(row(page, "second")).to_contain_text("queued")
    page.get_by_role("link", name="Queue").click()
    expect(row(page, "second")).to_contain_text("waiting for room")
    assert page.evaluate("window.isSamePage")


def test_the_slider_and_the_clock_show_an_earlier_state(page, region):
    job = region.submit("earlier", 16, tenant="apples")
    then = region.call("GET", "/v1/position")
    time.sleep(1)  # so that the cancel falls in a later second
    region.call("DELETE", f"/v1/jobs/{job}")
    region.wait_for(job, "cancelled")
    enter(page, region.token)
    expect(legend(page)).to_have_text("Free 32")

    page.get_by_role("slider").fill(str(then["sequence"]))
    expect(legend(page)).to_contain_text("Running 16")
    page.get_by_role("link", name="Jobs", exact=True).click()
    expect(row(page, "earlier")).to_contain_text("running")
    page.get_by_role("button", name="Live").click()
    expect(row(page, "earlier")).to_contain_text("cancelled")

    second = f"{datetime.fromtimestamp(then['at_s'], UTC):%Y-%m-%dT%H:%M:%S}".removesuffix(":00")
    page.get_by_label("Time").fill(second)
    expect(row(page, "earlier")).not_to_contain_text("cancelled")
    page.get_by_role("button", name="Play").click()
    expect(page.get_by_role("button", name="Live")).to_have_attribute("aria-pressed", "true")
    expect(row(page, "earlier")).to_contain_text("cancelled")


def test_the_clock_follows_the_slider_to_before_a_job_was_submitted(page, region):
    then = region.call("GET", "/v1/position")
    time.sleep(1)  # so that the job falls in a later second
    job = region.submit("later", 8, tenant="apples")
    enter(page, region.token, f"job?id={job}")
    expect(page.get_by_role("heading", name="later")).to_be_visible()
    page.get_by_role("slider").fill(str(then["sequence"]))
    expect(page.get_by_role("alert")).to_contain_text("at this record")
    second = f"{datetime.fromtimestamp(then['at_s'], UTC):%Y-%m-%dT%H:%M:%S}".removesuffix(":00")
    expect(page.get_by_label("Time")).to_have_value(second)


def test_markup_in_a_jobs_text_stays_text(page, region):
    job = region.submit(MARKUP, 32, tenant="apples")
    enter(page, region.token)
    expect(legend(page)).to_have_text("Running 32")
    page.locator("canvas").press("ArrowRight")
    expect(page.locator(".tip")).to_contain_text(MARKUP)
    for view in ("jobs", f"job?id={job}", f"job?id={MARKUP}", f"jobs?tenant={MARKUP}"):
        page.goto(f"/#/{view}")
        expect(page.locator("main")).to_contain_text(MARKUP)
        expect(page.locator("main img")).to_have_count(0)
    other = page.context.new_page()
    other.goto("/")
    with pytest.raises(Error, match="TrustedHTML"):
        other.evaluate("document.body.innerHTML = '<b>'")


def test_the_keyboard_finds_a_gpu_and_opens_its_job_with_groups_and_story(page, region):
    shape = {"tensor": 4, "pipeline": 2, "data": 2}
    region.submit("shaped", 16, tenant="apples", clusters=["b"], parallelism=shape)
    enter(page, region.token)
    expect(legend(page)).to_contain_text("Running 16")
    page.keyboard.press("/")
    page.keyboard.type("b1\n")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("ArrowRight")
    expect(page.locator(".tip")).to_contain_text("b1 · GPU 5 · H100")
    page.keyboard.press("Enter")

    expect(page.get_by_role("heading", name="shaped")).to_be_visible()
    expect(page.locator(".story")).to_contain_text("Submitted to tenant apples: 16 GPUs")
    expect(page.locator(".story")).to_contain_text("Its workers run")
    for key in ("m", "ArrowDown", "ArrowDown", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator(".tip")).to_contain_text("Rank 5tensor 1 · data 1 · pipeline 0")


def test_the_map_is_painted_by_tenant_and_by_health_in_both_themes(page, region):
    region.submit("all", 32, tenant="zebra")
    enter(page, region.token, "region?colour=tenant")
    expect(legend(page)).to_have_text("zebra 32")
    expect(page.locator("aside")).to_contain_text("2 of 4 ports freea \N{EN DASH} b1 circuit")
    page.get_by_label("Find a node").fill("a0")
    page.keyboard.press("Enter")
    eventually(lambda: colour_at_middle(page) == [0x12, 0xB8, 0x86, 255])
    page.get_by_role("button", name="Health").click()
    eventually(lambda: colour_at_middle(page) == [0xB5, 0xE2, 0xC6, 255])
    page.keyboard.press("t")
    eventually(lambda: colour_at_middle(page) == [0x24, 0x5C, 0x43, 255])

    region.call("PATCH", "/v1/clusters/a/drain", {"drained": True, "nodes": ["a0"]})
    expect(legend(page)).to_have_text("Healthy 24Drained 8")
    region.call("PATCH", "/v1/clusters/a/drain", {"drained": False})


def test_tenants_show_floors_and_borrowing(page, region):
    region.submit("borrower", 24, tenant="apples")
    enter(page, region.token, "tenants")
    none = "\N{EN DASH}"
    expect(row(page, "apples").get_by_role("cell")).to_have_text(
        ["apples", "1", "", "24", "8", "16", none, "75%", "0"]
    )


def test_a_slice_shows_its_idle_gpus_and_its_jobs(page, region):
    own = region.submit("lab", 12, tenant="apples", kind="slice")
    region.submit("inner", 2, tenant="apples", slice="lab")
    enter(page, region.token)
    expect(legend(page)).to_have_text("Free 20Idle in a slice 10Running 2")
    page.goto(f"/#/job?id={own}")
    expect(row(page, "inner")).to_contain_text("running")


def test_a_service_lists_its_replicas(page, region):
    service = region.submit("chat", 2, tenant="zebra", kind="service", replicas=2, checkpoint_grace_s=0)
    enter(page, region.token, f"job?id={service}")
    expect(page.locator("aside")).to_contain_text("2 ready of 2")
    expect(row(page, "running")).to_have_count(2)


def test_an_outage_is_told_and_the_console_catches_up_after_it(page, region):
    enter(page, region.token)
    expect(legend(page)).to_have_text("Free 32")
    page.context.set_offline(True)
    page.get_by_role("button", name="Health").click()
    expect(page.locator(".notice")).to_contain_text("does not answer")
    region.submit("meanwhile", 8, tenant="zebra")
    page.context.set_offline(False)
    page.get_by_role("button", name="Use").click()
    expect(legend(page)).to_have_text("Free 24Running 8")
    expect(page.locator(".notice")).to_be_empty()


def test_a_member_sees_its_own_jobs_until_its_token_is_revoked(page, region):
    region.submit("mine", 8, tenant="apples")
    region.submit("theirs", 16, tenant="zebra")
    issued = region.issue("mia", role="member", tenant="apples")
    enter(page, issued["token"], "region?colour=tenant")
    expect(legend(page)).to_contain_text("Other tenants 16")
    expect(legend(page)).to_contain_text("apples 8")
    page.get_by_role("button", name="One record back").click()
    page.get_by_role("link", name="Jobs", exact=True).click()
    expect(row(page, "mine")).to_contain_text("running")
    assert not re.search("theirs|zebra", page.content())

    region.call("DELETE", f"/v1/tokens/{issued['id']}")
    expect(page.get_by_role("alert")).to_contain_text("revoked")
    assert "mine" not in page.content()


def test_an_auditor_signs_in_with_a_file_after_a_wrong_token(page, region, tmp_path):
    region.submit("audited", 8, tenant="zebra")
    (tmp_path / "token").write_text(region.issue("ada", role="auditor")["token"] + "\n")
    page.goto("/#/jobs")
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not one of this gateway's")
    page.locator("input[type=file]").set_input_files(tmp_path / "token")
    expect(row(page, "audited")).to_contain_text("zebra")
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
