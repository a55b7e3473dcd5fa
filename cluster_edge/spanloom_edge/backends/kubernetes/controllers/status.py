"""Interprets pod statuses: first as each worker's state, and then as the result of the whole part."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from spanloom_edge.backends.kubernetes.client.objects import ContainerStatus, Detail, Pod
from spanloom_edge.backends.kubernetes.pods.admission import MAX_MESSAGE
from spanloom_edge.backends.kubernetes.pods.identity import is_gated
from spanloom_edge.runtime.backend import PartResult
from spanloom_schemas.log.observations import PartOutcome
from spanloom_schemas.spec.edge import EdgeConfig

State = Literal[
    "pending",
    "starting",
    "unschedulable",
    "uncreatable",  # its image or a secret is missing, or a login is refused
    "backing_off",  # between two pulls, for a cause that its status no longer gives
    "unready",
    "ready",
    "unconfirmed",  # it has exited with 0, perhaps only because its kubelet told it to
    "finished",
    "failed",
    "lost",
]

_PERMANENT_PULL_ERRORS = ("InvalidImageName", "ErrImageNeverPull")
_PULL_ERRORS = (
    *_PERMANENT_PULL_ERRORS,
    "ErrImagePull",
    "ImagePullBackOff",
    "ImageInspectError",
    "RegistryUnavailable",
)
# What registries and runtimes say when another try will not help.
_HOPELESS_PULL = re.compile(
    r"not found|manifest unknown|name unknown|no match for platform|unauthorized|authentication required"
    r"|access denied|denied:|403 forbidden",
    re.IGNORECASE,
)
_EVICTIONS = ("EvictionByEvictionAPI", "PreemptionByScheduler", "DeletionByTaintManager")  # with a grace
_KILLS = ("Evicted", "DeadlineExceeded")
_NODES_FAULT = re.compile(r"The node was low on resource|The node had condition|Pod was rejected")
_VANISHED = ("ContainerStatusUnknown", "Unknown")  # never started, or gone in a reboot: the code is made up
_START_MARGIN_S = 5  # so that the job's reason has Kubernetes' words, and not the gateway's bare timeout
_ORDINARY_WAITS = ("", "ContainerCreating", "PodInitializing")


class WorkerStatus(Struct, frozen=True):
    state: State
    message: str = ""  # a phrase that follows the worker's name
    exit_code: int | None = None
    is_evicted: bool = False  # it still has its grace
    may_run: bool = True  # false once the worker's process has exited, or never will start
    exited_at: str = ""  # by its node's clock, in RFC 3339 and UTC, so these sort as times


DELETED = WorkerStatus("lost", "lost its pod, which was deleted", may_run=False)


def worker_status(pod: Pod, container: str) -> WorkerStatus:
    """Returns the state of the worker in `container`. The pod's other containers are its sidecars."""
    status = _read(pod, container)
    main = _status_of(pod, container)
    exited_at = main and main.state.terminated and main.state.terminated.finished_at
    return replace(status, may_run=status.exit_code is None and not pod.has_ended, exited_at=exited_at or "")


def _read(pod: Pod, container: str) -> WorkerStatus:
    main = _status_of(pod, container)
    ending = main.state.terminated if main else None
    code = ending.exit_code if ending and ending.reason not in _VANISHED else None
    if disruption := pod.condition("DisruptionTarget", "True"):
        message = _message("was evicted", disruption.reason, disruption.message)
        return WorkerStatus("lost", message, code, is_evicted=disruption.reason in _EVICTIONS)
    # A worker that obeys SIGTERM exits with 0, and has not finished for all that.
    if pod.metadata.deletion_timestamp:
        return WorkerStatus("lost", DELETED.message, code)
    if pod.status.reason in _KILLS:
        return killed(f"{pod.status.reason}: {pod.status.message}", code)
    # A kubelet holds back the reason for a stop, and DisruptionTarget, until the pod's last phase.
    if code == 0 and pod.is_ending and not pod.has_ended:
        return WorkerStatus("unconfirmed", exit_code=0)
    if ending and code is not None:
        return _read_exit(code, pod.status.reason or ending.reason)
    return _read_failure(pod) if ending or pod.has_ended else _read_start(pod)


