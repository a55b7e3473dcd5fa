"""Chromium acts on a live region through the console, and reads its runs, queue, calendar and goodput."""

import json
import re
import time

from playwright.sync_api import expect

from tests.support.console import MARKUP, enter, row
from tests.support.up import TWO_HALLS, eventually

REGION = TWO_HALLS | {"tenants": [{"name": "apples", "floor": {"gpus": 16}}, {"name": "zebra"}]}
SLEEPER = {"command": ["sleep", "600"], "checkpoint_grace_s": 0}


def member(region, tenant="apples"):
    return region.issue("mia", role="member", tenant=tenant)["token"]


def read(region, job):
    return region.call("GET", f"/v1/jobs/{job}")


def ask(page, button):
    page.get_by_role("button", name=f"{button}…", exact=True).click()
    return page.get_by_role("dialog")


def agree(dialog):
    dialog.locator("button.primary").click()
    expect(dialog).to_have_count(0)


def test_a_member_sees_the_plan_and_then_submits(page, region):
    region.submit("borrower", 32, tenant="zebra")
    enter(page, member(region))
    page.get_by_role("link", name="Submit").click()
    expect(page.get_by_label("Tenant").locator("option")).to_have_text(["apples"])
    page.get_by_label("Name").fill(MARKUP)
    page.get_by_label("Other keys").fill("{")
    page.get_by_role("button", name="Plan").click()
    expect(page.locator("form [role=alert]")).to_contain_text("not valid JSON")

    page.get_by_label("Other keys").fill("")
    page.get_by_label("Other keys").press_sequentially('{"tenant": "zebra", "retries": 1}')
    page.get_by_role("button", name="Plan").click()
    dialog = page.get_by_role("dialog")
    expect(dialog.get_by_role("alert")).to_contain_text("You are a member of apples")
    expect(dialog.get_by_role("button", name="Submit")).to_be_disabled()
    dialog.get_by_role("button", name="Go back").click()

    page.get_by_label("Other keys").fill("")
    page.get_by_role("button", name="Plan").click()
    expect(dialog).to_contain_text("1 job outside your tenants would be stopped")
    expect(dialog).to_contain_text(MARKUP)
    expect(dialog).not_to_contain_text("borrower")
    assert not region.call("GET", "/v1/roster?tenant=apples&text=bold")["jobs"]
    agree(dialog)
    expect(page.get_by_role("heading", name=MARKUP)).to_be_visible()
    expect(page.locator("main .badge").first).to_have_text("running")


def test_a_member_suspends_resumes_and_cancels_at_a_price(page, region):
    job = region.submit(MARKUP, 8, tenant="apples", **SLEEPER)
    enter(page, member(region), f"job?id={job}")
    dialog = ask(page, "Suspend")
    expect(dialog).to_contain_text(re.compile(r"1 job would be stopped, and at most [\d.]+ GPU-hours"))
    expect(row(dialog, MARKUP)).to_be_visible()
    dialog.get_by_role("button", name="Go back").click()
    assert read(region, job)["state"] == "running"

    agree(ask(page, "Suspend"))
    region.wait_for(job, "suspended")
    expect(ask(page, "Resume")).to_contain_text("No running job is stopped")
    agree(dialog)
    region.wait_for(job, "running")
    expect(ask(page, "Cancel")).to_contain_text("with no time to save")
    agree(dialog)
    region.wait_for(job, "cancelled")
    expect(page.get_by_role("group", name="Actions").get_by_role("button")).to_have_count(0)


def test_a_priority_names_its_victim_and_a_changed_price_is_asked_about_again(page, region):
    first = region.submit("first", 32, tenant="apples")
    job = region.submit("rising", 32, "queued", tenant="apples", priority=-1)
    enter(page, region.token, f"job?id={job}")
    dialog = ask(page, "Priority")
    dialog.get_by_label("Priority").fill("5")
    expect(row(dialog, "first")).to_be_visible()

    region.submit("second", 32, "queued", tenant="apples")
    region.call("DELETE", f"/v1/jobs/{first}")
    eventually(lambda: region.call("GET", "/v1/roster?text=second&state=running")["jobs"])
    dialog.get_by_role("button", name="Change priority").click()
    expect(dialog.get_by_role("alert")).to_contain_text("The price has changed")
    expect(row(dialog, "second")).to_be_visible()
    assert read(region, job)["priority"] == -1
    agree(dialog)
    region.wait_for(job, "running")


