"""Decides the commands about the calendar. An entry that could not be kept is refused."""

from collections import Counter
from collections.abc import Collection

from msgspec.structs import replace

from spanloom_gateway.core.commands import AddEntry, CancelEntry, RefusedError
from spanloom_gateway.core.decide.admission import resolve, why_never
from spanloom_gateway.core.decide.calendar.planning import (
    Obstacle,
    Planner,
    as_job,
    gangs_on,
    names_of,
    obstacle_of,
)
from spanloom_gateway.core.decide.handlers.nodes import find_nodes
from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.calendar import Entry
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.resources import Amounts
from spanloom_gateway.core.state.tenancy import Tenancy
from spanloom_gateway.core.topology.node import Node
from spanloom_schemas.errors import count, describe_unknown, first_few
from spanloom_schemas.log.decisions import Decision, EntryAdded, EntryEnded, EntryMoved
from spanloom_schemas.spec.calendar import EntrySpec, TenantGpus
from spanloom_schemas.spec.region import RegionConfig

_MAX_ENTRIES = 256
_MAX_AHEAD_S = 5 * 366 * 86400  # which also catches a time given in milliseconds
_CLOCK_SKEW_S = 300


def add(state: RegionState, command: AddEntry, now_s: float) -> list[Decision]:
    spec = command.spec
    if same := state.calendar.get(spec.name):
        if same.spec == spec:  # a request that was sent again
            return []
        raise RefusedError("conflict", f"name: the calendar already has {spec.name}; cancel it first")
    _check_spec(spec, now_s)
    if len(state.calendar) >= _MAX_ENTRIES:
        raise RefusedError("conflict", f"the calendar holds at most {_MAX_ENTRIES} entries; cancel some")
    entry = Entry(EntryAdded(now_s, command.actor, spec, {}), {}, {})
    moves: list[Decision] = []
    if out := spec.maintenance:
        names = find_nodes(state, out.cluster, out.nodes or (), out.domain or ())
        entry.nodes = state.nodes_named({out.cluster: names or tuple(state.clusters[out.cluster].nodes)})
        _check_way_is_clear(state, entry, now_s)
        moves += _move_aside(state, entry, now_s)
    elif spec.booking:
        entry.nodes = dict.fromkeys(_choose_nodes(state, entry, spec.booking, now_s))
        entries = [*state.calendar.values(), entry]
        if over := _exceeded_ceiling(state.tenancy, entry, entries):
            raise RefusedError("over_ceiling", f"with its other bookings, {over.path} would pass its ceiling")
        _check_floors(state, state.tenancy.root.full_floor, entries, [entry])
        _check_way_is_clear(state, entry, now_s)
    return [replace(entry.added, nodes=names_of(entry.nodes)), *moves]


def cancel(state: RegionState, command: CancelEntry, now_s: float) -> list[Decision]:
    if command.name not in state.calendar:
        raise RefusedError("not_found", describe_unknown("entry", command.name, state.calendar))
    return [EntryEnded(now_s, command.name, command.actor)]


def check_config(state: RegionState, config: RegionConfig) -> None:
    """Refuses a configuration under which an entry could not be kept."""
    tenancy = Tenancy(config)
    for name, entry in state.calendar.items():
        account = tenancy.accounts.get(entry.tenant) if entry.tenant else tenancy.root
        if account is None or (entry.tenant and account.children):
            problem = f"tenant {entry.tenant} cannot be removed or given children"
        elif gone := [cluster for cluster in entry.names if cluster not in account.clusters]:
            problem = f"cluster {gone[0]} must stay" + (f" open to {entry.tenant}" if entry.tenant else "")
        elif over := _exceeded_ceiling(tenancy, entry, state.calendar.values()):
            problem = f"the ceiling of {over.path} must cover what is booked"
        else:
            continue
        raise RefusedError("conflict", f"{problem} while {name} is in the calendar")
    tenancy.set_capacity(state.tenancy.capacity)
    before = state.tenancy.root.full_floor
    raised = {key: floor for key, floor in tenancy.root.full_floor.items() if floor > before.get(key, 0)}
    _check_floors(state, raised, state.calendar.values(), state.calendar.values())


def _exceeded_ceiling(tenancy: Tenancy, entry: Entry, entries: Collection[Entry]) -> Account | None:
    """Returns a branch, above the entry's tenant, that would at some time have more than its ceiling."""
    for branch in tenancy.accounts[entry.tenant].lineage if entry.tenant else ():
        own = [
            (each.spec, each.spec.booking.gpus)
            for each in entries
            if each.spec.booking
            and each.overlaps(entry)
            and branch in tenancy.accounts.get(each.spec.booking.tenant, tenancy.root).lineage
        ]
        for first, _ in own if "gpus" in branch.ceiling else ():
            booked = sum(gpus for spec, gpus in own if spec.from_s <= first.from_s < spec.to_s)
            if booked * 1000 > branch.ceiling["gpus"]:
                return branch
    return None