def _read_exit(code: int, cause: str) -> WorkerStatus:
    """Leaves the container's own message out, as it can quote the command, which is private."""
    if code == 0:
        return WorkerStatus("finished", exit_code=0)
    if cause in ("StartError", "ContainerCannotRun"):
        return WorkerStatus(
            "failed", "could not start its command: is it in the image, and executable?", code
        )
    detail = "" if cause in ("", "Error") else f" ({cause})"
    return WorkerStatus("failed", f"exited with code {code}{detail}", code)


def killed(cause: str, exit_code: int | None) -> WorkerStatus:
    """Returns the status of a worker that its kubelet stopped, for its pod's limits or for the node's."""
    message = _message("was stopped by its kubelet", cause.removesuffix(": "))
    return WorkerStatus("lost" if _NODES_FAULT.search(cause) else "failed", message, exit_code, may_run=False)


def image_digest(pod: Pod, container: str) -> str | None:
    main = _status_of(pod, container)
    return (main.image_id.rpartition("@")[2].rpartition("//")[2] or None) if main else None


def has_run(pod: Pod, container: str) -> bool:
    main = _status_of(pod, container)
    return main is not None and main.state.waiting is None


def _read_failure(pod: Pod) -> WorkerStatus:
    for init in pod.status.init_container_statuses:
        if (ending := init.state.terminated) and ending.exit_code and ending.reason not in _VANISHED:
            return WorkerStatus("failed", f"had an init container exit with code {ending.exit_code}")
    what = "was turned away by its node" if pod.status.reason else "lost its container, as in a reboot"
    return WorkerStatus("lost", _message(what, pod.status.reason, pod.status.message))


def _read_start(pod: Pod) -> WorkerStatus:
    if pod.condition("Ready", "True"):
        return WorkerStatus("ready")
    for status in (*pod.status.init_container_statuses, *pod.status.container_statuses):
        if (wait := status.state.waiting) and wait.reason not in _ORDINARY_WAITS:
            return _read_wait(wait)
    unbound = pod.condition("PodScheduled", "False")
    if unbound and unbound.reason != "SchedulingGated":
        return WorkerStatus(
            "unschedulable", _message("cannot be bound to its node", unbound.reason, unbound.message)
        )
    if pod.status.phase == "Running":
        why = pod.condition("Ready", "False")
        return WorkerStatus(
            "unready", _message("never became ready", *((why.reason, why.message) if why else ()))
        )
    return (
        WorkerStatus("pending")
        if is_gated(pod)
        else WorkerStatus("starting", f"never started: {_why_not_started(pod)}")
    )


def _read_wait(wait: Detail) -> WorkerStatus:
    if wait.reason not in _PULL_ERRORS:
        return WorkerStatus("uncreatable", _message("cannot start a container", wait.reason, wait.message))
    message = _message("cannot pull its image", wait.reason, wait.message)
    if wait.reason in _PERMANENT_PULL_ERRORS:
        return WorkerStatus("failed", message)
    if _HOPELESS_PULL.search(wait.message):
        return WorkerStatus("uncreatable", message)
    return WorkerStatus("backing_off" if wait.reason == "ImagePullBackOff" else "starting", message)


def _why_not_started(pod: Pod) -> str:
    """Returns why a pod has not started. Its status does not tell a failing mount from a slow start."""
    if pod.spec.scheduling_gates:
        return f"it is behind the scheduling gate {pod.spec.scheduling_gates[0].name}"
    if not pod.spec.node_name:
        return "no scheduler has bound it"
    return "a volume, its network, an image pull or an init container held it up"


def _status_of(pod: Pod, container: str) -> ContainerStatus | None:
    return next((status for status in pod.status.container_statuses if status.name == container), None)


def _message(what: str, *details: str) -> str:
    return ": ".join(filter(None, (what, *details)))[:MAX_MESSAGE]


