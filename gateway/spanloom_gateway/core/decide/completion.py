"""Writes into a submitted job what follows from today's defaults and from its pod templates.

The log then holds it in the open. Replay needs that, since a default may change and a template be redacted.
"""

from collections.abc import Iterable, Iterator
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from spanloom_gateway.core.decide.validation import invalid_job
from spanloom_gateway.core.decide.worker_sets import worker_sets_of
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.spec.hardware import Vendor
from spanloom_schemas.spec.job import START_TIMEOUT_S, Accelerator, JobSpec, PerWorker
from spanloom_schemas.spec.pod_template import Requirement, Spec, as_per_worker, as_requests, read_template
from spanloom_schemas.spec.products import (
    MIN_USABLE_SHARE,
    PRODUCT_LABELS,
    is_pcie_card,
    named_hbm_gib,
    short_name,
)
from spanloom_schemas.spec.quantity import Amounts

T = TypeVar("T", bound=Struct)

_IDLE = ("sleep", str(2**31 - 1))
_MAX_REQUEST = 10**9  # more than any node has, and within what the log can hold


class _Gpu(Struct, frozen=True):
    """A kind of GPU, as far as a product's name can be matched to it."""

    model: str
    vendor: Vendor | None = None
    hbm_gib: float = 0  # 0: unknown
    is_linked: bool = False  # more than two share an island, which PCIe cards never do


def completed(state: RegionState, spec: JobSpec) -> JobSpec:
    """Returns the spec as it is stored. Raises RefusedError."""
    spec = replace(spec, start_timeout_s=spec.start_timeout_s or START_TIMEOUT_S)
    if spec.interactive:  # only the edge that sees its session end stops the workers
        spec = replace(spec, within=spec.within or "cluster", command=spec.command or _IDLE)
    if not (spec.template or spec.roles or spec.per_cluster or spec.worker_sets):
        return spec
    if any(role.ends_job for role in spec.roles):  # only the edge that sees them exit stops the others
        spec = replace(spec, within=spec.within or "cluster")
    spec = _with_worker_sets(spec)
    try:
        choices = list(_pods_by_cluster(state, spec))
    except msgspec.ValidationError:
        return spec  # the edge says what is wrong with it
    if not choices:
        return spec
    if spec.worker_sets:
        roles = list(zip(spec.worker_sets, choices[0], strict=True))
        sets = tuple(
            replace(each, per_worker=_per_worker(spec, each.per_worker, [pod])) for each, pod in roles
        )
        with_gpus = [pod for each, pod in roles if each.gpus_per_worker]
        return replace(spec, worker_sets=sets, accelerator=_accelerator(state, spec, [with_gpus]))
    per_worker = _per_worker(spec, spec.per_worker, (pod for pods in choices for pod in pods))
    return replace(spec, per_worker=per_worker, accelerator=_accelerator(state, spec, choices))


def _with_worker_sets(spec: JobSpec) -> JobSpec:
    sets = worker_sets_of(spec) or spec.worker_sets
    if not sets:
        return spec
    has_template = spec.roles or spec.template or any(each.template for each in spec.per_cluster.values())
    if has_template and not any(role.has_own_size for role in spec.roles):
        raise invalid_job("worker_sets", "with pod templates, give each of `roles` its `gpus_per_worker`")
    return replace(spec, worker_sets=sets, workers=spec.workers or sum(each.workers for each in sets))


def completed_again(state: RegionState, before: JobSpec, after: JobSpec) -> JobSpec:
    """Returns a service's updated spec, in which what came from its old templates follows the new ones."""
    if _templates(before) == _templates(after):
        return after
    if bool(before.worker_sets) != any(role.has_own_size for role in after.roles):
        raise invalid_job("roles", "an update cannot change whether a service's roles have their own sizes")
    blank = {"per_worker": PerWorker(), "accelerator": Accelerator()}
    old, new = (completed(state, replace(spec, **blank)) for spec in (before, after))
    return replace(
        after,
        per_worker=_followed(before.per_worker, old.per_worker, new.per_worker),
        accelerator=_followed(before.accelerator, old.accelerator, new.accelerator),
        worker_sets=completed(state, after).worker_sets if after.worker_sets else (),
    )


def _templates(spec: JobSpec) -> object:
    return spec.template, spec.roles, {name: each.template for name, each in spec.per_cluster.items()}


def _followed(stored: T, old: T, new: T) -> T:
    """Gives each field its new value if it had its old one. Any other value was stated, and stays."""
    derived = (key for key in stored.__struct_fields__ if getattr(stored, key) == getattr(old, key))
    return replace(stored, **{key: getattr(new, key) for key in derived})


