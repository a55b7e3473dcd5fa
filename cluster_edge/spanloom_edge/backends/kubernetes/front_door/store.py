"""Watches the namespaces that have opted in, and keeps their workloads current."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import msgspec
from msgspec import Raw, Struct, field

from spanloom_edge.backends.kubernetes.client.api import Api, decode_reply, shallow
from spanloom_edge.backends.kubernetes.client.informer import Informer
from spanloom_edge.backends.kubernetes.client.objects import Json, Key, Metadata
from spanloom_edge.backends.kubernetes.front_door.objects import Watched, WatchedPod, api_root
from spanloom_edge.backends.kubernetes.front_door.plans import Plan, plan_of
from spanloom_edge.backends.kubernetes.front_door.workloads import Workload, workloads_of
from spanloom_schemas.errors import InputError
from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.spec.edge import FrontDoor
from spanloom_schemas.spec.workload_kinds import KINDS, WorkloadKind, find_kind

SPANLOOM_JOB = WorkloadKind("spanloom.io/v1alpha1", "SpanloomJob", "spanloomjobs")
(_POD,) = (kind for kind in KINDS if kind.kind == "Pod")


class _Head(Struct):
    metadata: Metadata


class _Namespace(Struct):
    pods: dict[str, WatchedPod] = field(default_factory=dict)  # by UID, like the owners
    owners: dict[str, Watched] = field(default_factory=dict)
    workloads: list[Workload] = field(default_factory=list)
    by_key: dict[str, Workload] = field(default_factory=dict)
    plans: dict[tuple[str, ...], Plan | str] = field(default_factory=dict)  # by their objects' versions


class Store:
    """Each kind has one watch for the whole cluster, so that more namespaces need no more connections."""

    def __init__(self, api: Api, config: FrontDoor) -> None:
        self._api, self._kinds = api, watched_kinds(config)
        self._namespaces = {name: _Namespace() for name in config.namespaces}
        self._stale: set[str] = set()
        self._seated = defaultdict[AttemptId, dict[str, WatchedPod]](dict)
        self.changed = asyncio.Event()
        self.pods = self._informer(_POD, WatchedPod, self._on_pod)
        self.spanloom_jobs = self._informer(SPANLOOM_JOB, Watched, lambda *_: self.changed.set())
        owners = (self._informer(kind, Watched, self._on_owner) for kind in self._kinds)
        self.informers = (self.pods, self.spanloom_jobs, *owners)

    @property
    def is_synced(self) -> bool:
        return all(informer.synced.is_set() for informer in self.informers)

    def refresh(self) -> None:
        """Groups the pods of each namespace that has changed."""
        for namespace in map(self._namespaces.__getitem__, self._stale):
            planner = partial(_plan, namespace.plans, plans := dict[tuple[str, ...], Plan | str]())
            found = workloads_of(namespace.pods.values(), namespace.owners, self._kinds, planner)
            namespace.workloads, namespace.plans = list(found), plans
            namespace.by_key = {each.key: each for each in namespace.workloads if each.key}
        self._stale.clear()

    def workloads(self) -> Iterator[Workload]:
        for namespace in self._namespaces.values():
            yield from namespace.workloads

    def workload(self, key: str) -> Workload | None:
        return next((each.by_key[key] for each in self._namespaces.values() if key in each.by_key), None)

    def pod(self, namespace: str, uid: str) -> WatchedPod | None:
        return self._namespaces[namespace].pods.get(uid) if namespace in self._namespaces else None

    def attempts(self) -> list[AttemptId]:
        return list(self._seated)

    def seated(self, attempt: AttemptId) -> list[WatchedPod]:
        """Returns the pods that were released for an attempt, whatever has become of their owner."""
        return list(self._seated.get(attempt, {}).values())

    def _informer(
        self, kind: WorkloadKind, wrap: type[Watched], on_change: Callable[..., None]
    ) -> Informer[Watched | None]:
        def decode(raw: Raw) -> Watched | None:
            if decode_reply(bytes(raw), _Head).metadata.namespace not in self._namespaces:
                return None
            tree = msgspec.json.decode(shallow(bytes(raw)), type=Json)
            tree["metadata"].pop("managedFields", None)
            return wrap(kind, tree)

        return Informer(self._api, f"{api_root(kind)}/{kind.plural}", decode, on_change)

    def _on_owner(self, key: Key, old: Watched | None, new: Watched | None) -> None:
        owners = self._changing(key).owners
        if old:
            del owners[old.uid]
        if new:
            owners[new.uid] = new

    def _on_pod(self, key: Key, old: WatchedPod | None, new: WatchedPod | None) -> None:
        pods = self._changing(key).pods
        if old:
            del pods[old.uid]
        if old and old.seat:
            del self._seated[old.seat.attempt][old.uid]
            if not self._seated[old.seat.attempt]:
                del self._seated[old.seat.attempt]
        if new:
            pods[new.uid] = new
        if new and new.seat:
            self._seated[new.seat.attempt][new.uid] = new

    def _changing(self, key: Key) -> _Namespace:
        self._stale.add(key[0])
        self.changed.set()
        return self._namespaces[key[0]]


def watched_kinds(config: FrontDoor) -> list[WorkloadKind]:
    """Returns the kinds of owner that say something of their pods. A Deployment's are each a gang of one."""
    return [
        kind
        for kind in (*config.kinds, *KINDS)
        if find_kind(kind.api_version, kind.kind, config.kinds) is kind
        and kind.kind != _POD.kind
        and (kind.gang_labels or not kind.gangs)
    ]


def _plan(
    before: dict[tuple[str, ...], Plan | str],
    after: dict[tuple[str, ...], Plan | str],
    top: Watched,
    source: Watched,
) -> Plan | str:
    versions = top.uid, top.metadata["resourceVersion"], source.metadata["resourceVersion"]
    try:
        after[versions] = before.get(versions) or plan_of(top, source)
    except (InputError, msgspec.ValidationError) as error:
        after[versions] = str(error)
    return after[versions]
