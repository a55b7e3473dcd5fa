"""What must hold of a `RegionState` after every event, found by counting again from the live attempts."""

from collections import Counter, defaultdict

import msgspec

from spanloom_gateway.core.queries.jobs import count_jobs, state_of
from spanloom_gateway.core.state.arrays import as_array
from spanloom_gateway.core.state.job import Phase
from spanloom_gateway.core.state.resources import gpu_amounts
from spanloom_gateway.core.state.saving import cannot_save
from spanloom_gateway.core.state.services import as_service
from spanloom_gateway.core.state.slices import as_slice, slice_of
from spanloom_gateway.core.topology.node import CLOSED, OPEN, SUSPECT, THROTTLED
from spanloom_schemas.spec.region import CLASSES
from spanloom_schemas.values import to_milli
from tests.support.loads import link_loads

_HOST = ("cpus", "memory_gib", "rdma_gbps")


def check(state):
    _check_attempts(state)
    _check_nodes(state)
    _check_links(state)
    _check_tenants(state)
    _check_gang_index(state)
    _check_ledgers(state)
    _check_queue(state)
    _check_agenda(state)
    _check_slices(state)
    _check_gpu_time(state)
    for array in filter(None, map(as_array, state.jobs.by_age)):
        assert array.has_started == any(copy.attempt for copy in array.members)
    assert count_jobs(state) == Counter(map(state_of, state.jobs.by_age))


def fingerprint(state):
    """Plain data that differs whenever anything but a cache does. States from one log have equal ones."""
    return {
        "region": (state.log.id, state.log.incarnation, state.config, sorted(state.silent)),
        "nodes": {
            (node.cluster, node.name): (
                *(node.type.profile, node.leaf and node.leaf.index, node.availability[1:], node.held),
                *(node.doubly_held, node.host_used, node.health, node.faulty, node.throttled, node.excluded),
                node.dead_nics,
            )
            for node in _nodes(state)
        },
        "loads": link_loads(state.federation),
        "links": {
            between: vars(link) | {"ports": [own.used for own in link.ports]}
            for between, link in state.federation.spine.links.items()
        },
        "booked": +state.federation.booked_gpus,
        "tenants": {
            path: (
                dict(each.used),
                dict(each.active),
                dict(each.floor),
                sorted(gang.id for gang in each.gangs),
            )
            for path, each in state.accounts.items()
        },
        "offenders": {
            name: (list(each.failures), dict(each.judged))
            for name, each in state.offenders.items()
            if each.failures or each.judged
        },
        "calendar": [
            (
                each.spec,
                each.names,
                each.has_begun,
                [(node.name, node.in_maintenance) for node in each.nodes],
            )
            for each in state.calendar.values()
        ],
        "vetting": state.vetting.save(),
        "reservations": {
            place: (each.job.id, each.since) for place, each in state.reservations.by_key.items()
        },
        "jobs": [
            _fields(
                job,
                attempt=job.attempt and job.attempt.id,
                demand=None if job.outcome else job.demand,
                successor=job.successor and job.successor.id,
                runs=[_fields(run) for run in job.runs],
                kind=(job.kind.name, sorted(each.id for each in job.kind.members), _kind_fields(job)),
                membership=_fields(job.membership, slice=job.slice_name, array=job.array_id),
                placements=_fields(job.placements),
                retries=_fields(job.retries),
                saving=_fields(job.saving),
                gpu_time=None,
            )
            for job in state.jobs.by_age
        ],
        "attempts": [
            _fields(attempt, job=None, run=None, footprint=list(attempt.footprint.nodes))
            for attempt in state.attempts.values()
        ],
        "sets": [
            [attempt.id for attempt in each] for each in (state.attempts.claims, state.attempts.leaving)
        ],
        "queue": {key: [job.id for job in jobs] for key, jobs in _lines(state).items()},
        "agenda": (state.deadlines.next_s(), [job.id for job in state.deadlines.due(float("inf"))]),
        "gpu_time": (
            _fields(
                state.ledger.save(), tenants={key: _fields(own) for key, own in state.ledger.tenants.items()}
            ),
            [_fields(job.gpu_time) for job in state.jobs.by_age],
        ),
        "request_keys": dict(state.jobs.request_keys),
        "took_a_turn": set(state.jobs.preempted_peers),
    }


