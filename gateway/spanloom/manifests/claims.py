"""Tells a pod's resource claims for NICs or an NVLink channel from those that may stand for its GPUs."""

import json
import re
from collections.abc import Iterable

from spanloom.manifests.objects import Json
from spanloom.manifests.pod_sets import PodSet
from spanloom_schemas.errors import InputError, join_words, key_path
from spanloom_schemas.spec.workload_pods import GPU_VENDORS, value_at

_DEVICE_CLASS = re.compile(r'"deviceClassName": "([^"]*)"')
_NOT_GPUS = re.compile(r"compute-domain|net|rdma|efa|nic")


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
            "If the claim is for something else, put its template in this file"
        )
        raise InputError(cause, place=key_path(pods.place, "spec.resourceClaims"))
