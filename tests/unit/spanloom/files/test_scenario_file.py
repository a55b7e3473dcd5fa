"""A scenario's events all name something that exists."""

import pytest

from spanloom.files.scenario import load_scenario
from spanloom_schemas.errors import InputError

REGION = """{region: west, spine: [{between: [a, b], gbps: 1}], clusters: [
  {name: a, nodes: [{names: [one, twin], profile: l40s-pcie}]},
  {name: b, nodes: [{names: twin, profile: mi300x}]},
  {name: c}]}"""
JOBS = "[{job: {name: train, gpus: 1}}, {job: {name: chat, gpus: 1, kind: service, replicas: 1}}]"


@pytest.fixture
def load(tmp_path):
    (tmp_path / "region.yaml").write_text(REGION)
    (tmp_path / "bad.yaml").write_text("region: west\nclusters: 1")

    def load(*events, region="region.yaml", jobs=JOBS):
        entries = ", ".join(f"{{at_s: 1, {keys}}}" for keys in events)
        text = f"region: {region}\nuntil_s: 9\njobs: {jobs}\nevents: [{entries}]"
        (tmp_path / "scenario.yaml").write_text(text)
        return load_scenario(tmp_path / "scenario.yaml")

    return load


def test_the_region_is_a_path_or_inline(load):
    assert load() == load(region=REGION)


def test_each_health_event_gains_its_cluster(load):
    scenario = load(
        "node: one, health: down",
        "node: twin, cluster: b, gpu: 7, health: faulty",
        "spine: [b, a], gbps: 0",
        "cancel: train",
        "scale: chat, replicas: 0",
    )
    assert [event.cluster for event in scenario.events] == ["a", "b", None, None, None]


@pytest.mark.parametrize(
    ("event", "message"),
    [
        ("", "needs exactly one of 'node', 'crash', 'spine', "),
        ("crash: nowhere", "unknown node 'nowhere'"),
        ("node: one, cancel: train", "but has 'node' and 'cancel'"),
        ("cancel: train, gpu: 0", "gpu: does not go with 'cancel'"),
        ("node: one", "needs 'health'"),
        ("node: onne, health: down", "unknown node 'onne'; the nearest is 'one'"),
        ("node: twin, health: down", "add `cluster`"),
        ("node: one, cluster: b, health: down", "one is in 'a', not in 'b'"),
        ("node: one, gpu: 4, health: faulty", "one has 4 GPUs"),
        ("spine: [a, d], gbps: 1", "unknown cluster 'd'"),
        ("spine: [a, c], gbps: 1", "no link joins 'a' and 'c'"),
        ("cancel: trian", "unknown job 'trian'; the nearest is 'train'"),
        ("resize: train, gpus: 1", "unknown slice 'train'"),
        ("cancel: train, every_s: 0.000001", "would repeat more than 100,000 times"),
        ("scale: train, replicas: 1", "unknown service 'train'"),
    ],
)
def test_an_event_that_names_nothing_or_mixes_kinds_is_refused(load, event, message):
    with pytest.raises(InputError, match=r"scenario.yaml: line 4, events\[0\]") as caught:
        load(event)
    assert message in str(caught.value)


def test_job_names_must_differ(load):
    with pytest.raises(InputError, match=r"jobs\[1\].job.name: job 'train' is already at jobs\[0\]"):
        load(jobs=JOBS.replace("chat", "train"))


def test_a_fault_in_the_region_is_placed_in_the_file_that_holds_it(load):
    with pytest.raises(InputError, match=r"bad.yaml: line 2, clusters: must be a list"):
        load(region="bad.yaml")
    with pytest.raises(InputError, match=r"scenario.yaml: line 4, region.clusters\[2\].name"):
        load(region=REGION.replace("name: c", "name: a"))


@pytest.mark.parametrize("maker", ["kind: service", "array: 4"])
def test_a_job_may_not_have_the_name_of_a_replica_or_of_an_arrays_job(load, maker):
    with pytest.raises(InputError, match=r"jobs\[1\].job.name: 'many' gives this name to one of its copies"):
        load(jobs=f"[{{job: {{name: many, gpus: 1, {maker}}}}}, {{job: {{name: many-3, gpus: 1}}}}]")
