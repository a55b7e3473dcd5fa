"""GPU-hours over a period, as `spanloom audit usage` counts them."""

from typing import Literal

from msgspec import Struct

UsageKey = Literal["tenant", "user", "job", "cluster", "model", "day"]


class UsageTable(Struct, frozen=True):
    usage: list[dict[str, str | float]]  # each row has the columns of the command's CSV
    counted_to_s: float
