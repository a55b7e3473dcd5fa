"""Damaged files get an answer or a plain error from the commands that read them, and never a fault.

Node, fabric and health dumps have their fuzzers in tests/unit/edge/probes.
"""

import contextlib
import json
import random
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from spanloom.cli import main
from spanloom.errors import CommandError
from spanloom_schemas.errors import InputError
from spanloom_schemas.parsing.documents import load_document
from spanloom_schemas.spec.access import OidcConfig
from spanloom_schemas.spec.hardware import Wiring
from tests.support import node_objects as objects
from tests.support.documents import parse_document
from tests.support.dumps import NVIDIA_SMI
from tests.support.fuzzing import SEED, TIMES, damaged_files, damaged_text, damaged_tree
from tests.support.log_builder import LogBuilder, batch, inventory_report, submitted

REGION = yaml.safe_load("""
region: west
profiles:
  pair: {vendor: nvidia, model: H100, gpus: 4, gpu_cores: 132, hbm_gib: 80, cpus: 64, memory_gib: 512,
         nic_gbps: 400, islands: [[0, 1], [2, 3]], numa: [0, 0, 1, 1], nics: [{name: n0, gpus: [0, 1]}]}
  dumped: {vendor: nvidia, model: H200, gpus: 4, gpu_cores: 132, hbm_gib: 141, cpus: 48, memory_gib: 512,
           wiring: node.txt}
clusters:
  - name: a
    levels: [block, rack]
    nodes:
      - {names: "a[0-1]", profile: pair, at: {block: b0, rack: r0}}
      - {names: [a2, a3], profile: pair, at: {block: b0, rack: r1}}
  - name: b
    levels: []
    nodes: [{names: "b[0-1]", profile: pair, nvlink_domain: d}, {names: b2, profile: dumped}]
spine: [{between: [a, b], gbps: 800, latency_us: 50}]
storage: [{name: ckpt, claims: {a: one, b: two}}]
tenants:
  - {name: lab, weight: 2, floor: {gpus: 8}, ceiling: {gpus: 24, spine_gbps: 800}, classes: [batch, critical],
     clusters: [a, b], children: [{name: llm}, {name: vision, floor: {gpus/H100: 4}}]}
policy: {min_run_s: 60, default_vendor: nvidia, half_life_s: 600, grow_after_s: 60}
""")
JOB = yaml.safe_load("""
{name: j, tenant: lab/llm, class: batch, priority: 1, gpus: 16, min_gpus: 8, sizes: [8, 16],
 gpus_per_worker: 4,
 per_worker: {cpus: 8, memory_gib: 16, rdma_gbps: 100}, accelerator: {models: [H100], min_hbm_gib: 40},
 parallelism: {tensor: 2, pipeline: 2, data: 4}, clusters: [a, b], storage: {ckpt: /ckpt}, within: region,
 groups_within: {pipeline: cluster}, spine_gbps: 100, checkpoint_grace_s: 5, time_limit_s: 500, retries: 1,
 model: {parameters: 1000000000, layers: 8, hidden: 1024, sequence: 512, global_batch: 64, step_s: 2},
 image: i, command: [train], env: {A: b, C: {secret: s, key: k}}, per_cluster: {b: {image: k}}}
""")
SCENARIO = {
    "region": "region.json",
    "until_s": 600,
    "jobs": [
        {"job": {"name": "j", "tenant": "lab/llm", "gpus": 24}, "runs_s": 100, "checkpoint_s": 5},
        {"job": {"name": "k", "tenant": "lab/vision", "gpus": 4}, "at_s": 10, "runs_s": 50, "restart_s": 1},
    ],
    "events": [
        {"at_s": 20, "node": "a0", "gpu": 1, "health": "faulty"},
        {"at_s": 30, "spine": ["a", "b"], "gbps": 10},
        {"at_s": 400, "cancel": "j"},
    ],
}
EDGE = yaml.safe_load("""
{region: west, cluster: a, mode: active, advertise: {address: edge, port: 7421}, namespaces: {"*": jobs},
 links: [{peer: b, gbps: 800}], templates: {capabilities: [IPC_LOCK]}, lease: {duration_s: 15},
 telemetry: {every_s: 10, sources: [{url: "http://127.0.0.1:1/{node}", nodes: "n[0-1]"}],
             links: {b: {loss: 0}},
             rules: {xids: {"79": faulty}}},
 discovery: {tolerations: [{key: pool, value: x}], topology: [{name: rack, label: rack}],
             profiles: {p: {matches: ["*H100*"], gpus: 8, islands: [[0, 1]], nics: [{name: n, gpus: [0]}]}}}}
""")
_PROBED = {"wiring": {"gpus": 8, "islands": [[0, 1]]}, "vendor": "nvidia", "product": "NVIDIA H100"}
NODES = {
    "kind": "List",
    "items": [
        objects.node("n0", {"rack": "r0"}, {}),
        objects.node("n1", objects.H100 | {"rack": "r1"}, taints=[{"key": "pool", "effect": "NoSchedule"}]),
        objects.node("n2", annotations={"spanloom.io/probe": json.dumps(_PROBED)}),
        objects.resource_slice([objects.nvidia_gpu(0, 0x11), objects.nvidia_gpu(1, 0x21)]),
        objects.resource_slice([objects.rdma_nic("mlx5_0", 0x12, 0)], "dra.net"),
    ],
}