def _fields(struct, **instead):
    values = msgspec.structs.asdict(struct) | instead
    return {key: each.copy() if isinstance(each, dict | set) else each for key, each in values.items()}


def _kind_fields(job):
    if array := as_array(job):
        return array.unsuccessful
    return _slice_fields(job.kind) if as_slice(job) else as_service(job)


def _slice_fields(own):
    waiting = sorted(job.id for job in own.queue.bucket_of)
    attempts = [each.id for each in own.attempts]
    return (
        own.backing and own.backing.id,
        [job.id for job in own.members],
        waiting,
        attempts,
        own.idle_since_s,
    )


def _outer(state):
    return [attempt for attempt in state.attempts.values() if not slice_of(attempt.job)]


def _gpus(attempt):
    devices = attempt.placement.devices
    return [
        (part.cluster, node, gpu)
        for part in _booked_parts(attempt)
        for node, at in zip(part.nodes, part.devices, strict=True)
        for gpu in devices[at].gpus
    ]


def _check_slices(state):
    for job in state.jobs.by_age:
        if own := as_slice(job):
            inside = [each for each in state.attempts.values() if slice_of(each.job) is own]
            assert list(own.attempts) == [each for each in inside if each.footprint.nodes]
            taken = [gpu for each in inside for gpu in _gpus(each)]
            assert len(taken) == len(set(taken)) == own.busy_gpus
            running = {gpu for each in inside if each.run for gpu in _gpus(each)}
            assert running <= set(_gpus(own.backing) if own.backing else ()), "a job runs outside its slice"
            members = [each for each in state.jobs.by_age if slice_of(each) is own and not each.outcome]
            assert list(own.members) == members
            assert set(own.queue.bucket_of) == {
                each for each in members if each.is_waiting and not job.outcome
            }
            assert (own in state.slices.emptying) == bool(job.outcome and members)


def _nodes(state):
    return [node for cluster in state.clusters.values() for node in cluster.nodes.values()]


def _is_ending(attempt):
    return attempt.is_leaving or (attempt.all_gone and attempt.run is not None)


def _booked_parts(attempt):
    """A part that has gone is free once its gang is leaving, or once the whole run has gone."""
    frees = _is_ending(attempt)
    own = as_slice(attempt.job)
    under_jobs = (
        {name for each in own.attempts for name in each.footprint.nodes}
        if own and own.backing is attempt
        else ()
    )
    return [
        part
        for part in attempt.placement.parts
        if not (frees and part.cluster in attempt.gone) or part.cluster in under_jobs
    ]


def _hosts(attempt):
    spec, workers = attempt.job.spec, sum(len(part.workers) for part in attempt.placement.parts)
    sets = [(each.per_worker, each.workers) for each in spec.worker_sets] or [(spec.per_worker, workers)]
    return [host for asked, n in sets for host in [[to_milli(getattr(asked, key)) for key in _HOST]] * n]


def _sizes(attempt):
    placement = attempt.placement
    rows = sorted(row for part in placement.parts for row in zip(part.workers, part.devices, strict=True))
    return [len(placement.devices[at].gpus) for _, at in rows]


def _check_attempts(state):
    live = list(state.attempts.values())
    assert set(state.attempts.claims) == {attempt for attempt in live if attempt.phase is Phase.CLAIMED}
    assert set(state.attempts.leaving) == {attempt for attempt in _outer(state) if attempt.is_leaving}
    current = {each for job in state.jobs.by_age for each in (job.attempt, job.successor) if each}
    assert current == {attempt for attempt in live if attempt.phase is not Phase.ABORTED}
    for attempt in live:
        assert list(attempt.footprint.nodes) == [part.cluster for part in _booked_parts(attempt)]
        assert attempt in current or attempt.footprint.nodes, "an aborted attempt outlived its parts"
    for job in state.jobs.by_age:
        assert job.successor is None or (job.attempt.is_leaving and job.successor.phase is Phase.CLAIMED)
        open_runs = [run for run in job.runs if run.end_s is None]
        assert open_runs == ([job.attempt.run] if job.attempt and job.attempt.run else [])


