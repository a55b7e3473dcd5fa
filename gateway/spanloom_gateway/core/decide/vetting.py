"""Has the edges judge a waiting job before anything is stopped for it, and acts on their refusals.

A question books nothing. Each round finds the job's victims again, and stops them once no answer is missing.

One acceptance does for an array or a revision, and the job keeps its turn and its nodes meanwhile. A job is
not vetted where it has run, or if it only holds GPUs. A full quota passes, since the victims may be using it.
"""

from collections.abc import Iterator
from itertools import islice

from msgspec.structs import replace

from spanloom_gateway.core.decide.admission import why_never
from spanloom_gateway.core.decide.lifecycle import keep_away, of_refusal
from spanloom_gateway.core.decide.transaction import Nomination, Transaction
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.slices import slice_of
from spanloom_gateway.core.state.vetting import answer_within_s, program_key
from spanloom_schemas.log.decisions import ClusterRuledOut, Decision, JobFailed, VettingBegan, VettingEnded
from spanloom_schemas.log.gang import Placement
from spanloom_schemas.log.observations import PartVetted

_FIRST_FORMAT = 2
_UNASKED_S = 60  # so that an edge too old to answer delays one eviction in this time, and not each
_MAX_WORKERS_ASKED = 32  # for a job's equals, which are likely to be next
_MAX_JOBS_REFUSED = 256  # in one record. The rest of an array or a revision are asked about again.


def may_admit(tx: Transaction, job: Job, nomination: Nomination) -> bool:
    """Whether the nomination's victims may be stopped now. If not, the edges have been asked."""
    return all(
        is_vetted(tx, nominee, each.booking.placement)
        for nominee, each in ((job, nomination), *nomination.followers)
        if each.victims
    )


def must_ask(tx: Transaction, job: Job, placement: Placement) -> tuple[str, ...]:
    """Returns the clusters of the placement whose edges have yet to accept the job."""
    if tx.state.log.format < _FIRST_FORMAT:
        return ()
    clusters = (part.cluster for part in placement.parts)
    return tuple(cluster for cluster in clusters if tx.state.vetting.must_ask(job, cluster, tx.now_s))


def is_vetted(tx: Transaction, job: Job, placement: Placement) -> bool:
    """Whether the edges have accepted the job there. If not, asks them about it and about its equals."""
    if not must_ask(tx, job, placement):
        return True
    state, asked = tx.state, set(tx.state.vetting.questions)
    if program_key(job) in asked:
        return False
    queue = slice_.queue if (slice_ := slice_of(job)) else state.queue
    workers = sum(len(part.workers) for part in placement.parts)
    equals = islice(queue.bucket_of[job].jobs, _MAX_WORKERS_ASKED // workers)
    answer_by_s = tx.now_s + answer_within_s(state.config.policy)
    for each in (job, *(equal for equal in equals if equal not in tx.handled)):
        if program_key(each) not in asked and (clusters := must_ask(tx, each, placement)):
            asked.add(program_key(each))
            tx.events.append(VettingBegan(tx.now_s, each.id, placement, clusters, answer_by_s))
    return False


def close_questions(tx: Transaction) -> list[Decision]:
    """Closes each question that an edge has refused or left too long. Silence counts as acceptance."""
    state, now_s = tx.state, tx.now_s
    events: list[Decision] = []
    for question in state.vetting.questions.values():
        job = state.jobs[question.began.job]
        if question.refusal:
            events.append(VettingEnded(now_s, job.id))
            waiting = (
                each for each in _sharing_program(state, job) if each.is_waiting and each not in tx.handled
            )
            for refused in list(islice(waiting, _MAX_JOBS_REFUSED)):
                with tx.containing(refused):
                    events.append(_after_refusal(state, refused, question.refusal, now_s))
                tx.handled.add(refused)
        elif question.answer_by_s <= now_s:
            events.append(VettingEnded(now_s, job.id, dict.fromkeys(question.awaited, now_s + _UNASKED_S)))
    return events


def _sharing_program(state: RegionState, job: Job) -> Iterator[Job]:
    key = program_key(job)
    yield job
    yield from (
        each for each in state.jobs[key[0]].kind.members if each is not job and program_key(each) == key
    )


def _after_refusal(state: RegionState, job: Job, refusal: PartVetted, now_s: float) -> Decision:
    """A refusal that may pass costs a back-off, as a hold's does. A replica never fails, so it backs off."""
    assert refusal.reason is not None
    reason, clusters, nodes = of_refusal(refusal.cluster, refusal.reason, refusal.nodes)
    if not refusal.lasting or job.membership.replica:
        return keep_away(job, reason, clusters, nodes, now_s, refusal.role)
    if _could_run_without(state, job, refusal.cluster):
        return ClusterRuledOut(now_s, job.id, refusal.cluster, reason)
    return JobFailed(now_s, job.id, reason)


def _could_run_without(state: RegionState, job: Job, cluster: str) -> bool:
    others = tuple(name for name in job.demand.clusters if name != cluster)
    if slice_ := slice_of(job):
        parts = slice_.backing.placement.parts if slice_.backing else ()
        gpus = [
            len(part.workers) for part in parts if part.cluster in others
        ]  # a slice's workers have one each
        return bool(gpus) and sum(gpus) >= job.sizes[0]
    demand = replace(job.demand, clusters=others, excluded_clusters=(), excluded_nodes=())
    return why_never(state, state.accounts[job.tenant], job.spec, demand) is None
