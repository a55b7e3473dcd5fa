"""Simulates the workers: each job's progress, and when it finishes or saves a checkpoint."""

from collections.abc import Callable
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from spanloom_edge.core.instructions import Effects, Hold, Instruction, RequestCheckpoint, Start, Stop, Vet
from spanloom_edge.core.reconcile.reconciler import Reconciler
from spanloom_schemas.log.gang import AttemptId, PlacedPart
from spanloom_schemas.log.observations import Endpoint
from spanloom_schemas.spec.job import JobSpec
from spanloom_schemas.spec.scenario import ScenarioJob
from spanloom_schemas.wire.assignments import Part
from spanloom_sim.clock import Clock
from spanloom_sim.pace import Pace
from spanloom_sim.speeds import ModelledSpeeds

_PROGRAM = ("simulated",)


class _Run(Struct):
    pace: Pace
    size: float  # as a fraction of the job's full size
    work_s: float | None  # that was left when it began
    edges: list[Reconciler]
    quiet_after_s: float
    saving: bool = False
    is_hung: bool = False
    saved_s: float = 0  # the part of its work in this run that is saved
    finish_timer: int | None = None
    save_timer: int | None = None


class Workload:
    """The backend of every simulated edge. `report` receives the effects of finishes and checkpoints."""

    def __init__(
        self,
        clock: Clock,
        report: Callable[[Reconciler, Effects], None],
        speeds: ModelledSpeeds | None = None,
    ) -> None:
        self._speeds = speeds
        self._clock = clock
        self._report = report
        self._entries: dict[str, ScenarioJob] = {}
        self._saved_work_s: dict[str, float] = {}  # for each job that has run
        self._runs: dict[AttemptId, _Run] = {}

    def add(self, job_id: str, entry: ScenarioJob) -> None:
        """Registers a job's timing. Slices and replicas run until stopped, and slices never checkpoint."""
        if entry.job.kind != "job":
            checkpoint_s = None if entry.job.kind == "slice" else entry.checkpoint_s
            entry = replace(entry, runs_s=None, checkpoint_s=checkpoint_s, checkpoint_every_s=None)
        if entry.job.kind == "slice":
            entry = replace(entry, crashes_after_s=None)
        self._entries[job_id] = entry

    def as_submitted(self, job_id: str, spec: JobSpec) -> JobSpec:
        """Declares how the entry saves. It also gives it a program, or it would have no work to lose."""
        if (entry := self._entries.get(job_id)) is None or spec.kind == "slice":
            return spec
        return replace(
            spec,
            command=spec.command or (_PROGRAM if spec.kind == "job" else None),
            checkpoint_on_request=spec.checkpoint_on_request or entry.checkpoint_s is not None,
            checkpoint_every_s=spec.checkpoint_every_s or entry.checkpoint_every_s,
        )

    def restart_s(self, job_id: str) -> float:
        return self._entry(job_id).restart_s

    def _entry(self, job_id: str) -> ScenarioJob:
        """Returns a job's entry. A member of an array or a service, `PARENT-N`, uses its parent's."""
        return self._entries.get(job_id) or self._entries[job_id.rpartition("-")[0]]

    def execute(self, edge: Reconciler, instruction: Instruction) -> Effects:
        """Carries out an edge's instruction at once, and returns the edge's resulting effects."""
        if isinstance(instruction, Stop):
            self._end(instruction.attempt, has_finished=False)
            return edge.ended(instruction.attempt, "stopped")
        part = instruction.part
        if isinstance(instruction, Vet):
            return edge.vetted(part)
        if isinstance(instruction, Hold):
            return edge.held(part.attempt)
        if isinstance(instruction, Start):
            (self._runs.get(part.attempt) or self._begin(part)).edges.append(edge)
        elif isinstance(instruction, RequestCheckpoint):
            self._begin_saving(part.attempt)
        effects, serving, placed = edge.started(part.attempt), part.gang.serving, part.gang.placed
        if serving and serving.ports and 0 in placed.workers:
            effects += edge.ready(part.attempt, Endpoint(placed.nodes[0], serving.ports))
        run = self._runs.get(part.attempt)
        if isinstance(instruction, Start) and run and self._entry(part.attempt.job).checkpoint_s is not None:
            if run.pace.from_s <= self._clock.now_s:
                return effects + edge.polled(part.attempt)
            self._clock.at(run.pace.from_s, lambda: self._report(edge, edge.polled(part.attempt)))
        return effects

    def _begin(self, part: Part) -> _Run:
        job, gang = part.attempt.job, part.gang
        entry = self._entry(job)
        restart_s = entry.restart_s if job in self._saved_work_s else 0
        size = gang.gpus / entry.job.gpus if entry.job.gpus else 1
        done_s = self._saved_work_s.setdefault(job, 0)
        work_s = None if entry.runs_s is None else max(entry.runs_s - done_s, 0)
        pace = Pace(self._clock.now_s + restart_s)
        run = self._runs[part.attempt] = _Run(pace, size, work_s, [], gang.quiet_after_s)
        if self._speeds:
            self._speeds.begin(part.attempt, run.pace)
        self._plan_finish(part.attempt, run)
        self._plan_save(part.attempt, run)
        if entry.crashes_after_s is not None:
            crash = partial(self._crash_by_itself, part.attempt, entry.crashing_worker)
            self._clock.at(self._clock.now_s + entry.crashes_after_s, crash)
        return run

    def set_speed(self, attempt: AttemptId, speed: float) -> None:
        """Changes a run's speed from now on, which moves its finish and its next save."""
        run = self._runs[attempt]
        if run.saving or run.is_hung:
            return
        run.pace.set_speed(speed, self._clock.now_s)
        self._cancel_plans(run)
        self._plan_finish(attempt, run)
        self._plan_save(attempt, run)

    def hang(self, job_id: str) -> None:
        """Ends the progress of the job's present run, if it has one. Nor will the run answer a request."""
        now_s = self._clock.now_s
        for attempt, run in self._runs.items():
            if attempt.job == job_id and not run.is_hung:
                run.is_hung = True
                run.pace.stop(now_s)
                self._cancel_plans(run)
                # Its steps are seconds of work, so one that hangs at the same point each time is a loop.
                work_s = self._saved_work_s[job_id] - run.saved_s + run.pace.progress_s(now_s) * run.size
                run.edges[0].stepped(attempt, int(work_s))
                self._clock.at(now_s + run.quiet_after_s, partial(self._fall_quiet, attempt, run))

    def _fall_quiet(self, attempt: AttemptId, run: _Run) -> None:
        for edge in run.edges:
            self._report(edge, edge.fell_quiet(attempt))

    def _cancel_plans(self, run: _Run) -> None:
        for timer in (run.finish_timer, run.save_timer):
            if timer is not None:
                self._clock.cancel(timer)

    def _plan_finish(self, attempt: AttemptId, run: _Run) -> None:
        if run.work_s is not None:
            finish_s = run.pace.time_of(run.work_s / run.size)
            run.finish_timer = self._clock.at(finish_s, partial(self._finish, attempt))

    def _plan_save(self, attempt: AttemptId, run: _Run) -> None:
        if every_s := self._entry(attempt.job).checkpoint_every_s:
            work_s = run.saved_s + every_s
            save_s = run.pace.time_of(work_s / run.size)
            run.save_timer = self._clock.at(save_s, partial(self._save, attempt, work_s, False))

    def _end(self, attempt: AttemptId, *, has_finished: bool) -> None:
        if (run := self._runs.pop(attempt, None)) and self._speeds:
            run.pace.stop(self._clock.now_s)
            self._speeds.end(attempt, self._clock.now_s, has_finished=has_finished)

    def _finish(self, attempt: AttemptId) -> None:
        run = self._runs.get(attempt)
        if run is not None and not run.saving:
            self._end(attempt, has_finished=True)
            for edge in run.edges:
                self._report(edge, edge.ended(attempt, "finished"))

    def crash_on(self, cluster: str, node: str) -> None:
        """Fails the first worker that each run has on this node."""
        for attempt in [each for each in self._runs if self._entry(each.job).job.kind != "slice"]:
            for edge, placed in self._parts(attempt):
                if placed.cluster == cluster and node in placed.nodes:
                    self._crash(attempt, edge, placed.workers[placed.nodes.index(node)])

    def _crash_by_itself(self, attempt: AttemptId, worker: int) -> None:
        parts = self._parts(attempt)
        for edge, placed in parts:
            if (first := worker % sum(len(each.workers) for _, each in parts)) in placed.workers:
                self._crash(attempt, edge, first)

    def _parts(self, attempt: AttemptId) -> list[tuple[Reconciler, PlacedPart]]:
        edges = self._runs[attempt].edges if attempt in self._runs else []
        return [(edge, part.gang.placed) for edge in edges if (part := edge.part(attempt))]

    def _crash(self, attempt: AttemptId, edge: Reconciler, worker: int) -> None:
        self._end(attempt, has_finished=False)
        message = f"worker {worker} exited with code 1"
        self._report(edge, edge.ended(attempt, "failed", message, ((worker, 1),), worker))

    def _begin_saving(self, attempt: AttemptId) -> None:
        """Stops the work and starts a checkpoint. A job that cannot checkpoint works on until stopped."""
        run, checkpoint_s = self._runs.get(attempt), self._entry(attempt.job).checkpoint_s
        if run is not None and not run.saving and checkpoint_s is not None:
            run.saving = True
            run.pace.stop(self._clock.now_s)
            work_s = run.pace.progress_s(self._clock.now_s) * run.size
            self._clock.at(self._clock.now_s + checkpoint_s, partial(self._save, attempt, work_s, True))

    def _save(self, attempt: AttemptId, work_s: float, is_final: bool) -> None:
        """Keeps this much of the run's work, and reports that."""
        if (run := self._runs.get(attempt)) and is_final == run.saving and not run.is_hung:
            self._saved_work_s[attempt.job] += work_s - run.saved_s
            run.saved_s, edge = work_s, run.edges[0]
            if self._speeds:
                self._speeds.saved(attempt, self._clock.now_s)
            self._report(edge, edge.saved(attempt, f"{attempt.job}/{attempt.number}", None, is_final))
            if not is_final:
                self._plan_save(attempt, run)
