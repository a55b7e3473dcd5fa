"""Runs the first container of a worker's role as a plain process, so that a manifest can be tried out."""

import errno
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct, field

from spanloom_edge.core.environment import expand, fill, role_variables, template_of
from spanloom_schemas.spec.job import MASTER_ADDRESS
from spanloom_schemas.wire.assignments import Part, Program

_MAX_EXPANDED_BYTES = 2 * 2**20  # about what Linux lets a command and its environment take


class _Shape(Struct, frozen=True, rename="camel"):
    """The fields of a pod template that apply to a plain process."""


class _Field(_Shape, frozen=True):
    field_path: str


class _Source(_Shape, frozen=True):
    field_ref: _Field | None = None


class _Variable(_Shape, frozen=True):
    name: str
    value: str = ""
    value_from: _Source | None = None


class _Container(_Shape, frozen=True):
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: tuple[_Variable, ...] = ()
    env_from: tuple[Any, ...] = ()


class _Spec(_Shape, frozen=True):
    containers: tuple[_Container, ...] = ()


class _Metadata(_Shape, frozen=True):
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)


class _Template(_Shape, frozen=True):
    metadata: _Metadata = _Metadata()
    spec: _Spec = _Spec()

    @property
    def worker(self) -> _Container:
        return next(iter(self.spec.containers), _Container())


class _Variables(dict[str, str]):
    """Counts what references add, since each variable can double the one before."""

    _expanded_bytes = 0

    def get(self, name: str, default: Any = None) -> Any:
        self._expanded_bytes += len(value := super().get(name, default))
        if self._expanded_bytes > _MAX_EXPANDED_BYTES:
            raise OSError(errno.E2BIG, "its `$(NAME)` references expand to more than 2 MiB")
        return value


def why_roles_unsupported(program: Program) -> str | None:
    """Returns why some role cannot run as a process, if any. It quotes nothing, since roles are private."""
    for role in program.roles:
        try:
            container = msgspec.convert(role.template, _Template).worker
        except msgspec.ValidationError as error:
            return f"a role's template is not valid: {error}"
        if not (program.command or container.command):
            return "the local backend cannot run an image: give each role's first container a `command`"
        if container.env_from or any(v.value_from and not v.value_from.field_ref for v in container.env):
            return "the local backend cannot read secrets or config maps: give `env` only plain values"
    return None


def command_and_environment(
    part: Part, worker: int, base_env: Mapping[str, str]
) -> tuple[tuple[str, ...], dict[str, str]]:
    """Returns a worker's command and environment, given that without a role. Raises OSError if too large."""
    program = part.gang.program
    assert program is not None
    if not program.roles:
        return program.command or (), dict(base_env)
    template = msgspec.convert(template_of(program, worker), _Template)
    identity, address = role_variables(part, worker), base_env.get("MASTER_ADDR", "")
    fields = {"status.podIP": address, "status.hostIP": address}
    for kind, texts in msgspec.structs.asdict(template.metadata).items():
        fields |= {f"metadata.{kind}['{key}']": text for key, text in fill(texts, identity).items()}
    variables = _Variables({**base_env, **identity, MASTER_ADDRESS: address})
    for variable in template.worker.env:
        if variable.name not in program.env and not variable.name.startswith("SPANLOOM_"):
            source = variable.value_from and variable.value_from.field_ref
            value = fields.get(source.field_path, "") if source else expand(variable.value, variables)
            variables[variable.name] = value
    words = (*template.worker.command, *template.worker.args)
    return program.command or tuple(expand(word, variables) for word in words), variables
