"""Reads a pod's resource claims. Those for whole GPUs become limits, and those for NICs are passed on."""

import copy
import json
import re
from collections import Counter
from collections.abc import Container, Iterable

from msgspec.structs import replace

from spanloom.manifests.objects import Json, decode
from spanloom.manifests.pod_sets import PodSet
from spanloom.manifests.resources import Pod
from spanloom_schemas.errors import InputError, errors_under, join_words, key_path
from spanloom_schemas.spec.workload_pods import GPU_VENDORS, PodSetSpec, value_at

_DEVICE_CLASS = re.compile(r'"deviceClassName": "([^"]*)"')
_NOT_GPUS = re.compile(r"compute-domain|net|rdma|efa|nic")
_GPU_CLASSES = {"gpu.nvidia.com": "nvidia.com/gpu", "gpu.amd.com": "amd.com/gpu"}
_PLAIN_REQUEST = {"name", "deviceClassName", "allocationMode", "count"}

GpuTemplates = dict[str, tuple[str, int]]  # by a claim template's name, a resource and its count


def for_whole_gpus(objects: Iterable[Json]) -> GpuTemplates:
    """Returns the claim templates that ask for a number of GPUs, and for nothing else."""
    found: dict[str, set[tuple[str, int] | None]] = {}
    for tree in objects:
        if tree["kind"] == "ResourceClaimTemplate":
            name, devices = str(value_at(tree, "metadata.name")), value_at(tree, "spec.spec.devices")
            found.setdefault(name, set()).add(_whole_gpus(devices))
    return {name: gpus for name, each in found.items() if len(each) == 1 and (gpus := each.pop())}


def _whole_gpus(devices: object) -> tuple[str, int] | None:
    match devices:
        case {"requests": [{**request}], **others} if not others:
            asked = request.get("exactly", request)  # before v1beta2, a request held these keys itself
        case _:
            return None
    if not (isinstance(asked, dict) and asked.keys() <= _PLAIN_REQUEST):
        return None
    resource, count = _GPU_CLASSES.get(str(asked.get("deviceClassName"))), asked.get("count", 1)
    is_counted = asked.get("allocationMode") != "All" and type(count) is int and count > 0
    return (resource, count) if resource and is_counted else None


def as_limits(pods: PodSetSpec, templates: GpuTemplates) -> PodSetSpec:
    """Turns claims for whole GPUs into limits, because the edge claims the GPUs that placement chose."""
    if not templates:
        return pods
    with errors_under(pods.place):
        written = decode(pods.template, Pod).spec
        gpus = {
            claim.name: asked
            for claim in written.resource_claims
            if (asked := templates.get(claim.resource_claim_template_name))
        }
        if not gpus:
            return pods
        spec, unused = copy.deepcopy(pods.template["spec"]), set(gpus)
        containers = (*spec["containers"], *spec.get("initContainers", ()))
        for (place, read), container in zip(written.every_container(), containers, strict=True):
            own = Counter[str]()
            for name in gpus.keys() & {claim.name for claim in read.resources.claims}:
                if read.has_gpus:
                    raise InputError("it asks for GPUs both by a claim and by a limit; keep one", place=place)
                (resource, count), resources = gpus[name], container["resources"]
                own[resource] += count
                resources["limits"] = read.resources.limits | own
                _drop(resources, "claims", {name})
                unused.discard(name)
        if unused:
            raise InputError(
                f"no container uses the claim {min(unused)!r}; remove it, "
                "or list it in a container's `resources.claims`",
                place="spec.resourceClaims",
            )
    _drop(spec, "resourceClaims", gpus)
    return replace(pods, template=pods.template | {"spec": spec})


def _drop(tree: Json, key: str, names: Container[str]) -> None:
    if kept := [claim for claim in tree.pop(key) if claim.get("name", "") not in names]:
        tree[key] = kept


def without_gpus(objects: Iterable[Json]) -> set[str]:
    """Returns the names of the claims and claim templates that the objects show to hold no GPUs."""
    names = set()
    for tree in objects:
        if tree["kind"] == "ComputeDomain":
            names.add(str(value_at(tree, "spec.channel.resourceClaimTemplate.name")))
        elif tree["kind"] in ("ResourceClaim", "ResourceClaimTemplate"):
            classes = _DEVICE_CLASS.findall(json.dumps(tree))
            if classes and all(_NOT_GPUS.search(name) and "gpu" not in name for name in classes):
                names.add(str(value_at(tree, "metadata.name")))
    return names


def check(pods: PodSet, plain: set[str]) -> None:
    """Refuses a pod that seems to have no GPUs, if one of its claims may hold some."""
    spec = pods.written.spec
    names = {
        claim.resource_claim_template_name or claim.resource_claim_name for claim in spec.resource_claims
    }
    if names - plain and not pods.needs.gpus:
        cause = (
            f"the edge claims a pod's GPUs itself; ask for {join_words(GPU_VENDORS)} under `limits` instead. "
            "A claim is read if this file has its template, for a plain count of GPUs or for NICs"
        )
        raise InputError(cause, place=key_path(pods.place, "spec.resourceClaims"))
