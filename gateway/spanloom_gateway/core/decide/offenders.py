"""Finds the nodes that keep failing: which failures count against one, and what they earn it.

Programs fail far more often than nodes do, and best fit sends them to the same few. So a failure counts only
if it singles a node out and is independent of those before it, and a node is judged against its cluster.
"""

from collections import Counter
from collections.abc import Iterator
from math import inf

from spanloom_gateway.core.state.job import Attempt, Run
from spanloom_gateway.core.state.offenders import Offenders
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.topology.bits import mask_of
from spanloom_schemas.log.decisions import Decision, GangReleased, GangStopped, NodeBlamed, NodeJudged
from spanloom_schemas.spec.hardware import Standing

# The fewest failures for each standing, and how seldom an ordinary node may have as many.
_SUSPECT = (2, 1e-2)
_CLOSED = (4, 1e-5)
_MAX_FAILURES = 64  # that are kept for one node
_ONE_FAULT_S = 600  # faults this close are one, which several jobs have felt
_CRASH_LOOP_S = 3600  # a run that crashes sooner than this after a crash says nothing of its nodes

_NodeKey = tuple[str, str]


def judge_nodes(state: RegionState, steps: list[Decision], now_s: float) -> list[Decision]:
    """Blames nodes for the runs that a round's steps end, and judges those and the ones due for review."""
    if state.log.format < 2:
        return []
    blamed: dict[_NodeKey, NodeBlamed | None] = {}
    since_s = now_s - state.config.policy.offender_window_s
    for step in steps if since_s < now_s else ():
        if isinstance(step, GangStopped | GangReleased) and (failure := _failure_in(state, step)):
            offenders = state.offenders.get(failure.cluster) or Offenders()
            if _is_independent(failure, offenders.against(failure.node, since_s)):
                blamed.setdefault((failure.cluster, failure.node), failure)
    for cluster, offenders in state.offenders.items():
        if _review_s(state, cluster, offenders) <= now_s:
            for node in sorted(offenders.judged):
                blamed.setdefault((cluster, node), None)
    return list(_judgements(state, blamed, now_s)) if blamed else []


def next_review_s(state: RegionState) -> float:
    return min((_review_s(state, *each) for each in state.offenders.items()), default=inf)


def _review_s(state: RegionState, cluster: str, offenders: Offenders) -> float:
    if offenders.closed and offenders.closed > _max_closed(state, cluster):  # it or the policy has changed
        return 0
    return offenders.oldest_s + state.config.policy.offender_window_s


