"""The console is true of its address and of the region: links, Back, pages, sizes, wording and health."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.console import MARKUP, enter, legend, row
from tests.support.up import TWO_HALLS, eventually

RACKED = {
    "name": "b",
    "levels": ["rack"],
    "network": {"oversubscription": {"rack": 4}},
    "nodes": [{"names": f"b{rack}", "profile": "node", "at": {"rack": f"r{rack}"}} for rack in (0, 1)],
}
REGION = TWO_HALLS | {
    "clusters": [TWO_HALLS["clusters"][0], RACKED],
    "tenants": [{"name": "apples", "floor": {"gpus": 16}}, {"name": "zebra", "weight": 0.25}],
    "policy": {"stalled_after_s": 1},
}


def chosen_gpu(page):
    return page.get_by_role("region", name="Chosen GPU")


def picture(page):
    return page.locator("canvas").evaluate("it => it.toDataURL()")


def sequence_of(region):
    return region.call("GET", "/v1/position")["sequence"]


def test_a_chosen_gpu_with_its_zoom_and_time_opens_in_another_tab_and_back_undoes_each(page, region):
    job = region.submit("earlier", 32, tenant="zebra")
    then = sequence_of(region)
    region.call("DELETE", f"/v1/jobs/{job}")
    enter(page, region.token)
    expect(legend(page)).to_have_text("Free 32")
    page.get_by_label("Find a node").fill("b1")
    page.keyboard.press("Enter")
    for key in ("ArrowRight", "+"):
        page.keyboard.press(key)
    expect(page).to_have_url(re.compile(r"gpu=1&zoom=[\d.]+_"))
    page.get_by_role("slider").fill(str(then))
    expect(chosen_gpu(page)).to_contain_text("earlier")

    other = page.context.new_page()
    enter(other, region.token, page.url.partition("#/")[2])
    expect(chosen_gpu(other)).to_contain_text(re.compile("b1 · GPU 1 .*earlier"))
    eventually(lambda: picture(other) == picture(page))
    other.get_by_role("button", name="Fit").click()
    eventually(lambda: picture(other) != picture(page))

    page.go_back()
    expect(chosen_gpu(page)).to_contain_text("Free")
    while "node=" in page.url:
        page.go_back()
    expect(chosen_gpu(page)).to_have_count(0)
    expect(page.get_by_label("Find a node")).to_have_value("")


def test_a_click_chooses_a_gpu_a_drag_moves_the_map_and_a_double_click_opens_the_job(page, region):
    region.submit("everywhere", 32, tenant="zebra")
    enter(page, region.token, "region?cluster=a&node=a1&zoom=node")
    expect(legend(page)).to_have_text("Running 32")
    box = page.locator("canvas").bounding_box()
    x, y = box["x"] + box["width"] / 2 + 10, box["y"] + box["height"] / 2 + 10
    page.mouse.click(x, y)
    expect(chosen_gpu(page)).to_contain_text("a1 · GPU 6")
    before = page.url
    page.mouse.down()
    page.mouse.move(x + 100, y, steps=4)
    page.mouse.up()
    expect(page).not_to_have_url(before)
    page.mouse.dblclick(x + 100, y)
    expect(page.get_by_role("heading", name="everywhere")).to_be_visible()
    page.go_back()
    expect(chosen_gpu(page)).to_contain_text("a1 · GPU 6")


def test_back_undoes_a_filter_and_a_whole_search_and_the_box_follows(page, region):
    region.submit("alpha", 8, tenant="zebra")
    region.submit("omega", 32, "queued", tenant="zebra", clusters=["a", "b"], within="region")
    for view in ("jobs", "queue"):
        enter(page, region.token, view)
        expect(row(page, "omega")).to_be_visible()
        box = page.get_by_label("Find a job")
        box.evaluate("it => ['a', 'al', 'alp'].forEach(text => { it.value = text; it.oninput(); })")
        expect(row(page, "omega")).to_have_count(0)
        page.go_back()
        expect(box).to_have_value("")
        expect(row(page, "omega")).to_be_visible()
        page.go_forward()
        expect(box).to_have_value("alp")
    page.goto("/#/jobs")
    page.get_by_role("button", name="Placed").click()
    expect(row(page, "omega")).to_have_count(0)
    page.go_back()
    expect(row(page, "omega")).to_be_visible()


def test_every_member_of_a_large_slice_is_reached_by_pages_and_links_to_it(page, region):
    own = region.submit("lab", 8, tenant="apples", kind="slice")
    names = {f"member-{at}" for at in range(53)}
    for name in sorted(names):
        region.submit(name, 8, None, tenant="apples", slice="lab")
    for view, sizes in ((f"job?id={own}", [25, 25, 3]), ("jobs?text=member-", [50, 3])):
        enter(page, region.token, view)
        links, pages = page.get_by_role("cell").get_by_role("link", name="member-"), []
        pager = page.locator(".pager").filter(has_text=re.compile(r"\d+ jobs,"))
        expect(pager).to_contain_text("more follow")
        for size in sizes:
            if pages:
                pager.get_by_role("link", name="Next").click()
                expect(links.first).not_to_have_text(pages[-1][0])
            expect(links).to_have_count(size)
            pages.append(links.all_inner_texts())
        assert {name for each in pages for name in each} == names
        expect(pager).to_contain_text("3 jobs, the last page")
        for earlier in reversed(pages[:-1]):
            pager.get_by_role("link", name="Previous").click()
            expect(links).to_have_text(earlier)
    links.first.click()
    page.locator("aside").get_by_role("link", name="lab").click()
    expect(page.get_by_role("heading", name="lab")).to_be_visible()


@pytest.mark.parametrize(
    "group", [{"array": 53}, {"kind": "service", "replicas": 53}], ids=["array", "service"]
)
def test_every_member_of_a_large_array_or_service_is_reached_by_pages(page, region, group):
    job = region.submit("many", 8, None, tenant="apples", **group)
    eventually(lambda: len(region.roster("text=many-&limit=1000")) >= 53)
    enter(page, region.token, f"job?id={job}")
    links, names = page.get_by_role("cell").get_by_role("link", name="many-"), []
    for size in (25, 25, 3):
        if names:
            page.locator(".pager").filter(has_text="25 jobs").get_by_role("link", name="Next").click()
            expect(links.first).not_to_have_text(names[-25])
        expect(links).to_have_count(size)
        names += links.all_inner_texts()
    assert len(set(names)) == 53


def test_the_present_is_not_on_show_while_the_past_loads(page, region):
    then = sequence_of(region)
    region.submit("today", 8, tenant="zebra")
    enter(page, region.token, "jobs?stage=placed")
    expect(row(page, "today")).to_be_visible()
    held = []
    page.route(re.compile(rf"/v1/position\?at={then}$"), lambda route: held.append(route))
    page.get_by_role("slider").fill(str(then))
    expect(page.get_by_text(f"Loading record {then:,}")).to_be_visible()
    expect(page.get_by_text("today")).to_be_hidden()
    expect(page.get_by_label("Time")).to_have_value("")
    eventually(lambda: page.evaluate("0") or held)[0].continue_()
    expect(page.get_by_text("No job matches")).to_be_visible()


def test_gpus_that_are_booked_say_so_and_a_victim_links_to_its_evictor(page, region):
    stubborn = {"command": ["sh", "-c", "trap '' TERM USR1; sleep 600"], "checkpoint_grace_s": 600}
    victim = region.submit(
        "victim", 8, tenant="zebra", clusters=["a"], checkpoint_on_request=True, **stubborn
    )
    submitted = region.call(
        "POST", "/v1/jobs", {"name": MARKUP, "gpus": 16, "tenant": "apples", "clusters": ["a"]}
    )
    assert submitted["reason"]["code"] != "floor_blocked"
    region.wait_for(victim, "checkpointing")
    enter(page, region.token)
    expect(legend(page)).to_contain_text("Booked for a job 8")
    for node in ("a0", "a1"):
        page.goto(f"/#/region?cluster=a&node={node}")
        expect(chosen_gpu(page)).to_contain_text(re.compile(f"{node} .*Booked for {re.escape(MARKUP)}"))
        expect(chosen_gpu(page)).not_to_contain_text("Free")
    page.goto(f"/#/job?id={victim}")
    page.get_by_role("definition").get_by_role("link", name=MARKUP).click()
    expect(page.get_by_role("heading", name=MARKUP)).to_be_visible()
    region.call("DELETE", f"/v1/jobs/{victim}")


def test_an_elastic_job_shows_the_size_that_it_has(page, region):
    region.submit("rigid", 8, tenant="zebra", clusters=["a"])
    job = region.submit("stretchy", 16, tenant="zebra", clusters=["a"], min_gpus=8)
    enter(page, region.token, "jobs")
    expect(row(page, "stretchy")).to_contain_text("8 of 16")
    page.goto(f"/#/job?id={job}")
    expect(page.locator("aside")).to_contain_text("Has8 GPUsAsks for16 GPUs")


def test_numbers_keep_their_digits_and_nouns_agree_with_them(page, region):
    job = region.submit("single", 1, tenant="zebra")
    enter(page, region.token, f"job?id={job}")
    expect(page.locator(".story")).to_contain_text("zebra: 1 GPU, class")
    assert not re.search(r"\b1 (H100 )?(GPU|worker|node)s", page.locator("main").inner_text())
    page.goto("/#/tenants")
    expect(row(page, "zebra").get_by_role("cell").nth(1)).to_have_text("0.25")
    page.goto("/#/region")
    expect(page.locator(".figures")).to_contain_text("1job running0jobs waiting")
    worded = page.evaluate(
        """async () => {
          const { count, percent } = await import("./console/format.js");
          const counts = [0.004, 0.125, 1, 1.001, 12.84, 1024.4].map((amount) => count(amount, "GPU"));
          return [...counts, ...[0, 1, 500, 999, 1000].map((part) => percent(part, 1000))].join("; ");
        }"""
    )
    assert worded == "0.004 GPUs; 0.125 GPUs; 1 GPU; 1 GPU; 12.8 GPUs; 1,024 GPUs; 0%; <1%; 50%; >99%; 100%"


def test_a_fault_tells_its_time_cause_and_moved_job_now_and_in_the_past(page, region):
    job = region.submit(MARKUP, 8, tenant="zebra", clusters=["a"])
    node = region.call("GET", f"/v1/jobs/{job}")["runs"][0]["workers"][0]["node"]
    enter(page, region.token, "health")
    expect(page.get_by_text("Nothing is known to be unwell")).to_be_visible()
    region.call("POST", "/v1/faults", {"node": node, "gpu": 3})
    expect(page.get_by_label("Alarms")).to_have_text("1 unwell device")
    eventually(lambda: len(region.call("GET", f"/v1/jobs/{job}")["runs"]) == 2)
    expect(row(page, "GPU 3")).to_contain_text(MARKUP)
    then = sequence_of(region)
    region.call("POST", "/v1/repairs", {"node": node, "gpu": 3})
    expect(page.get_by_label("Alarms")).to_be_hidden()

    page.goto(f"/#/health?at={then}")
    row(page, "GPU 3").get_by_role("link", name=node).click()
    expect(chosen_gpu(page)).to_contain_text(
        re.compile(r"GPU 3 .*Faulty for \d+ sSince \w+ \d+, .*[Ii]njected")
    )
    chosen_gpu(page).get_by_role("link", name=MARKUP).click()
    expect(page.get_by_role("heading", name=MARKUP)).to_be_visible()


def test_a_shrunken_link_and_a_stalled_job_raise_alarms_but_a_member_hears_only_of_its_jobs(page, region):
    region.submit(MARKUP, 1, tenant="zebra", command=["sleep", "600"])
    region.call("POST", "/v1/faults", {"spine": ["a", "b"], "gbps": 200})
    enter(page, region.token, "tenants")
    page.get_by_role("link", name="1 shrunken link · 1 stalled job").click()
    expect(page.get_by_role("region", name="Spine links")).to_contain_text("200 of 800 Gb/s")
    expect(page.get_by_role("region", name="Stalled jobs").get_by_role("link")).to_have_text(MARKUP)

    other = page.context.new_page()
    enter(other, region.issue("mia", role="member", tenant="apples")["token"], "health")
    expect(other.get_by_role("region", name="Spine links")).to_be_visible()
    expect(other.get_by_label("Alarms")).to_have_text("1 shrunken link")
    assert "zebra" not in other.content()
    page.goto("/#/links")
    expect(row(page, "a \N{EN DASH} b")).to_contain_text("Shrunk to 200 Gb/s, with 0 reserved")
    region.call("POST", "/v1/repairs", {"spine": ["a", "b"]})
    expect(other.get_by_label("Alarms")).to_be_hidden()


def test_repeat_offenders_are_listed_with_their_failures(page, region):
    failures = [{"at_s": 0, "cause": "crash", "job": "j", "name": MARKUP}, {"at_s": 0, "cause": "fault"}]
    offender = {"cluster": "a", "node": "a0", "standing": "suspect", "review_s": 60, "failures": failures}
    health = region.call("GET", "/v1/health") | {"offenders": [offender]}
    page.route(re.compile("/v1/health"), lambda route: route.fulfill(json=health))
    alarms = region.call("GET", "/v1/alarms") | {"offenders": 1, "silent_clusters": ["b"]}
    page.route(re.compile("/v1/alarms"), lambda route: route.fulfill(json=alarms))
    enter(page, region.token, "health")
    expect(page.get_by_label("Alarms")).to_have_text("1 silent cluster · 1 repeat offender")
    expect(row(page, "suspect")).to_contain_text("A fault in another tenant's job")
    expect(row(page, "suspect")).to_contain_text(f"A crash in {MARKUP}")


def test_the_links_show_the_load_that_the_gateway_models(page, region):
    region.submit("wide", 32, tenant="zebra")
    view = region.call("GET", "/v1/region")
    (link,), (uplink, _) = view["spine"], view["clusters"][1]["network"]["loaded"]
    loads = max(link["load_gbps"]) / link["gbps"], uplink["load"]
    enter(page, region.token, "links")
    for text, load in zip(("a \N{EN DASH} b", "rack r0"), loads, strict=True):
        assert load > 0.01
        expect(row(page, text).locator(".meter")).to_have_text(f"{int(100 * load + 0.5)}%")


def test_no_page_is_wider_than_a_phone(page, region):
    own = region.submit("long" * 15, 8, tenant="apples", kind="slice")
    job = region.submit("inner" * 12, 8, tenant="apples", slice=own)
    region.submit("waiting" * 8, 32, "queued", tenant="zebra")
    region.call("POST", "/v1/faults", {"node": "b1", "gpu": 0})
    page.set_viewport_size({"width": 360, "height": 700})
    enter(page, region.token)
    tabs = [name.lower() for name in page.get_by_role("navigation").get_by_role("link").all_inner_texts()]
    for view in (*tabs, f"job?id={own}", f"job?id={job}", f"runs?id={job}", "submit", "drain"):
        page.goto(f"/#/{view}")
        expect(page.locator("main")).to_have_attribute("aria-busy", "false")
        overflows = "all => all.map(it => it.scrollWidth - it.clientWidth)"
        assert max(page.locator("html, main, .card, .brand").evaluate_all(overflows)) <= 1, view
    region.call("POST", "/v1/repairs", {"node": "b1", "gpu": 0})
