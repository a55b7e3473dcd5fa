import os

import pytest

from tests.bed.machines.layout import HALLS
from tests.bed.region import ENDED, JOBS, Region, get, kubectl, wait_until

IN_BED = "SPANLOOM_BED" in os.environ
collect_ignore_glob = [] if IN_BED else ["test_*.py"]


@pytest.fixture(scope="session")
def installed():
    if not IN_BED:
        pytest.fail("These tests need real kubelets. Run `make bed`, as root.", pytrace=False)
    region = Region()
    region.install()
    return region


@pytest.fixture
def region(installed):
    """With every GPU free and usable, whatever the test before left."""
    for job in installed.get("/v1/jobs")["jobs"]:
        if job["state"] not in ENDED:
            installed.user.run("cancel", job["id"])
    wait_until(lambda: installed.free_gpus() == 32)
    return installed


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """The bed ends with the tests, so a failure's report takes what is needed from it."""
    report = yield
    if report.failed and IN_BED:
        for hall in HALLS:
            report.sections.append((hall.name, kubectl(hall, "get", "nodes,pods", "-A", "--output=wide")))
            for namespace in ("spanloom", JOBS):
                events = kubectl(hall, "events", "--types=Warning", namespace=namespace)
                report.sections.append((f"{hall.name}: warnings in {namespace}", events))
                for pod in get(hall, "pods", namespace=namespace)["items"]:
                    name = pod["metadata"]["name"]
                    logs = hall.folder.glob(f"*/log/pods/{namespace}_{name}_*/*/*.log")
                    lines = [line for log in sorted(logs) for line in log.read_text().splitlines()]
                    report.sections.append((f"{hall.name}: {name}", "\n".join(lines[-20:])))
    return report
