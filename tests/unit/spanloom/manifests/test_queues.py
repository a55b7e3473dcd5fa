"""What tenants Kueue's queues become."""

import pytest
import yaml

from spanloom.manifests.queues import read_queues
from spanloom.manifests.reader import objects_in
from spanloom_schemas.errors import InputError
from spanloom_schemas.parsing.documents import parse_documents
from spanloom_schemas.spec.region import Tenant
from tests.support.manifests import manifest


def kueue(kind, name, *quotas, **spec):
    flavors = [
        {
            "name": flavor,
            "resources": [{"name": "nvidia.com/gpu", "nominalQuota": gpus, "borrowingLimit": limit}],
        }
        for flavor, gpus, limit in quotas
    ]
    return manifest(
        "kueue.x-k8s.io/v1beta2", kind, spec | {"resourceGroups": [{"flavors": flavors}]}, name=name
    )


def read(*trees):
    return read_queues(objects_in(parse_documents(yaml.safe_dump_all(trees), "q.yaml")))


def test_cohorts_become_branches_and_flavors_become_models():
    found = read(
        kueue("ResourceFlavor", "new", nodeLabels={"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}),
        kueue("Cohort", "lab", ("old", 10, None), parentName="all"),
        kueue(
            "ClusterQueue",
            "a",
            ("new", 8, 2),
            ("old", "4", 0),
            cohortName="lab",
            fairSharing={"weight": "500m"},
        ),
        kueue("ClusterQueue", "b", ("old", 1, None), cohort="lab"),
        kueue("ClusterQueue", "alone", ("old", 6, None)),
    )
    a, b = Tenant("a", 0.5, {"gpus": 12, "gpus/H100": 8}, {"gpus": 14}), Tenant("b", floor={"gpus": 1})
    lab = Tenant("lab", floor={"gpus": 23, "gpus/H100": 8}, children=(a, b))
    alone = Tenant("alone", floor={"gpus": 6}, ceiling={"gpus": 6})
    assert found.tree == (alone, Tenant("all", floor=lab.floor, ceiling={"gpus": 23}, children=(lab,)))


def test_what_has_no_counterpart_is_named():
    local = kueue("LocalQueue", "main", clusterQueue="a")
    notes = read(kueue("ClusterQueue", "a", stopPolicy="Hold"), local).notes
    assert ["needs --tenant" in notes[0], "stopPolicy" in notes[1]] == [True, True]


@pytest.mark.parametrize(
    ("trees", "said"),
    [
        ([kueue("ClusterQueue", "a", ("f", "many", None))], "nominalQuota: 'many' is not a number"),
        ([kueue("ClusterQueue", "a")] * 2, "a name of its own"),
        ([kueue("ClusterQueue", "a"), kueue("Cohort", "c", parentName="c")], "cycle"),
    ],
)
def test_queues_that_make_no_tree_are_refused(trees, said):
    with pytest.raises(InputError, match=said):
        read(*trees)
