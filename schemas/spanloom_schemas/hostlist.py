"""Expands Slurm-style host lists, such as `a[000-015,020],rack[1-2]n[1-4]`.

ClusterShell's NodeSet would sort the names, merge repeats and give `@`, `!` and `*` a meaning.
"""

import itertools
import math
import re

from spanloom_schemas.errors import InputError

MAX_NAMES = 1_000_000
_MAX_NAME_LENGTH = 253

_ITEM = re.compile(r"(?:\[[^\[\]]*\]|[^\s,])+")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"\s*([0-9]{1,18})(?:\s*-\s*([0-9]{1,18}))?\s*")
_FORBIDDEN = re.compile(r"""[@!&^*$="'\\\x00-\x1f\x7f-\x9f]""")

_Ranges = list[tuple[range, int]]  # one pair of brackets: each range, and the width it is padded to


def expand(text: str) -> list[str]:
    """Returns the names in written order, with their zero padding and any repeats."""
    items = [_split(item) for item in _ITEM.findall(text)]
    if not items:
        raise InputError("the host list is empty; write names such as a[00-15],b1")
    count = sum(math.prod(_count(ranges) for ranges in brackets) for _, brackets in items)
    if count > MAX_NAMES:
        raise InputError(f"host list {text[:80]!r} has more than {MAX_NAMES:,} names")
    return [name for literals, brackets in items for name in _names(literals, brackets)]


def _split(item: str) -> tuple[list[str], list[_Ranges]]:
    """Returns the text around an item's brackets, and the ranges inside them."""
    pieces = _BRACKETS.split(item)
    literals, around = pieces[::2], "".join(pieces[::2])
    if "[" in around or "]" in around:
        raise InputError(f"host list {item[:80]!r} has a bracket that is unmatched or nested")
    if found := _FORBIDDEN.search(around):
        raise InputError(f"host list {item[:80]!r} has {found[0]!r}, which cannot be part of a name")
    brackets = [[_range(part, item) for part in inside.split(",")] for inside in pieces[1::2]]
    digits = sum(max(max(width, len(str(span[-1]))) for span, width in ranges) for ranges in brackets)
    if len(around) + digits > _MAX_NAME_LENGTH:
        raise InputError(f"host list {item[:80]!r} gives a name of more than {_MAX_NAME_LENGTH} characters")
    return literals, brackets


def _range(text: str, item: str) -> tuple[range, int]:
    found = _RANGE.fullmatch(text)
    if not found:
        raise InputError(f"host list {item[:80]!r} has {text[:40]!r} where a number or a range belongs")
    first, last = found[1], found[2] or found[1]
    if int(first) > int(last):
        raise InputError(f"host list {item[:80]!r} has the range {first}-{last}, which runs backwards")
    # As in Slurm, the first bound sets the width, so that `[01-100]` is allowed.
    return range(int(first), int(last) + 1), len(first)


def _count(ranges: _Ranges) -> int:
    return sum(len(span) for span, _ in ranges)


def _names(literals: list[str], brackets: list[_Ranges]) -> list[str]:
    choices = [[literals[0]]]
    for ranges, literal in zip(brackets, literals[1:], strict=True):
        choices += [[str(number).zfill(width) for span, width in ranges for number in span], [literal]]
    return ["".join(parts) for parts in itertools.product(*choices)]
