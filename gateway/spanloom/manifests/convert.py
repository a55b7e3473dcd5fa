"""Converts a workload's pod sets to one job."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from spanloom.manifests import kueue, rendezvous
from spanloom.manifests.job_file import Entry
from spanloom.manifests.objects import Json, Note, Object
from spanloom.manifests.pod_sets import PodSet, Workload, uses_cluster_dns, with_first_worker_address
from spanloom_schemas.errors import InputError
from spanloom_schemas.parsing.convert import convert_tree
from spanloom_schemas.spec.job import JobSpec, Role


def entry_of(manifest: Object, name: str, workload: Workload, notes: list[Note]) -> Entry:
    pod_sets = [pods for pods in workload.pod_sets if pods.count]
    workload, queue = replace(workload, pod_sets=pod_sets), kueue.queue_of(manifest.metadata)
    if workload.first_host and (subdomain := pod_sets[0].template["spec"].get("subdomain")):
        pod_sets = [with_first_worker_address(pods, workload.first_host, subdomain) for pods in pod_sets]
    notes.extend(_unequal_pod_notes(pod_sets))
    if workload.suspended and queue is None:  # with a queue, it only waits for Kueue
        notes.append(Note("spec", "it is suspended, but the job may start at once"))
    *counted, last = map(_role, pod_sets)
    job: Json = {"name": name, "tenant": queue, "roles": [*counted, replace(last, workers=None)]}
    if uses_cluster_dns(pod_sets):
        job["within"] = "cluster"  # a cluster's DNS knows only its own pods
    job |= _size(pod_sets) | workload.settings | kueue.settings_of(manifest.metadata, workload, notes)
    spec = _validate(job)
    if rendezvous.reorders_ranks(spec):
        notes.append(Note("spec", rendezvous.INSTEAD))
    return Entry(
        manifest.kind,
        spec,
        gpus=workload.at_once * sum(pods.count * pods.needs.gpus for pods in pod_sets),
        workers=workload.at_once * sum(pods.count for pods in pod_sets),
        queue=queue,
    )


def _validate(job: Json) -> JobSpec:
    try:
        return convert_tree(msgspec.json.decode(msgspec.json.encode(job)), JobSpec)
    except InputError as error:
        raise InputError(f"the job that it makes is not valid: {error}") from None


def _role(pods: PodSet) -> Role:
    # A cluster that runs Kueue would otherwise queue the pods a second time.
    metadata = {
        kind: {key: text for key, text in texts.items() if not key.startswith(kueue.PREFIX)}
        for kind, texts in pods.template["metadata"].items()
    }
    return Role(pods.name, pods.template | {"metadata": metadata}, pods.count, pods.group_size)


def _size(pod_sets: list[PodSet]) -> Json:
    """Returns the job's size keys. A job's workers are equal, so each is as large as the largest pod."""
    requests, workers = [pods.needs for pods in pod_sets], sum(pods.count for pods in pod_sets)
    vendors, models = ({getattr(pod, key) for pod in requests} - {None} for key in ("vendor", "model"))
    if len(vendors) > 1 or len(models) > 1:
        asked = " and ".join(sorted(vendors if len(vendors) > 1 else models))
        cause = f"a job's GPUs are all of one model, but its roles ask for {asked}"
        raise InputError(cause, place="spec")
    size: Json = {
        "gpus": workers * max(pod.gpus for pod in requests),
        "workers": workers,
        "per_worker": {key: max(getattr(pod, key) for pod in requests) for key in ("cpus", "memory_gib")},
        "accelerator": {"vendor": next(iter(vendors), None), "models": list(models) or None},
    }
    graces_s = {pods.written.spec.termination_grace_period_seconds for pods in pod_sets}
    if stated := [grace_s for grace_s in graces_s if grace_s is not None]:
        size["checkpoint_grace_s"] = max(stated)
    return size


def _unequal_pod_notes(pod_sets: list[PodSet]) -> Iterator[Note]:
    largest = max(pod_sets, key=lambda pods: (pods.needs.gpus, pods.count))
    for pods in pod_sets:
        if (gpus := pods.needs.gpus) < (max_gpus := largest.needs.gpus):
            instead = (
                f"workers are equal, so each of these pods has and is charged for {max_gpus} GPUs, not {gpus}"
            )
            yield Note(pods.place, instead)
        if (selector := pods.written.spec.node_selector) and selector != largest.written.spec.node_selector:
            yield Note(f"{pods.place}.spec.nodeSelector", "it narrows the nodes of every role")