class PartStatus:
    """Tracks a part's workers over time, and decides when the part has started and how it ended."""

    def __init__(
        self,
        config: EdgeConfig,
        workers: Iterable[int],
        start_timeout_s: float,
        is_probed: bool = False,
        ending_workers: frozenset[int] = frozenset(),
    ) -> None:
        """A probed part reports readiness separately, so it counts as started as soon as it runs."""
        self._running = ("ready", "unconfirmed", "finished", *(["unready"] if is_probed else ()))
        start_timeout_s = max(start_timeout_s - _START_MARGIN_S, start_timeout_s / 2)
        self._timeouts_s: dict[State, float] = {
            "starting": min(start_timeout_s, config.start_timeout_s or math.inf),
            "unschedulable": config.bind_timeout_s,
            "uncreatable": config.pull_timeout_s,
            "unready": config.ready_timeout_s,
        }
        self.statuses = dict.fromkeys(workers, WorkerStatus("pending"))
        self._ending_workers = ending_workers
        self.exit_codes: dict[int, int] = {}
        self._since_s: dict[tuple[int, State], float] = {}  # since when each has been so
        self._have_run: set[int] = set()
        self._crashed_at: dict[int, str] = {}

    @property
    def all_started(self) -> bool:
        return len(self._have_run) == len(self.statuses)

    def update(self, statuses: Mapping[int, WorkerStatus], now_s: float) -> None:
        for worker, status in statuses.items():
            if status.exit_code is not None:
                self.exit_codes.setdefault(worker, status.exit_code)
            if status.exit_code and status.exited_at:
                self._crashed_at.setdefault(worker, status.exited_at)
            before = self.statuses[worker]
            if status.state == "backing_off":
                status = before if before.state == "uncreatable" else replace(status, state="starting")
            if before.state not in ("finished", "failed"):  # whatever becomes of its pod
                self.statuses[worker] = status
            if status.state in self._running:
                self._have_run.add(worker)
            if status.state not in (before.state, "starting"):
                self._since_s[worker, status.state] = now_s
            if status.state != "pending":  # the whole start counts from the pod's release
                self._since_s.setdefault((worker, "starting"), now_s)

    def result(self, now_s: float) -> PartResult | None:
        """Returns the part's result, if any. A lost worker comes first, as its peers fail without it."""
        if self._ending_workers:  # the others may well fail once these have gone
            states = {self.statuses[worker].state for worker in self._ending_workers}
            if states <= {"finished", "unconfirmed"}:
                return PartResult("finished") if self._all_finished() else None
        outcomes: tuple[PartOutcome, ...] = ("lost", "failed")
        for outcome in outcomes:
            for worker, status in self.statuses.items():
                if status.state == outcome:
                    return self.naming_first(PartResult(outcome, f"worker {worker} {status.message}", worker))
        for worker, status in self.statuses.items():
            timeout_s = self._timeouts_s.get(status.state)
            if (
                timeout_s
                and worker not in self._have_run
                and now_s >= self._since_s[worker, status.state] + timeout_s
            ):
                return PartResult("failed", f"worker {worker} {status.message}", worker)
        return PartResult("finished") if self._all_finished() else None

    def naming_first(self, result: PartResult) -> PartResult:
        """Lays a failure on the worker that exited first, whichever kubelet was quickest to report."""
        crashed_at = self._crashed_at
        if result.outcome != "failed" or result.worker not in crashed_at:
            return result
        first = min(crashed_at, key=lambda worker: (crashed_at[worker], worker != result.worker))
        status = self.statuses[first]
        cause = status.message if status.state == "failed" else f"exited with code {self.exit_codes[first]}"
        return PartResult("failed", f"worker {first} {cause}", first)

    def result_while_saving(self, was_notified: bool) -> PartResult | None:
        """Returns the result once all have exited. No code is a failure, as torchrun gives 1 on success."""
        if any(status.may_run or status.state == "unconfirmed" for status in self.statuses.values()):
            return None
        return PartResult("finished" if self._all_finished() and not was_notified else "stopped")

    def _all_finished(self) -> bool:
        return all(
            self.statuses[worker].state == "finished" for worker in self._ending_workers or self.statuses
        )
