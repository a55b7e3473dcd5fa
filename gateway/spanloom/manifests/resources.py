"""Reads a pod template, and adds up the GPUs, CPUs and memory that it requests."""

from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from spanloom.manifests.objects import PLACEHOLDER, Metadata, Model, Size, placeholder_message
from spanloom_schemas.errors import InputError, join_words, key_path, quote
from spanloom_schemas.spec.hardware import MAX_GPUS_PER_NODE, Vendor
from spanloom_schemas.spec.pod_template import is_gpu_resource
from spanloom_schemas.spec.products import PRODUCT_LABELS, short_name
from spanloom_schemas.spec.quantity import Amounts, Quantity, amounts, effective_requests, parse_quantity
from spanloom_schemas.spec.workload_pods import GPU_VENDORS, PodResources


class _Claim(Model, frozen=True):
    name: str = ""
    resource_claim_template_name: str = ""
    resource_claim_name: str = ""


class Resources(Model, frozen=True):
    requests: dict[str, Quantity] = field(default_factory=dict)
    limits: dict[str, Quantity] = field(default_factory=dict)
    claims: tuple[_Claim, ...] = ()


class _Field(Model, frozen=True):
    field_path: str = ""


class _Source(Model, frozen=True):
    field_ref: _Field = _Field()


class Variable(Model, frozen=True):
    name: str
    value: str = ""
    value_from: _Source = _Source()


class Container(Model, frozen=True):
    name: str = ""
    image: str = ""
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: tuple[Variable, ...] = ()
    resources: Resources = Resources()
    restart_policy: str | None = None

    @property
    def has_gpus(self) -> bool:
        return any(_requested(self.resources)[name] for name in GPU_VENDORS)


class PodSpec(Model, frozen=True):
    containers: Annotated[tuple[Container, ...], Meta(min_length=1)]
    init_containers: tuple[Container, ...] = ()
    resources: Resources = Resources()
    overhead: dict[str, Quantity] = field(default_factory=dict)
    resource_claims: tuple[_Claim, ...] = ()
    node_selector: dict[str, str] = field(default_factory=dict)
    affinity: dict[str, Any] = field(default_factory=dict)
    termination_grace_period_seconds: Size | None = None
    active_deadline_seconds: Size | None = None
    subdomain: str | None = None

    def every_container(self) -> Iterator[tuple[str, Container]]:
        """Yields each container and init container, with its place in the template."""
        for key, containers in (("containers", self.containers), ("initContainers", self.init_containers)):
            yield from ((f"spec.{key}[{index}]", container) for index, container in enumerate(containers))


class Pod(Model, frozen=True):
    """The part of a pod template that is read here. The rest is passed to the edge unchanged."""

    spec: PodSpec
    metadata: Metadata = Metadata()


class PodRequests(Struct, frozen=True):
    gpus: int
    vendor: Vendor | None
    model: str | None
    cpus: float
    memory_gib: float


def pod_requests(spec: PodSpec) -> PodRequests:
    _check(spec.resources, "spec")
    for place, container in spec.every_container():
        _check(container.resources, place)
    holders = [place for place, container in spec.every_container() if container.has_gpus]
    if others := holders[any(container.has_gpus for container in spec.containers) :]:
        raise InputError("only one container can have GPUs, and not an init container", place=others[0])
    total = amounts(spec.overhead) + effective_requests(
        (_requested(container.resources) for container in spec.containers),
        ((_requested(each.resources), each.restart_policy) for each in spec.init_containers),
        _requested(spec.resources),
    )
    pod = PodResources.of(total)
    product = next(filter(None, map(spec.node_selector.get, PRODUCT_LABELS)), "")
    model = short_name(product) or None if pod.gpus else None
    return PodRequests(pod.gpus, pod.vendor, model, pod.per_worker.cpus, pod.per_worker.memory_gib)


def _requested(resources: Resources) -> Amounts:
    """Returns the requests, with the limit standing in for each that is missing, as in Kubernetes."""
    return amounts(resources.limits | resources.requests)


def _check(resources: Resources, place: str) -> None:
    for key, quantities in (("requests", resources.requests), ("limits", resources.limits)):
        for name, quantity in quantities.items():
            if cause := _quantity_error(name, str(quantity), resources.limits.get(name, quantity)):
                raise InputError(cause, place=key_path(f"{place}.resources.{key}", name))
    if all(_requested(resources)[name] for name in GPU_VENDORS):
        raise InputError("a job's GPUs must all be of one vendor", place=f"{place}.resources")


def _quantity_error(name: str, text: str, limit: Quantity) -> str | None:
    if found := PLACEHOLDER.search(text):
        return placeholder_message(found[0])
    value = parse_quantity(text)
    # An unreadable quantity parses as 0. Replacing the zeros tells it from a true 0.
    if not value and not parse_quantity(text.replace("0", "1")):
        return f"{quote(text)} is not a quantity, such as 8, 500m or 64Gi"
    if name in GPU_VENDORS and not (value == int(value) <= MAX_GPUS_PER_NODE):
        return f"must be a whole number of GPUs, up to {MAX_GPUS_PER_NODE}, not {quote(text)}"
    if name in GPU_VENDORS and parse_quantity(limit) not in (0, value):
        return f"must equal the limit, {limit}"
    if value and name not in GPU_VENDORS and is_gpu_resource(name):
        return f"Spanloom gives out only whole GPUs; ask for {join_words(GPU_VENDORS)}"
    return None
