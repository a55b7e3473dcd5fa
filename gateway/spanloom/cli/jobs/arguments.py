"""The arguments of `submit` and `plan`: a file, options that override its jobs, or options alone."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, get_args

import click
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from spanloom.cli.options import COMMAND_LINE, kinds_option, validate_options
from spanloom.cli.output import warn
from spanloom.errors import CommandError
from spanloom_schemas.api.region import TenantView
from spanloom_schemas.errors import InputError, count, join_words
from spanloom_schemas.spec.hardware import Vendor
from spanloom_schemas.spec.job import JobSpec, PerWorker
from spanloom_schemas.spec.region import JobClass
from spanloom_schemas.spec.workload_kinds import WorkloadKind

_Tree = dict[str, Any]

_COMMAND = "spanloom.command"  # in the context's `meta`
_SIZE_KEYS = {"gpus", "gpus_per_worker", "workers"}
_SCRIPTS = (".py", ".sh")

# Each option sets the key of a job file that it is listed under.
_OPTIONS: dict[str, tuple[str, _Tree]] = {
    "name": ("--name", {"help": "With no file, the default is its script's name."}),
    "gpus": ("--gpus", {"type": int, "help": "In all. With no file, this is required."}),
    "gpus_per_worker": ("--gpus-per-worker", {"type": int, "help": "Default: as many as fit a node."}),
    "workers": ("--workers", {"type": int, "help": "How many equal workers."}),
    "per_worker.cpus": ("--cpus", {"type": float, "help": "For each worker."}),
    "per_worker.memory_gib": ("--memory-gib", {"type": float, "help": "For each worker."}),
    "accelerator.vendor": ("--vendor", {"type": click.Choice(get_args(Vendor)), "help": "Of its GPUs."}),
    "accelerator.models": (
        "--gpu-model",
        {"multiple": True, "help": "Such as H100. Repeat it to allow more."},
    ),
    "tenant": ("--tenant", {"metavar": "PATH", "help": "A leaf of the tenant tree."}),
    "class": ("--class", {"type": click.Choice(get_args(JobClass)), "help": "Ranks it across tenants."}),
    "priority": ("--priority", {"type": int, "help": "Ranks it inside its tenant; higher goes first."}),
    "clusters": ("--cluster", {"multiple": True, "help": "Where it may run. Repeat it to allow more."}),
    "within": ("--within", {"metavar": "LEVEL", "help": "Keep it inside one node, rack, cluster and so on."}),
    "slice": ("--slice", {"metavar": "NAME", "help": "Run on this slice's GPUs."}),
    "array": ("--array", {"type": int, "help": "This many copies, told apart by $SPANLOOM_ARRAY_INDEX."}),
    "after": ("--after", {"multiple": True, "metavar": "JOB", "help": "Wait until this job has succeeded."}),
    "time_limit_s": ("--time-limit-s", {"type": float, "help": "For each run."}),
    "retries": ("--retries", {"type": int, "help": "Restarts after its own failures."}),
    "image": ("--image", {"help": "The container image."}),
    "env": ("--env", {"multiple": True, "metavar": "NAME[=VALUE]", "help": "With no value, it is your own."}),
}


class TrailingCommand(click.Command):
    """A click command that keeps what follows `--` apart from its other arguments."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta[_COMMAND] = args[end + 1 :]
        try:
            return super().parse_args(ctx, args[:end])
        except click.UsageError as error:
            if "--" not in args and (
                isinstance(error, click.NoSuchOption) or "extra argument" in error.message
            ):
                raise click.UsageError(f"{error.format_message()}\nA command goes after --", ctx) from None
            raise

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


def trailing_command() -> tuple[str, ...]:
    return tuple(click.get_current_context().meta[_COMMAND])


