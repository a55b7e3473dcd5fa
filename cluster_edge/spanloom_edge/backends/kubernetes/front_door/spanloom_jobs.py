"""Reads a SpanloomJob as a job file, and words its job's status as conditions."""

from spanloom_edge.backends.kubernetes.client.objects import Json
from spanloom_edge.backends.kubernetes.front_door.objects import Watched
from spanloom_edge.backends.kubernetes.front_door.writes import timestamp
from spanloom_schemas.errors import InputError
from spanloom_schemas.wire.submissions import JobStatus


def key_of(resource: Watched) -> str:
    return f"job/{resource.uid}"


def has_ended(resource: Watched) -> bool:
    return resource.has_condition("Complete", "Failed")


def file_of(resource: Watched, tenant: str) -> Json | None:
    """Returns the job file, or None once it has been accepted: a job that is forgotten must not run twice."""
    spec = resource.tree.get("spec", {})
    if spec.get("tenant", tenant) != tenant:
        raise InputError(f"this namespace's jobs belong to {tenant}; remove this key", place="tenant")
    return None if resource.at("status.id") else {"name": resource.name} | spec | {"tenant": tenant}


def status_of(resource: Watched, job: JobStatus) -> Json:
    before = resource.tree.get("status", {})
    cause = job.reason.code if job.reason else job.state
    message = job.reason.message if job.reason else ""
    facts = {
        "Accepted": job.state != "rejected",
        "Running": job.state == "running",
        "Complete": job.state == "succeeded",
        "Failed": job.has_ended and job.state != "succeeded",
    }
    since = {
        (each["type"], each["status"]): each["lastTransitionTime"] for each in before.get("conditions", ())
    }
    conditions = [
        {
            "type": name,
            "status": str(holds),
            "reason": cause.title().replace("_", ""),
            "message": message,
            "lastTransitionTime": since.get((name, str(holds))) or timestamp(),
        }
        for name, holds in facts.items()
    ]
    return {
        "id": job.id or before.get("id", ""),
        "state": job.state,
        "message": message,
        "gpus": job.gpus,
        "runs": job.runs,
        "nodes": job.nodes,
        "lastStop": job.last_stop,
        "conditions": conditions,
    }
