"""`inspect`: shows what Spanloom reads in a dump, or in a file of jobs or queues."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec
from msgspec.structs import asdict

from spanloom.cli.options import json_option, kinds_option
from spanloom.cli.output import echo, print_json, print_table
from spanloom_schemas.errors import InputError, count
from spanloom_schemas.spec.hardware import Wiring
from spanloom_schemas.spec.job import JobSpec
from spanloom_schemas.spec.workload_kinds import WorkloadKind, find_kind

if TYPE_CHECKING:
    from spanloom.manifests.job_file import JobFile
    from spanloom_edge.core.health.readings import Reading
    from spanloom_edge.probes.fabric.tree import Fabric

_MAX_DOMAIN_ROWS = 40

_UNKNOWN = (
    "this is not a kind of file that `inspect` reads, or its start is missing. It reads a job file, "
    "a Kubernetes workload, an sbatch script, Kueue's queues, and dumps of a node, a fabric or GPU health. "
    "A table of past jobs, as from `sacct`, goes to `spanloom simulate`"
)


@click.command()
@click.argument("file", type=Path)
@kinds_option
@json_option
def inspect(file: Path, kinds: tuple[WorkloadKind, ...], as_json: bool) -> None:
    """Read a dump, a file of jobs or Kueue's queues, and detect which it is."""
    from spanloom.manifests import holds_jobs, is_script, read_jobs
    from spanloom_edge.probes.detect import is_dump, parse_dump
    from spanloom_edge.probes.health.detect import parse_health
    from spanloom_schemas.parsing.documents import read_text

    try:
        text = read_text(file)
        if is_script(text) or holds_jobs(text):
            has_queues = "ClusterQueue" in text and not is_script(text)
            if not (has_queues and _show_queues(text, str(file), kinds, as_json)):
                _show_jobs(read_jobs(text, str(file), kinds), as_json)
            return
        if not ((readings := parse_health(text)) or is_dump(text)):
            raise InputError(_UNKNOWN, place="line 1")
        dump = readings or parse_dump(text)
    except InputError as error:
        raise error.within(str(file)) from error
    if isinstance(dump, list):
        (print_json if as_json else _show_health)(_health_facts(dump))
    elif as_json:
        print_json(_node_facts(dump) if isinstance(dump, Wiring) else _fabric_facts(dump))
    elif isinstance(dump, Wiring):
        _show_node(dump)
    else:
        _show_fabric(dump)


def _node_facts(wiring: Wiring) -> dict[str, object]:
    return {
        "kind": "node",
        **asdict(wiring),
        "islands": wiring.islands or (),
        "islands_known": wiring.islands is not None,
        "nearest_nics": [_nearest_nics(wiring, gpu) for gpu in range(wiring.gpus)],
    }


def _fabric_facts(fabric: "Fabric") -> dict[str, object]:
    return {
        "kind": "fabric",
        "hosts": len(fabric.paths),
        "leaves": fabric.leaves,
        "levels": fabric.levels,
        "paths": fabric.paths,
        "notes": fabric.notes,
    }


def _health_facts(readings: "list[Reading]") -> dict[str, Any]:
    """Judges each device by the default rules. One dump shows neither rates nor durations."""
    from spanloom_edge.core.health.rules import evaluate, worst
    from spanloom_schemas.spec.telemetry import Rules

    facts: dict[str, Any] = {"kind": "health", "gpus": [], "nics": []}
    for reading in readings:
        verdict = worst(evaluate(reading, Rules()).values())
        kind = "nic" if isinstance(reading.device, str) else "gpu"
        facts[f"{kind}s"].append(
            {
                "node": reading.node,
                kind: reading.device,
                "bus": reading.bus,
                "health": verdict.health if reading.usable else "unknown",
                "reasons": verdict.reasons,
            }
        )
    return facts


def _show_health(facts: dict[str, Any]) -> None:
    echo(f"The health of {count(len(facts['gpus']), 'GPU')} and {count(len(facts['nics']), 'NIC')}.", "")
    rows = (
        (
            row["node"],
            row.get("nic") or f"GPU {row['gpu']}",
            row["bus"],
            row["health"],
            "; ".join(row["reasons"]),
        )
        for row in facts["gpus"] + facts["nics"]
    )
    print_table(("NODE", "DEVICE", "PCI", "HEALTH", "WHY"), rows)