def test_a_service_and_a_slice_are_scaled(page, region):
    service = region.submit("chat", 2, tenant="apples", kind="service", replicas=3, checkpoint_grace_s=0)
    eventually(lambda: read(region, service)["serving"]["ready"] == 3)
    enter(page, member(region), f"job?id={service}")
    dialog = ask(page, "Scale")
    dialog.get_by_label("Replicas").fill("1")
    expect(dialog).to_contain_text("2 jobs would be stopped, and no work would be lost")
    agree(dialog)
    assert read(region, service)["replicas"] == 1

    pool = region.submit("pool", 8, tenant="apples", kind="slice")
    page.goto(f"/#/job?id={pool}")
    expect(page.get_by_role("heading", name="pool")).to_be_visible()
    ask(page, "Scale").get_by_label("GPUs").fill("4")
    agree(dialog)
    eventually(lambda: region.call("GET", f"/v1/slices/{pool}")["held_gpus"] == 4)


def test_an_admin_drains_and_undrains(page, region):
    region.submit("leaves", 8, tenant="zebra", clusters=["b"], **SLEEPER)
    region.submit(MARKUP, 8, tenant="apples", clusters=["b"], preemptible=False)
    enter(page, region.token, f"drain?cluster=b&names={MARKUP.replace(' ', '')}")
    dialog = ask(page, "Drain")
    expect(dialog.get_by_role("alert")).to_contain_text("<img")
    page.keyboard.press("Escape")
    page.get_by_label("Nodes", exact=True).fill(" ")
    expect(ask(page, "Drain").get_by_role("alert")).to_contain_text(re.compile("nodes", re.I))
    page.keyboard.press("Escape")

    page.get_by_label("Scope").select_option("all")
    expect(row(ask(page, "Drain"), "leaves")).to_be_visible()
    expect(dialog).to_contain_text(f"1 job would stay on drained nodes for now: {MARKUP}")
    assert not region.call("GET", "/v1/clusters/b/drain")["nodes"]
    agree(dialog)
    expect(row(page, MARKUP)).to_contain_text("Stays until it ends")
    page.get_by_role("button", name="Undrain b0").click()
    agree(dialog)
    assert region.call("GET", "/v1/clusters/b/drain")["nodes"] == ["b1"]
    page.get_by_role("button", name="Undrain…", exact=True).click()
    agree(dialog)
    expect(page.locator("main")).to_contain_text("No node of b is drained")


def test_nothing_is_offered_in_the_past_or_beyond_a_role_and_the_gateway_refuses_it_anyway(page, region):
    job = region.submit("theirs", 8, tenant="zebra")
    offers = page.get_by_role("group", name="Actions").get_by_role("button")
    links = page.get_by_role("link", name=re.compile("^(Submit|Drain)$"))
    enter(page, region.token, f"job?id={job}")
    expect(offers).to_have_count(3)
    expect(links).to_have_count(2)
    page.get_by_role("button", name="One record back").click()
    expect(page.get_by_role("heading", name="theirs")).to_be_visible()
    expect(offers.or_(links)).to_have_count(0)
    page.goto("/#/submit?at=1")
    expect(page.locator("main")).to_contain_text("Go live to submit")

    auditor, other = region.issue("ada", role="auditor")["token"], member(region)
    for token, view, shown, offered in (
        (auditor, f"job?id={job}", "theirs", []),
        (auditor, f"runs?id={job}", "Your role may not read", []),
        (other, "drain", "Your role may not drain", ["Submit"]),
    ):
        tab = page.context.new_page()
        enter(tab, token, view)
        expect(tab.locator("main")).to_contain_text(shown)
        expect(tab.get_by_role("button", name="…")).to_have_count(0)
        expect(tab.get_by_role("link", name=re.compile("^(Submit|Drain)$"))).to_have_text(offered)
        tab.close()

    def status(token, method, path, body):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return page.request.fetch(f"/v1/{path}", method=method, headers=headers, data=json.dumps(body)).status

    # With no token, this is all that another site's request has: the browser's cookies.
    for token, on_job, on_cluster in ((auditor, 403, 403), (other, 404, 403), (None, 401, 401)):
        assert status(token, "POST", f"jobs/{job}/prices", {"cancel": True}) == on_job
        assert status(token, "PATCH", f"jobs/{job}", {"suspended": True}) == on_job
        assert status(token, "DELETE", f"jobs/{job}", {}) == on_job
        assert status(token, "POST", "clusters/a/drain/prices", {"drained": True}) == on_cluster
        assert status(token, "PATCH", "clusters/a/drain", {"drained": True}) == on_cluster
    assert (page.context.cookies(), read(region, job)["state"]) == ([], "running")


