"""Which blocked job is next, for each GPU model and under each ceiling."""

from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core.fairness.accounts import ROOT
from spanloom_gateway.core.job import Attempt, Job
from spanloom_schemas.log.decisions import JobReserved

# A tenant's path and a model. The root's path with a model, or a tenant at its ceiling with none.
Place = tuple[str, str | None]


class Reservation(Struct, frozen=True):
    """It names no GPUs: the job starts wherever those placed before it leave room first."""

    job: Job
    tenant: str
    since: int  # gangs with a later serial jumped it
    jumpers: dict[Attempt, None]  # those of them that are kept; not filed under a ceiling
    jumped_gpus: Counter[str]  # theirs, by cluster


def places_of(event: JobReserved) -> list[Place]:
    return [(event.tenant, model) for model in event.models or (None,)]


class Reservations:
    def __init__(self) -> None:
        self.by_place: dict[Place, Reservation] = {}
        self._places: dict[Job, list[Place]] = {}

    def of(self, job: Job) -> list[Reservation]:
        return [self.by_place[place] for place in self._places.get(job, ())]

    def make(self, job: Job, event: JobReserved, serial: int) -> None:
        for place in places_of(event):
            made = Reservation(job, event.tenant, serial, {}, Counter())
            if before := self.by_place.get(place):
                self._places[before.job].remove(place)
                if before.job.tenant == job.tenant:  # a tenant that reorders its own jobs keeps its turn
                    made = replace(before, job=job)
            self.by_place[place] = made
            self._places.setdefault(job, []).append(place)

    def count(self, attempt: Attempt, times: int) -> None:
        """For a gang that has just been placed, or that has just begun to leave."""
        for reservation in self.by_place.values():
            if reservation.tenant == ROOT and attempt.serial > reservation.since:
                if times > 0:
                    reservation.jumpers[attempt] = None
                else:
                    del reservation.jumpers[attempt]
                for cluster, holds in attempt.footprint.nodes.items():
                    reservation.jumped_gpus[cluster] += holds.gpu_count * times

    def drop(self, job: Job) -> None:
        for place in self._places.pop(job, ()):
            del self.by_place[place]
