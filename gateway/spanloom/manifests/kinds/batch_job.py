"""Reads a batch/v1 Job, and gives its pods the labels and variables that its controller would."""

from typing import Literal

from msgspec.structs import replace

from spanloom.manifests.objects import Json, Model, Note, Object, PositiveSize, Size
from spanloom.manifests.pod_sets import (
    JOB_ID,
    ROLE_INDEX,
    PodSet,
    Workload,
    with_identity,
    with_variables,
)

_PREFIX = "batch.kubernetes.io/"


class JobSpec(Model, frozen=True):
    template: Json
    parallelism: PositiveSize = 1
    completions: PositiveSize | None = None
    completion_mode: Literal["Indexed", "NonIndexed"] | None = None
    backoff_limit: Size = 6
    active_deadline_seconds: PositiveSize | None = None
    suspend: bool = False

    @property
    def runs_in_waves(self) -> bool:
        return (self.completions or 0) > self.parallelism


class Job(Object, frozen=True):
    spec: JobSpec

    def workload(self, name: str, pod_sets: list[PodSet], notes: list[Note]) -> Workload:
        spec, is_indexed = self.spec, self.spec.completion_mode == "Indexed"
        settings = {"retries": spec.backoff_limit, "time_limit_s": spec.active_deadline_seconds}
        if not spec.runs_in_waves:
            pods = as_job(pod_sets[0], name, ROLE_INDEX if is_indexed else None)
            return Workload([pods], f"{name}-0" if is_indexed else None, settings, spec.suspend)
        # Pods that need not run together do not form a gang.
        instead = f"its {spec.completions} pods become an array of jobs, and as many run as there is room for"
        notes.append(Note("spec.parallelism", instead))
        pods = replace(pod_sets[0], count=1)
        pods = as_job(pods, name, "$(SPANLOOM_ARRAY_INDEX)" if is_indexed else None)
        return Workload([pods], None, settings | {"array": spec.completions}, spec.suspend, spec.parallelism)


def as_job(pods: PodSet, job: str, index: str | None) -> PodSet:
    """Adds the Job controller's labels. `index` is a pod's completion index, or None if not Indexed."""
    names = {"job-name": job, "controller-uid": JOB_ID}
    labels = names | {f"{_PREFIX}{key}": value for key, value in names.items()}
    if index is None:
        return with_identity(pods, labels, {})
    indexed = {f"{_PREFIX}job-completion-index": index}
    pods = with_identity(pods, labels | indexed, indexed, hostname=f"{job}-{index}")
    return with_variables(pods, {"JOB_COMPLETION_INDEX": index}, override=False)
