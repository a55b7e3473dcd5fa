"""Keeps the calendar: replaces nodes that an entry has lost, clears its place, and begins and ends it."""

from spanloom_gateway.core.decide.calendar.planning import (
    Obstacle,
    Planner,
    gangs_on,
    gpus_short,
    must_leave,
    names_of,
    nodes_in_use,
    obstacle_of,
    sound_gpus,
)
from spanloom_gateway.core.decide.memory import EntryRest, LeaderMemory
from spanloom_gateway.core.decide.scheduler.relocation import Repair, replacement
from spanloom_gateway.core.decide.transaction import Stop, Transaction
from spanloom_gateway.core.state.calendar import SHORTEST_RUN_S, Entry, notice_s
from spanloom_gateway.core.state.job import Attempt
from spanloom_gateway.core.state.saving import is_safe_to_stop
from spanloom_gateway.core.state.services import is_ready
from spanloom_schemas.log.decisions import EntryBegan, EntryEnded, EntryMoved

_MAX_EVENTS = 128  # in one round. The next follows at once.
_RETRY_S = 60  # for a spare, when none could be found


def keep_calendar(tx: Transaction, memory: LeaderMemory, repair: Repair) -> None:
    """An entry's gangs are read only when one may be due to leave, or the hardware has changed."""
    state, now_s = tx.state, tx.now_s
    before, memory.calendar_rests = memory.calendar_rests, {}
    for name, entry in state.calendar.items():
        spec = entry.spec
        if now_s >= spec.to_s:
            tx.events.append(EntryEnded(now_s, name))
            continue
        if now_s >= spec.from_s and not entry.has_begun:
            tx.events.append(EntryBegan(now_s, name))
        inputs = (spec, entry.names, state.federation.health_changes)
        rest = before.get(name)
        rest = _look_after(tx, entry, rest if rest and rest.inputs == inputs else EntryRest(inputs), repair)
        memory.calendar_rests[name] = rest
        for time_s in (rest.plan_at_s, rest.clear_at_s, spec.from_s, entry.lends_from_s, spec.to_s):
            tx.wake_at(time_s)


def _look_after(tx: Transaction, entry: Entry, rest: EntryRest, repair: Repair) -> EntryRest:
    state, now_s, plan_at_s = tx.state, tx.now_s, rest.plan_at_s
    if now_s < min(plan_at_s, rest.clear_at_s):
        return rest
    gangs = [gang for gang in gangs_on(state, entry.nodes) if must_leave(state, entry, gang, now_s)]
    if now_s >= plan_at_s:
        is_short = gpus_short(state, entry, now_s) > 0
        may_move = entry.tenant and (is_short or _has_time_to_avoid(tx, entry, gangs))
        # The state does not show this round's earlier decisions, and one may have taken a spare.
        if may_move and (tx.events or _move(tx, entry, is_short=is_short)):
            return rest
        plan_at_s = now_s + (_RETRY_S if is_short else SHORTEST_RUN_S)
    return EntryRest(rest.inputs, plan_at_s, _clear(tx, entry, gangs, repair))


def _clear(tx: Transaction, entry: Entry, gangs: list[Attempt], repair: Repair) -> float:
    """Stops the gangs whose time has come, and returns when to look again."""
    again_s = tx.now_s + SHORTEST_RUN_S  # a job that starts meanwhile is not due to leave before then
    if tx.now_s < entry.spec.from_s:  # unless it was let in for a time limit, which may be raised
        again_s = min(again_s, entry.ask_by_s(tx.state.tenancy.root.max_grace_s))
    for gang in gangs:
        job = gang.job
        if job.spec.preemptible or gang.run is None:
            ask_by_s = entry.ask_by_s(tx.state.grace_s(job))
            again_s = min(again_s, ask_by_s - notice_s(job))
            tx.wake_at(ask_by_s)
            if job not in tx.handled and len(tx.events) < _MAX_EVENTS and _leaves_now(tx, gang, ask_by_s):
                _send_away(tx, entry, gang, repair)
    return again_s


def _has_time_to_avoid(tx: Transaction, entry: Entry, gangs: list[Attempt]) -> bool:
    """Whether a gang cannot leave with its work, and other nodes could still be cleared on time."""
    state = tx.state
    return tx.now_s + SHORTEST_RUN_S < entry.ask_by_s(state.tenancy.root.max_grace_s) and any(
        obstacle_of(state, entry, gang, tx.now_s) >= Obstacle.UNSAVED for gang in gangs
    )


def _move(tx: Transaction, entry: Entry, *, is_short: bool) -> bool:
    """Work that cannot be saved is put at risk only to replace lost nodes, and if the operator allowed it."""
    others = (other for other in tx.state.calendar.values() if other is not entry)
    worst = Obstacle.UNSAVED if is_short and entry.spec.stop_unsaved else Obstacle.LATE
    nodes = Planner(tx.state, entry, others, tx.now_s).choose(worst)
    if nodes is None or (names := names_of(nodes)) == entry.names:
        return False
    given_up = nodes_in_use(tx.state, entry).difference(nodes)
    if any(
        sound_gpus(entry, node) == node.type.gpus for node in given_up
    ):  # its jobs would lose their shelter
        return False
    tx.events.append(EntryMoved(tx.now_s, entry.spec.name, names))
    return True


def _leaves_now(tx: Transaction, gang: Attempt, ask_by_s: float) -> bool:
    """A job on a timer leaves just after its last checkpoint, and a replica while its siblings serve."""
    job, now_s = gang.job, tx.now_s
    if now_s < ask_by_s - notice_s(job) or not tx.state.is_reachable(gang):
        return False
    if now_s >= ask_by_s:
        return True
    if replica := job.membership.replica:
        service = tx.state.services.live.get(replica.service)
        return service is None or all(
            is_ready(each, tx.state.silent) and each not in tx.handled for each in service.kind.members
        )
    tx.await_saves()
    return is_safe_to_stop(gang, now_s)


def _send_away(tx: Transaction, entry: Entry, gang: Attempt, repair: Repair) -> None:
    """A plain job queues again. A slice or a replica goes straight on, where there is room."""
    job, successor = gang.job, None
    with tx.containing(job):
        if gang.run and (job.kind.name == "slice" or job.membership.replica):
            with tx.minding_calendar(job):
                successor = repair(tx, gang) or replacement(tx, gang)
        tx.relocate(Stop(gang, "migrated", entry.reason, successor))
