"""How each job saves, as it has declared or the log has shown, and so what a stop would waste."""

from math import inf

from spanloom_gateway.core.demand import runs_a_program
from spanloom_gateway.core.state.job import Attempt, Job

# What a stop is taken to cost a job until one has been measured.
_USUAL_SAVE_S = 30
_USUAL_RESTART_S = 60
_JUST_SAVED_S = 10
_DEFAULT_GRACE_S, _DEFAULT_SAVERS_GRACE_S = 60, 600


def answers_requests(job: Job) -> bool:
    return job.spec.checkpoint_on_request or job.saving.answers


def saves_on_request(job: Job) -> bool:
    return answers_requests(job) and not job.saving.overran


def save_interval_s(job: Job) -> float | None:
    return job.saving.interval_s or job.spec.checkpoint_every_s


def saves(job: Job) -> bool:
    """Whether the job is known to save, on request or by itself."""
    spec, seen = job.spec, job.saving  # spelled out, since a search for victims asks it of every gang
    on_request = (spec.checkpoint_on_request or seen.answers) and not seen.overran
    return on_request or (seen.interval_s or spec.checkpoint_every_s) is not None


def may_have_saved(job: Job) -> bool:
    return answers_requests(job) or save_interval_s(job) is not None or job.resume_from is not None


def reports_nothing(gang: Attempt) -> bool:
    """Whether its job has never polled or reported a checkpoint, and so may have saved unseen."""
    job = gang.job
    return not (gang.has_saved or job.resume_from or job.saving.answers or job.saving.interval_s)


def has_work_to_lose(job: Job) -> bool:
    """A replica has none, nor has a job that only holds its GPUs. A slice is there to run others' work."""
    return job.spec.kind == "slice" or (runs_a_program(job.spec) and job.membership.replica is None)


def cannot_save(job: Job) -> bool:
    """Whether a stop would destroy all that the run has done."""
    return has_work_to_lose(job) and not saves(job)


def asked_grace_s(job: Job) -> float:
    """A slice's grace only caps that of the jobs in it, so its default is the longer one."""
    if job.spec.checkpoint_grace_s is not None:
        return job.spec.checkpoint_grace_s
    return _DEFAULT_SAVERS_GRACE_S if answers_requests(job) or job.spec.kind == "slice" else _DEFAULT_GRACE_S


def update_unsaved_since(gang: Attempt) -> None:
    """Call it whenever the gang starts or saves, or its job is found to answer requests."""
    is_at_risk = gang.run and gang.job.kind.gets_grace and has_work_to_lose(gang.job)
    gang.unsaved_since_s = gang.saved_s if is_at_risk and not saves_on_request(gang.job) else inf


def unsaved_s(gang: Attempt, now_s: float) -> float:
    """Returns how long the work is that a stop would destroy. For a slice, that is its jobs' longest."""
    hosted = gang.job.kind.hosted_by(gang)
    return max(now_s - min([gang.unsaved_since_s, *(job.unsaved_since_s for job in hosted)]), 0)


def is_safe_to_stop(gang: Attempt, now_s: float) -> bool:
    """Whether a stop would destroy no work: the job has none, saves on request, or has just saved."""
    return unsaved_s(gang, now_s) <= (_JUST_SAVED_S if gang.has_saved else 0)


def next_save_s(gang: Attempt, now_s: float) -> float | None:
    """Returns when a job on a timer is next expected to save."""
    interval_s = save_interval_s(gang.job)
    return None if interval_s is None else max(gang.saved_s + interval_s, now_s)


def restart_s(job: Job) -> float:
    return _USUAL_RESTART_S if job.saving.restart_s is None else job.saving.restart_s


def stop_overhead_s(gang: Attempt, grace_s: float) -> float:
    """Returns how long saving and restarting take. A job that does not answer uses up its grace."""
    job, saving = gang.job, gang.job.saving
    if gang.run is None:
        return 0
    save_s = _USUAL_SAVE_S if saving.save_s is None else saving.save_s
    return restart_s(job) + (
        grace_s if gang.unsaved_since_s < inf else min(save_s, grace_s) * has_work_to_lose(job)
    )
