"""A worker's environment variables, which both backends set: its rank, peers, devices, role and ports."""

import math
import re
from collections.abc import Mapping
from typing import Any

from spanloom_schemas.log.gang import Devices
from spanloom_schemas.spec.hardware import Vendor
from spanloom_schemas.spec.job import role_position
from spanloom_schemas.wire.assignments import Gang, Part, Program

# Inherited values would hide or renumber the worker's devices. HIP also obeys CUDA's variable.
_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "NCCL_IB_HCA")
# Python holds back output to a pipe, so a job that prints would look hung, and a signal would lose its end.
DEFAULT_VARIABLES = {"PYTHONUNBUFFERED": "1"}


def inheritable(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the edge's variables that a worker may inherit. The rest can hold the operator's token."""
    return {
        name: value
        for name, value in environment.items()
        if not name.startswith(("SPANLOOM_", "PET_", "OTEL_")) and name not in _DEVICE_VARIABLES
    }


def worker_variables(part: Part, row: int, vendor: Vendor | None, checkpoint_url: str) -> dict[str, str]:
    """Returns the variables of the worker in `row` of the part's placement, on a node of this vendor."""
    gang = part.gang
    worker, devices = gang.placed.workers[row], gang.devices[gang.placed.devices[row]]
    variables: dict[str, object] = {
        **_rank_variables(gang, worker, len(devices.gpus)),
        "PET_SHUTDOWN_TIMEOUT": math.ceil(gang.grace_s),  # or torchrun kills its ranks 30 s after SIGTERM
        **_job_variables(part),
        "SPANLOOM_CHECKPOINT_URL": checkpoint_url,
        **{f"SPANLOOM_{dimension.upper()}": size for dimension, size in gang.sizes.items()},
        **_device_variables(devices, vendor),
    }
    if gang.program and "NCCL_IB_HCA" in gang.program.env:
        variables.pop("NCCL_IB_HCA", None)  # the job knows its fabric best
    if part.rendezvous is not None:
        variables["MASTER_ADDR"] = variables["PET_MASTER_ADDR"] = part.rendezvous.address
        variables["MASTER_PORT"] = variables["PET_MASTER_PORT"] = part.rendezvous.port
    if gang.partition_key is not None:
        variables["SPANLOOM_PARTITION_KEY"] = f"{gang.partition_key:#06x}"
    if gang.progress_timeout_s is not None:
        variables["SPANLOOM_PROGRESS_TIMEOUT_S"] = gang.progress_timeout_s
    if gang.resume_from is not None:
        variables["SPANLOOM_RESUME_FROM"] = gang.resume_from
    return {name: str(value) for name, value in variables.items()}


def _rank_variables(gang: Gang, worker: int, gpus: int) -> dict[str, int]:
    """Returns torchrun's variables. Beside workers with GPUs, one with none has no rank."""
    world_size, node_rank, nodes, first = gang.gpus or gang.workers, worker, gang.workers, 0
    if gang.gpus and not gpus:
        return {"WORLD_SIZE": world_size}
    for each in gang.worker_sets if gpus else ():
        if not each.gpus_per_worker:
            nodes -= each.workers
            node_rank -= each.workers * (first < worker)
        first += each.workers
    return {
        "NODE_RANK": node_rank,
        "WORLD_SIZE": world_size,
        "PET_NODE_RANK": node_rank,
        "PET_NNODES": nodes,
        "PET_NPROC_PER_NODE": gpus or 1,
    }


def _device_variables(devices: Devices, vendor: Vendor | None) -> dict[str, str]:
    variables = {"SPANLOOM_CPUS": devices.cpus}
    gpus = ",".join(map(str, devices.gpus))  # empty hides them all, as a worker with none needs
    if vendor != "amd":
        # CUDA's own order is fastest first, but the wiring numbers GPUs as nvidia-smi does.
        variables |= {"CUDA_VISIBLE_DEVICES": gpus, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    if vendor != "nvidia":
        variables["ROCR_VISIBLE_DEVICES"] = gpus
    # A dump that names no NIC gives labels such as NIC0, which would match no device.
    if devices.nics and not any(re.fullmatch(r"NIC\d+", nic) for nic in devices.nics):
        variables["NCCL_IB_HCA"] = "=" + ",".join(devices.nics)  # without `=`, mlx5_1 also matches mlx5_11
    return variables


_REFERENCE = re.compile(r"\$\$|\$\(([^)]+)\)")


def role_variables(part: Part, worker: int) -> dict[str, str]:
    """Returns the variables that give a worker's role and its index in it. Empty for a job with no roles."""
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
    return _job_variables(part) | {name: str(value) for name, value in variables.items()}


def _job_variables(part: Part) -> dict[str, str]:
    """Returns the variables that identify the job, its attempt, and its array or replica index."""
    variables: dict[str, object] = {
        "SPANLOOM_JOB_ID": part.attempt.job,
        "SPANLOOM_ATTEMPT": part.attempt.number,
    }
    if part.gang.array:
        variables["SPANLOOM_ARRAY_INDEX"], variables["SPANLOOM_ARRAY_SIZE"] = part.gang.array
    if part.gang.serving:
        variables["SPANLOOM_REPLICA"] = part.gang.serving.replica
    return {name: str(value) for name, value in variables.items()}


def ending_workers(gang: Gang) -> frozenset[int]:
    """Returns the workers whose success ends the job, if its roles name any. They are all in one part."""
    roles = gang.program.roles if gang.program else ()
    workers = gang.placed.workers if any(role.ends_job for role in roles) else ()
    return frozenset(worker for worker in workers if role_position(roles, worker).role.ends_job)


def template_of(program: Program | None, worker: int) -> dict[str, Any] | None:
    if program and program.roles:
        return role_position(program.roles, worker).role.template
    return program.template if program else None


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Expands `$(NAME)` as the kubelet does: an unknown name is left alone, and `$$` becomes `$`."""
    return _REFERENCE.sub(lambda found: variables.get(found[1], found[0]) if found[1] else "$", text)


def fill(texts: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, str]:
    """Expands `$(NAME)` in the values of labels or annotations, where `$$` is not an escape."""
    return {
        key: _REFERENCE.sub(lambda found: variables.get(found[1], found[0]), text)
        for key, text in texts.items()
    }


ADDRESS_VARIABLE = "SPANLOOM_ADDRESS"


def ports_of(gang: Gang) -> dict[str, int]:
    """Returns a replica's serving ports. A gang with any is probed for readiness, and drains to stop."""
    return gang.serving.ports if gang.serving else {}


def port_variables(ports: Mapping[str, int]) -> dict[str, str]:
    named = {f"SPANLOOM_PORT_{name.upper().replace('-', '_')}": str(port) for name, port in ports.items()}
    return named | {"PORT": next(iter(named.values()))}