def _holdings(state):
    holders, host = defaultdict(lambda: defaultdict(list)), defaultdict(lambda: (0, 0, 0))
    for attempt in _outer(state):
        if as_slice(attempt.job) and attempt.phase is Phase.ABORTED and attempt.all_gone:
            for cluster, name, gpu in (gpu for each in as_slice(attempt.job).attempts for gpu in _gpus(each)):
                holders[cluster, name][gpu].append(attempt)
            continue
        hosts = _hosts(attempt)
        for part in _booked_parts(attempt):
            for worker, name, at in zip(part.workers, part.nodes, part.devices, strict=True):
                key = part.cluster, name
                host[key] = tuple(map(sum, zip(host[key], hosts[worker], strict=True)))
                for gpu in attempt.placement.devices[at].gpus:
                    holders[key][gpu].append(attempt)
    return holders, host


def _check_nodes(state):
    holders, host = _holdings(state)
    for node in _nodes(state):
        key = node.cluster, node.name
        shared = {gpu: own for gpu, own in holders[key].items() if len(own) > 1}
        for own in shared.values():
            roles = sorted((attempt.phase is Phase.CLAIMED, attempt.is_leaving) for attempt in own)
            assert roles == [(False, True), (True, False)], "only a claim and a leaving gang share a GPU"
        assert node.held == sum(1 << gpu for gpu in holders[key])
        assert node.doubly_held == sum(1 << gpu for gpu in shared)
        assert node.host_used == tuple(map(sum, zip(host[key], node.foreign_host, strict=True)))
        _check_room(node)
    for cluster in state.clusters.values():
        for leaf in cluster.leaves:
            rooms = Counter()
            for at, node in enumerate(leaf.nodes):
                rooms[node.availability] += 1 << at
            assert leaf.nodes_by_availability == dict(rooms)


def _check_room(node):
    throttled = node.health == "throttled" or node.throttled
    closed = (
        node.health in ("faulty", "down") or node.drained or node.in_maintenance or node.closed is not None
    )
    sound = SUSPECT if node.standing == "suspect" else OPEN
    condition = CLOSED if closed or node.standing == "closed" else THROTTLED if throttled else sound
    free = node.type.all_gpus & ~node.held & ~node.faulty & ~node.foreign & ~node.unknown
    kept = max(free.bit_count() - max(node.missing - node.faulty.bit_count(), 0), 0)
    free = sum([1 << gpu for gpu in range(node.type.gpus) if free >> gpu & 1][:kept])
    kind, built = node.availability[0], node.type.profile.wiring.nics
    assert kind is node.type or node.dead_nics
    assert [nic.name for nic in kind.profile.wiring.nics] == [
        n.name for n in built if n.name not in node.dead_nics
    ]
    left = (total - used for total, used in zip(kind.host, node.host_used, strict=True))
    assert node.availability[1:6] == (free, *left, condition)


def _check_links(state):
    reserved = Counter()
    for attempt in _outer(state):
        for hold in attempt.placement.spine if _booked_parts(attempt) else ():
            reserved[hold.between] += to_milli(hold.gbps)
    for between, link in state.federation.spine.links.items():
        assert link.reserved_mbps == reserved[between]


def _check_tenants(state):
    """GPU cores and HBM are taken from the charge, for a node may have changed type since."""
    used, kept = defaultdict(Counter), defaultdict(Counter)
    for attempt in _outer(state):
        if attempt.phase is Phase.ABORTED or not _booked_parts(attempt):
            continue
        placement = attempt.placement
        workers = sum(len(part.workers) for part in placement.parts)
        charge = Counter(attempt.charge)
        asked = [each.gpus_per_worker for each in attempt.job.spec.worker_sets for _ in range(each.workers)]
        assert _sizes(attempt) == (asked or [len(placement.devices[0].gpus)] * workers)
        assert charge["gpus"] == 1000 * sum(_sizes(attempt))
        assert charge["spine_gbps"] == to_milli(placement.spine_gbps)
        assert [charge[resource] for resource in _HOST] == [*map(sum, zip(*_hosts(attempt), strict=True))]
        steps = attempt.job.tenant.split("/")
        for depth in range(len(steps) + 1):
            used["/".join(steps[:depth])] += charge
            kept["/".join(steps[:depth])] += Counter() if _is_ending(attempt) else charge
    _add_idle_gpus(
        used, [each for each in _outer(state) if each.phase is not Phase.ABORTED and _booked_parts(each)]
    )
    _add_idle_gpus(kept, [each for each in _outer(state) if not _is_ending(each) and _booked_parts(each)])
    for path, account in state.accounts.items():
        assert (account.used, account.active) == (dict(used[path]), dict(kept[path]))
        assert set(account.gangs) == {
            each
            for each in _outer(state)
            if each.job.tenant == path and not _is_ending(each) and _booked_parts(each)
        }


