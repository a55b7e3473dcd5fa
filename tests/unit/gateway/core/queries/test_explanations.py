"""What `plan`, `why`, `status` and a refusal tell a user about the fabric."""

import random
from pathlib import Path

import msgspec
import pytest

from spanloom.files.region import load_region
from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.placement.search import Choice
from spanloom_gateway.core.queries.explain import plan, why
from spanloom_gateway.core.queries.jobs import encoded_workers_of, workers_of
from spanloom_gateway.core.queries.region import region_view
from spanloom_schemas.log.gang import Devices, PlacedPart, Placement
from spanloom_schemas.log.observations import CheckpointSaved, HealthChanged, InventoryReported
from spanloom_schemas.parsing.documents import load_document
from spanloom_schemas.spec.job import JobSpec
from tests.support.fabrics import HEAVY_GRADIENTS, occupy, search, with_network
from tests.support.random_regions import random_hall
from tests.support.regions import RecordedWorld, hall, job, rack, region, without_node
from tests.support.scripted import ScriptedCore


def test_a_plan_gives_spreads_an_estimate_and_the_bottleneck():
    world = RecordedWorld(region(a=with_network(hall("a", 2, 2), oversubscription={"rack": 4})))
    told = plan(world.state, job("j", 32, parallelism={"tensor": 8}, model=HEAVY_GRADIENTS | {"zero": 3}), 0)
    assert told.analysis.spread["data"] == {"cluster": 1, "block": 1, "rack": 2, "node": 4}
    tensor, data = told.analysis.estimate.traffic
    assert (tensor.bottleneck, data.bottleneck_gbps) == ("NVLink", 200)
    assert told.analysis.estimate.communication_s == tensor.seconds + data.seconds
    assert "Each data group lies on at most 4 nodes in 2 racks in 1 block." in told.explanation
    assert told.explanation[-1] == "The bottleneck is the uplinks of rack b0/r0 in a, at 200 Gb/s."
    assert any("estimate, not a measurement" in line for line in told.explanation)


def test_a_finished_job_is_explained_even_when_its_node_has_gone():
    where = region(a=[2])
    world = RecordedWorld(where)
    world.place("j", 16, model=HEAVY_GRADIENTS, runs_s=1)
    world.run_until(5)
    assert why(world.state, "j").analysis.estimate is not None
    world.record(InventoryReported("a", without_node(where.hardware["a"].inventory, "a0-0"), 0, 1))
    assert why(world.state, "j").analysis.estimate is None


def test_a_waiting_job_is_told_what_ruled_out_how_many_nodes_and_what_would_fit():
    world = RecordedWorld(region(a=[4, 4, rack(2, "amd")], b=[1]))
    world.record(HealthChanged("a", "a0-0", "down"))
    occupy(world, "a0-1", "a1-0", gpus=[0])
    world.submit("j", 32, within="rack", clusters=["a"], accelerator={"vendor": "nvidia"})
    told = why(world.state, "j")
    assert told.analysis.ruled_out == {
        "cluster": 1,
        "accelerator": 2,
        "unavailable": 1,
        "gpus": 2,
        "nothing": 5,
    }
    assert told.analysis.nearest == ["within: block", "gpus: 24"]
    assert told.explanation[0].startswith("Of 11 nodes, 1 is outside the clusters that it may use, 2 do not")


@pytest.mark.parametrize(
    ("gpus", "keys", "advice"),
    [
        (
            12,
            {"parallelism": {"tensor": 4, "context": 2}},
            "try 8 or 16 GPUs, or tensor 3 or 6, or context 1 or 3",
        ),
        (
            16,
            {"parallelism": {"expert": 4, "data": 2}},
            "expert 4 x data 2 = 8, not 16 GPUs; try data 4, or 8",
        ),
        (16, {"parallelism": {"tensor": 2, "order": ["data"]}}, r"order: .* try \[data, tensor\]"),
        (16, {"parallelism": {"order": ["data", "data"]}}, r"once; try \[data\]"),
        (16, {"within": "rak"}, "the nearest is 'rack'"),
        (16, {"groups_within": {"expert": "blok"}}, "the nearest is 'block'"),
        (24, {"within": "rack"}, "try `within: block` or `gpus: 16`"),
        (32, {"groups_within": {"data": "node"}}, "try `groups_within.data: block` or `gpus: 8`"),
        (16, {"parallelism": {"tensor": 16}}, "try `parallelism.tensor: 8 with data 2`"),
        (8, {"accelerator": {"models": ["h100"]}}, r"try `accelerator.models: \[H100\]`"),
        (8, {"accelerator": {"min_hbm_gib": 96}}, "try `accelerator.min_hbm_gib: 80`"),
        (8, {"per_worker": {"cpus": 100}}, "try `per_worker.cpus: 64`"),
        (32, {"gpus_per_worker": 16}, "try `gpus_per_worker: 8`"),
        (48, {"spine_gbps": 500}, "try `spine_gbps: 400` or `gpus: 32`"),
        (2**22, {"model": {"parameters": 10**18, "step_s": 1e-300}}, "try `gpus: 32`"),
        (8, {"model": {"parameters": 1, "expert_parameters": 2}}, "model.expert_parameters: "),
        (0, {"local_nics": True}, "local_nics: "),
    ],
)
def test_what_could_never_run_is_refused_with_the_nearest_values_that_work(gpus, keys, advice):
    with pytest.raises(RefusedError, match=advice):
        RecordedWorld(region({"ab": 400}, a=[2, 2], b=[2])).submit("j", gpus, **keys)


