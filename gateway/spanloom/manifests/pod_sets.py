"""Pod sets, the pods of a workload that share a template, and the edits that a controller makes to them."""

import re
from collections.abc import Callable, Iterator, Mapping
from importlib.resources import files

from msgspec import Struct
from msgspec.structs import replace

from spanloom.manifests.objects import PLACEHOLDER, Json, Model, Note, decode, unread_keys
from spanloom.manifests.resources import Pod, PodRequests, pod_requests
from spanloom_schemas.errors import errors_under, key_path
from spanloom_schemas.spec.job import MASTER_ADDRESS
from spanloom_schemas.spec.workload_pods import PodSetSpec

# Variables that the edge fills in for each worker, even in labels and host names.
JOB_ID = "$(SPANLOOM_JOB_ID)"
WORKER = "$(SPANLOOM_WORKER)"
ROLE_INDEX = "$(SPANLOOM_ROLE_INDEX)"

_REMOVED_KEYS = {
    "nodeName": "Spanloom chooses the nodes",
    "schedulerName": "Spanloom schedules the gang",
    "schedulingGates": "Spanloom schedules the gang",
    "priorityClassName": "give the job a --class or a --priority",
    "priority": "give the job a --class or a --priority",
}
FIRST_WORKER = f"$({MASTER_ADDRESS})"


class _Volumes(Model, frozen=True):
    volumes: tuple[Json, ...] = ()


class _Storage(Model, frozen=True):
    spec: _Volumes


class _Mounts(Model, frozen=True):
    volume_mounts: tuple[Json, ...] = ()


class PodSet(Struct, frozen=True):
    name: str
    count: int
    place: str  # of its template
    worker_place: str  # of the container that is the worker
    written: Pod
    needs: PodRequests
    template: Json  # as it is sent to the edge
    group_size: int | None = None


class Workload(Struct, frozen=True):
    """A manifest as its controller would expand it."""

    pod_sets: list[PodSet]  # in the order of the gang's workers
    first_host: str | None  # worker 0's host name
    settings: Json  # fields of the job
    suspended: bool = False
    at_once: int = 1  # how many such gangs it asks for
    group_domain: str | None = None  # a node label: each group is to lie within one of its values
    ends_with: tuple[str, ...] = ()  # the pod sets whose success ends it; none: all
    queue: str | None = None  # its own scheduler's, which stands for a tenant


def read_pod_set(found: PodSetSpec, notes: list[Note]) -> PodSet:
    template, place = found.template, found.place
    with errors_under(place):
        pod = decode(template, Pod)
        needs = pod_requests(pod.spec)
    notes.extend(
        Note(f"{place}.{note.place}".lstrip("."), note.instead) for note in _template_notes(pod, template)
    )
    spec = {key: value for key, value in template["spec"].items() if key not in _REMOVED_KEYS}
    # The edge takes the first container for the worker.
    ranks = [(not container.has_gpus, container.name != "pytorch") for container in pod.spec.containers]
    order = sorted(range(len(ranks)), key=ranks.__getitem__)
    spec["containers"] = [spec["containers"][index] for index in order]
    metadata = {"labels": pod.metadata.labels, "annotations": pod.metadata.annotations}
    return PodSet(
        found.name,
        found.count,
        place,
        key_path(place, f"spec.containers[{order[0]}]"),
        pod,
        needs,
        {"metadata": metadata, "spec": spec},
        found.group_size,
    )


def with_identity(
    pods: PodSet, labels: Mapping[str, str], annotations: Mapping[str, str], **spec: str
) -> PodSet:
    old = pods.template["metadata"]
    metadata = {"labels": old["labels"] | labels, "annotations": old["annotations"] | annotations}
    return replace(pods, template={"metadata": metadata, "spec": pods.template["spec"] | spec})


def with_variables(pods: PodSet, variables: Mapping[str, str], *, override: bool) -> PodSet:
    """Adds variables to every container. They come first, so that the template's own can refer to them."""

    def add(container: Json) -> Json:
        existing = [
            variable
            for variable in container.get("env", ())
            if not (override and variable["name"] in variables)
        ]
        taken = {variable["name"] for variable in existing}
        added = [{"name": name, "value": value} for name, value in variables.items() if name not in taken]
        return container | {"env": added + existing}

    return with_containers(pods, add)


