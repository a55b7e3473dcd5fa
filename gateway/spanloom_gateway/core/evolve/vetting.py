"""Events that ask the edges whether they would run a waiting job, and their answers."""

from msgspec.structs import replace

from spanloom_gateway.core.evolve.jobs import renew_demand
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.services import as_service
from spanloom_gateway.core.state.vetting import program_key
from spanloom_schemas.log.decisions import ClusterRuledOut, VettingBegan, VettingEnded
from spanloom_schemas.log.observations import PartVetted
from spanloom_schemas.log.saved_state import Question


def began(state: RegionState, event: VettingBegan) -> None:
    if (job := state.jobs[event.job]).outcome is None:
        state.vetting.questions[program_key(job)] = Question(event, event.clusters, event.answer_by_s)
    if (replica := job.membership.replica) and (service := as_service(state.jobs[replica.service])):
        accepted = state.vetting.accepted.get(replica.service, set())
        accepted -= {each for each in accepted if each[0] not in service.revisions}


def answered(state: RegionState, event: PartVetted) -> None:
    """The last acceptance closes the question. A refusal stays in it, for a round to act on."""
    vetting, job = state.vetting, state.jobs.get(event.job)
    question = vetting.question_about(job) if job else None
    if job is None or question is None or event.cluster not in question.awaited:
        return
    awaited = tuple(cluster for cluster in question.awaited if cluster != event.cluster)
    refusal = question.refusal or (event if event.reason else None)
    if event.reason is None:
        vetting.accept(job, event.cluster)
    if awaited or refusal:
        vetting.questions[program_key(job)] = replace(question, awaited=awaited, refusal=refusal)
    else:
        vetting.close(job)


def ended(state: RegionState, event: VettingEnded) -> None:
    state.vetting.close(state.jobs[event.job])
    state.vetting.unasked_until_s |= event.unasked_until_s


def cluster_ruled_out(state: RegionState, event: ClusterRuledOut) -> None:
    if (job := state.jobs[event.job]).outcome is None:
        ruled_out = state.vetting.ruled_out
        ruled_out[job.id] = (*ruled_out.get(job.id, ()), event.cluster)
        renew_demand(state, job)
