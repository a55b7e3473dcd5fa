"""Gives the first blocked job its reservation, and takes it from one that could no longer use it."""

from spanloom_gateway.core.booking import AtCeiling
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.elasticity import resized
from spanloom_gateway.core.fairness.accounts import ROOT
from spanloom_gateway.core.job import Job
from spanloom_gateway.core.placement.options import options_for
from spanloom_gateway.core.placement.search import Miss
from spanloom_gateway.core.placement.variants import Site
from spanloom_gateway.core.reservations import Place
from spanloom_gateway.core.scheduling.board import Board
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.shape import SLOTS, fit_of
from spanloom_schemas.log.decisions import Decision, JobReserved, ReservationLapsed


class Reserving:
    """Holders go first in their tier of the order, so a job that is tried before one outranks it."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._holders = {place: each.job for place, each in board.state.reservations.by_place.items()}
        self.tried: set[Job] = set()

    def next_for_a_model(self) -> list[Job]:
        """The holders that have not had their turn, after the jobs that a fault has put out."""
        holders = [
            *self._board.state.recovering,
            *(job for (tenant, _), job in self._holders.items() if tenant == ROOT),
        ]
        return [job for job in holders if job not in self.tried and job not in self._board.busy]

    def is_next(self, job: Job, places: list[Place]) -> bool:
        """Whether the job has or would get the reservation of some model."""
        return any(place[0] == ROOT and self._may_have(job, place) for place in places)

    def blocked(self, job: Job, places: list[Place]) -> list[Decision]:
        state, now_s = self._board.state, self._board.now_s
        won = [
            place for place in places if self._holders.get(place) is not job and self._may_have(job, place)
        ]
        self.tried.add(job)
        self._holders.update(dict.fromkeys(won, job))
        if won:
            return [
                JobReserved(now_s, job.id, won[0][0], tuple(model for _, model in won if model is not None))
            ]
        if places or not state.reservations.of(job):
            return []
        self._holders = {place: holder for place, holder in self._holders.items() if holder is not job}
        return [ReservationLapsed(now_s, job.id)]

    def _may_have(self, job: Job, place: Place) -> bool:
        holder = self._holders.get(place)
        if holder is None or holder is job or holder in self._board.busy:
            return True
        # Under a ceiling, holders wait for their tenant's turn like the rest.
        outranks = place[0] == ROOT or holder.tenant == job.tenant or holder.class_rank < job.class_rank
        return outranks and holder not in self.tried

    def places(self, job: Job, blocked: Miss | AtCeiling) -> list[Place]:
        """Where the job could be next."""
        federation = self._board.state.federation
        models = federation.cached(
            _models_with_healthy_room, (resized(job.demand, job.sizes[0]), federation.health_changes)
        )
        if isinstance(blocked, Miss):
            return [(ROOT, model) for model in models]
        return [(blocked.account.path, None)] if models else []


def _models_with_healthy_room(federation: Federation, asked: tuple[Demand, int]) -> list[str]:
    """Those on which the job would fit if all others left, as near as counting can tell."""
    options = federation.cached(options_for, asked[0])
    models = [
        variant.model
        for variant in options.local
        if any(_healthy_slots(federation, site) >= variant.workers for site in variant.sites)
    ]
    widest_mbps = max((link.working_mbps for link in federation.spine.links.values()), default=0)
    models += [
        variant.model
        for variant in options.spanning
        if variant.spine_mbps <= widest_mbps
        and sum(_healthy_slots(federation, site) for site in variant.sites) >= variant.workers
    ]
    return list(dict.fromkeys(models))


def _healthy_slots(federation: Federation, site: Site) -> int:
    if site.cluster.name in federation.silent:
        return 0
    shape = site.shape_with_throttled
    return site.slots_if_empty - sum(
        (fit_of(shape, node.type.empty_availability) & SLOTS)
        - (fit_of(shape, node.availability_if_idle()) & SLOTS)
        for node in site.cluster.degraded_nodes
        if node.leaf is not None
    )
