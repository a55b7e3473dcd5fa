import json
import re
from pathlib import Path

import msgspec
import pytest

from spanloom.files.region import load_region
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.telemetry import Telemetry
from tests.support.documents import parse_document
from tests.support.up import REPOSITORY


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("sources: [{}]", "sources[0]: needs exactly one of"),
        ("sources: [{url: 'n1:9400'}]", "`url` must be an address"),
        ("sources: [{url: 'http://n1:99999'}]", "`url` must be an address"),
        ("sources: [{command: [dmesg], format: kernel}]", "cannot tell nodes apart"),
        ("sources: [{url: 'http://one', nodes: 'n[0-3]'}]", "cannot tell nodes apart"),
        ("sources: [{url: 'http://{node}', nodes: 'n[3-0]'}]", "runs backwards"),
        ("sources: [{series: '{}'}]", "needs `prometheus"),
        ("sources: [{series: up}]", "must be a selector"),
        ("links: {b: {load_gbps: 1, outside_gbps: 1}}", "not both"),
        ("links: {b: {probe: edge-b}}", "must be HOST:PORT"),
        ("rules: {conditions: {Ready: down}}", "such as Ready=False"),
        ("rules: {xids: {79: fatal}}", "rules.xids.79"),
        ("rules: {recover: 1}", "the nearest is 'recover_s'"),
        ("node_labels: [app.io/node]", "node_labels[0]"),
        ("every_s: 300", "at least twice"),
    ],
)
def test_a_mistake_is_named(text, complaint):
    with pytest.raises(InputError) as caught:
        parse_document(text, Telemetry)
    assert complaint in str(caught.value)


def test_a_links_figure_is_a_number_or_a_query():
    text = "prometheus: {url: 'http://p'}\nlinks: {b: {outside_gbps: 100, loss: 1e-3, capacity_gbps: sum(x)}}"
    queries = parse_document(text, Telemetry).links["b"].queries
    assert queries == {"outside_gbps": 100, "loss": 0.001, "capacity_gbps": "sum(x)"}


def test_the_manuals_examples_load_and_survive_being_stored():
    examples = re.findall(r"(?s)```yaml\n(.*?)```", (REPOSITORY / "docs/health.md").read_text())
    assert examples
    for example in examples:
        telemetry = parse_document(example, dict[str, Telemetry])["telemetry"]
        assert msgspec.json.decode(msgspec.json.encode(telemetry), type=Telemetry) == telemetry


def test_paths_are_relative_to_the_region_file(tmp_path, monkeypatch):
    sources = [
        {"file": "logs/{node}"},
        {"file": "/var/all.prom"},
        {"command": ["./read", "a/b"]},
        {"command": ["cat", "a/b"]},
    ]
    telemetry = {"prometheus": {"url": "http://p", "token_file": "token"}, "sources": sources}
    (folder := tmp_path.resolve() / "site").mkdir()
    region = {"region": "west", "clusters": [{"name": "a", "telemetry": telemetry}]}
    (folder / "region.json").write_text(json.dumps(region))
    monkeypatch.chdir(tmp_path)
    loaded = load_region(Path("site/../site/region.json")).hardware["a"].telemetry
    assert loaded.prometheus.token_file == f"{folder}/token"
    assert [source.file or source.command for source in loaded.sources] == [
        f"{folder}/logs/{{node}}",
        "/var/all.prom",
        (f"{folder}/read", "a/b"),
        ("cat", "a/b"),
    ]