def _check_gang_index(state):
    by_node = defaultdict(Counter)
    for gang in (gang for account in state.accounts.values() for gang in account.gangs):
        for node, gpus in (worker for part in gang.footprint.nodes.values() for worker in part):
            by_node[node][gang] += gpus.bit_count()
    assert state.tenancy.gang_index.by_node == {node: dict(gangs) for node, gangs in by_node.items()}


def _add_idle_gpus(totals, attempts):
    in_use = Counter()
    for attempt in attempts:
        for node, gpus in attempt.charge.workers if attempt.placement.sole_tenant else ():
            in_use[attempt.job.tenant, node] += gpus
    for (tenant, node), gpus in in_use.items():
        steps = tenant.split("/")
        for depth in range(len(steps) + 1):
            totals["/".join(steps[:depth])] += gpu_amounts(node.type.profile, max(node.type.gpus - gpus, 0))


def _check_ledgers(state):
    unfinished = [job for job in state.jobs.by_age if job.outcome is None]
    assert +state.jobs.unfinished == Counter(job.tenant for job in unfinished if not as_array(job))
    assert state.jobs.unfinished_bytes.total() == sum(job.size_bytes for job in unfinished)
    workers = (_sizes(each).count(0) for each in state.attempts.values())
    assert state.attempts.gpuless_workers.total() == sum(workers)


def _check_gpu_time(state):
    ledger, accounts = state.ledger, state.ledger.tenants.values()
    held = sum(each.gpus for each in _outer(state) if each.run and each.run.end_s is None)
    counted = sum(each.working_gpus + each.serving_gpus + each.unused_gpus for each in accounts)
    assert held == ledger.held_gpus == counted
    unstarted = [each.job for each in _outer(state) if each is each.job.attempt and not each.run]
    waiting = sum(job.spec.gpus for job in (*state.queue.bucket_of, *unstarted))
    assert waiting == ledger.waiting_gpus == sum(each.waiting_gpus for each in accounts)


def _lines(state):
    return {
        (
            leaf.path,
            line.class_rank,
            line.priority,
            line.preemptible,
            line.pins_for_s,
            line.request.demand,
            line.request.sizes,
        ): line.jobs
        for leaf, lines in state.queue.by_leaf.items()
        for line in lines
    }


def _check_queue(state):
    waiting = defaultdict(list)
    for job in state.jobs.by_age:
        if job.is_waiting and not slice_of(job):
            rank = CLASSES.index(job.spec.job_class)
            pins_s = (job.spec.time_limit_s or float("inf")) if cannot_save(job) else 0
            waiting[
                job.tenant, rank, job.priority, job.spec.preemptible, pins_s, job.demand, job.sizes
            ].append(job)
    assert _lines(state) == waiting
    idle = (job for job in state.jobs.by_age if not (job.outcome or job.attempt or job.is_waiting))
    idle = (job for job in idle if not job.has_finished)
    assert state.dormant.keys() == {job for job in idle if not as_array(job)}
    assert all(each.job.is_waiting for each in state.reservations.by_key.values())


def _check_agenda(state):
    due = sorted((job for job in state.jobs.by_age if job.due_s() is not None), key=lambda job: job.due_s())
    assert state.deadlines.due(float("inf")) == due
    assert state.deadlines.next_s() == (due[0].due_s() if due else None)