def test_status_counts_whole_islands_of_every_kind():
    world = RecordedWorld(region(a=[3, rack(1, "pairs"), *(rack(2, "tray", nvlink=name) for name in "xy")]))
    occupy(world, "a0-0", "a1-0", "a2-0", gpus=[0])
    world.record(HealthChanged("a", "a0-1", "faulty", 3))
    trays, boards = region_view(world.state).clusters[0].pools
    assert (boards.whole_islands, boards.islands, trays.whole_islands, trays.islands) == (4, 7, 1, 2)
    assert trays.largest_job == {"island": 8, "node": 4, "rack": 8, "block": 12, "cluster": 12}


@pytest.mark.parametrize("seed", range(25))
def test_the_largest_job_of_each_level_could_start(seed):
    rng = random.Random(seed)
    world = RecordedWorld(region(a=random_hall(rng, "a")))
    for node in world.state.clusters["a"].nodes.values():
        occupy(world, node.name, gpus=[gpu for gpu in range(node.type.gpus) if rng.random() < 0.1])
    for pool in region_view(world.state).clusters[0].pools:
        for level, gpus in pool.largest_job.items():
            spec = job("j", gpus, within=level, accelerator={"models": [pool.model or "none"]})
            assert not gpus or isinstance(search(world, spec), Choice), (level, gpus)


def test_the_llama_example_takes_six_pods_and_the_time_that_the_docs_give():
    examples = Path(__file__).parents[5] / "docs" / "examples"
    world = RecordedWorld(load_region(examples / "llama3-region.yaml"))
    told = plan(world.state, load_document(examples / "llama3-405b.yaml", JobSpec), 0)
    assert told.explanation[0] == "hall: 2,048 workers of 8 x H100, on 2,048 nodes in 6 pods."
    assert round(told.analysis.estimate.communication_s, 2) == 1.59


@pytest.mark.parametrize("names", [["n"], ["n0", "n1"], ['a",', '","', "b\n", "\\", "é"]])
def test_workers_that_are_encoded_once_give_the_same_json(names):
    part = PlacedPart('a"\n', list(range(len(names))), names, [0] * len(names))
    placement = Placement("H100", [Devices((0, 1), ("ib0",), (0,))], [part])
    assert msgspec.json.encode(encoded_workers_of(placement)) == msgspec.json.encode(workers_of(placement))


def test_a_job_with_no_parallelism_is_not_told_of_groups():
    told = plan(RecordedWorld(region(a=[2])).state, job("j", 16), 0)
    assert told.analysis.spread["data"]["node"] == 2
    assert not any("group" in line for line in told.explanation)


@pytest.mark.parametrize(("models", "is_told"), [(["H100", "MI300X"], True), (["H100"], False)])
def test_a_job_that_has_saved_is_told_that_it_keeps_a_model_that_it_did_not_name(models, is_told):
    core = ScriptedCore(region(a=[1, rack(1, "amd")]))
    core.run("other", 8, accelerator={"vendor": "amd"})
    core.run("j", 8, command=["train"], accelerator={"models": models})
    core.hear(CheckpointSaved("a", core.attempt("j").id, "saves/1", 1, False))
    core.submit("urgent", 8, priority=1, accelerator={"vendor": "nvidia"})
    core.end("j", "stopped")
    kept = "It can use only H100 GPUs, on which it has run: what it saved may not suit another model."
    assert (kept in why(core.state, "j").explanation) == is_told


def test_a_slice_that_spans_is_told_that_it_keeps_its_model():
    core = ScriptedCore(region({"ab": 400}, a=[1], b=[1]))
    core.run("lab", 16, kind="slice")
    kept = "It can use only H100 GPUs, on which it has run: a slice never changes its model."
    assert kept in why(core.state, "lab").explanation