def with_containers(pods: PodSet, change: Callable[[Json], Json]) -> PodSet:
    spec = pods.template["spec"]
    changed = {key: list(map(change, spec[key])) for key in ("containers", "initContainers") if key in spec}
    return replace(pods, template=pods.template | {"spec": spec | changed})


def worker_of(pods: PodSet) -> Json:
    container: Json = pods.template["spec"]["containers"][0]
    return container


def with_worker(pods: PodSet, **keys: object) -> PodSet:
    """Sets keys of the container that is the worker."""
    spec = pods.template["spec"]
    containers = [worker_of(pods) | keys, *spec["containers"][1:]]
    return replace(pods, template=pods.template | {"spec": spec | {"containers": containers}})


def with_volume(pods: PodSet, volume: Json, path: str) -> PodSet:
    """Mounts a volume in the worker's container, unless the template has something at that path."""
    with errors_under(pods.place):
        volumes = decode(pods.template, _Storage).spec.volumes
    with errors_under(pods.worker_place):
        mounts = decode(worker_of(pods), _Mounts).volume_mounts
    if any(mount.get("mountPath") == path for mount in mounts):
        return pods
    pods = with_worker(pods, volumeMounts=[*mounts, {"name": volume["name"], "mountPath": path}])
    spec = pods.template["spec"] | {"volumes": [*volumes, volume]}
    return replace(pods, template=pods.template | {"spec": spec})


def script(name: str) -> str:
    """Returns a shell script of `scripts/`, escaped from the kubelet's expansion of `$(NAME)`."""
    return (files("spanloom.manifests") / "scripts" / name).read_text().replace("$", "$$")


def _template_notes(pod: Pod, template: Json) -> Iterator[Note]:
    yield from unread_keys({key: value for key, value in template.items() if key != "spec"}, pod)
    spec = template["spec"]
    for key, instead in _REMOVED_KEYS.items():
        if spec.get(key) and spec[key] != "default-scheduler":
            yield Note(f"spec.{key}", instead)
    for place, container in pod.spec.every_container():
        if found := PLACEHOLDER.search(container.image):
            yield Note(f"{place}.image", f"nothing fills in {found[0]}, so it is passed on as written")
        for index, variable in enumerate(container.env):
            if PLACEHOLDER.fullmatch(variable.value):
                yield Note(
                    f"{place}.env[{index}].value",
                    f"nothing fills in {variable.value}, so it is passed on as written",
                )
            if variable.value_from.field_ref.field_path == "metadata.name":
                instead = "the edge names the pods; their host names are the controller's"
                yield Note(f"{place}.env[{index}].valueFrom", instead)


def with_first_worker_address(pods: PodSet, host: str, subdomain: str) -> PodSet:
    """Replaces worker 0's host name with its address, which works from every cluster."""
    in_cluster = r"\.[a-z0-9-]+(?:\.svc(?:\.cluster\.local)?)?"
    # A bare name with no port is kept, since it may be compared with `hostname`, or name a run.
    suffix = rf"\.{re.escape(subdomain)}(?:{in_cluster})?|\.[a-z0-9-]+\.svc(?:\.cluster\.local)?|(?=:[0-9$])"
    name = re.compile(rf"(?<![\w.-]){re.escape(host)}(?:{suffix})(?![\w.-])")

    def rewrite(text: str) -> str:
        return name.sub(FIRST_WORKER, text)

    def change(container: Json) -> Json:
        words = {key: list(map(rewrite, container[key])) for key in ("command", "args") if key in container}
        env = [v | {"value": rewrite(v["value"])} if "value" in v else v for v in container.get("env", ())]
        return container | words | {"env": env}

    return with_containers(pods, change)


def uses_cluster_dns(pod_sets: list[PodSet]) -> bool:
    """Returns whether a command or a variable still relies on the cluster's DNS to find a worker."""
    specs = [pods.template["spec"] for pods in pod_sets]
    named = [spec for spec in specs if "subdomain" in spec and "hostname" in spec]
    signs = {sign for spec in named for sign in (spec["hostname"].partition("$")[0], f".{spec['subdomain']}")}
    return any(sign in text for spec in specs for text in commands_and_values(spec) for sign in signs)


def commands_and_values(spec: Json) -> Iterator[str]:
    for container in (*spec["containers"], *spec.get("initContainers", ())):
        yield " ".join((*container.get("command", ()), *container.get("args", ())))
        yield from (variable.get("value", "") for variable in container.get("env", ()))
