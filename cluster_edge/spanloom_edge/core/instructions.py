"""What the core asks of a backend.

A backend answers through the reconciler's report methods. An instruction can cross a part's end on its
way, so a backend ignores any but `Hold` and `Adopt` for a part that it no longer has.
"""

from msgspec import Struct

from spanloom_schemas.log.gang import AttemptId
from spanloom_schemas.log.observations import Observation
from spanloom_schemas.wire.assignments import Part


class Hold(Struct, frozen=True):
    """Set aside what the part needs, but run nothing. Answer `held` or `refused`."""

    part: Part


class Start(Struct, frozen=True):
    """Run a held part. Answer `started` once every worker runs, and `ended` once all are gone."""

    part: Part


class Adopt(Struct, frozen=True):
    """Find a part that an earlier life of this edge held. Answer `started`, or `ended` with `lost`."""

    part: Part


class RequestCheckpoint(Struct, frozen=True):
    """Ask the workers to save and exit. The gateway keeps the time, and a `Stop` follows when it is up."""

    part: Part


class Stop(Struct, frozen=True):
    """End the part, whether it runs or is only held. Answer `ended` once nothing is left of it."""

    attempt: AttemptId
    at_once: bool  # the workers have had their grace


Instruction = Hold | Start | Adopt | RequestCheckpoint | Stop
Effects = list[Observation | Instruction]
