"""What a forecast knows of a job's needs: so many workers of one size, in certain pools."""

from collections.abc import Mapping, Set
from functools import partial

from msgspec import Struct, field

from spanloom_gateway.core.decide.booking import min_charges
from spanloom_gateway.core.decide.slices.jobs import demands_in
from spanloom_gateway.core.elasticity import resized
from spanloom_gateway.core.placement.options import options_for
from spanloom_gateway.core.placement.variants import domain_of
from spanloom_gateway.core.queries.forecast.pools import DomainOf, Pool
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.resources import Amounts
from spanloom_gateway.core.state.slices import slice_of
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.node import Node

Pools = Mapping[tuple[str, str], Pool]  # by cluster and model, or by a slice's id and ""
Closed = dict[Pool, Set[Node]]

_UNBOUND = (None, "cluster", "region")


class Way(Struct, frozen=True):
    """One way to run a job: in one pool or, if it spans, in several."""

    pools: list[Pool]
    workers: int
    worker_gpus: int
    charge: Amounts = field(default_factory=dict)
    domain_of: DomainOf | None = None  # if it must lie in one domain

    def has_gpus(self) -> bool:
        return sum([pool.free_gpus for pool in self.pools]) >= self.workers * self.worker_gpus

    def room(self, closed: Closed) -> Closed | None:
        """Returns all the nodes that it must keep off, or None if too few are left."""
        if self.domain_of:
            closed = {
                pool: pool.outside_roomiest(self.worker_gpus, nodes, self.domain_of)
                for pool, nodes in closed.items()
            }
        slots = sum([pool.slots(self.worker_gpus, nodes) for pool, nodes in closed.items()])
        return closed if slots >= self.workers else None


def is_modelled(job: Job) -> bool:
    """Whether counting nodes' free GPUs can tell when the job fits."""
    return not (job.demand.groups_within or job.demand.sets or job.demand.sole_tenant)


def ways_of(federation: Federation, pools: Pools, job: Job) -> list[Way]:
    """An elastic job is taken at its least size. One with no GPUs always fits."""
    demand = resized(job.demand, job.sizes[0])
    if not demand.gpus:
        return [Way([], 0, 1)]
    domain = None if demand.within in _UNBOUND else partial(domain_of, federation, demand.within or "")
    if slice_ := slice_of(job):
        sizes = (shaped.gpus_per_worker or 1 for shaped in demands_in(slice_, job.demand, job.sizes[:1]))
        return [Way([pools[slice_.job.id, ""]], demand.gpus // size, size, {}, domain) for size in sizes]
    options, charges = federation.cached(options_for, demand), federation.cached(min_charges, demand)
    choices = [(variant, [site]) for variant in options.local for site in variant.sites]
    choices += [(variant, list(variant.sites)) for variant in options.spanning]
    return [
        Way(
            [pools[site.cluster.name, variant.model] for site in sites],
            variant.workers,
            -(-demand.gpus // variant.workers),
            charges[variant.model, variant.workers],
            domain,
        )
        for variant, sites in choices
    ]
