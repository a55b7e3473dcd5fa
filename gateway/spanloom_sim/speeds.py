"""`speed: modelled`: each run's speed under its placement and its neighbours, and the time lost to them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack

from spanloom_gateway.core.cost.gangs import cost_of
from spanloom_gateway.core.cost.links import Demands
from spanloom_gateway.core.cost.model import Cost
from spanloom_gateway.core.elasticity import resized
from spanloom_gateway.core.state.job import Attempt
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.topology.load import Sender
from spanloom_gateway.core.topology.spine import Link
from spanloom_schemas.log.gang import AttemptId
from spanloom_sim.pace import Pace


class ModelledRun:
    def __init__(self, tenant: str, gpus: int, pace: Pace) -> None:
        self.tenant, self.gpus, self.pace = tenant, gpus, pace
        self.best_step_s: float = 0  # if only its hosts limited it
        self.saved_loss_s: float = 0  # the time lost in work that is saved
        self.is_live = True

    def loss_s(self, now_s: float) -> float:
        return max(self.pace.elapsed_s(now_s) - self.pace.progress_s(now_s), 0)

    def mean_speed(self, now_s: float) -> float:
        elapsed_s = self.pace.elapsed_s(now_s)
        return self.pace.progress_s(now_s) / elapsed_s if elapsed_s else self.pace.speed


class _Links:
    """The links that a gang uses. Its speed can change only when their loads do."""

    def __init__(self, cost: Cost, spine: list[Link]) -> None:
        uses = (use for flow in cost.flows for use in flow.channels)
        self._channels = list({channel: None for use in uses for channel in use.channels})
        self._tori = [use.load(Demands(0, 0), 0) for flow in cost.flows for use in flow.tori]
        self._spine = spine
        self._seen: object = None

    def have_changed(self) -> bool:
        """Returns whether any load differs from that at the last call."""
        before = self._seen
        self._seen = (
            [channel.load for channel in self._channels],
            [own.torus.loads[own.links].tobytes() for own in self._tori],
            [(link.reserved_mbps, link.working_mbps) for link in self._spine],
        )
        return self._seen != before


class ModelledSpeeds:
    """Follows the runs of jobs that have a `model`."""

    def __init__(self, state: RegionState) -> None:
        self._state = state
        self.runs: dict[AttemptId, ModelledRun] = {}
        self._new: list[AttemptId] = []
        self._watched: dict[AttemptId, _Links] = {}  # those that have links to share

    def begin(self, attempt: AttemptId, pace: Pace) -> None:
        gang = self._state.attempts[attempt]
        if (
            gang.job.demand.model
            and gang.gpus
            and gang.job.spec.kind == "job"
            and not gang.job.membership.replica
        ):
            self.runs[attempt] = ModelledRun(gang.job.tenant, gang.gpus, pace)
            self._new.append(attempt)

    def saved(self, attempt: AttemptId, now_s: float) -> None:
        if run := self.runs.get(attempt):
            run.saved_loss_s = run.loss_s(now_s)

    def end(self, attempt: AttemptId, now_s: float, *, has_finished: bool) -> None:
        """Unsaved work is all counted as redone, however slow it was, unless nobody will do it again."""
        if (run := self.runs.get(attempt)) and run.is_live:
            run.is_live = False
            self._watched.pop(attempt, None)
            if has_finished or self._state.jobs[attempt.job].outcome == "cancelled":
                self.saved(attempt, now_s)

    def update(self, set_speed: Callable[[AttemptId, float], None]) -> None:
        """Prices the new runs and those whose links' loads have changed. Call it when the region is still."""
        if not (self._new or self._watched):
            return
        load = self._state.federation.load
        with ExitStack() as stack:
            for claim in self._state.attempts.claims:  # it is booked, but sends nothing until its victims go
                stack.enter_context(load.without(claim.footprint.links.sender))
            load.refresh()
            due = [attempt for attempt, links in self._watched.items() if links.have_changed()]
            due += [attempt for attempt in self._new if self.runs[attempt].is_live]
            self._new = []
            for attempt in due:
                speed = self._price(self._state.attempts[attempt])
                if speed is not None and speed != self.runs[attempt].pace.speed:
                    set_speed(attempt, speed)

    def _price(self, gang: Attempt) -> float | None:
        federation, placement = self._state.federation, gang.placement
        with federation.load.without(_sender_of(gang)):
            placed = cost_of(federation, resized(gang.job.demand, placement.gpus), placement)
        if placed is None:
            return None
        cost, run = placed.cost, self.runs[gang.id]
        if cost.uses_links and gang.id not in self._watched:
            federation.load.refresh()
            spine = [federation.spine.links[hold.between] for hold in placement.spine]
            self._watched[gang.id] = links = _Links(cost, spine)
            links.have_changed()
        run.best_step_s = cost.traffic.step_s + cost.unlimited_s()
        return min(run.best_step_s / (cost.traffic.step_s + cost.seconds), 1)

    def losses(self, now_s: float) -> Iterator[tuple[str, float, float]]:
        """Yields each run's tenant, and the GPU-seconds lost in its saved and in its unsaved work."""
        for run in self.runs.values():
            unsaved_s = run.loss_s(now_s) - run.saved_loss_s if run.is_live else 0
            yield run.tenant, run.gpus * run.saved_loss_s, run.gpus * unsaved_s

    def mean_speed(self, now_s: float) -> float | None:
        """Returns the mean over all runs, weighted by their GPU time."""
        runs = self.runs.values()
        elapsed = sum(run.gpus * run.pace.elapsed_s(now_s) for run in runs)
        return sum(run.gpus * run.pace.progress_s(now_s) for run in runs) / elapsed if elapsed else None


def _sender_of(gang: Attempt) -> Sender | None:
    """A slice's traffic stands for that of its jobs."""
    owner = gang.job.membership.slice.attempt if gang.job.membership.slice else gang
    return owner.footprint.links.sender if owner else None
