"""Makes a job of an sbatch script, with a worker for each node."""

import math
import re
from importlib.resources import files
from pathlib import PurePath

from msgspec import Struct

from spanloom.manifests import rendezvous
from spanloom.manifests.job_file import Entry, JobFile
from spanloom.manifests.objects import Json, Note
from spanloom.manifests.slurm.directives import Directive, read_directives
from spanloom_schemas.errors import InputError, count, errors_in, quote
from spanloom_schemas.parsing.convert import convert_tree
from spanloom_schemas.spec.job import JobSpec
from spanloom_schemas.spec.products import short_name

_MAX_SCRIPT_BYTES = 120 * 1024  # it travels as one argument, for which Linux allows 128 KiB
_USUAL_GPUS_PER_NODE = 8
_USES_GPUS = re.compile(r"(?i)nccl|cuda|gpu|torchrun|nvidia|rocm")
_GPUS_IN_SCRIPT = re.compile(
    r"""(?:\b\w*GPUS_PER_NODE=|--nproc[-_]per[-_]node[= ]+)["']?(?:\$\{\w+:[-=])?([^\s"'};]*)"""
)
# These ask for what a gang does anyway.
_NO_EFFECT = {
    ("requeue", ""),
    ("export", "ALL"),
    ("wait-all-nodes", "1"),
    ("parsable", ""),
    ("kill-on-invalid-dep", "yes"),
}
_INSTEAD = {
    name: instead
    for names, instead in {
        "partition clusters reservation": "placement chooses; `--cluster` names a cluster",
        "qos nice": "give the job a --class or a --priority",
        "output error open-mode": "`spanloom logs` has the output",
        "constraint": "nodes have no features; give a GPU model, as in --gres=gpu:h100:8",
        "nodelist exclude nodefile": "Spanloom chooses the nodes",
        "switches segment contiguous": "the narrowest domain with room is used; `--within` sets a bound",
        "exclusive": "the job has only what it asks for, and may share its nodes",
        "signal": "a job gets SIGTERM, and then its checkpoint grace",
        "begin hold": "the job may start at once",
        "export get-user-env": "your shell's variables are not sent; give each with --env",
        "no-requeue": "a job that is preempted waits again",
        "mail-type mail-user": "no mail is sent",
    }.items()
    for name in names.split()
}


class _Options:
    """A script's directives. Those that nothing takes get a warning."""

    def __init__(self, directives: dict[str, Directive]) -> None:
        self.left = directives
        self.notes: list[Note] = []

    def take(self, name: str) -> Directive | None:
        return self.left.pop(name, None)

    def text(self, name: str) -> str | None:
        return (found := self.take(name)) and found.value

    def number(self, name: str) -> int | None:
        return found.number() if (found := self.take(name)) else None


class _Gpus(Struct, frozen=True):
    count: int
    model: str | None
    directive: Directive


class _Shape(Struct, frozen=True):
    nodes: int
    tasks: int
    tasks_per_node: int  # on the fullest
    gpus_per_node: int
    gpus_per_task: int | None
    model: str | None


def read_script(text: str, source: str) -> JobFile:
    text = re.sub(r"\r\n?", "\n", text)
    with errors_in(source):
        if len(text.encode()) > _MAX_SCRIPT_BYTES:
            raise InputError(f"a script has at most {_MAX_SCRIPT_BYTES // 1024} KiB; have it call another")
        directives, skipped = read_directives(text)
        if not directives:
            raise InputError(_describe_other_script(text, skipped))
        options = _Options(directives)
        spec, account = _job(options, text, PurePath(source).stem), options.text("account")
    notes = options.notes
    notes += (
        Note(f"line {line}", "as in Slurm, #SBATCH counts only at a line's start, above the first command")
        for line in skipped
    )
    notes += (
        Note(each.place, _INSTEAD.get(each.name, "it has no meaning here"))
        for each in options.left.values()
        if (each.name, each.value) not in _NO_EFFECT
    )
    if rendezvous.reorders_ranks(spec):
        notes.append(Note("", rendezvous.INSTEAD))
    warnings = [str(InputError(f"not honoured: {n.instead}", place=n.place, source=source)) for n in notes]
    return JobFile([Entry("Slurm script", spec, spec.gpus, spec.workers, account)], warnings)


def _describe_other_script(text: str, skipped: list[int]) -> str:
    if skipped:
        return f"its first #SBATCH, on line {skipped[0]}, is indented or follows a command, so it is skipped"
    other = re.search(r"(?m)^#(PBS|BSUB) ", text)
    kind = f"#{other[1]} lines, and only #SBATCH is read" if other else "no #SBATCH options"
    return f"this is a script with {kind}; to run it as it is, use `spanloom submit --gpus N -- COMMAND`"


