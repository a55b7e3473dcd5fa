"""The console on a large region: `python -m tests.benchmarks.console [--gpus N] [--jobs N] [--picture PNG]`.

Chromium runs headless, so it draws on the CPU. A frame's time is the map's drawing, with the canvas flushed.
The gateway's times are the CPU time of each answer, on a replay of the region's log.
"""

import argparse
import gc
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import msgspec

from spanloom_gateway.api.console import pages
from spanloom_gateway.core import effort
from spanloom_gateway.core.queries.console import cluster_map
from spanloom_gateway.core.queries.explain import job_detail
from spanloom_gateway.core.queries.jobs import count_jobs
from spanloom_gateway.core.queries.region import region_view
from spanloom_gateway.fold.replay import Replay, read_whole_log
from tests.support.browser import chromium
from tests.support.live_region import live_region
from tests.support.up import eventually

HALLS, BLOCKS, NODES_PER_RACK, TENANTS = 5, 5, 20, 8

_TIME_FRAMES = """
window.frameMs = [];
const request = requestAnimationFrame;
window.nextFrame = () => new Promise(request);
window.requestAnimationFrame = (callback) => request(() => {
  const began = performance.now();
  callback();
  document.querySelector("canvas")?.getContext("2d").getImageData(0, 0, 1, 1);
  frameMs.push(performance.now() - began);
});
"""
_ZOOM_IN_AND_OUT = """async () => {
  const canvas = document.querySelector("canvas");
  frameMs.length = 0;
  for (let frame = 0; frame < 240; frame++) {
    const deltaY = frame < 120 ? -12 : 12;
    canvas.dispatchEvent(new WheelEvent("wheel", { deltaY, clientX: 400, clientY: 260, cancelable: true }));
    await nextFrame();
  }
  return frameMs;
}"""
_SHOW = """async (view) => {
  frameMs.length = 0;
  location.hash = view;
  while (!frameMs.length) await nextFrame();
}"""


def region_of(gpus):
    racks = -(-gpus // (8 * HALLS * BLOCKS * NODES_PER_RACK))
    halls = [f"hall-{number}" for number in range(HALLS)]
    nodes = [
        {"names": f"b{block}r{rack}n[1-{NODES_PER_RACK}]", "at": {"block": f"b{block}", "rack": f"r{rack}"}}
        for block in range(BLOCKS)
        for rack in range(racks)
    ]
    return {
        "region": "large",
        "clusters": [
            {"name": hall, "levels": ["block", "rack"], "profile": "hgx-h100", "nodes": nodes}
            for hall in halls
        ],
        "spine": [{"between": [halls[at - 1], hall], "gbps": 6400} for at, hall in enumerate(halls)],
        "tenants": [{"name": f"team-{number}"} for number in range(TENANTS)],
    }


def fill(region, gpus, jobs):
    """One job that spans halls, one of 8,192 GPUs, and many of 1 to 256."""
    chance = random.Random(1)
    region.submit("giant", gpus // 4 // 8 * 8, tenant="team-0")
    region.submit("large", 8192, None, tenant="team-1", parallelism={"tensor": 8, "pipeline": 8})
    with ThreadPoolExecutor(8) as pool:
        for at in range(jobs):
            pool.submit(
                region.submit, f"job-{at}", 2 ** chance.randrange(9), None, tenant=f"team-{at % TENANTS}"
            )
    eventually(lambda: "starting" not in region.call("GET", "/v1/region")["jobs"])


def show(name, samples_ms):
    p99 = statistics.quantiles(samples_ms, n=100, method="inclusive")[-1]
    print(f"{name:34} p50 {statistics.median(samples_ms):7.1f} ms   p99 {p99:7.1f} ms")


def time_browser(region, picture):
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1600, "height": 900})
        page.add_init_script(_TIME_FRAMES)
        page.goto(f"{region.url}/#token={region.token}")
        page.get_by_role("link", name="Region", exact=True).click()
        page.wait_for_selector(".legend .swatch", timeout=0)
        devtools = page.context.new_cdp_session(page)
        devtools.send("Performance.enable")

        def thread_cpu_s():
            metrics = devtools.send("Performance.getMetrics")["metrics"]
            return next(metric["value"] for metric in metrics if metric["name"] == "ThreadTime")

        before_s, frames_ms = thread_cpu_s(), page.evaluate(_ZOOM_IN_AND_OUT)
        print(f"CPU time for each frame: {(thread_cpu_s() - before_s) * 1000 / len(frames_ms):.1f} ms")
        show("frame, zooming to one GPU and back", frames_ms)

        def time_update_ms(view):
            began_s = time.perf_counter()
            page.evaluate(_SHOW, view)
            return (time.perf_counter() - began_s) * 1000

        colours = ["health", "use", "tenant"] * 4
        show("update, live", [time_update_ms(f"#/region?colour={colour}") for colour in colours])
        if picture:
            page.screenshot(path=picture)
        end, chance = region.call("GET", "/v1/position")["sequence"], random.Random(2)
        print(f"first replay, of {end:,} records: {time_update_ms(f'#/region?at={end - 1}'):,.0f} ms")
        show(
            "update, to a random record",
            [time_update_ms(f"#/region?at={chance.randrange(end)}") for _ in range(10)],
        )


def time_gateway(region):
    replay = Replay(read_whole_log(region.user.run("audit", "export").stdout.encode().splitlines()), None)
    for _ in replay.applied():
        pass
    state = replay.state
    gc.freeze()
    print(f"{state.federation.gpus_by_model().total():,} GPUs; jobs: {count_jobs(state)}")
    answered_here = (
        job for job in state.jobs.values() if job.spec.gpus <= effort.MAX_INLINE_STEPS * effort.GPUS_PER_STEP
    )
    largest = max(answered_here, key=lambda job: job.spec.gpus)
    answers = {
        "region": region_view,
        "one cluster's map": partial(cluster_map, name="hall-0"),
        "a page of holdings": partial(pages.holdings_page, pages.HoldingsQuery()),
        "a page of the roster": partial(pages.summary_page, pages.SummaryQuery(limit=1000, order="newest")),
        f"detail of {largest.spec.gpus:,} GPUs": partial(job_detail, job_id=largest.id),
    }
    for name, view in answers.items():
        samples_ms = []
        for _ in range(20):
            began_s = time.process_time()
            msgspec.json.encode(view(state))
            samples_ms.append((time.process_time() - began_s) * 1000)
        show(f"gateway: {name}", samples_ms)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=100_000)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--picture", type=Path)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, live_region(Path(home), region_of(given.gpus)) as region:
        fill(region, given.gpus, given.jobs)
        time_browser(region, given.picture)
        time_gateway(region)


if __name__ == "__main__":
    main()
