"""Simulates a log's submissions on another region or tenant tree, and compares waits and GPU use."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from spanloom.files.region import count_gpus, load_region
from spanloom_gateway.audit.workload import Workload
from spanloom_schemas.api.jobs import JobRecord
from spanloom_schemas.parsing.documents import resolve_document
from spanloom_schemas.spec.region import Policy, Region, Tenant
from spanloom_schemas.spec.region_checks import check_config
from spanloom_schemas.values import Document
from spanloom_sim.measures import gpu_seconds, preemptions, timing, waits_s
from spanloom_sim.simulate import simulate


class _TenantFile(Document, frozen=True):
    tenants: tuple[Tenant, ...]
    policy: Policy | None = None


class Figures(Struct, frozen=True):
    jobs: int
    started: int
    rejected: int
    preemptions: int
    wait_p50_s: float | None  # to the first run, of the jobs that started
    wait_p99_s: float | None
    gpu_hours: float


class Case(Struct, frozen=True):
    gpu_use: float  # the fraction of all GPUs in use, over the log's span
    total: Figures
    tenants: dict[str, Figures]


class Comparison(Struct, frozen=True):
    span_s: float
    recorded: Case
    baseline: Case  # the log's own region, simulated too, for a fair comparison with `changed`
    changed: Case


def compare(workload: Workload, region_file: Path | None, tenant_file: Path | None) -> Comparison:
    scenario = workload.scenario
    region = load_region(region_file) if region_file else scenario.region
    if tenant_file:
        region = _with_tenants(region, tenant_file)
    span_s = scenario.until_s
    return Comparison(
        span_s,
        recorded=_case(workload.recorded, scenario.region, workload.start_s + span_s, span_s),
        baseline=_case(simulate(scenario).jobs, scenario.region, span_s, span_s),
        changed=_case(simulate(replace(scenario, region=region)).jobs, region, span_s, span_s),
    )


def _with_tenants(region: Region, path: Path) -> Region:
    def resolve(file: _TenantFile) -> Region:
        config = replace(region.config, tenants=file.tenants, policy=file.policy or region.config.policy)
        check_config(config)
        return replace(region, config=config)

    return resolve_document(path, _TenantFile, resolve)


def _case(records: Sequence[JobRecord], region: Region, end_s: float, span_s: float) -> Case:
    by_tenant = defaultdict(list)
    for record in records:
        by_tenant[record.tenant].append(record)
    gpus = count_gpus(region)
    return Case(
        gpu_use=round(gpu_seconds(records, end_s) / (gpus * span_s), 4) if gpus and span_s else 0,
        total=_figures(records, end_s),
        tenants={tenant: _figures(jobs, end_s) for tenant, jobs in sorted(by_tenant.items())},
    )


def _figures(records: Sequence[JobRecord], end_s: float) -> Figures:
    # An array or a service never runs itself, so it counts as its jobs, unless it was refused and has none.
    records = [record for record in records if record.kind in ("job", "slice") or record.state == "rejected"]
    wait_s = timing(waits_s(records))
    return Figures(
        jobs=len(records),
        started=wait_s.count,
        rejected=sum(record.state == "rejected" for record in records),
        preemptions=preemptions(records),
        wait_p50_s=wait_s.p50 if wait_s.count else None,
        wait_p99_s=wait_s.p99 if wait_s.count else None,
        gpu_hours=round(gpu_seconds(records, end_s) / 3600, 6),
    )
