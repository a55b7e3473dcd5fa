"""Converts a workload's pod sets to one job."""

import msgspec
from msgspec.structs import replace

from spanloom.manifests import kueue, rendezvous
from spanloom.manifests.job_file import Entry
from spanloom.manifests.objects import Json, Note, Object
from spanloom.manifests.pod_sets import PodSet, Workload, uses_cluster_dns, with_first_worker_address
from spanloom_schemas.errors import InputError
from spanloom_schemas.parsing.convert import convert_tree
from spanloom_schemas.spec.job import JobSpec, PerWorker, Role


def entry_of(manifest: Object, name: str, workload: Workload, notes: list[Note]) -> Entry:
    pod_sets, queue = workload.pod_sets, kueue.queue_of(manifest.metadata) or workload.queue
    if workload.first_host and (subdomain := pod_sets[0].template["spec"].get("subdomain")):
        pod_sets = [with_first_worker_address(pods, workload.first_host, subdomain) for pods in pod_sets]
    if workload.suspended and queue is None:  # with a queue, it only waits for Kueue
        notes.append(
            Note("spec", "it is suspended, but the job may start at once; `spanloom suspend` holds it back")
        )
    is_sized_by_role = _differ(pod_sets) and not workload.settings.get("min_gpus")
    # Naming every role would say no more than naming none, and would keep the job in one cluster.
    ends_with = () if all(pods.name in workload.ends_with for pods in pod_sets) else workload.ends_with
    *counted, last = (_role(pods, is_sized_by_role, pods.name in ends_with) for pods in pod_sets)
    job: Json = {"name": name, "tenant": queue, "roles": [*counted, replace(last, workers=None)]}
    if uses_cluster_dns(pod_sets):
        job["within"] = "cluster"  # a cluster's DNS knows only its own pods
    job |= (
        _size(pod_sets, is_sized_by_role)
        | workload.settings
        | kueue.settings_of(manifest.metadata, workload, notes)
    )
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


def _differ(pod_sets: list[PodSet]) -> bool:
    """Returns whether the pods differ in their size, or in the nodes that they accept."""
    asked = [
        (pods.needs, pods.written.spec.node_selector, pods.written.spec.affinity.get("nodeAffinity"))
        for pods in pod_sets
    ]
    return any(each != asked[0] for each in asked)


def _role(pods: PodSet, has_own_size: bool, ends_job: bool) -> Role:
    # A cluster that runs Kueue would otherwise queue the pods a second time.
    metadata = {
        kind: {key: text for key, text in texts.items() if not key.startswith(kueue.PREFIX)}
        for kind, texts in pods.template["metadata"].items()
    }
    role = Role(
        pods.name, pods.template | {"metadata": metadata}, pods.count, pods.group_size, ends_job=ends_job
    )
    own = PerWorker(pods.needs.cpus, pods.needs.memory_gib)
    return replace(role, gpus_per_worker=pods.needs.gpus, per_worker=own) if has_own_size else role


def _size(pod_sets: list[PodSet], is_sized_by_role: bool) -> Json:
    requests, workers = [pods.needs for pods in pod_sets], sum(pods.count for pods in pod_sets)
    vendors, models = ({getattr(pod, key) for pod in requests} - {None} for key in ("vendor", "model"))
    if len(vendors) > 1 or len(models) > 1:
        asked = " and ".join(sorted(vendors if len(vendors) > 1 else models))
        cause = f"a job's GPUs are all of one model, but its roles ask for {asked}; choose one"
        raise InputError(cause, place="spec")
    size: Json = {
        "gpus": sum(pods.count * pods.needs.gpus for pods in pod_sets),
        "workers": workers,
        "accelerator": {"vendor": next(iter(vendors), None), "models": list(models) or None},
    }
    if not is_sized_by_role:  # an elastic job's workers are equal, so each is as large as its largest pod
        size["per_worker"] = {
            key: max(getattr(pod, key) for pod in requests) for key in ("cpus", "memory_gib")
        }
    graces_s = {pods.written.spec.termination_grace_period_seconds for pods in pod_sets}
    if stated := [grace_s for grace_s in graces_s if grace_s is not None]:
        size["checkpoint_grace_s"] = max(stated)
    return size
