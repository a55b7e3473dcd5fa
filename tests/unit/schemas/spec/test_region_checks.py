"""A tenant tree makes no promise that it contradicts."""

import pytest

from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.region import RegionConfig
from spanloom_schemas.spec.region_checks import check_config
from tests.support.documents import parse_document


def check(keys):
    check_config(parse_document(f"{{name: west, clusters: [a, b], {keys}}}", RegionConfig))


def tree(parent, *children):
    entries = ", ".join(f"{{name: c{index}, {keys}}}" for index, keys in enumerate(children))
    return f"tenants: [{{name: t, children: [{entries}], {parent}}}]"


@pytest.mark.parametrize(
    "keys",
    [
        tree("floor: {cpus: 0.3}", "floor: {cpus: 0.1}", "floor: {cpus: 0.2}"),
        tree("floor: {cpus: 1}", "floor: {gpus: 8}"),
        tree("ceiling: {gpus: 8, spine_gbps: 1}", "ceiling: {gpus: 64}", "floor: {gpus/H100: 8}"),
        tree("clusters: [a]", "clusters: [a], children: [{name: t}]"),
    ],
    ids=["exact sums", "another resource", "a looser ceiling below", "a name used at two depths"],
)
def test_a_consistent_tree_passes(keys):
    check(keys)


FAULTS = [
    ("tenants: []", "at least one tenant"),
    ("tenants: [{name: t}, {name: t}]", "tenants[1].name: tenant 't' is already at tenants[0].name"),
    ("tenants: [{name: t/u}]", "cannot hold '/'"),
    (tree("", "floor: {gpu: 1}"), "tenants[0].children[0].floor.gpu: unknown resource 'gpu'"),
    (tree("ceiling: {gpus/: 1}"), "unknown resource 'gpus/'"),
    (tree("floor: {spine_gbps: 1}"), "a ceiling, but no floor"),
    (tree("floor: {gpus: 9}, ceiling: {gpus: 8}"), "ceiling.gpus: is 8, but its floor is 9"),
    (tree("ceiling: {gpus: 8}", "children: [{name: u, floor: {gpus: 9}}]"), "under it add up to 9"),
    (tree("floor: {gpus/H100: 5, gpus/A100: 5}, ceiling: {gpus: 8}"), "add up to 10"),
    (tree("floor: {gpus: 8}", "floor: {gpus: 5}", "floor: {gpus/H100: 6}"), "children's floors add up to 11"),
    (tree("clusters: [aa]"), "clusters[0]: unknown cluster 'aa'; the nearest is 'a'"),
    (tree("clusters: [a]", "children: [{name: u, clusters: [b]}]"), "its parent may not run in 'b'"),
    ("storage: [{name: v, claims: {c: x}}]", "storage[0].claims.c: unknown cluster"),
    ("storage: [{name: v, claims: {a: x}}, {name: v, claims: {b: x}}]", "volume 'v' is already"),
]


@pytest.mark.parametrize(("keys", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_a_contradiction_is_refused_with_place_and_cause(keys, message):
    with pytest.raises(InputError) as caught:
        check(keys)
    assert message in str(caught.value)
