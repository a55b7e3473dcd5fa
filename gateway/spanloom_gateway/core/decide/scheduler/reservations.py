"""Gives the first blocked job its reservation, and keeps jobs that cannot save out of its way."""

from spanloom_gateway.core.decide.booking import AtCeiling
from spanloom_gateway.core.decide.preemption.candidates import goes_before, overdue_at_s
from spanloom_gateway.core.decide.scheduler.places import choose_place, is_too_small
from spanloom_gateway.core.decide.transaction import Transaction
from spanloom_gateway.core.demand import Demand
from spanloom_gateway.core.elasticity import resized
from spanloom_gateway.core.placement.options import options_for
from spanloom_gateway.core.placement.search import Miss
from spanloom_gateway.core.placement.variants import Site
from spanloom_gateway.core.state.accounts import ROOT
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.queue import ReservationKey
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.shape import SLOTS, fit_of
from spanloom_schemas.log.decisions import JobReserved, ReservationLapsed
from spanloom_schemas.log.gang import Place

_PATIENCE = 4  # times `unsaved_protection_s`, for the jobs that a holder waits for often run a day or two


class Reserver:
    """One round's view of the reservations. Holders go first, so a job tried before one outranks it."""

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self._tried: set[Job] = set()
        self._holders: dict[ReservationKey, Job] = {}
        self._places: dict[Job, Place] = {}
        for key, held in tx.state.reservations.by_key.items():
            self._holders[key] = held.job
            if held.place and not is_too_small(tx.state, held.job, held.place):
                self._places[held.job] = held.place

    def holding_leaves(self) -> int:
        """Returns a mask of the tenants with a reservation, or with a job that a fault has put out."""
        state, leaves = self._tx.state, 0
        for job in (*self._holders.values(), *state.reservations.recovering):
            leaves |= state.accounts[job.tenant].leaves
        return leaves

    def untried_holders(self) -> list[Job]:
        """Returns the jobs that a fault has put out, and then the holders of each model's reservation."""
        holders = [job for (tenant, _), job in self._holders.items() if tenant == ROOT]
        return [
            job
            for job in (*self._tx.state.reservations.recovering, *holders)
            if job not in self._tried and job not in self._tx.handled
        ]

    def keys_for(self, job: Job, obstacle: Miss | AtCeiling) -> list[ReservationKey]:
        """Returns the reservations that would be of use to a blocked job."""
        federation = self._tx.state.federation
        keys = federation.cached(_keys_of_models, (job.demand, job.sizes[0], federation.health_changes))
        return keys if isinstance(obstacle, Miss) or not keys else [(obstacle.account.path, None)]

    def is_next(self, job: Job, keys: list[ReservationKey]) -> bool:
        """Whether the job has, or would get, the reservation of some model."""
        for key in keys:  # noqa: SIM110 (every blocked job asks this, and a generator would double its cost)
            if key[0] == ROOT and self._may_have(job, key):
                return True
        return False

    def keep_turn(self, job: Job) -> None:
        """Keeps later jobs from taking over whatever reservations the job has."""
        self._tried.add(job)

    def reserve(self, job: Job, keys: list[ReservationKey]) -> None:
        """Gives a blocked job these reservations if it may have them. With no keys, its own lapse."""
        tx = self._tx
        won = [key for key in keys if self._holders.get(key) is not job and self._may_have(job, key)]
        self._tried.add(job)
        if won:
            self._holders.update(dict.fromkeys(won, job))
            tx.events.append(JobReserved(tx.now_s, job.id, won[0][0], _models_of(won)))
        elif not keys and tx.state.reservations.has_any(job):
            self._holders = {key: holder for key, holder in self._holders.items() if holder is not job}
            tx.events.append(ReservationLapsed(tx.now_s, job.id))

    def holders_ahead(self, job: Job) -> dict[Job, list[ReservationKey]]:
        """Returns the holders that a job which cannot save must not delay, with their reservations.

        In the end the job starts anyway, so that no GPU idles for ever.
        """
        tx = self._tx
        ahead: dict[Job, list[ReservationKey]] = {}
        for key, holder in self._holders.items():
            if holder is job:
                return {}
            if (
                holder not in tx.handled
                and not goes_before(job, holder)
                and (key[0] == ROOT or self._is_under(job, key[0]))
                and tx.now_s < (until_s := _held_back_until_s(tx.state, job, holder))
            ):
                tx.wake_at(until_s)
                ahead.setdefault(holder, []).append(key)
        return ahead

    def _is_under(self, job: Job, tenant: str) -> bool:
        return any(account.path == tenant for account in self._tx.state.accounts[job.tenant].lineage)

    def place_of(self, holder: Job, keys: list[ReservationKey], *, may_choose: bool) -> Place | None:
        """Returns where the holder will run, which is chosen when a job could first be in its way."""
        tx = self._tx
        if may_choose and holder not in self._places and (models := _models_of(keys)):
            place = self._places[holder] = choose_place(tx.state, holder, tx.now_s)
            # Logging the same place again would bring round after round.
            if all(held.place != place for held in tx.state.reservations.of(holder)):
                tx.events.append(JobReserved(tx.now_s, holder.id, ROOT, models, place))
        return self._places.get(holder)

    def _may_have(self, job: Job, key: ReservationKey) -> bool:
        holder = self._holders.get(key)
        if holder is None or holder is job or holder in self._tx.handled:
            return True
        # Under a ceiling, holders wait for their tenant's turn like the rest.
        outranks = key[0] == ROOT or holder.tenant == job.tenant or holder.class_rank < job.class_rank
        return outranks and holder not in self._tried


def _models_of(keys: list[ReservationKey]) -> tuple[str, ...]:
    return tuple(model for _, model in keys if model is not None)


def _held_back_until_s(state: RegionState, job: Job, holder: Job) -> float:
    since_s = holder.waiting_since_s
    if job.waiting_since_s < since_s:  # or one holder after another would starve it
        return overdue_at_s(state, job)
    return since_s + _PATIENCE * state.config.policy.unsaved_protection_s


def _keys_of_models(federation: Federation, asked: tuple[Demand, int, int]) -> list[ReservationKey]:
    demand, gpus, _ = asked  # the last is the version of the hardware's health
    return [(ROOT, model) for model in _models_with_healthy_room(federation, resized(demand, gpus))]


def _models_with_healthy_room(federation: Federation, demand: Demand) -> list[str]:
    """Returns the models on which the job would fit if all others left, as near as counting can tell."""
    options = federation.cached(options_for, demand)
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
