"""What some attempts need of the fabric."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from spanloom_gateway.core.job import Attempt
from spanloom_gateway.core.topology.spine import Link
from spanloom_schemas.log.fabric import PartitionMembers

Seat = tuple[str, str]  # a cluster and one of its nodes


def switched_links(attempt: Attempt) -> list[Link]:
    return [link for link in attempt.footprint.links.mbps if link.switch]


def circuits_needed(attempts: Iterable[Attempt]) -> Counter[tuple[str, str]]:
    """By the link's ends. Two attempts of one job, as in a slice's resize, carry the same traffic."""
    by_job: dict[Link, dict[str, int]] = defaultdict(dict)
    for attempt in attempts:
        for link in switched_links(attempt):
            own, job = by_job[link], attempt.job.id
            own[job] = max(own.get(job, 0), attempt.footprint.links.mbps[link])
    return Counter({link.between: link.circuits_for(sum(own.values())) for link, own in by_job.items()})


def members_needed(
    live: Iterable[Attempt], keeping: Iterable[Attempt], before: Iterable[PartitionMembers]
) -> tuple[PartitionMembers, ...]:
    """All the NICs of the live attempts, and those of the others that were members before."""
    needed, admitted = _nics_by_seat(live), _admitted(before)
    for seat, nics in _nics_by_seat(keeping).items():
        if seat in admitted:
            needed[seat] |= nics.intersection(admitted[seat])
    return _as_members(needed)


def members_in_both(
    one: Iterable[PartitionMembers], other: Iterable[PartitionMembers]
) -> tuple[PartitionMembers, ...]:
    first, second = _admitted(one), _admitted(other)
    return _as_members({seat: {*first[seat]} & {*second[seat]} for seat in first.keys() & second.keys()})


def _as_members(needed: dict[Seat, set[str]]) -> tuple[PartitionMembers, ...]:
    alike: dict[tuple[str, tuple[str, ...]], list[str]] = defaultdict(list)
    for (cluster, node), nics in sorted(needed.items()):
        alike[cluster, tuple(sorted(nics))].append(node)
    return tuple(PartitionMembers(*shared, tuple(nodes)) for shared, nodes in alike.items())


def is_among(attempt: Attempt, members: Iterable[PartitionMembers]) -> bool:
    admitted = _admitted(members)
    return all(
        seat in admitted and nics.issubset(admitted[seat]) for seat, nics in _nics_by_seat([attempt]).items()
    )


def _admitted(members: Iterable[PartitionMembers]) -> dict[Seat, tuple[str, ...]]:
    return {(each.cluster, node): each.nics for each in members for node in each.nodes}


def _nics_by_seat(attempts: Iterable[Attempt]) -> dict[Seat, set[str]]:
    nics: dict[Seat, set[str]] = defaultdict(set)
    for placement in (attempt.placement for attempt in attempts):
        for part in placement.parts:
            for node, at in zip(part.nodes, part.devices, strict=True):
                nics[part.cluster, node].update(placement.devices[at].nics)
    return nics
