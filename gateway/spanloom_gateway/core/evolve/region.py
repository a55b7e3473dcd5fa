"""Events about the region itself: its log, its configuration and its hardware."""

from collections.abc import Iterable

from msgspec.structs import replace

from spanloom_gateway.core.evolve import fabric, jobs
from spanloom_gateway.core.evolve.accounting import check_hardware
from spanloom_gateway.core.evolve.steps import Steps
from spanloom_gateway.core.state.offenders import Offenders
from spanloom_gateway.core.state.queue import Queue
from spanloom_gateway.core.state.region import LogIdentity, RegionState
from spanloom_gateway.core.state.resources import healthy_capacity
from spanloom_gateway.core.state.tenancy import Tenancy
from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.node import Node
from spanloom_schemas.log.decisions import (
    FormatFinalised,
    LogOpened,
    NodeBlamed,
    NodeJudged,
    NodesDrained,
    RegionConfigured,
    TokenRenewed,
)
from spanloom_schemas.log.observations import (
    HealthChanged,
    InventoryReported,
    NicHealthChanged,
    NodesRestricted,
    SpineReported,
)


def log_opened(state: RegionState, event: LogOpened) -> None:
    state.log = LogIdentity(event.log_id, event.incarnation, event.format)
    state.ledger.since_s = state.ledger.now_s


def format_finalised(state: RegionState, event: FormatFinalised) -> None:
    state.log.format = max(state.log.format, event.format)


def configured(state: RegionState, event: RegionConfigured) -> Steps:
    """Builds the tenant tree anew, and files every gang and waiting job under it."""
    before = state.tenancy
    state.config, state.tenancy, state.queue = event.config, Tenancy(event.config), Queue()
    state.federation.configure(event.config.clusters, event.config.spine, event.config.switches)
    state.tenancy.set_capacity(healthy_capacity(state.federation))
    for path in state.accounts.keys() & before.accounts.keys():
        state.accounts[path].history = before.accounts[path].history
    for attempt in state.attempts.values():
        if attempt.charge:
            state.accounts[attempt.job.tenant].charge(attempt.charge)
        if attempt.is_active:
            state.tenancy.add_gang(attempt)
    for slice_ in state.slices.all():
        slice_.queue = Queue()  # its buckets belong to the old accounts
    return _file_jobs(state)


def _file_jobs(state: RegionState) -> Steps:
    for job in state.jobs.by_age:
        if job.outcome is None:
            jobs.renew_demand(state, job)
            yield
    fabric.configured(state)
    _note_suspects(state)


def inventory_reported(state: RegionState, event: InventoryReported) -> None:
    if state.federation.add_inventory_chunk(event):
        state.tenancy.set_capacity(healthy_capacity(state.federation))
        for attempt in state.attempts.values():
            check_hardware(state, attempt)


def spine_reported(state: RegionState, event: SpineReported) -> None:
    state.federation.report_links(event.cluster, event.links)
    state.tenancy.changes.add_all()  # a job may now have a route, and so a claim on its floor


def health_changed(state: RegionState, event: HealthChanged) -> None:
    cluster = state.clusters.get(event.cluster)
    node = cluster.nodes.get(event.node) if cluster else None
    if cluster is None or node is None or (event.gpu or 0) >= max(node.type.gpus, 1):
        return
    for gpu in (None, *range(node.type.gpus)) if event.gpu is None else (event.gpu,):
        state.verdicts.pop((event.cluster, event.node, gpu), None)
    if event.health != "healthy":
        state.verdicts[event.cluster, event.node, event.gpu] = event
    node.set_health("healthy" if event.health == "unknown" else event.health, event.gpu)
    nodes_changed(state, cluster, [node])


def nic_health_changed(state: RegionState, event: NicHealthChanged) -> None:
    """Gangs that have the NIC run on: one that uses it crashes, and its edge then finds the cause."""
    cluster = state.clusters.get(event.cluster)
    node = cluster.nodes.get(event.node) if cluster else None
    if cluster is None or node is None:
        return
    state.nic_verdicts.pop((event.cluster, event.node, event.nic), None)
    if event.health != "healthy":
        state.nic_verdicts[event.cluster, event.node, event.nic] = event
    is_dead = event.health in ("faulty", "down")
    cluster.set_dead_nics(node, node.dead_nics | {event.nic} if is_dead else node.dead_nics - {event.nic})
    nodes_changed(state, cluster, [node])


def nodes_restricted(state: RegionState, event: NodesRestricted) -> None:
    if cluster := state.clusters.get(event.cluster):
        known = {cluster.nodes[item.node]: item for item in event.restrictions if item.node in cluster.nodes}
        for node, restriction in known.items():
            node.restrict(restriction)
        nodes_changed(state, cluster, known)


def nodes_drained(state: RegionState, event: NodesDrained) -> None:
    cluster = state.clusters[event.cluster]
    nodes = [cluster.nodes[name] for name in (cluster.nodes if event.nodes is None else event.nodes)]
    for node in nodes:
        node.set_drained(event.drained)
    nodes_changed(state, cluster, nodes)


def node_blamed(state: RegionState, event: NodeBlamed) -> None:
    offenders = state.offenders.setdefault(event.cluster, Offenders())
    offenders.expire(event.at_s - state.config.policy.offender_window_s)
    offenders.blame(event)


def node_judged(state: RegionState, event: NodeJudged) -> None:
    """Gangs on a node that is closed run on, as they do under a cordon."""
    cluster, offenders = state.clusters[event.cluster], state.offenders.setdefault(event.cluster, Offenders())
    if event.actor is not None:
        offenders.clear(event.node)
    offenders.judge(event)
    if (node := cluster.nodes[event.node]).standing != event.standing:
        node.set_standing(event.standing)
        nodes_changed(state, cluster, [node])
        _note_suspects(state)


def _note_suspects(state: RegionState) -> None:
    has_any = any(len(each.judged) > each.closed for each in state.offenders.values())
    state.federation.wide_gpus = state.config.policy.wide_gpus if has_any else None


def nodes_changed(state: RegionState, cluster: Cluster, changed: Iterable[Node]) -> None:
    """Updates the healthy capacity, and checks the gangs on these nodes."""
    nodes = set(changed)
    state.federation.health_changes += 1
    cluster.degraded_nodes -= nodes
    cluster.degraded_nodes |= {
        node
        for node in nodes
        if node.dead_nics or node.availability_if_idle() != node.type.empty_availability
    }
    state.tenancy.set_capacity(healthy_capacity(state.federation))
    for attempt in state.attempts.values():
        allocation = attempt.footprint.nodes.get(cluster.name)
        if allocation is not None and not nodes.isdisjoint(allocation.nodes):
            check_hardware(state, attempt)


def token_renewed(state: RegionState, event: TokenRenewed) -> None:
    if token := state.tokens.get(event.token):  # or else it was revoked earlier in the same record
        state.tokens[event.token] = replace(token, expires_s=event.expires_s)