def _job(options: _Options, text: str, file_name: str) -> JobSpec:
    commands = re.sub(r"(?m)^[ \t]*#.*", "", text)
    shape, name = _shape(options, commands), options.text("job-name") or file_name
    cpus_per_task = options.number("cpus-per-task")
    cpus = (cpus_per_task or 0) * shape.tasks_per_node or (
        options.number("cpus-per-gpu") or 0
    ) * shape.gpus_per_node
    variables = {
        "JOB_NAME": name,
        "NNODES": shape.nodes,
        "JOB_NUM_NODES": shape.nodes,
        "NTASKS": shape.tasks,
        "NPROCS": shape.tasks,
        "NTASKS_PER_NODE": shape.tasks_per_node,
        "CPUS_PER_TASK": cpus_per_task,
        "CPUS_ON_NODE": cpus,
        "GPUS": shape.nodes * shape.gpus_per_node,
        "GPUS_PER_NODE": shape.gpus_per_node,
        "GPUS_ON_NODE": shape.gpus_per_node,
        "GPUS_PER_TASK": shape.gpus_per_task,
    }
    time_limit, indices = options.take("time"), _array(options)
    job: Json = {
        "name": name,
        "gpus": shape.nodes * shape.gpus_per_node,
        "workers": shape.nodes,
        "per_worker": {"cpus": cpus, "memory_gib": _memory_gib(options, shape, cpus)},
        "accelerator": {"models": [shape.model] if shape.model else None},
        "time_limit_s": time_limit.seconds() if time_limit else None,
        "array": len(indices) or None,
        "after": _after(options),
        "image": _image(options),
        "env": {f"SLURM_{key}": str(value) for key, value in variables.items() if value},
        "command": _command(options, text, commands, shape, indices),
    }
    try:
        return convert_tree(job, JobSpec)
    except InputError as error:
        raise InputError(f"the job that it makes is not valid: {error}") from None


