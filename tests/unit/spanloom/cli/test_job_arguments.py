"""What options do to a manifest whose pods differ."""

import json

import msgspec
import pytest

from spanloom.cli.jobs.arguments import JobArguments
from spanloom.errors import CommandError
from tests.support.manifests import pod, pytorch_job
from tests.support.regions import RecordedWorld, region


def sized(gpus, cpus):
    return pod(resources={"limits": {"nvidia.com/gpu": gpus, "cpu": cpus}})


def spec_of(folder, master, overrides, strict=False):
    path = folder / "train.json"
    path.write_text(json.dumps(pytorch_job(master, sized(2, 4))))
    (spec,) = JobArguments(path, overrides, strict).specs(list)
    return spec


@pytest.mark.parametrize("master", [sized(0, 6), sized(2, 6)])
def test_unequal_pods_run_in_a_slice_as_the_largest(tmp_path, master):
    world = RecordedWorld(region(a=[2]))
    world.place("lab", 8, kind="slice")
    keys = msgspec.to_builtins(spec_of(tmp_path, master, {"slice": "lab"}))
    assert [len(worker.gpus) for worker in world.place(**keys).workers] == [2, 2, 2]
    assert world.state.jobs["train"].spec.per_worker.cpus == 6


def test_gpus_that_a_slice_adds_to_a_pod_are_warned_of(tmp_path):
    assert spec_of(tmp_path, sized(2, 6), {"slice": "lab"}, strict=True).gpus == 6
    with pytest.raises(CommandError, match="1 warning"):
        spec_of(tmp_path, sized(0, 6), {"slice": "lab"}, strict=True)


def test_an_option_for_each_worker_reaches_roles_with_their_own_sizes(tmp_path):
    spec = spec_of(tmp_path, sized(0, 6), {"per_worker.memory_gib": 32})
    assert [(role.per_worker.cpus, role.per_worker.memory_gib) for role in spec.roles] == [(6, 32), (4, 32)]
