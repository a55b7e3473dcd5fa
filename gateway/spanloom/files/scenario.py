"""Loads a scenario file."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import asdict, replace

from spanloom.files.region import load_region, resolve_region
from spanloom.files.region_file import Line, RegionFile
from spanloom_schemas.errors import (
    InputError,
    check_distinct,
    check_known,
    count,
    describe_unknown,
    errors_in_reference,
    errors_under,
    join_words,
    quote,
)
from spanloom_schemas.parsing.documents import resolve_document
from spanloom_schemas.spec.job import JobSpec
from spanloom_schemas.spec.region import Region
from spanloom_schemas.spec.scenario import Scenario, ScenarioEvent, ScenarioJob, Speed
from spanloom_schemas.values import Amount, Document

# For the key that gives an event its kind: the keys that it needs, and those that it may have.
_EVENT_KEYS = {
    "node": (("health",), ("gpu", "cluster")),
    "crash": ((), ("cluster",)),
    "spine": (("gbps",), ()),
    "cancel": ((), ()),
    "hang": ((), ()),
    "scale": (("replicas",), ()),
    "resize": (("gpus",), ()),
    "calendar": ((), ()),
}
_MAX_REPEATS = 100_000
_DAY_S = 86400


class ScenarioFile(Document, frozen=True):
    region: Line | RegionFile
    until_s: Amount
    jobs: tuple[ScenarioJob, ...] = ()
    events: tuple[ScenarioEvent, ...] = ()
    speed: Speed = "fixed"


def load_scenario(path: Path) -> Scenario:
    return resolve_document(path, ScenarioFile, lambda file: _resolve(file, path.parent))


def _resolve(file: ScenarioFile, folder: Path) -> Scenario:
    if isinstance(file.region, str):
        with errors_in_reference("region", folder / file.region):
            region = load_region(folder / file.region)
    else:
        with errors_under("region"):
            region = resolve_region(file.region, folder)
    check_distinct("job", (entry.job.name for entry in file.jobs), "jobs[{}].job.name")
    jobs = {entry.job.name: entry.job for entry in file.jobs}
    for index, entry in enumerate(file.jobs):
        with errors_under(f"jobs[{index}].job"):
            _check_job(entry.job, jobs, file.until_s)
    nodes = _gpus_by_node(region) if any(event.node or event.crash for event in file.events) else {}
    events = []
    for index, event in enumerate(file.events):
        with errors_under(f"events[{index}]"):
            if event.every_s is not None:
                _check_repeats(file.until_s / event.every_s, "every_s")
            events.append(_resolve_event(event, region, nodes, jobs))
    return Scenario(region, file.until_s, file.jobs, tuple(events), file.speed)


def _check_job(job: JobSpec, jobs: Mapping[str, JobSpec], until_s: float) -> None:
    stem, _, number = job.name.rpartition("-")
    if (
        number.isdecimal()
        and stem in jobs
        and (jobs[stem].kind == "service" or int(number[:9]) < (jobs[stem].array or 0))
    ):
        raise InputError(
            f"{quote(stem)} gives this name to one of its copies or replicas; choose another", place="name"
        )
    if job.schedule is not None:
        _check_repeats(until_s / _DAY_S, "schedule")


def _check_repeats(times: float, place: str) -> None:
    if times > _MAX_REPEATS:
        raise InputError(
            f"it would repeat more than {_MAX_REPEATS:,} times before `until_s`; "
            "make it rarer, or end sooner",
            place=place,
        )


def _gpus_by_node(region: Region) -> dict[str, dict[str, int]]:
    """Returns the number of GPUs by node name, and then by each cluster that has such a node."""
    nodes: dict[str, dict[str, int]] = defaultdict(dict)
    for cluster, hardware in region.hardware.items():
        for group in hardware.inventory.groups:
            gpus = hardware.inventory.profiles[group.profile].wiring.gpus
            for name in group.names:
                nodes[name][cluster] = gpus
    return nodes


def _resolve_event(
    event: ScenarioEvent, region: Region, nodes: Mapping[str, Mapping[str, int]], jobs: Mapping[str, JobSpec]
) -> ScenarioEvent:
    _check_keys(event)
    if node := event.node or event.crash:
        key = "node" if event.node else "crash"
        check_known("node", node, nodes, key)
        return replace(event, cluster=_cluster_of(event, key, nodes[node]))
    if event.calendar is not None and event.every_s is not None:
        raise InputError("does not go with `calendar`, whose times are fixed", place="every_s")
    if event.spine is not None:
        _check_link(*event.spine, region)
    if event.cancel is not None:
        check_known("job", event.cancel, jobs, "cancel")
    if event.hang and event.hang in jobs and jobs[event.hang].array:
        raise InputError("an array has no run of its own, so it cannot hang; name a plain job", place="hang")
    for key, kind in (("hang", "job"), ("scale", "service"), ("resize", "slice")):
        name = getattr(event, key)
        if name is not None and (name not in jobs or jobs[name].kind != kind):
            known = (job.name for job in jobs.values() if job.kind == kind)
            raise InputError(describe_unknown(kind, name, known), place=key)
    return event


def _check_keys(event: ScenarioEvent) -> None:
    given = [key for key, value in asdict(event).items() if value is not None]
    kinds = [key for key in _EVENT_KEYS if key in given]
    if len(kinds) != 1:
        found = f", but has {join_words(map(quote, kinds), 'and')}" if kinds else ""
        raise InputError(f"an event needs exactly one of {join_words(map(quote, _EVENT_KEYS))}{found}")
    kind = kinds[0]
    needed, optional = _EVENT_KEYS[kind]
    for key in given:
        if key not in ("at_s", "every_s", kind, *needed, *optional):
            raise InputError(f"does not go with {quote(kind)}", place=key)
    for key in needed:
        if key not in given:
            raise InputError(f"an event with {quote(kind)} needs {quote(key)}")


def _cluster_of(event: ScenarioEvent, key: str, gpus_by_cluster: Mapping[str, int]) -> str:
    clusters = join_words(map(quote, gpus_by_cluster), "and")
    if event.cluster is None and len(gpus_by_cluster) > 1:
        raise InputError(f"{clusters} each have a node of this name; add `cluster`", place=key)
    cluster = event.cluster or next(iter(gpus_by_cluster))
    if cluster not in gpus_by_cluster:
        raise InputError(
            f"{event.node or event.crash} is in {clusters}, not in {quote(cluster)}", place="cluster"
        )
    if event.gpu is not None and event.gpu >= gpus_by_cluster[cluster]:
        cause = (
            f"is {event.gpu}, but {event.node} has {count(gpus_by_cluster[cluster], 'GPU')}, numbered from 0"
        )
        raise InputError(cause, place="gpu")
    return cluster


def _check_link(one: str, other: str, region: Region) -> None:
    for end in (one, other):
        check_known("cluster", end, region.hardware, "spine")
    if all(link.peer != other for link in region.hardware[one].links):
        raise InputError(f"no link joins {quote(one)} and {quote(other)}", place="spine")
