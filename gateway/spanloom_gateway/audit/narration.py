"""Says what an event did to a job. The words name no other job and nothing private, and give no reason."""

from spanloom_gateway.fold.fold import Event
from spanloom_schemas.api.timeline import ending_of
from spanloom_schemas.errors import count
from spanloom_schemas.log import decisions, fabric, observations
from spanloom_schemas.log.gang import Placement
from spanloom_schemas.spec.job import JobSpec

# The events whose words do not depend on their fields.
_PLAIN: dict[type, str] = {
    decisions.JobSucceeded: "succeeded",
    decisions.JobFailed: "failed",
    decisions.JobCancelled: "cancelled",
    decisions.SessionOpened: "its owner opens a session in a worker",
    decisions.SliceJobsCancelled: "more of the jobs that waited in it are cancelled",
    decisions.BackOffEnded: "its back-off is over",
    decisions.VettingBegan: "its edges are asked whether they would run it, before others are stopped for it",
    decisions.VettingEnded: "its edges have not all accepted it",
    decisions.JobReserved: "blocked, and next in line",
    decisions.ReservationLapsed: "no longer next in line",
    decisions.ClaimCleared: "the GPUs that it claimed are free",
    decisions.GangCommitted: "every edge holds its part, and the run begins",
    decisions.RunStalled: "the run has stalled",
    decisions.NodeBlamed: "its failure counts against the node on which it began",
    decisions.GraceExpired: "its time to checkpoint is over",
    decisions.LogRestored: "the log is restored from its archive, and may have lost what came just before",
    decisions.RolloutHalted: "its rollout is halted",
    decisions.ReplicaRetired: "retired",
    fabric.PartitionRemoved: "its partition key is given back",
    observations.PartRefused: "its part is refused",
    observations.PartHeld: "its part is held",
    observations.PartStarted: "its workers run",
    observations.RendezvousFound: "worker 0 has an address",
    observations.AddressesFound: "its workers have addresses",
    observations.PartEvicted: "Kubernetes wants one of its nodes back",
    observations.CheckpointPolled: "it listens for requests to checkpoint",
}


def narrate(event: Event) -> str:
    words = (
        _PLAIN.get(type(event))
        or _of_job(event)
        or _of_service(event)
        or _of_part(event)
        or _of_cluster(event)
    )
    return words or tag_of(event)


def _of_job(event: Event) -> str | None:
    match event:
        case decisions.JobSubmitted(spec=spec):
            return f"submitted to tenant {event.tenant}: {_describe_spec(spec)}, class {spec.job_class}"
        case decisions.JobChanged():
            suspension = {None: "", True: "suspended", False: "resumed"}[event.suspended]
            priority = "" if event.priority is None else f"given priority {event.priority}"
            size = "" if event.gpus is None else f"resized to {count(event.gpus, 'GPU')}"
            limit = f"a time limit of {event.time_limit_s:,.0f} s" if event.time_limit_s else "no time limit"
            limit = "" if event.time_limit_s is None else f"given {limit}"
            return " and ".join(filter(None, (suspension, priority, size, limit)))
        case decisions.JobBackedOff():
            return f"backs off for {event.until_s - event.at_s:.0f} s"
        case decisions.ClusterRuledOut():
            return f"keeps off cluster {event.cluster} from now on"
        case observations.PartVetted():
            return "its part would be refused" if event.reason else "its part would be held"
        case decisions.GangPlaced():
            verb = "claims" if event.hold_by_s is None else "is placed on"
            return f"attempt {event.attempt.number} {verb} {_describe_placement(event.placement)}"
        case decisions.GangAborted():
            return f"attempt {event.attempt.number} is given up"
        case decisions.GangStopped():
            return f"asked to stop ({ending_of(event.ended_by, event.reason)})"
        case decisions.GangReleased():
            # This event is the same for a suspension and a cancel, and the one before has said which.
            return "the run is over" + ("" if event.ended_by == "cancelled" else f" ({event.ended_by})")
    return None


def _of_service(event: Event) -> str | None:
    match event:
        case decisions.ServiceChanged():
            changes = {
                f"scaled to {count(event.replicas or 0, 'replica')}": event.replicas,
                "given a new schedule": event.schedule,
                "given new rollout settings": event.rollout,
            }
            return " and ".join(words for words, value in changes.items() if value is not None)
        case decisions.ServiceUpdated(back_to=back_to):
            return "updated to a new revision" if back_to is None else f"rolled back to revision {back_to}"
        case decisions.ServiceScheduled():
            return f"its schedule asks for {count(event.replicas, 'replica')}"
        case decisions.ReplicasAdded():
            replicas = "a replica" if event.count == 1 else f"{event.count} replicas"
            return f"the service gains {replicas} of revision {event.revision}"
    return None


def _of_part(event: Event) -> str | None:
    match event:
        case observations.ProgressChanged():
            progress = "its part is quiet" if event.quiet_s else "its part shows progress"
            return progress + (", and its GPUs are idle" if event.idle_s else "")
        case observations.PartEnded():
            return ": ".join(filter(None, (f"its part ended ({event.outcome})", event.message)))
        case observations.WorkerFailed():
            return event.message
        case observations.CheckpointSaved():
            return "saved a checkpoint" + ("" if event.step is None else f" at step {event.step}")
    return None


def _of_cluster(event: Event) -> str | None:
    match event:
        case observations.ReadinessChanged(endpoint=endpoint):
            return f"it is ready at {endpoint.address}" if endpoint else "it is not ready"
        case fabric.PartitionSet():
            nodes = sum(len(members.nodes) for members in event.members)
            return f"has partition key {event.key:#06x} on {count(nodes, 'node')}"
        case decisions.ClusterFellSilent():
            return f"cluster {event.cluster} fell silent"
        case decisions.ClusterHeard():
            return f"cluster {event.cluster} is heard again"
        case decisions.ClusterLost():
            return f"cluster {event.cluster} is declared lost"
        case decisions.PartGivenUp():
            return f"its part in silent cluster {event.cluster} is given up"
    return None


def _describe_spec(spec: JobSpec) -> str:
    gpus = count(spec.gpus, "GPU") + (f" in slice {spec.slice}" if spec.slice else "")
    if spec.kind == "slice":
        return f"a slice of {gpus}"
    if spec.kind == "service":
        return f"a service whose replicas have {gpus}"
    return f"an array of {count(spec.array, 'job')} of {gpus}" if spec.array else gpus


def tag_of(event: Event) -> str:
    return str(event.__struct_config__.tag)


def _describe_placement(placement: Placement) -> str:
    gpus = placement.gpus
    what = count(gpus, f"{placement.model} GPU") if gpus else "CPUs"
    return f"{what} in {', '.join(part.cluster for part in placement.parts)}"
