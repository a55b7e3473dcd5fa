"""The result of reading a file of jobs."""

from typing import Self

from msgspec import Struct

from spanloom_schemas.spec.job import JobSpec


class Entry(Struct, frozen=True):
    kind: str  # as the file has it, such as `JobSet`
    spec: JobSpec
    # These two are what the file asks for at once, over all of a service's replicas.
    gpus: int
    workers: int | None  # None: left to placement
    queue: str | None = None  # Kueue's or Volcano's, or a Slurm account, which stands for a tenant

    @classmethod
    def of(cls, spec: JobSpec) -> Self:
        workers = spec.gpus // spec.gpus_per_worker if spec.gpus_per_worker else spec.workers
        workers = workers if spec.gpus else workers or 1
        copies = 1 if spec.replicas is None else spec.replicas
        return cls(spec.kind, spec, spec.gpus * copies, workers and workers * copies)


class JobFile(Struct, frozen=True):
    entries: list[Entry]
    notes: list[str]  # each names a place in the file, and says what is not honoured there