@pytest.fixture(autouse=True)
def _sound_files(_isolated, monkeypatch):
    monkeypatch.setenv("SPANLOOM_DEBUG", "1")  # a fault is raised, not reported
    Path("node.txt").write_text(NVIDIA_SMI)
    for name, tree in {"region": REGION, "job": JOB, "edge": EDGE, "nodes": NODES}.items():
        Path(f"{name}.json").write_text(json.dumps(tree))


def status_of(command, data):
    """The command reads the data as the file `it`."""
    Path("it").write_bytes(data)
    result = CliRunner().invoke(main, command.split())
    if isinstance(result.exception, InputError | CommandError):
        return 2
    if result.exception and not isinstance(result.exception, SystemExit):
        raise AssertionError(f"`{command}` hit a fault on {data[:4000]!r}") from result.exception
    return result.exit_code


@pytest.mark.parametrize(
    ("command", "tree"),
    [
        ("plan job.json --region it", REGION),
        ("plan it --region region.json", JOB),
        ("simulate it", SCENARIO),
        ("discover nodes.json --edge it", EDGE),
        ("discover it --edge edge.json", NODES),
    ],
    ids=["region", "job", "scenario", "edge", "discovery"],
)
def test_a_damaged_file_is_used_or_refused(command, tree):
    assert status_of(command, json.dumps(tree).encode()) == 0
    statuses = {status_of(command, data) for data in damaged_files(tree, 120)}
    assert {0, 2} <= statuses


def test_a_quantity_too_long_for_a_float_is_no_fault():
    nodes = objects.node(resources={"nvidia.com/gpu": "9" * 5000})
    assert status_of("discover it", json.dumps(nodes).encode()) == 0


def test_a_distance_is_read_or_refused_like_any_other_value():
    assert parse_document("{gpus: 1, distances: [[4]]}", Wiring).distances == ((4,),)
    with pytest.raises(InputError, match="must be 0, 1, 2, 3 or 4, not 9"):
        parse_document('{"gpus": 1, "distances": [[9]]}', Wiring)


def test_a_damaged_oidc_file_is_read_or_refused():
    tree = {"issuer": "http://[::1]:1", "audience": "a", "grants": [{"group": "g", "role": "admin"}]}
    for data in damaged_files(tree, 200):
        Path("it").write_bytes(data)
        with contextlib.suppress(InputError):
            load_document(Path("it"), OidcConfig)


@pytest.mark.parametrize("command", ["audit verify it", "audit state it"])
def test_a_damaged_export_is_used_or_refused(command):
    log, rng = LogBuilder(), random.Random(SEED)
    log.observe(batch(inventory_report("a")))
    log.decide(submitted("j", env={"A": "b"}))
    log.observe(b"\xff")
    sound = [line.decode() for line in log.export()]
    assert status_of(command, "".join(sound).encode()) == 0
    statuses = set()
    for _ in range(150 * TIMES):
        lines, at = list(sound), rng.randrange(len(sound))
        wrong_value = json.dumps(damaged_tree(json.loads(lines[at]), rng), separators=(",", ":")) + "\n"
        lines[at] = rng.choice([wrong_value, damaged_text(lines[at], rng)])
        statuses.add(status_of(command, "".join(lines).encode()))
    assert 2 in statuses
