"""Finds the workers that their kubelet stopped, and that exited with 0. Only an event tells of some."""

from collections.abc import Collection, Iterator

from spanloom_edge.backends.kubernetes.cache import WorkerPod
from spanloom_edge.backends.kubernetes.client.api import Api, list_all
from spanloom_edge.backends.kubernetes.client.objects import Pod


def reasons_to_look_for(pod: Pod) -> Iterator[str]:
    """Yields the reason of each event with which a kubelet may stop this pod for breaking its own limits."""
    spec = pod.spec
    containers = (*spec.containers, *spec.init_containers)
    if any(each.resources.limits.storage for each in containers) or any(
        volume.empty_dir.size_limit for volume in spec.volumes
    ):
        yield "Evicted"
    if spec.active_deadline_seconds:
        yield "DeadlineExceeded"
    if any(each.liveness_probe is not None or each.startup_probe is not None for each in spec.containers):
        yield "Killing"


async def find_kills(api: Api, namespace: str, workers: Collection[WorkerPod]) -> dict[int, str]:
    """Returns, by worker, why its kubelet stopped it. That is empty for one that ended by itself."""
    by_uid = {worker.pod.metadata.uid: worker.identity for worker in workers}
    kills = {identity.worker: "" for identity in by_uid.values()}
    for reason in sorted({reason for worker in workers for reason in reasons_to_look_for(worker.pod)}):
        for event in await list_all(
            api, f"/api/v1/namespaces/{namespace}/events", fieldSelector=f"reason={reason}"
        ):
            identity, message = by_uid.get(event["involvedObject"].get("uid")), event.get("message", "")
            # Every stop of any container has a `Killing` event. A probe's names the container that failed it.
            if identity and (reason != "Killing" or f"Container {identity.container} failed" in message):
                kills[identity.worker] = f"{reason}: {message}"
    return kills
