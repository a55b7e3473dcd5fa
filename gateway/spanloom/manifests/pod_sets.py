"""A manifest's pods that share a template, and what a controller adds to them."""

from collections.abc import Callable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from spanloom.manifests.needs import Needs, Pod, needs_of
from spanloom.manifests.shapes import PLACEHOLDER, Json, Note, shaped, unread
from spanloom_schemas.errors import errors_under

# Besides the usual ones: what the edge fills in for each worker, even in labels and host names.
JOB_ID = "$(SPANLOOM_JOB_ID)"
WORKER = "$(SPANLOOM_WORKER)"
ROLE_INDEX = "$(SPANLOOM_ROLE_INDEX)"

_TAKEN_OUT = {
    "nodeName": "Spanloom chooses the nodes",
    "schedulerName": "Spanloom schedules the gang",
    "schedulingGates": "Spanloom schedules the gang",
    "priorityClassName": "give the job a --class or a --priority",
    "priority": "give the job a --class or a --priority",
}


class PodSet(Struct, frozen=True):
    name: str
    count: int
    place: str  # of its template
    worker_place: str  # of the container that is the worker
    written: Pod
    needs: Needs
    template: Json  # as the edge is to get it
    group_size: int | None = None


class Workload(Struct, frozen=True):
    """A manifest with its controller's part played."""

    pod_sets: list[PodSet]  # in the order of the gang's workers
    first_host: str | None  # worker 0's host name
    settings: Json  # fields of the job
    suspended: bool = False
    at_once: int = 1  # how many such gangs it asks for
    group_domain: str | None = None  # a node label: each group is to lie within one of its values


def read_pod_set(name: str, count: int, template: Json, place: str, notes: list[Note]) -> PodSet:
    with errors_under(place):
        pod = shaped(template, Pod)
        needs = needs_of(pod.spec)
    notes.extend(Note(f"{place}.{note.place}", note.instead) for note in _doubts(pod, template))
    spec = {key: value for key, value in template["spec"].items() if key not in _TAKEN_OUT}
    # The edge takes the first container for the worker.
    ranks = [(not each.has_gpus, each.name != "pytorch") for each in pod.spec.containers]
    order = sorted(range(len(ranks)), key=ranks.__getitem__)
    spec["containers"] = [spec["containers"][index] for index in order]
    metadata = {"labels": pod.metadata.labels, "annotations": pod.metadata.annotations}
    return PodSet(
        name,
        count,
        place,
        f"{place}.spec.containers[{order[0]}]",
        pod,
        needs,
        {"metadata": metadata, "spec": spec},
    )


def with_identity(
    pods: PodSet, labels: Mapping[str, str], annotations: Mapping[str, str], **spec: str
) -> PodSet:
    old = pods.template["metadata"]
    metadata = {"labels": old["labels"] | labels, "annotations": old["annotations"] | annotations}
    return replace(pods, template={"metadata": metadata, "spec": pods.template["spec"] | spec})


def with_variables(pods: PodSet, variables: Mapping[str, str], *, override: bool) -> PodSet:
    """They come first, so that the template's own can refer to them."""

    def add(container: Json) -> Json:
        own = [each for each in container.get("env", ()) if not (override and each["name"] in variables)]
        taken = {each["name"] for each in own}
        added = [{"name": name, "value": value} for name, value in variables.items() if name not in taken]
        return container | {"env": added + own}

    return with_containers(pods, add)


def with_containers(pods: PodSet, change: Callable[[Json], Json]) -> PodSet:
    spec = pods.template["spec"]
    changed = {key: list(map(change, spec[key])) for key in ("containers", "initContainers") if key in spec}
    return replace(pods, template=pods.template | {"spec": spec | changed})


def _doubts(pod: Pod, template: Json) -> Iterator[Note]:
    yield from unread({key: value for key, value in template.items() if key != "spec"}, pod)
    spec = template["spec"]
    for key, instead in _TAKEN_OUT.items():
        if spec.get(key) and spec[key] != "default-scheduler":
            yield Note(f"spec.{key}", instead)
    for place, container in pod.spec.every_container():
        if found := PLACEHOLDER.search(container.image):
            yield Note(f"{place}.image", f"nothing fills in {found[0]}")
        for index, variable in enumerate(container.env):
            if PLACEHOLDER.fullmatch(variable.value):
                yield Note(f"{place}.env[{index}].value", f"nothing fills in {variable.value}")
            if variable.value_from.field_ref.field_path == "metadata.name":
                instead = "the edge names the pods; their host names are the controller's"
                yield Note(f"{place}.env[{index}].valueFrom", instead)
