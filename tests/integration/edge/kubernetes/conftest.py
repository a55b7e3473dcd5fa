"""One region for all these tests. Cluster `a` has device plugins and `b` has DRA, on two nodes each."""

import contextlib
import signal

import pytest

from tests.support import kube_nodes
from tests.support.kube_region import ENDED, Region, eventually, two_clusters


@pytest.fixture(scope="package")
def shared_region(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    with two_clusters(folder) as clusters, contextlib.ExitStack() as stack:
        region = Region(folder, clusters, stack)
        for site in region.sites:
            for index in range(2):
                site.add_node(f"{site.name}{index}", dra=site is region.b, labels={"shelf": str(index)})
            site.edge = site.launch_edge()
        yield region


@pytest.fixture
def region(shared_region):
    """Every test must leave no pod, claim, process or booking behind, once its jobs are cancelled."""
    region = shared_region
    eventually(lambda: region.fits(gpus=32))
    yield region
    for site in region.sites:
        site.kubelet.pulls.set()
        site.kubelet.dead_nodes.clear()
        for node in (f"{site.name}0", f"{site.name}1"):
            site.change_node(node, unschedulable=None, taints=[kube_nodes.TAINT])
            site.set_ready(node, "True")
        if site.edge.process.poll() is None:
            site.edge.process.send_signal(signal.SIGCONT)
        else:
            site.start_edge()
    for job in region.api.call("GET", "/v1/jobs")["jobs"]:
        if job["state"] not in ENDED:
            region.cancel(job["id"])
    eventually(lambda: all(site.is_clean() for site in region.sites))
    assert not any(edge.says("Traceback") for site in region.sites for edge in site.edges)