def _nearest_nics(wiring: Wiring, gpu: int) -> list[str]:
    return [nic.name for nic in wiring.nics if gpu in nic.gpus]


def _show_node(wiring: Wiring) -> None:
    islands = "unknown islands" if wiring.islands is None else count(len(wiring.islands), "island")
    echo(f"A node with {count(wiring.gpus, 'GPU')}, {islands} and {count(len(wiring.nics), 'RDMA NIC')}.", "")
    island_of = {gpu: index for index, island in enumerate(wiring.islands or ()) for gpu in island}
    rows = (
        (
            gpu,
            island_of.get(gpu),
            wiring.numa[gpu] if wiring.numa else None,
            wiring.cpu_lists[gpu] if wiring.cpu_lists else None,
            ", ".join(_nearest_nics(wiring, gpu)),
        )
        for gpu in range(wiring.gpus)
    )
    print_table(("GPU", "ISLAND", "NUMA", "CPUS", "NEAREST NICS"), rows)


def _show_fabric(fabric: "Fabric") -> None:
    echo(f"A fabric. Hosts: {len(fabric.paths):,}. Leaves: {fabric.leaves:,}.", "")
    domains = sorted(Counter(fabric.paths.values()).items())
    headings = (*(level.upper() for level in fabric.levels), "HOSTS")
    print_table(headings, ((*path, hosts) for path, hosts in domains[:_MAX_DOMAIN_ROWS]))
    if len(domains) > _MAX_DOMAIN_ROWS:
        echo(f"... and {len(domains) - _MAX_DOMAIN_ROWS:,} more, which --json lists.")
    if fabric.notes:
        echo("", *fabric.notes)


def _show_queues(text: str, source: str, kinds: tuple[WorkloadKind, ...], as_json: bool) -> bool:
    """Shows the tenants that Kueue's queues become, and any workloads beside them. False if it has none."""
    from spanloom.manifests.queues import read_queues
    from spanloom.manifests.reader import objects_in, read_manifests
    from spanloom_schemas.parsing.documents import parse_documents

    items = objects_in(documents := parse_documents(text, source))
    if (found := read_queues(items)) is None:
        return False
    has_jobs = any(find_kind(item.head.api_version, item.head.kind, kinds) for item in items)
    jobs = _job_facts(read_manifests(documents, kinds)) if has_jobs else {}
    if as_json:
        quotas = {
            name: {"floor_gpus": tenant.floor.get("gpus", 0), "ceiling_gpus": tenant.ceiling.get("gpus")}
            for name, tenant in found.queues.items()
        }
        notes = found.notes + jobs.get("notes", [])
        print_json({"kind": "queues"} | jobs | {"tenants": quotas, "tree": found.tree, "notes": notes})
        return True
    # The rest is in comments, so that the whole output can go into a region file.
    beside = (
        [f"The file also has {count(len(jobs['jobs']), 'workload')}, which --json lists."] if jobs else []
    )
    tree = msgspec.yaml.encode({"tenants": found.tree}).decode()
    echo(*tree.splitlines(), *(f"# {line}" for note in found.notes + beside for line in note.splitlines()))
    return True


def _job_facts(found: "JobFile") -> dict[str, Any]:
    gpus, counts = sum(entry.gpus for entry in found.entries), [entry.workers for entry in found.entries]
    workers = None if None in counts else sum(filter(None, counts))
    specs = [entry.spec for entry in found.entries]
    return {"kind": "workload", "gpus": gpus, "workers": workers, "jobs": specs, "notes": found.notes}


def _show_jobs(found: "JobFile", as_json: bool) -> None:
    facts = _job_facts(found)
    if as_json:
        print_json(facts)
        return
    gpus, workers = facts["gpus"], facts["workers"]
    pods = "" if workers is None else f" in {count(workers, 'worker')}"
    echo(f"{count(len(found.entries), 'workload')}, with {count(gpus, 'GPU')}{pods}.", "")
    rows = (
        (e.spec.name, e.kind, e.spec.tenant, e.gpus, e.workers, _roles(e.spec), e.spec.within, e.spec.retries)
        for e in found.entries
    )
    print_table(("NAME", "KIND", "TENANT", "GPUS", "WORKERS", "ROLES", "WITHIN", "RETRIES"), rows)
    if found.notes:
        echo("", *found.notes)


def _roles(spec: JobSpec) -> str:
    return ", ".join(role.name for role in spec.roles)