def _pods_by_cluster(state: RegionState, spec: JobSpec) -> Iterator[list[Spec]]:
    """Yields the pods that the job would have in each cluster, unless it has no template at all."""
    overrides = {name: each.template for name, each in spec.per_cluster.items() if each.template}
    if spec.roles:
        yield [read_template(role.template).shape for role in spec.roles]
    elif spec.template or overrides:
        clusters = set(spec.clusters or state.config.clusters)
        templates = [overrides[name] for name in sorted(clusters & overrides.keys())]
        for template in (*templates, *([spec.template] if clusters - overrides.keys() else ())):
            yield [read_template(template).shape]


def _per_worker(spec: JobSpec, asked: PerWorker, pods: Iterable[Spec]) -> PerWorker:
    """Books the largest pod whole. In a plain template, `per_worker` stands for the first container."""
    stated = largest = +as_requests(asked)
    for pod in pods:
        own = pod.worker.resources.requested
        largest = largest | pod.requested(own if spec.roles else Amounts({**own, **stated}))
    booked = as_per_worker(largest)
    return replace(
        asked, cpus=min(booked.cpus, _MAX_REQUEST), memory_gib=min(booked.memory_gib, _MAX_REQUEST)
    )


def _accelerator(state: RegionState, spec: JobSpec, choices: list[list[Spec]]) -> Accelerator:
    """Narrows the job to the GPUs that its node selectors and required affinities allow in some cluster."""
    asked = spec.accelerator
    rules = [rule for pods in choices for pod in pods for term in _terms(pod) for rule in term]
    if not (spec.gpus and rules):
        return asked
    present = _gpus_in(state)
    # A model that the region lacks is kept, so that a refusal can name it, or a late cluster bring it.
    named = {short_name(value) for rule in rules if rule.operator == "In" for value in rule.values}
    absent = {_Gpu(model) for model in named - {short_name(gpu.model) for gpu in present} if model}
    allowed = {
        gpu for gpu in present | absent if any(all(_allows(pod, gpu) for pod in pods) for pods in choices)
    }
    if (present and allowed >= present) or not (present or absent):
        return asked
    if not allowed:
        key = "roles" if spec.roles else "template"
        raise invalid_job(key, "no GPU in the region meets its node selector and required affinity")
    models = {gpu.model for gpu in allowed}
    smallest = min(gpu.hbm_gib for gpu in allowed & present or allowed)
    excludes_smaller = any(gpu.model in models and gpu.hbm_gib < smallest for gpu in present)
    # An operator's profile may give a product a name of its own, which the job then has to state.
    kept = tuple(model for model in asked.models or sorted(models) if model in models) or asked.models
    return replace(
        asked, models=kept, min_hbm_gib=max(asked.min_hbm_gib, smallest if excludes_smaller else 0)
    )


def _gpus_in(state: RegionState) -> set[_Gpu]:
    gpus = set()
    for kind in state.federation.node_types():
        profile, islands = kind.profile, kind.profile.wiring.islands
        is_linked = any(len(island) > 2 for island in islands or ())
        if kind.gpus:
            gpus.add(_Gpu(profile.model, profile.vendor, profile.hbm_gib, is_linked))
    return gpus


def _terms(pod: Spec) -> list[list[Requirement]]:
    """Returns the pod's rules about products. A node must meet all of those in any one term."""
    selected = [Requirement(key, "In", (value,)) for key, value in pod.node_selector.items()]
    terms = [term.match_expressions for term in pod.affinity.node_affinity.required.node_selector_terms]
    return [[rule for rule in (*selected, *term) if rule.key in PRODUCT_LABELS] for term in terms or [()]]


def _allows(pod: Spec, gpu: _Gpu) -> bool:
    return any(all(_may_meet(rule, gpu) for rule in term) for term in _terms(pod))


def _may_meet(rule: Requirement, gpu: _Gpu) -> bool:
    """Errs towards yes. The edge has the nodes' real labels, and refuses those that fail."""
    vendor = PRODUCT_LABELS[rule.key]
    if rule.operator == "In":
        return any(_may_be(product, gpu) for product in rule.values)
    if rule.operator == "NotIn":
        return not any(_may_be(p, gpu) and not (gpu.is_linked and is_pcie_card(p)) for p in rule.values)
    if vendor and gpu.vendor and rule.operator in ("Exists", "DoesNotExist"):
        return (vendor == gpu.vendor) == (rule.operator == "Exists")
    return True


def _may_be(product: str, gpu: _Gpu) -> bool:
    sizes = named_hbm_gib(product), gpu.hbm_gib
    is_same_size = not all(sizes) or min(sizes) >= max(sizes) * MIN_USABLE_SHARE
    return is_same_size and short_name(product) == short_name(gpu.model)