class JobArguments(Struct, frozen=True):
    """The file that the user named, and the keys that the options override in each of its jobs."""

    file: Path | None
    overrides: _Tree
    strict: bool
    kinds: tuple[WorkloadKind, ...] = ()

    @property
    def source(self) -> str:
        return str(self.file or COMMAND_LINE)

    def specs(self, leaves: Callable[[], Iterable[str]]) -> list[JobSpec]:
        """Returns the jobs. `leaves` returns the leaf tenants, and is called only if a queue is named."""
        if self.file is None:
            return [
                _apply_overrides({"name": _default_name(self.overrides.get("command", ()))}, self.overrides)
            ]
        from spanloom.manifests import read_jobs
        from spanloom_schemas.parsing.documents import read_text

        text = read_text(Path("/dev/stdin") if self.source == "-" else self.file)
        found = read_jobs(text, self.source, self.kinds)
        notes, specs = list(found.notes), []
        for entry in found.entries:
            overrides = self.overrides
            if entry.kind != entry.spec.kind and overrides.keys() & _SIZE_KEYS:
                cause = f"a {entry.kind}'s variables follow from its size, so change that in the file"
                raise InputError(cause, source=self.source)
            if entry.queue and "tenant" not in overrides:
                overrides = overrides | {"tenant": self._tenant_for(entry.queue, list(leaves()), notes)}
            spec = entry.spec
            if "slice" in overrides and entry.kind != spec.kind and any(r.has_own_size for r in spec.roles):
                spec = self._with_equal_workers(spec, notes)
            specs.append(_apply_overrides(msgspec.to_builtins(spec), overrides) if overrides else spec)
        for note in notes:
            warn(f"Warning: {note}")
        if notes and self.strict:
            raise CommandError(f"{self.source}: {count(len(notes), 'warning')}, and --strict allows none")
        return specs

    def _with_equal_workers(self, spec: JobSpec, notes: list[str]) -> JobSpec:
        """Books each of a manifest's pods as the largest, since a slice takes only equal workers."""
        most = max(role.gpus_per_worker or 0 for role in spec.roles)
        if (gpus := most * (spec.workers or 1)) != spec.gpus:
            instead = f"workers in a slice are equal, so each has {count(most, 'GPU')}, and the job {gpus}"
            notes.append(f"{self.source}: not honoured: {instead}")
        sizes = [role.per_worker or spec.per_worker for role in spec.roles]
        largest = PerWorker(max(each.cpus for each in sizes), max(each.memory_gib for each in sizes))
        roles = tuple(replace(role, gpus_per_worker=None, per_worker=None) for role in spec.roles)
        return replace(spec, gpus=gpus, per_worker=largest, roles=roles)

    def _tenant_for(self, queue: str, leaves: list[str], notes: list[str]) -> str:
        named = [leaf for leaf in leaves if queue == leaf.rpartition("/")[2]]
        if len(named) == 1:
            return named[0]
        if len(leaves) == 1:
            instead = f"no tenant is named as the queue {queue} is, so the job is {leaves[0]}'s"
            notes.append(f"{self.source}: not honoured: {instead}")
            return leaves[0]
        cause = f"{len(named) or 'no'} tenants are named as the queue {queue} is"
        choices = join_words((named or leaves)[:10] or ["a leaf of the tree"])
        raise InputError(f"{cause}; add --tenant with {choices}", source=self.source)


def job_arguments(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options, and passes them to a TrailingCommand as one parameter, `arguments`."""

    @click.argument("file", metavar="[FILE]", type=Path, required=False)
    @click.option("--strict", is_flag=True, help="Stop if any part of a manifest cannot be honoured.")
    @kinds_option
    @functools.wraps(command)
    def wrapper(file: Path | None, strict: bool, kinds: tuple[WorkloadKind, ...], **options: Any) -> None:
        given = {key: options.pop(key.replace(".", "_")) for key in _OPTIONS}
        given["command"] = trailing_command()
        overrides = {key: value for key, value in given.items() if value not in (None, ())}
        if file is None and "gpus" not in overrides:
            raise click.UsageError("give a FILE, or else --gpus")
        if "env" in overrides:
            overrides["env"] = dict(map(_parse_variable, overrides["env"]))
        command(arguments=JobArguments(file, overrides, strict, kinds), **options)

    for key, (flag, settings) in reversed(_OPTIONS.items()):
        wrapper = click.option(flag, key.replace(".", "_"), **settings)(wrapper)
    return wrapper


def _parse_variable(text: str) -> tuple[str, str]:
    name, is_given, value = text.partition("=")
    if not is_given and name not in os.environ:
        raise click.BadParameter(f"{name!r} is not set here, so give it a value", param_hint="--env")
    return name, value if is_given else os.environ[name]


def _apply_overrides(job: _Tree, overrides: _Tree) -> JobSpec:
    for path, value in overrides.items():
        key, _, inner = path.partition(".")
        value = {inner: value} if inner else value
        job[key] = job.get(key, {}) | value if isinstance(value, dict) else value
        for role in job.get("roles", ()) if key == "per_worker" else ():
            if role.get(key) is not None:  # it would take the place of the job's
                role[key] |= value
    return validate_options(job, JobSpec)


def _default_name(command: Sequence[str]) -> str:
    scripts = (word for word in command if word.endswith(_SCRIPTS) and not word.startswith("-"))
    words = next(scripts, command[0] if command else "").split()
    return (words and PurePath(words[-1]).stem) or "job"


def leaf_tenants(tenants: Iterable[TenantView]) -> Iterator[str]:
    for tenant in tenants:
        yield from leaf_tenants(tenant.children) if tenant.children else [tenant.path]
