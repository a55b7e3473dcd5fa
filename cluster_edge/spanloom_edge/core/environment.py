"""The variables that tell a worker who it is, where its peers are and what it is pinned to."""

import math
import re
from collections.abc import Mapping
from typing import Any

from spanloom_schemas.log.gang import Devices
from spanloom_schemas.spec.hardware import Vendor
from spanloom_schemas.spec.job import role_position
from spanloom_schemas.wire.assignments import Gang, Part, Program

# The edge's own pins would narrow or renumber the worker's: HIP, for one, also obeys CUDA's variable.
_PINS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "NCCL_IB_HCA")


def inheritable(environment: Mapping[str, str]) -> dict[str, str]:
    """What a worker may keep of the edge's environment, which can hold the operator's token."""
    return {
        name: value
        for name, value in environment.items()
        if not name.startswith(("SPANLOOM_", "PET_", "OTEL_")) and name not in _PINS
    }


def worker_variables(part: Part, row: int, vendor: Vendor | None, checkpoint_url: str) -> dict[str, str]:
    """For the worker in this row of the part's columns, on a node of this vendor."""
    gang = part.gang
    worker, devices = gang.placed.workers[row], gang.devices[gang.placed.devices[row]]
    ranks = max(len(devices.gpus), 1)
    variables: dict[str, object] = {
        "NODE_RANK": worker,
        "WORLD_SIZE": gang.workers * ranks,
        "PET_NODE_RANK": worker,
        "PET_NNODES": gang.workers,
        "PET_NPROC_PER_NODE": ranks,
        "PET_SHUTDOWN_TIMEOUT": math.ceil(gang.grace_s),  # or torchrun kills its ranks 30 s after SIGTERM
        **job_variables(part),
        "SPANLOOM_CHECKPOINT_URL": checkpoint_url,
        **{f"SPANLOOM_{dimension.upper()}": size for dimension, size in gang.sizes.items()},
        **_pins(devices, vendor),
    }
    if part.rendezvous is not None:
        variables["MASTER_ADDR"] = variables["PET_MASTER_ADDR"] = part.rendezvous.address
        variables["MASTER_PORT"] = variables["PET_MASTER_PORT"] = part.rendezvous.port
    if gang.partition_key is not None:
        variables["SPANLOOM_PARTITION_KEY"] = f"{gang.partition_key:#06x}"
    if gang.resume_from is not None:
        variables["SPANLOOM_RESUME_FROM"] = gang.resume_from
    return {name: str(value) for name, value in variables.items()}


def _pins(devices: Devices, vendor: Vendor | None) -> dict[str, str]:
    pins = {"SPANLOOM_CPUS": devices.cpus}
    gpus = ",".join(map(str, devices.gpus))  # empty hides them all, as a worker with none needs
    if vendor != "amd":
        # CUDA's own order is fastest first, but the wiring numbers GPUs as nvidia-smi does.
        pins |= {"CUDA_VISIBLE_DEVICES": gpus, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    if vendor != "nvidia":
        pins["ROCR_VISIBLE_DEVICES"] = gpus
    # A dump that names no NIC gives labels such as NIC0, which would match no device.
    if devices.nics and not any(re.fullmatch(r"NIC\d+", nic) for nic in devices.nics):
        pins["NCCL_IB_HCA"] = "=" + ",".join(devices.nics)  # without `=`, mlx5_1 also matches mlx5_11
    return pins


Json = dict[str, Any]

_REFERENCE = re.compile(r"\$\$|\$\(([^)]+)\)")


def role_variables(part: Part, worker: int) -> dict[str, str]:
    """Who a worker is, in the terms of its role. Empty for a job with no roles."""
    program = part.gang.program
    if not (program and program.roles):
        return {}
    seat = role_position(program.roles, worker)
    variables: dict[str, object] = {
        "SPANLOOM_WORKER": worker,
        "SPANLOOM_ROLE": seat.role.name,
        "SPANLOOM_ROLE_INDEX": seat.index,
        "SPANLOOM_ROLE_GROUP": seat.group,
        "SPANLOOM_GROUP": seat.gang_group,
        "SPANLOOM_EARLIER_ATTEMPTS": part.attempt.number - 1,
    }
    return job_variables(part) | {name: str(value) for name, value in variables.items()}


def job_variables(part: Part) -> dict[str, str]:
    """Which job this is, and which try."""
    variables: dict[str, object] = {
        "SPANLOOM_JOB_ID": part.attempt.job,
        "SPANLOOM_ATTEMPT": part.attempt.number,
    }
    if part.gang.array:
        variables["SPANLOOM_ARRAY_INDEX"], variables["SPANLOOM_ARRAY_SIZE"] = part.gang.array
    if part.gang.serving:
        variables["SPANLOOM_REPLICA"] = part.gang.serving.replica
    return {name: str(value) for name, value in variables.items()}


def template_of(program: Program | None, worker: int) -> Json | None:
    if program and program.roles:
        return role_position(program.roles, worker).role.template
    return program.template if program else None


def expand(text: str, variables: Mapping[str, str]) -> str:
    """As the kubelet does: `$(NAME)` stays as it is unless NAME is known, and `$$` is one `$`."""
    return _REFERENCE.sub(lambda found: variables.get(found[1], found[0]) if found[1] else "$", text)


def fill(texts: Mapping[str, str], identity: Mapping[str, str]) -> dict[str, str]:
    """For labels and the like, where Kubernetes expands nothing and `$$` is no escape."""
    return {
        key: _REFERENCE.sub(lambda found: identity.get(found[1], found[0]), text)
        for key, text in texts.items()
    }


ADDRESS_VARIABLE = "SPANLOOM_ADDRESS"


def ports_of(gang: Gang) -> dict[str, int]:
    """A gang that has any is checked for readiness, and drains where another would be signalled."""
    return gang.serving.ports if gang.serving else {}


def port_variables(ports: Mapping[str, int]) -> dict[str, str]:
    named = {f"SPANLOOM_PORT_{name.upper().replace('-', '_')}": str(port) for name, port in ports.items()}
    return named | {"PORT": next(iter(named.values()))}
