"""What the API exchanges with a job's workers."""

from msgspec import Struct


class Output(Struct, frozen=True):
    """The next part of a worker's log."""

    offset: int  # of `data`. It is beyond the one asked for if older output has been dropped.
    data: bytes  # empty at the end of what is written so far
    times: tuple[tuple[int, float], ...]  # positions in `data`, and when the bytes from each were printed
