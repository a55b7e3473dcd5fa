"""Arrays: one submission that stands for many copies of a job."""

from spanloom_gateway.core.state.job import Job, Kind


class Array(Kind):
    """The kind of the job that stands for the whole array. Only its copies queue and run."""

    name = "array"
    can_queue = False

    def __init__(self) -> None:
        self.members: dict[Job, None] = {}
        self.unsuccessful = 0
        self._placed: set[Job] = set()

    @property
    def has_started(self) -> bool:
        """Whether any of its copies holds GPUs now."""
        return bool(self._placed)

    def reindex(self, copy: Job) -> None:
        if copy.attempt and copy.outcome is None:
            self._placed.add(copy)
        else:
            self._placed.discard(copy)


def as_array(job: Job) -> Array | None:
    return job.kind if isinstance(job.kind, Array) else None


def array_of(job: Job) -> Array | None:
    """Returns the array that the job is a copy in."""
    whole = job.membership.array
    return as_array(whole) if whole else None
