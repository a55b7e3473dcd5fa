"""Converts Kueue's ClusterQueues, cohorts and flavors to a tree of tenants."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec import Struct, field

from spanloom.manifests.objects import Json, Model, Note, Object, decode, unread_keys
from spanloom.manifests.reader import Item
from spanloom_schemas.errors import InputError, quote
from spanloom_schemas.spec.products import PRODUCT_LABELS, short_name
from spanloom_schemas.spec.quantity import Quantity, parse_quantity
from spanloom_schemas.spec.region import Tenant
from spanloom_schemas.spec.workload_pods import GPU_VENDORS, value_at
from spanloom_schemas.values import from_milli, to_milli

_GROUP = "kueue.x-k8s.io/"
_MAX_DEPTH = 8
_LEAST_WEIGHT = 0.001  # Kueue allows zero


class _Quota(Model, frozen=True):
    name: str
    nominal_quota: Quantity = 0
    borrowing_limit: Quantity | None = None
    lending_limit: Quantity | None = None


class _Flavor(Model, frozen=True):
    name: str
    resources: tuple[_Quota, ...] = ()


class _ResourceGroup(Model, frozen=True):
    covered_resources: tuple[str, ...] = ()
    flavors: tuple[_Flavor, ...] = ()


class _FairSharing(Model, frozen=True):
    weight: Quantity = 1


class _Spec(Model, frozen=True):
    resource_groups: tuple[_ResourceGroup, ...] = ()
    fair_sharing: _FairSharing = _FairSharing()
    # A queue's cohort and a cohort's parent, as each version of the API spells them.
    cohort: str = ""
    cohort_name: str = ""
    parent: str = ""
    parent_name: str = ""


class _Queue(Object, frozen=True):
    spec: _Spec = _Spec()


class _Node(Struct):
    """A queue or a cohort."""

    name: str
    parent: str = ""
    weight: float = 1
    nominal: Counter[str] = field(default_factory=Counter)  # its own GPUs, by a floor's keys
    borrowing: int | None = None  # None: any number


class QueueFile(Struct, frozen=True):
    tree: tuple[Tenant, ...]
    queues: dict[str, Tenant]  # the leaves, by name
    notes: list[str]


def read_queues(items: list[Item]) -> QueueFile | None:
    """Returns None if the objects have no ClusterQueue."""
    by_kind = defaultdict(list)
    for item in items:
        if item.head.api_version.startswith(_GROUP):
            by_kind[item.head.kind].append(item)
    if not by_kind["ClusterQueue"]:
        return None
    models = {item.head.metadata.name: _model(item.tree) for item in by_kind["ResourceFlavor"]}
    notes = [note for item in by_kind["LocalQueue"] for note in item.unmet(list(_local_queue_notes(item)))]
    queues, cohorts = (_nodes(by_kind[kind], models, notes) for kind in ("ClusterQueue", "Cohort"))
    for node in (*queues.values(), *cohorts.values()):
        if node.parent:
            cohorts.setdefault(node.parent, _Node(node.parent))  # naming a cohort is enough to make it
    leaves = {name: _tenant(node, ()) for name, node in queues.items()}
    children = defaultdict(list)
    for name, node in queues.items():
        children[node.parent].append(leaves[name])
    depths = {name: _depth(name, cohorts, items[0]) for name in cohorts}
    for name in sorted(cohorts, key=lambda name: -depths[name]):
        if children[name]:
            children[cohorts[name].parent].append(_tenant(cohorts[name], tuple(children[name])))
    return QueueFile(tuple(children[""]), leaves, notes)


def _model(flavor: Json) -> str:
    products = (value_at(flavor, f"spec.nodeLabels[{label}]") for label in PRODUCT_LABELS)
    return short_name(str(next(filter(None, products), "")))


def _local_queue_notes(item: Item) -> Iterator[Note]:
    name, target = item.head.metadata.name, value_at(item.tree, "spec.clusterQueue")
    if name != target:
        yield Note("spec.clusterQueue", f"a job that names the queue {name} needs --tenant, to be {target}'s")


def _nodes(items: list[Item], models: dict[str | None, str], warnings: list[str]) -> dict[str, _Node]:
    nodes = {}
    for item in items:
        with item.locate_errors():
            queue = decode(item.tree, _Queue)
            if not (name := queue.metadata.name) or name in nodes:
                raise InputError(f"each {queue.kind} needs a name of its own", place="metadata")
            notes = list(unread_keys(item.tree, queue))
            nodes[name] = _node(name, queue, models, notes)
        warnings += item.unmet(notes)
    return nodes


def _node(name: str, queue: _Queue, models: dict[str | None, str], notes: list[Note]) -> _Node:
    spec, limits, others = queue.spec, list[int | None](), dict[str, None]()
    weight = max(
        from_milli(to_milli(_amount(spec.fair_sharing.weight, "spec.fairSharing.weight"))), _LEAST_WEIGHT
    )
    node = _Node(name, spec.cohort_name or spec.cohort or spec.parent_name or spec.parent, weight)
    for place, flavor, quota in _quotas(spec):
        if quota.name not in GPU_VENDORS:
            others[quota.name] = None
            continue
        gpus = int(_amount(quota.nominal_quota, f"{place}.nominalQuota"))
        node.nominal += {"gpus": gpus} | ({f"gpus/{models[flavor]}": gpus} if models.get(flavor) else {})
        limit = quota.borrowing_limit
        limits.append(None if limit is None else int(_amount(limit, f"{place}.borrowingLimit")))
        if quota.lending_limit is not None:
            notes.append(
                Note(f"{place}.lendingLimit", "all of an idle floor is lent, and taken back when needed")
            )
    if others:
        notes.append(
            Note("spec.resourceGroups", f"only quotas of GPUs are kept, and not {', '.join(others)}")
        )
    # A queue can use only what it lists, but a cohort that lists nothing sets no limit.
    if None not in limits and (limits or queue.kind == "ClusterQueue"):
        node.borrowing = sum(filter(None, limits))
    return node


def _quotas(spec: _Spec) -> Iterator[tuple[str, str, _Quota]]:
    for i, group in enumerate(spec.resource_groups):
        for j, flavor in enumerate(group.flavors):
            for k, quota in enumerate(flavor.resources):
                yield f"spec.resourceGroups[{i}].flavors[{j}].resources[{k}]", flavor.name, quota


def _amount(quantity: Quantity, place: str) -> float:
    # An unreadable quantity parses as 0. Replacing the zeros tells it from a true 0.
    if not parse_quantity(str(quantity).replace("0", "1")) or parse_quantity(quantity) > 10**12:
        raise InputError(f"{quote(str(quantity))} is not a number of a usable size, such as 8", place=place)
    return parse_quantity(quantity)


def _depth(name: str, cohorts: dict[str, _Node], first: Item) -> int:
    at = name
    for depth in range(_MAX_DEPTH):
        if not (at := cohorts[at].parent):
            return depth
    cause = f"the parents of the cohort {name} form a cycle, or are more than {_MAX_DEPTH} deep"
    raise InputError(cause, source=first.document.source)


def _tenant(node: _Node, children: tuple[Tenant, ...]) -> Tenant:
    floor = node.nominal.copy()
    for child in children:
        floor.update({key: int(gpus) for key, gpus in child.floor.items()})
    borrowing = node.borrowing if node.parent else 0  # there is nothing above a root to borrow from
    ceiling: dict[str, int | float] = {} if borrowing is None else {"gpus": floor["gpus"] + borrowing}
    return Tenant(node.name, node.weight, dict(floor), ceiling, children=children)
