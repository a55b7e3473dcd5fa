"""Sets of small integers, held as bit masks."""

from collections.abc import Iterable, Iterator
from itertools import compress, count, islice
from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_MAX_PICKED_OFF = 64  # one at a time, which copies the whole mask for each
_DIGITS_TO_FLAGS = bytes.maketrans(b"01", b"\0\1")


def mask_of(indices: Iterable[int]) -> int:
    mask = 0
    for index in indices:
        mask |= 1 << index
    return mask


def lowest(mask: int) -> int:
    return (mask & -mask).bit_length() - 1


def members(mask: int, most: int | None = None) -> list[int]:
    """The lowest `most` members, or all of them, in ascending order."""
    wanted = mask.bit_count() if most is None else min(most, mask.bit_count())
    if wanted > _MAX_PICKED_OFF:
        return [*islice(pick(count(), mask), wanted)]
    found = []
    for _ in range(wanted):
        rest = mask & (mask - 1)
        found.append((mask ^ rest).bit_length() - 1)
        mask = rest
    return found


def pick(values: Iterable[_Value], mask: int) -> Iterator[_Value]:
    """Those whose places are members."""
    return compress(values, bin(mask)[:1:-1].encode().translate(_DIGITS_TO_FLAGS))


def toggle(masks: dict[_Key, int], key: _Key, bit: int) -> None:
    """Flip a bit of one entry. An empty mask has no entry, so that the keys say what is present."""
    if mask := masks.get(key, 0) ^ bit:
        masks[key] = mask
    else:
        del masks[key]
