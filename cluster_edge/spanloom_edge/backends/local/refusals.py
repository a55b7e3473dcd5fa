"""What the local backend cannot run."""

from spanloom_edge.backends.local import containers
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.job import SecretRef
from spanloom_schemas.wire.assignments import Program


def never(program: Program, processes: int, max_processes: int) -> Reason | None:
    if message := containers.why_roles_unsupported(program):
        return Reason("unsupported", message)
    if program.command is None and not program.roles:
        message = "the local backend cannot run an image or a pod template: give the job a `command`"
        return Reason("unsupported", message)
    if any(isinstance(value, SecretRef) for value in program.env.values()):
        # The variable goes unnamed: `env` is private, and a reason cannot be redacted.
        return Reason("unsupported", "the local backend cannot read secrets: give `env` only plain values")
    if processes > max_processes:
        return Reason(
            "too_many_processes",
            f"the job needs {processes} processes in this cluster, and its local backend runs at most "
            f"{max_processes}: raise `--most-processes`, or leave `command` out to only hold the GPUs",
        )
    return None


def not_now(processes: int, in_use: int, max_processes: int) -> Reason | None:
    if processes + in_use <= max_processes:
        return None
    return Reason(
        "processes_busy",
        f"the job needs {processes} processes in this cluster, and other jobs have {in_use} of the "
        f"{max_processes} that `--most-processes` allows",
    )
