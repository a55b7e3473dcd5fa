import msgspec
import yaml

from spanloom_edge.backends.kubernetes.front_door.store import watched_kinds
from spanloom_schemas.spec.edge import EdgeConfig
from tests.support.charts import render

VALUES = {"region": "west", "cluster": "a", "mode": "active"}


def test_by_default_the_chart_has_no_front_door():
    objects = render("spanloom-edge", VALUES)
    assert not [kind for kind, _ in objects if "Admission" in kind or kind == "CustomResourceDefinition"]
    assert "front" not in str(objects)


def test_the_edge_may_watch_every_kind_in_its_table_and_patch_only_those_with_suspend():
    sweep = {"api_version": "example.org/v1", "kind": "Sweep", "plural": "sweeps", "suspend": "spec.paused"}
    objects = render("spanloom-edge", VALUES | {"frontDoor": {"namespaces": {"team": "t"}, "kinds": [sweep]}})
    file = next(each["data"]["edge.yaml"] for each in objects.values() if "edge.yaml" in each.get("data", {}))
    kinds = watched_kinds(msgspec.convert(yaml.safe_load(file), EdgeConfig).front_door)

    def granted(role):
        rules = objects[role, "spanloom.spanloom-edge.front-door"]["rules"]
        return {
            (rule["apiGroups"][0], rule["resources"][0])
            for rule in rules
            if rule["apiGroups"][0] not in ("", "spanloom.io")
        }

    assert ("example.org", "sweeps") in granted("Role")
    assert granted("ClusterRole") == {(kind.api_group, kind.plural) for kind in kinds}
    assert granted("Role") == {(kind.api_group, kind.plural) for kind in kinds if kind.suspend}
