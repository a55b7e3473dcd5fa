"""What a pod's status says of its worker."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from spanloom_edge.backends.kubernetes.client.objects import ContainerStatus, Pod
from spanloom_edge.backends.kubernetes.pods.admission import MAX_MESSAGE
from spanloom_edge.backends.kubernetes.pods.identity import is_gated

State = Literal[
    "pending", "starting", "unschedulable", "uncreatable", "unready", "ready", "finished", "failed", "lost"
]

_HOPELESS = ("InvalidImageName", "ErrImageNeverPull")
_PULL_TROUBLES = (*_HOPELESS, "ErrImagePull", "ImagePullBackOff", "ImageInspectError", "RegistryUnavailable")
_ORDINARY_WAITS = ("", "ContainerCreating", "PodInitializing")


class Reading(Struct, frozen=True):
    state: State
    message: str = ""  # words that follow the worker's name
    exit_code: int | None = None
    may_run: bool = True  # false once the worker's process has exited, or never will start


DELETED = Reading("lost", "lost its pod, which was deleted", may_run=False)


def read(pod: Pod, container: str) -> Reading:
    """Only `container` is the worker: the rest are its sidecars."""
    reading = _read(pod, container)
    return replace(reading, may_run=reading.exit_code is None and not pod.has_ended)


def _read(pod: Pod, container: str) -> Reading:
    main = _status_of(pod, container)
    ending = main.state.terminated if main else None
    code = ending.exit_code if ending else None
    if disruption := pod.condition("DisruptionTarget", "True"):
        return Reading("lost", _said("was evicted", disruption.reason, disruption.message), code)
    # A worker that obeys SIGTERM exits with 0, and has not finished for all that.
    if pod.metadata.deletion_timestamp:
        return Reading("lost", DELETED.message, code)
    if ending and code == 0:
        return Reading("finished", exit_code=0)
    if ending:
        # The container's own message can quote its command, which is private.
        cause = pod.status.reason or ending.reason
        return Reading(
            "failed", f"exited with code {code}" + (f" ({cause})" if cause not in ("", "Error") else ""), code
        )
    return _read_failure(pod) if pod.has_ended else _read_start(pod)


def image_digest(pod: Pod, container: str) -> str | None:
    main = _status_of(pod, container)
    return (main.image_id.rpartition("@")[2].rpartition("//")[2] or None) if main else None


def has_run(pod: Pod, container: str) -> bool:
    main = _status_of(pod, container)
    return main is not None and main.state.waiting is None


def _read_failure(pod: Pod) -> Reading:
    for init in pod.status.init_container_statuses:
        if (ending := init.state.terminated) and ending.exit_code:
            return Reading("failed", f"had an init container exit with code {ending.exit_code}")
    return Reading("lost", _said("was turned away by its node", pod.status.reason, pod.status.message))


def _read_start(pod: Pod) -> Reading:
    if pod.condition("Ready", "True"):
        return Reading("ready")
    for status in (*pod.status.init_container_statuses, *pod.status.container_statuses):
        if (wait := status.state.waiting) and wait.reason not in _ORDINARY_WAITS:
            what = "cannot pull its image" if wait.reason in _PULL_TROUBLES else "cannot start a container"
            return Reading(
                "failed" if wait.reason in _HOPELESS else "uncreatable",
                _said(what, wait.reason, wait.message),
            )
    unbound = pod.condition("PodScheduled", "False")
    if unbound and unbound.reason != "SchedulingGated":
        return Reading("unschedulable", _said("cannot be bound to its node", unbound.reason, unbound.message))
    if pod.status.phase == "Running":
        why = pod.condition("Ready", "False")
        return Reading("unready", _said("never became ready", *((why.reason, why.message) if why else ())))
    return Reading("pending") if is_gated(pod) else Reading("starting", f"never started: {_hindrance(pod)}")


def _hindrance(pod: Pod) -> str:
    """A volume that will not mount shows only in events, and to the pod's status is just a slow start."""
    if pod.spec.scheduling_gates:
        return f"it is behind the scheduling gate {pod.spec.scheduling_gates[0].name}"
    if not pod.spec.node_name:
        return "no scheduler has bound it"
    return "a volume, its network, an image pull or an init container held it up"


def _status_of(pod: Pod, container: str) -> ContainerStatus | None:
    return next((status for status in pod.status.container_statuses if status.name == container), None)


def _said(what: str, *details: str) -> str:
    return ": ".join(filter(None, (what, *details)))[:MAX_MESSAGE]
