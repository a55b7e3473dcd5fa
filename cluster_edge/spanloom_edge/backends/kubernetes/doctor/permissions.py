"""Checks with the API server that the edge has every permission that its mode needs."""

import asyncio
from collections.abc import Iterator

import msgspec
from msgspec import Struct

from spanloom_edge.backends.kubernetes.client.api import Api
from spanloom_edge.backends.kubernetes.doctor.findings import Finding
from spanloom_edge.backends.kubernetes.front_door.store import SPANLOOM_JOB, watched_kinds
from spanloom_schemas.spec.edge import EdgeConfig, FrontDoor

_REVIEWS = "/apis/authorization.k8s.io/v1"
_DRA, _LEASES = "resource.k8s.io", "coordination.k8s.io"
_IN_EACH_NAMESPACE = (
    ("pods", "", ("create", "patch", "delete")),
    ("events", "", ("list",)),
    ("poddisruptionbudgets", "policy", ("list", "create", "delete")),
    ("resourceclaims", _DRA, ("create", "delete")),
    ("computedomains", "resource.nvidia.com", ("create", "delete")),
    ("services", "", ("get", "list", "create", "patch", "delete")),
    ("networkpolicies", "networking.k8s.io", ("list", "create", "patch", "delete")),
)


class _Action(Struct, frozen=True, omit_defaults=True):
    verb: str
    resource: str
    group: str = ""
    subresource: str = ""
    namespace: str = ""
    name: str = ""

    def __str__(self) -> str:
        where = f"in namespace {self.namespace}" if self.namespace else "across the cluster"
        return f"{self.verb} {'/'.join(filter(None, (self.resource, self.subresource, self.name)))} {where}"


async def check_permissions(api: Api, config: EdgeConfig, service_account: str | None) -> list[Finding]:
    """Checks the named service account in the Lease's namespace, or else the caller."""
    if service_account is None:
        review = await api.call("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {"metadata": {}})
        user, path = msgspec.json.decode(review)["status"]["userInfo"]["username"], "selfsubjectaccessreviews"
        subject = {}
    else:
        user = f"system:serviceaccount:{config.lease.namespace}:{service_account}"
        path = "subjectaccessreviews"
        groups = ["system:serviceaccounts", f"system:serviceaccounts:{config.lease.namespace}"]
        subject = {"user": user, "groups": [*groups, "system:authenticated"]}

    async def is_allowed(action: _Action) -> bool:
        spec = subject | {"resourceAttributes": msgspec.to_builtins(action)}
        reply = await api.call("POST", f"{_REVIEWS}/{path}", {"spec": spec})
        return bool(msgspec.json.decode(reply)["status"]["allowed"])

    needed = list(_needed(config))
    answers = await asyncio.gather(*map(is_allowed, needed))
    remedy = f"install the edge's chart with this file's `namespaces` and `mode: {config.mode}`, or grant it"
    findings = [
        Finding("permissions", "failed", f"{user} may not {action}.", remedy)
        for action, allowed in zip(needed, answers, strict=True)
        if not allowed
    ]
    if config.mode != "observe" and not config.namespaces:
        remedy = "map each tenant, or `*`, to one in `namespaces`"
        findings.append(Finding("permissions", "failed", "No tenant has a namespace for its pods.", remedy))
    return findings or [Finding("permissions", "ok", f"{user} may do all that mode {config.mode} needs.")]


def _needed(config: EdgeConfig) -> Iterator[_Action]:
    for resource, group in (("nodes", ""), ("pods", ""), ("resourceslices", _DRA), ("resourceclaims", _DRA)):
        yield from (_Action(verb, resource, group) for verb in ("list", "watch"))
    if config.mode == "observe":
        return
    lease = config.lease
    yield _Action("create", "leases", _LEASES, namespace=lease.namespace)
    for verb in ("get", "update"):
        yield _Action(verb, "leases", _LEASES, namespace=lease.namespace, name=lease.name)
    for namespace in sorted(set(config.namespaces.values())):
        for resource, group, verbs in _IN_EACH_NAMESPACE:
            yield from (_Action(verb, resource, group, namespace=namespace) for verb in verbs)
        yield _Action("get", "pods", subresource="log", namespace=namespace)
        for verb in ("get", "create"):
            yield _Action(verb, "pods", subresource="exec", namespace=namespace)
        yield _Action("patch", "pods", subresource="resize", namespace=namespace)
        yield _Action("get", "namespaces", namespace=namespace, name=namespace)
    if config.front_door.namespaces:
        yield from _needed_by_front_door(config.front_door)


def _needed_by_front_door(door: FrontDoor) -> Iterator[_Action]:
    kinds = watched_kinds(door)
    for kind in (SPANLOOM_JOB, *kinds):
        yield from (_Action(verb, kind.plural, kind.api_group) for verb in ("list", "watch"))
    for namespace in sorted(door.namespaces):
        yield from (_Action(verb, "pods", namespace=namespace) for verb in ("patch", "delete"))
        yield _Action("patch", "pods", subresource="status", namespace=namespace)
        yield _Action("create", "events", namespace=namespace)
        yield _Action("patch", SPANLOOM_JOB.plural, SPANLOOM_JOB.api_group, "status", namespace)
        for kind in (kind for kind in kinds if kind.suspend):
            yield _Action("patch", kind.plural, kind.api_group, namespace=namespace)
