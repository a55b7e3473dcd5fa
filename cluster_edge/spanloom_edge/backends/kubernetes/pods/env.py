"""Builds the `env` of a worker's containers from the edge's, the job's and the template's variables."""

import math
from collections.abc import Iterable

from spanloom_edge.backends.kubernetes.client.objects import Json
from spanloom_edge.backends.kubernetes.pods import identity
from spanloom_edge.backends.kubernetes.pods.devices import (
    VISIBLE_GPUS,
    Node,
    claimed_nics,
    is_advisory,
)
from spanloom_edge.backends.kubernetes.pods.inputs import BuildContext, devices_of
from spanloom_edge.backends.kubernetes.pods.rendezvous import rendezvous_port
from spanloom_edge.core.environment import DEFAULT_VARIABLES, role_variables, worker_variables
from spanloom_schemas.log.gang import Devices
from spanloom_schemas.spec.job import MASTER_ADDRESS, SecretRef
from spanloom_schemas.spec.pod_template import (
    Template,
)
from spanloom_schemas.wire.assignments import Program

_RENDEZVOUS_TIMEOUTS = ("timeout", "join_timeout", "read_timeout")  # torchrun's: static, then c10d


EnvSources = dict[str, Json]  # by name: a variable's `value` or `valueFrom`


def worker_env(
    shared: BuildContext, program: Program, template: Template, row: int, node: Node
) -> list[Json]:
    """Returns the `env` of the worker's own container."""
    container: Json = next(iter(template.spec.get("containers", ())), {})
    gang, written = shared.part.gang, container.get("env", ())
    variables = _variables(shared, template, row, node)
    if program.roles:  # written for a controller, which would not have overridden them
        declared = {str(variable.get("name")) for variable in written}
        variables = {
            name: v for name, v in variables.items() if name.startswith("SPANLOOM_") or name not in declared
        }
    overrides = {name: env_value(value) for name, value in program.env.items()} | variables
    overrides = _default_variables(shared, template, node) | overrides
    uses_plugin = bool(devices_of(gang, row).gpus and not node.access.gpu_claims)
    return _with_rendezvous_timeouts(_container_env(overrides, written, uses_plugin), gang.start_timeout_s)


def with_sidecar_env(shared: BuildContext, row: int, container: Json) -> Json:
    """Returns a sidecar or an init container with the role's variables, and no GPUs."""
    env = _container_env(_role_variables(shared, row), container.get("env", ()), uses_plugin=False)
    return container | {"env": env}


def merge_env(overrides: EnvSources, written: Iterable[Json]) -> list[Json]:
    """Returns an `env` list with the overrides first, so that the template can refer to them as `$(NAME)`."""
    kept = (variable for variable in written if str(variable.get("name")) not in overrides)
    return [*({"name": name} | source for name, source in overrides.items()), *kept]


def env_value(value: str | SecretRef) -> Json:
    if isinstance(value, SecretRef):
        return {"valueFrom": {"secretKeyRef": {"name": value.secret, "key": value.key}}}
    return {"value": escape_dollars(value)}


def env_field_ref(path: str) -> Json:
    return {"valueFrom": {"fieldRef": {"fieldPath": path}}}


def escape_dollars(text: str) -> str:
    """Escapes text from the kubelet, which expands `$(NAME)` and halves `$$`."""
    return text.replace("$", "$$")


def _container_env(overrides: EnvSources, written: Iterable[Json], uses_plugin: bool) -> list[Json]:
    """Returns an `env` that names no GPUs. Only a device plugin's own value is left to take effect."""
    allowed = [variable for variable in merge_env(overrides, written) if variable.get("name") != VISIBLE_GPUS]
    return allowed if uses_plugin else [*allowed, {"name": VISIBLE_GPUS, "value": "void"}]


def _default_variables(shared: BuildContext, template: Template, node: Node) -> EnvSources:
    """Returns the variables that the job or its template may set otherwise."""
    # Under c10d, torchrun would announce the pod's name, which resolves nowhere else.
    defaults = {"PET_LOCAL_ADDR": env_field_ref("status.podIP"), "PET_RDZV_CONF": env_value("")}
    defaults |= {name: env_value(value) for name, value in DEFAULT_VARIABLES.items()}
    if node.access.nvlink_clique and not (template.shape.resource_claims or node.name in shared.nvlink_nodes):
        defaults["NCCL_MNNVL_ENABLE"] = env_value("0")  # with no channel, NCCL would fail to start
    declared = {str(variable.get("name")) for variable in template.shape.worker.env}
    return {name: source for name, source in defaults.items() if name not in declared}


def _with_rendezvous_timeouts(env: list[Json], timeout_s: float) -> list[Json]:
    """Lets torchrun wait for its peers as long as they may take to start. Of two values it takes the last."""
    timeouts = [f"{key}={math.ceil(timeout_s)}" for key in _RENDEZVOUS_TIMEOUTS]
    return [
        variable | {"value": ",".join((*timeouts, str(variable["value"]))).rstrip(",")}
        if variable.get("name") == "PET_RDZV_CONF" and "value" in variable
        else variable
        for variable in env
    ]


def _variables(shared: BuildContext, template: Template, row: int, node: Node) -> EnvSources:
    part, devices = shared.part, devices_of(shared.part.gang, row)
    plain = worker_variables(part, row, node.profile.vendor, shared.checkpoint_url)
    # A container sees only the GPUs that it was given, numbered from zero.
    omitted = {"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"}
    if is_advisory(node, devices):
        omitted |= {"NCCL_IB_HCA", "SPANLOOM_CPUS"}
    if not _may_name_nics(template, node, devices):
        omitted.add("NCCL_IB_HCA")
    variables = {name: env_value(value) for name, value in plain.items() if name not in omitted}
    address, port = _rendezvous(shared, row)
    rendezvous_fields = {
        "MASTER_ADDR": address,
        "PET_MASTER_ADDR": address,
        "MASTER_PORT": port,
        "PET_MASTER_PORT": port,
    }
    return variables | rendezvous_fields | _role_variables(shared, row)


def _may_name_nics(template: Template, node: Node, devices: Devices) -> bool:
    """Returns whether the template leaves `NCCL_IB_HCA` unset, and the pod is sure to see the host's names.

    A device plugin may give it other NICs, or virtual functions, and NCCL would quietly fall back to sockets.
    """
    written: Json = next(iter(template.spec.get("containers", ())), {})
    if any(variable.get("name") == "NCCL_IB_HCA" for variable in written.get("env", ())):
        return False
    if node.access.nic_claims:
        return len(claimed_nics(node, devices)) == len(devices.nics)
    return bool(template.spec.get("hostNetwork") and written.get("securityContext", {}).get("privileged"))


def _role_variables(shared: BuildContext, row: int) -> EnvSources:
    plain = role_variables(shared.part, shared.part.gang.placed.workers[row])
    if not plain:
        return {}
    address, _ = _rendezvous(shared, row)
    return {name: env_value(value) for name, value in plain.items()} | {MASTER_ADDRESS: address}


def _rendezvous(shared: BuildContext, row: int) -> tuple[Json, Json]:
    """Returns the `env` sources of worker 0's address and port."""
    part = shared.part
    if part.gang.placed.workers[row] == 0:
        port_number = rendezvous_port(part, shared.config.rendezvous_port)
        return env_field_ref("status.podIP"), env_value(str(port_number))
    address, port = (f"metadata.annotations['{key}']" for key in (identity.MASTER_ADDR, identity.MASTER_PORT))
    return env_field_ref(address), env_field_ref(port)
