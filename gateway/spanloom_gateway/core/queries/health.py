"""The unhealthy devices and links: since when, why, and which jobs they affect."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from spanloom_gateway.core import effort
from spanloom_gateway.core.queries.visibility import Reader
from spanloom_gateway.core.state.job import Job, Run
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.topology.spine import Link
from spanloom_schemas.api.console import Alarms
from spanloom_schemas.api.health import HealthView, LinkHealth, NodeFailure, Offender, StalledJob
from spanloom_schemas.log.decisions import NodeBlamed
from spanloom_schemas.log.gang import Devices
from spanloom_schemas.spec.hardware import SpineLink
from spanloom_schemas.values import from_milli
from spanloom_schemas.wire.monitor import DeviceView, LoggedHealth, MonitorReply

_WORST_FIRST = ("down", "faulty", "throttled", "unknown")
_DEVICES_PER_STEP = 8
_WORKERS_PER_STEP = 64
_GANGS_PER_STEP = 16
_JOBS_PER_STEP = 256

_Worker = tuple[Job, Run, Devices]


def logged_health(state: RegionState, cluster: str) -> LoggedHealth:
    """Returns what the log says of a cluster's devices and links, for its edge's monitor."""
    spine = state.federation.spine
    reports = spine.reports.get(cluster, {})
    return LoggedHealth(
        [verdict for verdict in state.verdicts.values() if verdict.cluster == cluster],
        list(reports.values()),
        {peer: from_milli(link.reserved_mbps) for peer in reports if (link := spine.link(cluster, peer))},
        [verdict for verdict in state.nic_verdicts.values() if verdict.cluster == cluster],
    )


def health_view(state: RegionState, replies: Mapping[str, MonitorReply] | None, reader: Reader) -> HealthView:
    """Joins the log's verdicts with the `replies` of the edges that answered. None: they were not asked."""
    asked, replies = () if replies is None else state.config.clusters, replies or {}
    devices = _logged_devices(state)
    devices += [
        replace(device, cluster=cluster)
        for cluster, reply in replies.items()
        for device in reply.devices
        if device.health != "healthy"
    ]
    devices.sort(key=_order)
    workers = _workers_on(state, {(device.cluster, device.node) for device in devices}, reader)
    links = (
        _link_view(state, link, replies, reader) for _, link in sorted(state.federation.spine.links.items())
    )
    return HealthView(
        devices=[_with_jobs(device, workers[device.cluster, device.node]) for device in devices],
        omitted=sum(reply.omitted for reply in replies.values()),
        links=[link for link in links if link],
        # A source's error may hold an operator's URL.
        sources=[source for reply in replies.values() for source in reply.sources if reader.sees_all],
        unanswered=[cluster for cluster in asked if cluster not in replies],
        offenders=offenders(state, reader),
        stalled=_stalled_jobs(state, reader),
    )


def alarms(state: RegionState, reader: Reader) -> Alarms:
    members = set(state.config.clusters)
    links = sorted(state.federation.spine.links.items())
    return Alarms(
        devices=len(_logged_devices(state)),
        offenders=len(offenders(state, reader)),
        stalled_jobs=len(_stalled_jobs(state, reader)),
        shrunken_links=[ends for ends, link in links if lost_mbps(link) and members.issuperset(ends)],
        silent_clusters=sorted(members.intersection(state.silent)),
    )


def lost_mbps(link: Link) -> int:
    """Returns how much of a fixed link does not work. Traffic from outside is no loss."""
    return 0 if link.switch else max(link.built_mbps - link.working_mbps - link.outside_mbps, 0)


