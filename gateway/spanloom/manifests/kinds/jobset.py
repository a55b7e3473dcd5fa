"""Reads a JobSet, and gives its pods the labels and host names that its controller would."""

from typing import Annotated, Literal

from msgspec import Meta, field

from spanloom.manifests.kinds.batch_job import JobSpec, as_job
from spanloom.manifests.objects import Json, Model, Note, Object, Size
from spanloom.manifests.pod_sets import (
    JOB_ID,
    ROLE_INDEX,
    PodSet,
    Workload,
    with_containers,
    with_identity,
)
from spanloom_schemas.errors import InputError, check_distinct, check_known, key_path
from spanloom_schemas.values import Token

EXCLUSIVE = "alpha.jobset.sigs.k8s.io/exclusive-topology"

_PREFIX = "jobset.sigs.k8s.io/"
_JOBS = "spec.replicatedJobs"
_JOB_INDEX, _GLOBAL_INDEX = "$(SPANLOOM_ROLE_GROUP)", "$(SPANLOOM_GROUP)"
_MAX_RETRIES = 10**6


class _JobMetadata(Model, frozen=True):
    annotations: dict[str, str] = field(default_factory=dict)


class _JobTemplate(Model, frozen=True):
    spec: JobSpec
    metadata: _JobMetadata = _JobMetadata()


class _ReplicatedJob(Model, frozen=True):
    name: Token
    template: _JobTemplate
    replicas: Size = 1


class _Network(Model, frozen=True):
    subdomain: str | None = None
    has_names: bool = field(default=True, name="enableDNSHostnames")


class _FailurePolicy(Model, frozen=True):
    max_restarts: Size = 0


class _SuccessPolicy(Model, frozen=True):
    operator: Literal["All", "Any"] = "All"
    target_replicated_jobs: tuple[str, ...] = ()


class _Coordinator(Model, frozen=True):
    replicated_job: str
    job_index: Size = 0
    pod_index: Size = 0


class _Spec(Model, frozen=True):
    replicated_jobs: Annotated[tuple[_ReplicatedJob, ...], Meta(min_length=1)]
    network: _Network = _Network()
    failure_policy: _FailurePolicy = _FailurePolicy()
    success_policy: _SuccessPolicy = _SuccessPolicy()
    coordinator: _Coordinator | None = None
    suspend: bool = False


class JobSet(Object, frozen=True):
    spec: _Spec

    def workload(self, name: str, pod_sets: list[PodSet], notes: list[Note]) -> Workload:
        spec = self.spec
        check_distinct("name", (job.name for job in spec.replicated_jobs), _JOBS + "[{}].name")
        jobs = {f"{_JOBS}[{i}].template": job for i, job in enumerate(spec.replicated_jobs) if job.replicas}
        for place, job in jobs.items():
            _check_runs_at_once(job.template.spec, place)
        pairs = zip(pod_sets, jobs.values(), strict=True)
        pod_sets = [_label_pods(pods, job, name, spec) for pods, job in pairs]
        specs = [job.template.spec for job in jobs.values()]
        # Each restart of the set gives its Jobs their own retries afresh.
        tries = (spec.failure_policy.max_restarts + 1) * (max(job.backoff_limit for job in specs) + 1)
        limits_s = [job.active_deadline_seconds for job in specs if job.active_deadline_seconds]
        settings = {"retries": min(tries - 1, _MAX_RETRIES), "time_limit_s": min(limits_s, default=None)}
        first_host, domain = f"{name}-{pod_sets[0].name}-0-0", self._job_domain(jobs, notes)
        ends_with = _ends_with(spec, notes)
        return Workload(
            pod_sets, first_host, settings, spec.suspend, group_domain=domain, ends_with=ends_with
        )

    def _job_domain(self, jobs: dict[str, _ReplicatedJob], notes: list[Note]) -> str | None:
        shared = self.metadata.annotations.get(EXCLUSIVE)
        domains = {job.template.metadata.annotations.get(EXCLUSIVE, shared) for job in jobs.values()}
        for place, job in jobs.items():
            for key in job.template.metadata.annotations:
                if key == EXCLUSIVE and len(domains) == 1:
                    instead = "each Job lies in one domain, but other work may share it"
                else:
                    instead = "no Job object is made"
                notes.append(Note(key_path(f"{place}.metadata.annotations", key), instead))
        return domains.pop() if len(domains) == 1 else None


def _check_runs_at_once(spec: JobSpec, place: str) -> None:
    if spec.runs_in_waves:
        cause = f"a gang runs all its pods at once, so this must not exceed parallelism, {spec.parallelism}"
        raise InputError(cause, place=f"{place}.spec.completions")


def _ends_with(spec: _Spec, notes: list[Note]) -> tuple[str, ...]:
    policy, jobs = spec.success_policy, {job.name: job.replicas for job in spec.replicated_jobs}
    for target in policy.target_replicated_jobs:
        check_known("replicated job", target, jobs, "spec.successPolicy.targetReplicatedJobs")
    if policy.operator == "Any" and sum(jobs[name] for name in policy.target_replicated_jobs or jobs) > 1:
        notes.append(Note("spec.successPolicy", "the job succeeds when all of those Jobs have, and not any"))
    return policy.target_replicated_jobs


def _label_pods(pods: PodSet, job: _ReplicatedJob, name: str, spec: _Spec) -> PodSet:
    subdomain = spec.network.subdomain or name
    jobs = str(sum(other.replicas for other in spec.replicated_jobs))
    values = {
        "jobset-name": name,
        "jobset-uid": JOB_ID,
        "replicatedjob-name": job.name,
        "replicatedjob-replicas": str(job.replicas),
        "restart-attempt": "$(SPANLOOM_EARLIER_ATTEMPTS)",
        "job-index": _JOB_INDEX,
        "job-key": f"{JOB_ID}-{_GLOBAL_INDEX}",
        "global-replicas": jobs,
        "job-global-index": _GLOBAL_INDEX,
        "group-name": "default",
        "group-replicas": jobs,
        "job-group-index": _GLOBAL_INDEX,
    }
    if coordinator := spec.coordinator:
        host = f"{name}-{coordinator.replicated_job}-{coordinator.job_index}-{coordinator.pod_index}"
        values["coordinator"] = f"{host}.{subdomain}"
        pods = with_containers(pods, lambda container: _inline_coordinator(container, values["coordinator"]))
    labels = {f"{_PREFIX}{key}": value for key, value in values.items()}
    pods = with_identity(pods, labels, labels, **({"subdomain": subdomain} if spec.network.has_names else {}))
    is_indexed = job.template.spec.completion_mode != "NonIndexed"
    return as_job(pods, f"{name}-{job.name}-{_JOB_INDEX}", ROLE_INDEX if is_indexed else None)


def _inline_coordinator(container: Json, coordinator: str) -> Json:
    """Inlines the coordinator's name in the variables that read it, so that an address can replace it."""
    paths = [f"metadata.{kind}['{_PREFIX}coordinator']" for kind in ("labels", "annotations")]
    env = [
        {"name": variable["name"], "value": coordinator}
        if variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath") in paths
        else variable
        for variable in container.get("env", ())
    ]
    return container | {"env": env}
