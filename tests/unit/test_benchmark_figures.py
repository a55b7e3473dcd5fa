"""The arithmetic behind the benchmark command's verdicts."""

import json

import pytest

from spanloom.files.region import load_region
from spanloom_schemas.spec.scenario import Scenario
from spanloom_sim.simulate import simulate
from tests.benchmarks.catalogue import MEASURES
from tests.benchmarks.figures import Figure, percentile
from tests.benchmarks.halls import PeerHall, region_file, shared_ring
from tests.benchmarks.overload import share_while_waiting
from tests.support.regions import entry, region
from tests.support.up import REPOSITORY


@pytest.mark.parametrize(
    ("rule", "verdicts"),
    [
        ("under", ["met", "missed", "missed"]),
        ("at most", ["met", "met", "missed"]),
        ("at least", ["missed", "met", "met"]),
    ],
)
def test_a_figure_is_judged_by_its_rule(rule, verdicts):
    assert [Figure("", value, "ms", (rule, 50)).cells()[-1] for value in (49, 50, 51)] == verdicts


def test_percentiles_go_by_nearest_rank():
    assert [percentile(range(200, 0, -1), percent) for percent in (50, 99, 100)] == [100, 198, 200]


def test_only_the_time_in_which_a_job_waits_counts_towards_allocation():
    jobs = (entry("half", 8, runs_s=100), entry("whole", 16, at_s=60, runs_s=500))
    assert share_while_waiting(simulate(Scenario(region(a=[2]), 1000, jobs)).jobs, 16) == 0.5


def test_a_placement_on_closed_nodes_is_no_result():
    hall = PeerHall()
    assert hall.spread(["a0-0", "a1-0", "a8-0"], "empty", 3) == (3, 2)
    with pytest.raises(RuntimeError, match="whole free nodes"):
        hall.spread(hall.closed_nodes["fragmented"][:3], "fragmented", 3)


def test_a_live_measure_gets_the_region_that_a_simulated_one_does(tmp_path):
    where, path = shared_ring(1024), tmp_path / "region.json"
    path.write_text(json.dumps(region_file(where)))
    loaded = load_region(path)
    assert loaded.config.tenants == where.config.tenants
    for name, hardware in where.hardware.items():
        assert loaded.hardware[name].inventory == hardware.inventory
        assert set(loaded.hardware[name].links) == set(hardware.links)


def test_the_manual_names_every_measure():
    manual = (REPOSITORY / "docs/performance.md").read_text()
    assert [name for name in MEASURES if f"\n| `{name}` |" not in manual] == []