def test_the_front_page_leads_from_a_loss_to_its_run_and_that_runs_output(page, region):
    command = ["sh", "-c", f'echo "{MARKUP} $SPANLOOM_ATTEMPT."; sleep 600']
    job = region.submit(f"lossy {MARKUP}", 8, tenant="zebra", command=command, checkpoint_grace_s=0)
    region.submit("other", 8, tenant="apples")
    enter(page, region.token, f"runs?id={job}")
    expect(page.get_by_role("log")).to_contain_text(f"{MARKUP} 1.")
    then = region.call("GET", "/v1/position")["sequence"]
    for suspended, state in ((True, "suspended"), (False, "running")):
        region.call("PATCH", f"/v1/jobs/{job}", {"suspended": suspended})
        region.wait_for(job, state)

    page.goto("/#/")
    expect(row(page, "apples").last).to_be_visible()
    row(page, f"lossy {MARKUP}").get_by_role("link", name="Suspension").click()
    expect(page.get_by_role("log")).to_contain_text(f"{MARKUP} 2.")
    row(page, "suspended").get_by_role("link", name="Output of attempt 1").click()
    page.reload()
    expect(page.get_by_role("log")).to_contain_text(f"{MARKUP} 1.")
    page.goto(f"/#/runs?id={job}&at={then}")
    expect(page.locator("main tbody tr")).to_have_text([re.compile("running")])
    page.goto(f"/#/goodput?at={then}")
    expect(page.get_by_role("heading", name="Largest losses")).to_be_visible()
    expect(row(page, "lossy")).to_have_count(0)

    tab = page.context.new_page()
    enter(tab, member(region), "goodput?period=day")
    expect(row(tab, "apples").last).to_be_visible()
    assert not re.search("zebra|lossy", tab.content())


def test_the_queue_is_in_turn_with_estimates_marked(page, region):
    region.submit("holder", 32, tenant="apples", priority=9, time_limit_s=7200)
    region.submit("older", 32, "queued", tenant="apples")
    paused = region.submit("paused", 32, "queued", tenant="apples")
    region.submit(MARKUP, 32, "queued", tenant="apples", priority=1)
    region.call("PATCH", f"/v1/jobs/{paused}", {"suspended": True})
    then = region.call("GET", "/v1/position")["sequence"]
    enter(page, region.token, "queue")
    expect(page.locator("main .name")).to_have_text([MARKUP, "older", "paused"])
    expect(page.get_by_role("columnheader", name="Estimated start")).to_be_visible()
    expect(row(page, MARKUP)).to_contain_text(re.compile(r"In about 1\d\d min"))
    page.get_by_role("searchbox").fill("older")
    page.reload()
    expect(page.locator("main tbody tr")).to_have_text([re.compile("^2older")])

    region.call("DELETE", f"/v1/jobs/{paused}")
    page.goto(f"/#/queue?at={then}")
    expect(page.locator("main .name")).to_have_text([MARKUP, "older", "paused"])
    expect(page.get_by_role("columnheader", name="Estimated start")).to_have_count(0)


def test_the_calendar_hides_another_tenants_booking_from_a_member(page, region):
    then = region.call("GET", "/v1/position")["sequence"]
    hours = {"from_s": time.time() + 86400, "to_s": time.time() + 2 * 86400}
    region.call("POST", "/v1/calendar", {"name": "launch", "booking": {"tenant": "zebra", "gpus": 8}} | hours)
    enter(page, region.token, "calendar")
    expect(row(page, "launch")).to_contain_text("Booking for zebra")
    page.goto(f"/#/calendar?at={then}")
    expect(page.locator("main")).to_contain_text("Nothing is booked")
    tab = page.context.new_page()
    enter(tab, member(region), "calendar")
    expect(row(tab, "Another tenant's")).to_contain_text("1 node")
    assert not re.search("zebra|launch", tab.content())
    region.call("DELETE", "/v1/calendar/launch")
