"""The instructions that the reconciler gives a backend.

A backend answers through the reconciler's report methods. A part may end while an instruction is queued, so a
backend ignores all but `Vet`, `Hold` and `Adopt` for a part that it no longer has.
"""

from msgspec import Struct

from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.log.observations import Observation
from spanloom_schemas.wire.assignments import Part


class Vet(Struct, frozen=True):
    """Judges a part as its hold would be once its GPUs are free, and reserves nothing. Answer: `vetted`."""

    part: Part


class Hold(Struct, frozen=True):
    """Reserves the part's resources, and runs nothing. The backend answers `held` or `refused`."""

    part: Part


class Start(Struct, frozen=True):
    """Runs a held part. The backend answers `started` once all workers run, and `ended` once all exit."""

    part: Part


class Adopt(Struct, frozen=True):
    """Takes over a part from before the edge restarted. The backend answers `started` or `ended`."""

    part: Part


class RequestCheckpoint(Struct, frozen=True):
    """Asks the workers to save and exit. The gateway times the grace period, and a `Stop` follows it."""

    part: Part


class Stop(Struct, frozen=True):
    """Ends a held or running part. The backend answers `ended` once nothing is left of it."""

    attempt: AttemptId
    at_once: bool  # the grace period is already over


Instruction = Vet | Hold | Start | Adopt | RequestCheckpoint | Stop
Effects = list[Observation | Instruction]
