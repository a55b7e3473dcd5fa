"""Which waiting jobs the edges have accepted or refused, and the questions that are still open."""

from collections.abc import Mapping

from msgspec import Struct, field

from spanloom_gateway.core.state.job import Job
from spanloom_schemas.log.saved_state import Question, SavedVetting
from spanloom_schemas.spec.job import ClusterOverride, JobSpec
from spanloom_schemas.spec.region import Policy

# An array's id, a service's with a revision, or else a job's own. One answer does for all that share it.
ProgramKey = tuple[str, int]

_MAX_ANSWER_S = 10  # a floor may be waiting


def answer_within_s(policy: Policy) -> float:
    return min(policy.hold_timeout_s, _MAX_ANSWER_S)


def program_key(job: Job) -> ProgramKey:
    if replica := job.membership.replica:
        return replica.service, replica.revision
    return job.array_id or job.id, 0


def has_program(spec: JobSpec, cluster: str) -> bool:
    override = spec.per_cluster.get(cluster) or ClusterOverride()
    return bool(
        spec.image or spec.command or spec.template or spec.roles or override.image or override.template
    )


class Vetting(Struct):
    questions: dict[ProgramKey, Question] = field(default_factory=dict)
    accepted: dict[str, set[tuple[int, str]]] = field(default_factory=dict)  # revisions and clusters, by id
    ruled_out: dict[str, tuple[str, ...]] = field(default_factory=dict)  # clusters, by job id
    unasked_until_s: dict[str, float] = field(default_factory=dict)  # by cluster, since it did not answer

    def must_ask(self, job: Job, cluster: str, now_s: float) -> bool:
        owner, revision = program_key(job)
        return (
            has_program(job.spec, cluster)
            and (revision, cluster) not in self.accepted.get(owner, ())
            and now_s >= self.unasked_until_s.get(cluster, now_s)
            and not any(part.cluster == cluster for run in job.runs for part in run.placement.parts)
        )

    def question_about(self, job: Job) -> Question | None:
        """Returns the open question if it names this job, and not another with the same program."""
        question = self.questions.get(program_key(job))
        return question if question and question.began.job == job.id else None

    def accept(self, job: Job, cluster: str) -> None:
        owner, revision = program_key(job)
        self.accepted.setdefault(owner, set()).add((revision, cluster))

    def doubt(self, job: Job, cluster: str) -> None:
        owner, revision = program_key(job)
        self.accepted.get(owner, set()).discard((revision, cluster))

    def close(self, job: Job) -> None:
        if self.question_about(job):
            del self.questions[program_key(job)]

    def forget(self, job: Job) -> None:
        if self.questions:
            self.close(job)
        self.accepted.pop(job.id, None)
        self.ruled_out.pop(job.id, None)

    def save(self) -> SavedVetting:
        accepted = {owner: sorted(answers) for owner, answers in self.accepted.items()}
        return SavedVetting(list(self.questions.values()), accepted, self.ruled_out, self.unasked_until_s)

    def restore(self, saved: SavedVetting, jobs: Mapping[str, Job]) -> None:
        self.questions = {program_key(jobs[question.began.job]): question for question in saved.questions}
        self.accepted = {owner: set(answers) for owner, answers in saved.accepted.items()}
        self.ruled_out, self.unasked_until_s = dict(saved.ruled_out), dict(saved.unasked_until_s)