def _shape(options: _Options, commands: str) -> _Shape:
    per_node = _gpus(options.take("gpus-per-node")) or _gres(options, "gres")
    per_task = _gpus(options.take("gpus-per-task")) or _gres(options, "tres-per-task")
    total = _gpus(options.take("gpus"))
    for name in ("gpus-per-socket", "ntasks-per-socket"):
        if (found := options.left.get(name)) and (name.startswith("gpus") or per_task):
            raise found.error(
                f"the size would depend on the nodes' sockets; use --{name.replace('socket', 'node')}"
            )
    tasks, tasks_per_node = options.number("ntasks"), options.number("ntasks-per-node")
    if not (per_node or per_task or total) and _USES_GPUS.search(commands):
        per_node = _unasked_gpus(options, commands, tasks, tasks_per_node)
    asked = [gpus for gpus in (per_node, per_task, total) if gpus]
    tasks_per_gpu = options.number("ntasks-per-gpu")
    gpus = total.count if total else None
    if gpus is None and tasks and not per_node:
        gpus = per_task.count * tasks if per_task else tasks_per_gpu and -(-tasks // tasks_per_gpu)
    nodes = _nodes(options, tasks, tasks_per_node, gpus, per_node)
    if per_node:
        gpus = gpus or per_node.count * nodes
    if tasks is None:
        by_gpus = gpus and (
            gpus * tasks_per_gpu if tasks_per_gpu else per_task and gpus // (per_task.count or gpus)
        )
        tasks = nodes * tasks_per_node if tasks_per_node else max(by_gpus or 0, nodes)
    gpus = gpus or (per_task.count * tasks if per_task else 0)
    if gpus % nodes or (per_node and gpus != per_node.count * nodes):
        size = f" of {per_node.count}" if per_node else ""
        cause = f"{count(gpus, 'GPU')} cannot make {count(nodes, 'equal node')}{size}; change one of them"
        raise asked[-1].directive.error(cause) if asked else InputError(cause)
    if tasks < nodes or tasks > nodes * (tasks_per_node or tasks):
        fit = f", of up to {tasks_per_node} each" if tasks_per_node else ""
        raise InputError(f"--ntasks={tasks} does not go with {count(nodes, 'node')}{fit}; change one of them")
    model = next((each.model for each in asked if each.model), None) if gpus else None
    return _Shape(
        nodes, tasks, -(-tasks // nodes), gpus // nodes, per_task.count if per_task else None, model
    )


def _unasked_gpus(
    options: _Options, commands: str, tasks: int | None, tasks_per_node: int | None
) -> _Gpus | None:
    """Returns each node's GPUs in a script that speaks of GPUs, but whose options ask for none."""
    if not (exclusive := options.take("exclusive")):
        options.notes.append(Note("", "no option asks for GPUs, so it has none; add --gpus-per-node"))
        return None
    values = set(_GPUS_IN_SCRIPT.findall(commands))
    values = {value for value in values if not re.fullmatch(r"\$\{?\w*GPUS_(?:PER|ON)_NODE", value)}
    # With several tasks on a node, the count might be each task's.
    has_one_task = tasks_per_node == 1 or not (tasks or tasks_per_node)
    if not has_one_task or len(values) != 1 or not re.fullmatch(r"[1-8]", gpus := values.pop()):
        raise exclusive.error(
            "it stands for however many GPUs a node has; add --gpus-per-node, which may be 0"
        )
    instead = f"the job may share its nodes, and has --gpus-per-node={gpus}, as its commands suggest"
    options.notes.append(Note(exclusive.place, instead))
    return _Gpus(int(gpus), None, exclusive)


def _nodes(
    options: _Options, tasks: int | None, tasks_per_node: int | None, gpus: int | None, per_node: _Gpus | None
) -> int:
    if stated := options.take("nodes"):
        least, _, most = stated.value.partition("-")
        if most and stated.number(most) != stated.number(least):
            options.notes.append(
                Note(
                    stated.place, f"the job has {count(stated.number(least), 'node')}, the least of the range"
                )
            )
        return stated.number(least)
    if tasks and tasks_per_node:
        return -(-tasks // tasks_per_node)
    if gpus and per_node and per_node.count:
        return -(-gpus // per_node.count)
    nodes = -(-(gpus or 1) // _USUAL_GPUS_PER_NODE)
    if nodes > 1 or (tasks or 1) > 1:
        options.notes.append(
            Note("", f"Slurm would choose how many nodes; the job has {nodes} unless you add --nodes")
        )
    return nodes


def _gres(options: _Options, name: str) -> _Gpus | None:
    if not (directive := options.take(name)):
        return None
    gpus = []
    for item in directive.value.split(","):
        kind, _, rest = re.sub(r"\Agres[/:]", "", item).replace("=", ":").partition(":")
        if kind == "gpu":
            gpus.append(rest or "1")
        elif kind in ("mps", "shard") or not re.fullmatch(r"[\w-]+", kind):
            raise directive.error(f"Spanloom gives out only whole GPUs, as in gpu:8, and not {quote(item)}")
        elif kind != "none":
            options.notes.append(Note(directive.place, f"{quote(item)} is not booked"))
    return _gpus(directive._replace(value=",".join(gpus))) if gpus else None


def _gpus(directive: Directive | None) -> _Gpus | None:
    """Reads COUNT, MODEL:COUNT, or MODEL for one GPU."""
    if directive is None:
        return None
    if "," in directive.value:
        raise directive.error("a job's GPUs are all of one model; ask for one")
    model, _, amount = directive.value.rpartition(":")
    if not model and re.fullmatch(r"[A-Za-z][\w.-]*|[0-9]+[A-Za-z][\w.-]+", amount):
        model, amount = amount, "1"
    if re.search(r"[0-9]g\.[0-9]+gb", model):
        raise directive.error(
            "Spanloom gives out only whole GPUs, not MIG instances; name a model, as in gpu:a100:1"
        )
    return _Gpus(directive.number(amount, least=0), short_name(model) or None, directive)


def _memory_gib(options: _Options, shape: _Shape, cpus: int) -> float:
    counts = {"mem": 1, "mem-per-cpu": cpus or shape.tasks_per_node, "mem-per-gpu": shape.gpus_per_node}
    stated = [directive for name in counts if (directive := options.take(name))]
    if len(stated) > 1:
        raise stated[1].error(f"give either this or --{stated[0].name}")
    if stated and not stated[0].gib():
        options.notes.append(Note(stated[0].place, "a node's whole memory is not booked; give a size"))
    return math.ceil(stated[0].gib() * counts[stated[0].name] * 1000) / 1000 if stated else 0


def _array(options: _Options) -> list[int]:
    if not (directive := options.take("array")):
        return []
    if "%" in directive.value:
        options.notes.append(Note(directive.place, "as many of its jobs run at once as there is room for"))
    return directive.indices()


def _after(options: _Options) -> list[str]:
    """Reads `afterok:A:B,afterok:C`. Other kinds are refused, since the job would start too early."""
    if not (directive := options.take("dependency")):
        return []
    jobs: list[str] = []
    for condition in directive.value.split(","):
        if not re.fullmatch(r"afterok(:[\w.-]+)+", condition):
            raise directive.error(
                f"only afterok:JOB is read, with a name or an id, and not {quote(condition)}"
            )
        jobs += condition.split(":")[1:]
    return jobs


def _image(options: _Options) -> str | None:
    """Returns Pyxis's image, where `#` ends the registry, unless it is a file."""
    directive = options.left.get("container-image")
    if directive is None or re.search(r"\A[./~$]|\.sqsh\Z", directive.value):
        return None
    options.take(directive.name)
    return directive.value.removeprefix("docker://").replace("#", "/")


def _command(options: _Options, text: str, commands: str, shape: _Shape, indices: list[int]) -> list[str]:
    has_steps = bool(re.search(r"\bsrun\b", commands))
    if shape.nodes > 1:
        instead = (
            "the script runs on every node, where `srun` starts its tasks; guard what must happen once "
            'with [ "$SLURM_NODEID" = 0 ]'
            if has_steps
            else "it has no `srun`, so only the first node runs anything; `mpirun` cannot reach the others"
        )
        options.notes.append(Note("", instead))
    if "--container-image" in commands:
        options.notes.append(Note("", "`srun` starts no container; give the job an --image"))
    start, srun = (
        (files("spanloom.manifests") / "scripts" / name).read_text() for name in ("sbatch.sh", "srun.sh")
    )
    settings = ["every" if has_steps else "first", options.text("chdir") or ".", " ".join(map(str, indices))]
    return ["bash", "-c", start, "sbatch", srun, text.lstrip(), *settings]
