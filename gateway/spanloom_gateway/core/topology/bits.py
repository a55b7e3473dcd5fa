"""Sets of small integers, held as bit masks."""

from collections.abc import Iterable, Iterator
from itertools import compress, count, groupby, islice
from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_MAX_BITS_LOOPED = 64  # the loop copies the whole mask for each bit
_DIGITS_TO_FLAGS = bytes.maketrans(b"01", b"\0\1")


def mask_of(indices: Iterable[int]) -> int:
    mask = 0
    for index in indices:
        mask |= 1 << index
    return mask


def lowest(mask: int) -> int:
    return (mask & -mask).bit_length() - 1


def masks_of(keys: Iterable[_Key]) -> dict[_Key, int]:
    """Returns the positions at which each key stands."""
    masks: dict[_Key, int] = {}
    start = 0
    for key, run in groupby(keys):
        end = start + len([*run])
        masks[key] = masks.get(key, 0) | (1 << end) - (1 << start)
        start = end
    return masks


def repeated(count: int, period: int, size: int) -> int:
    """Returns a mask of `size` bits that has the first `count` of every period."""
    return int(("1" * count).zfill(period) * (size // period), 2)


def members(mask: int, limit: int | None = None) -> list[int]:
    """Returns the set bits' indices in ascending order, at most `limit` of them."""
    size = mask.bit_count() if limit is None else min(limit, mask.bit_count())
    if size > _MAX_BITS_LOOPED:
        return [*islice(pick(count(), mask), size)]
    found = []
    for _ in range(size):
        rest = mask & (mask - 1)
        found.append((mask ^ rest).bit_length() - 1)
        mask = rest
    return found


def pick(values: Iterable[_Value], mask: int) -> Iterator[_Value]:
    """Yields the values whose positions are set in the mask."""
    return compress(values, bin(mask)[:1:-1].encode().translate(_DIGITS_TO_FLAGS))


def toggle(masks: dict[_Key, int], key: _Key, bit: int) -> None:
    """Flips bits in one entry. An empty mask loses its entry, so the keys show what is present."""
    if mask := masks.get(key, 0) ^ bit:
        masks[key] = mask
    else:
        del masks[key]