def _max_closed(state: RegionState, cluster: str) -> int:
    return int(state.clusters[cluster].types.total() * state.config.policy.most_closed_percent // 100)


def _failure_in(state: RegionState, step: GangStopped | GangReleased) -> NodeBlamed | None:
    attempt = state.attempts[step.attempt]
    if step.reason and step.reason.code == "hardware_fault":
        broken = _broken_nodes(state, attempt)
        # Several at once share a cause, such as a switch or a power feed.
        return _blame(attempt, step.at_s, broken.pop(), is_fault=True) if len(broken) == 1 else None
    if isinstance(step, GangStopped) or (run := attempt.run) is None:
        return None
    before = attempt.job.runs[-2] if len(attempt.job.runs) > 1 else None
    crashed_on = _crashed_on(before) if before and before.ended_by == "failed" else None
    if step.ended_by == "failed" and (node := _crashed_on(run)) and len(_nodes_of(run)) > 1:
        is_looping = crashed_on and step.at_s - run.start_s < _CRASH_LOOP_S
        return None if is_looping else _blame(attempt, step.at_s, node, worker=run.failed_worker)
    # A job on one node has no peers to compare with, so it must show that it works elsewhere.
    if step.ended_by == "finished" and before and crashed_on and len(_nodes_of(before)) == 1:
        return None if crashed_on in _nodes_of(run) else _blame(attempt, step.at_s, crashed_on)
    return None


def _broken_nodes(state: RegionState, attempt: Attempt) -> set[_NodeKey]:
    """Leaves out nodes that are drained, in maintenance or out of the inventory: someone is at work."""
    masks = [mask_of(devices.gpus) for devices in attempt.placement.devices]
    return {
        (part.cluster, name)
        for part in attempt.placement.parts
        for name, at in zip(part.nodes, part.devices, strict=True)
        if not (node := state.clusters[part.cluster].nodes[name]).can_run(masks[at])
        and node.leaf is not None
        and not (node.drained or node.in_maintenance)
    }


def _nodes_of(run: Run) -> set[_NodeKey]:
    return {(part.cluster, node) for part in run.placement.parts for node in part.nodes}


def _crashed_on(run: Run) -> _NodeKey | None:
    for part in run.placement.parts:
        if run.failed_worker is not None and run.failed_worker in part.workers:
            return part.cluster, part.nodes[part.workers.index(run.failed_worker)]
    return None


def _blame(
    attempt: Attempt,
    now_s: float,
    node: _NodeKey,
    *,
    is_fault: bool = False,
    worker: int | None = None,
) -> NodeBlamed:
    job, replica = attempt.job, attempt.job.membership.replica
    name = replica.service_name if replica else (job.membership.array or job).spec.name
    actor = job.submission.actor
    return NodeBlamed(
        now_s, attempt.id, *node, "fault" if is_fault else "crash", job.tenant, actor, name, worker
    )


def _is_independent(failure: NodeBlamed, earlier: list[NodeBlamed]) -> bool:
    """A program counts once on a node. So does a worker's index, since rank 0 often notices trouble first."""
    if len(earlier) >= _MAX_FAILURES:
        return False
    alike = [each for each in earlier if each.cause == failure.cause]
    if failure.cause == "fault":
        return not alike or failure.at_s - alike[-1].at_s >= _ONE_FAULT_S
    return not any(
        (each.tenant, each.name) == (failure.tenant, failure.name)
        or (failure.worker is not None and each.worker == failure.worker)
        for each in alike
    )


def _judgements(
    state: RegionState, blamed: dict[_NodeKey, NodeBlamed | None], now_s: float
) -> Iterator[Decision]:
    window_s = state.config.policy.offender_window_s
    closed = Counter({cluster: each.closed for cluster, each in state.offenders.items()})
    for (cluster, node), failure in blamed.items():
        offenders = state.offenders.get(cluster) or Offenders()
        # The test that `_review_s` makes, so that rounding cannot leave a review due for ever.
        earlier = [each for each in offenders.against(node, -inf) if each.at_s + window_s > now_s]
        failures = [*earlier, failure] if failure else earlier
        others = max(offenders.count(now_s - window_s) - len(earlier), 0)
        standing = _standing(state, failures, others / max(state.clusters[cluster].types.total() - 1, 1))
        before = offenders.judged.get(node)
        closed[cluster] -= before is not None and before.standing == "closed"
        if standing == "closed" and closed[cluster] >= _max_closed(state, cluster):
            standing = "suspect"
        closed[cluster] += standing == "closed"
        oldest_s = 0 if standing == "trusted" else min(each.at_s for each in failures)
        if failure:
            yield failure
        if (standing, oldest_s) != ((before.standing, before.oldest_s) if before else ("trusted", 0)):
            yield NodeJudged(now_s, cluster, node, standing, oldest_s)


def _standing(state: RegionState, failures: list[NodeBlamed], usual: float) -> Standing:
    """`usual` is the mean count on the other nodes. No user or tenant gives over half of what closes one."""
    needed = _unusual_count(usual, *_CLOSED)
    crashes = [each for each in failures if each.cause == "crash"]
    owners = [Counter(each.submitted_by for each in crashes)]
    if len(state.tenancy.leaves) > 1:
        owners.append(Counter(each.tenant for each in crashes))
    counted = min(sum(min(count, (needed + 1) // 2) for count in counts.values()) for counts in owners)
    if len(failures) - len(crashes) + counted >= needed:
        return "closed"
    return "suspect" if len(failures) >= _unusual_count(usual, *_SUSPECT) else "trusted"


def _unusual_count(mean: float, least: int, chance: float) -> int:
    """Returns a count that is seldom reached: a Poisson count reaches k at most mean^k / k! of the time."""
    count, bound = 0, 1.0
    while count < least or bound > chance:
        count += 1
        bound *= mean / count
    return count