def _logged_devices(state: RegionState) -> list[DeviceView]:
    effort.spend((len(state.verdicts) + len(state.nic_verdicts)) // _DEVICES_PER_STEP)
    devices = [
        DeviceView(
            verdict.cluster, verdict.node, verdict.gpu, None, verdict.health, verdict.since_s, verdict.reasons
        )
        for verdict in state.verdicts.values()
        if verdict.cluster in state.config.clusters
        and state.clusters[verdict.cluster].nodes[verdict.node].leaf
    ]
    return [*devices, *_unhealthy_nics(state)]


def _stalled_jobs(state: RegionState, reader: Reader) -> list[StalledJob]:
    effort.spend(len(state.attempts) // _JOBS_PER_STEP)
    return [
        StalledJob(gang.job.id, gang.job.spec.name, gang.job.tenant, gang.gpus, gang.stall)
        for gang in state.attempts.values()
        if gang.stall and not gang.is_leaving and reader.sees(gang.job.tenant)
    ]


def offenders(state: RegionState, reader: Reader) -> list[Offender]:
    """Returns the closed nodes and then the suspect ones, among those that the region has now."""
    views = [
        offender(state, cluster, node, reader)
        for cluster, each in state.offenders.items()
        for node in each.judged
        if cluster in state.config.clusters and state.clusters[cluster].nodes[node].leaf
    ]
    return sorted(views, key=lambda view: (view.standing != "closed", view.cluster, view.node))


def offender(state: RegionState, cluster: str, node: str, reader: Reader) -> Offender:
    known, window_s = state.offenders[cluster], state.config.policy.offender_window_s
    failures = [_failure_view(each, reader) for each in known.against(node, state.now_s - window_s)]
    if judged := known.judged.get(node):
        return Offender(cluster, node, judged.standing, judged.oldest_s + window_s, failures)
    return Offender(cluster, node, "trusted", None, failures)


def _failure_view(event: NodeBlamed, reader: Reader) -> NodeFailure:
    if not reader.sees(event.tenant):
        return NodeFailure(event.at_s, event.cause)
    return NodeFailure(
        event.at_s, event.cause, event.attempt.job, event.name, event.tenant, event.submitted_by, event.worker
    )


def _unhealthy_nics(state: RegionState) -> Iterator[DeviceView]:
    for (cluster, name, nic), verdict in state.nic_verdicts.items():
        node = state.clusters[cluster].nodes[name]
        is_installed = node.leaf and any(each.name == nic for each in node.type.profile.wiring.nics)
        if is_installed and cluster in state.config.clusters:
            yield DeviceView(cluster, name, None, nic, verdict.health, verdict.since_s, verdict.reasons)


def _order(device: DeviceView) -> tuple[int, str, str, str, int]:
    gpu = -1 if device.gpu is None else device.gpu
    return _WORST_FIRST.index(device.health), device.cluster, device.node, device.nic or "", gpu


def _workers_on(
    state: RegionState, nodes: set[tuple[str, str]], reader: Reader
) -> Mapping[tuple[str, str], list[_Worker]]:
    workers = defaultdict(list)
    for job, run in _affected_runs(state) if nodes else ():
        for part in run.placement.parts if reader.sees(job.tenant) else ():
            effort.spend(len(part.nodes) // _WORKERS_PER_STEP)
            for node, at in zip(part.nodes, part.devices, strict=True):
                if (part.cluster, node) in nodes:
                    workers[part.cluster, node].append((job, run, run.placement.devices[at]))
    return workers


def _affected_runs(state: RegionState) -> Iterator[tuple[Job, Run]]:
    """Yields unfinished jobs' live runs, and the runs of theirs that bad hardware may have ended."""
    effort.spend(len(state.jobs) // _JOBS_PER_STEP + len(state.attempts) // _GANGS_PER_STEP)
    for job in state.jobs.values():
        for run in job.runs if job.outcome is None else ():
            if run.end_s is None or run.ended_by in ("fault", "migrated"):
                yield job, run


def _with_jobs(device: DeviceView, workers: Iterable[_Worker]) -> DeviceView:
    jobs, moved = dict[str, str](), dict[str, str]()
    for job, run, held in workers:
        if device.gpu not in (None, *held.gpus) or device.nic not in (None, *held.nics):
            continue
        if run.end_s is None:
            jobs[job.id] = job.spec.name
        elif device.health != "unknown" and run.end_s >= (device.since_s or 0):
            moved[job.id] = job.spec.name
    return replace(
        device,
        jobs=tuple(jobs.values()),
        moved=tuple(moved.values()),
        job_ids=tuple(jobs),
        moved_ids=tuple(moved),
    )


def _link_view(
    state: RegionState, link: Link, replies: Mapping[str, MonitorReply], reader: Reader
) -> LinkHealth | None:
    """Returns None for a link of which neither end complains."""
    reasons: list[str] = []
    stepped_s: list[float] = []
    for end, peer in (link.between, link.between[::-1]):
        report = state.federation.spine.reports.get(end, {}).get(peer)
        if report and (symptoms := list(_symptoms(report))):
            reasons.append(f"{end} reports {', '.join(symptoms)}")
            if end in replies and peer in replies[end].stepped_s:
                stepped_s.append(replies[end].stepped_s[peer])
    if not reasons:
        return None
    effort.spend(len(state.attempts) // _GANGS_PER_STEP)
    holders = (attempt for attempt in state.attempts.values() if link in attempt.footprint.links.mbps)
    jobs = {gang.job.id: gang.job.spec.name for gang in holders if reader.sees(gang.job.tenant)}
    return LinkHealth(
        between=link.between,
        since_s=max(stepped_s, default=None),
        reasons=tuple(reasons),
        gbps=from_milli(link.built_mbps),
        usable_gbps=from_milli(link.working_mbps),
        reserved_gbps=from_milli(link.reserved_mbps),
        latency_us=link.latency_us,
        jobs=tuple(jobs.values()),
        job_ids=tuple(jobs),
    )


def _symptoms(report: SpineLink) -> Iterator[str]:
    if report.stale:
        yield "no fresh readings"
    if report.working_gbps is not None and report.working_gbps < report.gbps:
        yield f"{report.working_gbps:g} of {report.gbps:g} Gb/s working"
    if report.outside_gbps:
        yield f"{report.outside_gbps:g} Gb/s of outside load"
    if report.loss:
        yield f"{100 * report.loss:g}% loss"
    if report.congested:
        yield "congestion marks"
