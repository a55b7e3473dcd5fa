"""What `inspect` says of a file of jobs."""

from typing import TYPE_CHECKING

from spanloom.cli.output import count, print_json, print_table, say
from spanloom_schemas.spec.job import JobSpec

if TYPE_CHECKING:
    from spanloom.manifests.entries import JobFile


def show_jobs(found: "JobFile", as_json: bool) -> None:
    gpus, counts = sum(entry.gpus for entry in found.entries), [entry.workers for entry in found.entries]
    workers = None if None in counts else sum(filter(None, counts))
    if as_json:
        specs = [entry.spec for entry in found.entries]
        print_json(
            {"kind": "workload", "gpus": gpus, "workers": workers, "jobs": specs, "notes": found.notes}
        )
        return
    pods = "" if workers is None else f" in {count(workers, 'worker')}"
    say(f"{count(len(found.entries), 'workload')}, with {count(gpus, 'GPU')}{pods}.", "")
    rows = (
        (e.spec.name, e.kind, e.spec.tenant, e.gpus, e.workers, _roles(e.spec), e.spec.within, e.spec.retries)
        for e in found.entries
    )
    print_table(("NAME", "KIND", "TENANT", "GPUS", "WORKERS", "ROLES", "WITHIN", "RETRIES"), rows)
    if found.notes:
        say("", *found.notes)


def _roles(spec: JobSpec) -> str:
    return ", ".join(role.name for role in spec.roles)
