"""What to do next, by the code of a job's reason or of a failed request.

The log stores a reason's words for good, and the API gives them to clients that have no command line, so the
advice is added here. A code is left out where its message already advises, or there is nothing to do.
"""

from typing import TYPE_CHECKING

from spanloom.errors import ClientError
from spanloom.settings import URL_VARIABLE

if TYPE_CHECKING:
    from spanloom_schemas.api.console import JobSummary
    from spanloom_schemas.api.jobs import JobRecord

_ASK_OF_THE_EDGE = "Ask an operator to check that cluster's edge. `spanloom status` shows its state."
_ASK_OF_THE_FABRIC = "Ask an operator to check the fabric driver. `spanloom status` shows its state."
_FOR_WAITING = {
    "no_room": "It starts by itself when there is room. `spanloom queue` shows what else waits.",
    "spine_full": "It starts when bandwidth between the clusters is freed. A lower `spine_gbps` needs less.",
    "at_ceiling": "It starts when its tenant uses less. `spanloom tenants` shows use and ceilings.",
    "outside_floor": "To start sooner, submit it without `preemptible: false`.",
    "floor_blocked": "It starts when the jobs in its way end. `spanloom health` shows any GPUs that are out.",
    "deep_in_queue": "To move it up, use `spanloom change {id} --priority N`.",
    "too_many_workers": "It starts when enough of those have ended.",
    "backing_off": "`spanloom show {id}` lists its runs, and why each ended.",
    "cluster_silent": _ASK_OF_THE_EDGE,
    "cluster_unreported": _ASK_OF_THE_EDGE,
    "awaiting_edges": _ASK_OF_THE_EDGE,
    "fabric_failed": _ASK_OF_THE_FABRIC,
    "fabric_timeout": _ASK_OF_THE_FABRIC,
    "slice_full": "It starts when jobs in the slice end, or `spanloom slice resize` adds GPUs.",
}
_FOR_FAILED = {
    "worker_failed": "`spanloom logs {id} --all` has its output, and `spanloom resubmit {id}` runs it again.",
    "stalled": "`spanloom logs {id}` shows where it hung. If it is just slow, raise `progress_timeout_s`.",
    "time_limit": "To give it longer, use `spanloom resubmit {id} --time-limit-s N`.",
    "start_timeout": "Check that its image can be pulled, or raise `start_timeout_s`.",
    "dependency_failed": "Resubmit that job, and then this one with `spanloom resubmit {id}`.",
    "array_failed": "`spanloom jobs --state failed` lists them.",
}
_FOR_ERRORS = {
    "unreachable": f"Start it, as with `spanloom up`, or correct {URL_VARIABLE}.",
    "forbidden": "`spanloom whoami` shows who you are, and your roles.",
    "rate_limited": "Wait a moment, and try again.",
    "over_ceiling": "Ask for less, or have an admin raise the ceiling. `spanloom tenants` shows it.",
    "outside_floor": "Leave `preemptible` out, or have an admin raise the tenant's floor.",
    "class_not_granted": "Choose another --class, or have an admin add it to the tenant's `classes`.",
    "vendor_required": "Add --vendor or --gpu-model.",
    "no_such_hardware": "`spanloom status` lists the region's GPUs.",
    "no_cluster": "Allow more in `clusters`, or drop a volume that they cannot reach.",
    "larger_than_slice": "Ask for less, or grow the slice with `spanloom slice resize`.",
    "too_many_waiting": "Try again when some have started or ended.",
}


def advise_on_job(job: "JobRecord | JobSummary") -> list[str]:
    if job.state == "suspended":
        return [f"`spanloom resume {job.id}` lets it start again."]
    by_code = {"queued": _FOR_WAITING, "failed": _FOR_FAILED}.get(job.state, {})
    advice = by_code.get(job.reason.code) if job.reason else None
    return [advice.format(id=job.id)] if advice else []


def advise_on_error(error: BaseException) -> list[str]:
    """Also looks at the error's cause, since a command may add the name of a file to a refusal."""
    codes = (each.code for each in (error, error.__cause__) if isinstance(each, ClientError))
    return [_FOR_ERRORS[code] for code in codes if code in _FOR_ERRORS][:1]