def _check_spec(spec: EntrySpec, now_s: float) -> None:
    problems = {
        "give exactly one of `booking` and `maintenance`": bool(spec.booking) == bool(spec.maintenance),
        "it must end after it begins": spec.to_s <= spec.from_s,
        "its start has passed; begin now or later": spec.from_s < now_s - _CLOCK_SKEW_S,
        "its end has passed": spec.to_s <= now_s,
        "it must end within five years": spec.to_s > now_s + _MAX_AHEAD_S,
    }
    if problem := next((problem for problem, is_found in problems.items() if is_found), None):
        raise RefusedError("invalid_entry", problem)


def _choose_nodes(state: RegionState, entry: Entry, asked: TenantGpus, now_s: float) -> list[Node]:
    account, job = state.accounts.get(asked.tenant), as_job(asked)
    resolved = resolve(
        state, replace(job, job_class=account.classes[0]) if account and account.classes else job
    )
    if reason := why_never(state, resolved.account, job, resolved.demand):
        raise RefusedError(reason.code, f"no job of {count(asked.gpus, 'GPU')} could run: {reason.message}")
    if nodes := Planner(state, entry, state.calendar.values(), now_s).choose(Obstacle.PINNED):
        return nodes
    rivals = [name for name, other in state.calendar.items() if other.overlaps(entry)]
    beside = f" beside {first_few(rivals)}" if rivals else ""
    raise RefusedError(
        "conflict",
        f"the healthy nodes have no room for {count(asked.gpus, 'GPU')}{beside}; "
        "book fewer, or at another time",
    )


def _check_way_is_clear(state: RegionState, entry: Entry, now_s: float) -> None:
    obstacles = {gang: obstacle_of(state, entry, gang, now_s) for gang in gangs_on(state, entry.nodes)}
    if entry.spec.stop_unsaved:  # such a job still gets its grace
        for gang in [gang for gang, obstacle in obstacles.items() if obstacle is Obstacle.UNSAVED]:
            is_late = entry.comes_within(state.grace_s(gang.job), now_s)
            obstacles[gang] = Obstacle.LATE if is_late else Obstacle.NONE
    if (worst := max(obstacles.values(), default=Obstacle.NONE)) is Obstacle.NONE:
        return
    jobs = [gang.job for gang, obstacle in obstacles.items() if obstacle is worst]
    problem = {
        Obstacle.PINNED: "are not preemptible, and have no time limit that ends first; give them one",
        Obstacle.UNSAVED: "would lose work that they cannot save in time; `stop_unsaved` allows that",
        Obstacle.LATE: f"need up to {max(map(state.grace_s, jobs)):g} s to leave; begin later than that",
    }[worst]
    names = first_few([job.spec.name for job in jobs])
    raise RefusedError("conflict", f"it needs the nodes of jobs ({names}) that {problem}")


def _move_aside(state: RegionState, maintenance: Entry, now_s: float) -> list[EntryMoved]:
    """Finds other nodes for each tenant that has some of these at the time."""
    entries, moves = dict(state.calendar), []
    for name, entry in state.calendar.items():
        if (
            entry.tenant
            and entry.overlaps(maintenance)
            and not entry.nodes.keys().isdisjoint(maintenance.nodes)
        ):
            others = [maintenance, *(other for other in entries.values() if other is not entry)]
            worst = Obstacle.UNSAVED if entry.spec.stop_unsaved else Obstacle.LATE
            if not (nodes := Planner(state, entry, others, now_s).choose(worst)):
                raise RefusedError(
                    "conflict",
                    f"booking {name} has some of these nodes, and no others will do; choose another time",
                )
            entries[name] = replace(entry, nodes=dict.fromkeys(nodes))
            moves.append(EntryMoved(now_s, name, names_of(nodes)))
    return moves


def _check_floors(
    state: RegionState, floors: Amounts, entries: Collection[Entry], checked: Collection[Entry]
) -> None:
    """Refuses to promise a GPU twice: what tenants have at any one time must leave room for every floor."""
    built = Counter({f"gpus/{model}": gpus for model, gpus in state.federation.gpus_by_model().items()})
    built["gpus"] = built.total()
    if not (floors := {key: floor // 1000 for key, floor in floors.items() if key in built}):
        return
    for time_s in sorted({entry.spec.from_s for entry in entries}):
        active = [entry for entry in entries if entry.spec.from_s <= time_s < entry.spec.to_s]
        for entry in (entry for entry in active if entry.tenant and entry in checked):
            taken = Counter[str]()
            for node in {node for each in active for node in each.nodes}:
                taken.update(dict.fromkeys(("gpus", f"gpus/{node.type.profile.model}"), node.type.gpus))
            for key, floor in floors.items():
                if taken[key] and (left := built[key] - taken[key]) < floor:
                    raise RefusedError(
                        "conflict",
                        f"booking {entry.spec.name} would leave {left:,} {key} for floors of {floor:,}; "
                        "book fewer GPUs, or lower the floors",
                    )
            break
