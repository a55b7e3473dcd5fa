"""Bounded scalar types, and the struct bases that every schema shares."""

from typing import Annotated

from msgspec import Meta, Struct

# The bounds keep infinities, NaN and integers beyond 64 bits out of the log.
_MAX = 10**12

Count = Annotated[int, Meta(ge=0, le=_MAX)]
PositiveCount = Annotated[int, Meta(gt=0, le=_MAX)]
Amount = Count | Annotated[float, Meta(ge=0, le=_MAX)]
PositiveAmount = PositiveCount | Annotated[float, Meta(gt=0, le=_MAX)]
Priority = Annotated[int, Meta(ge=-_MAX, le=_MAX)]

# One line of printable text.
Name = Annotated[str, Meta(pattern=r"^[^\x00-\x1f\x7f-\x9f]+\Z", max_length=253)]
# Also safe as a NATS subject token and as a folder's name.
Token = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]*\Z", max_length=63)]
# A process's arguments and environment cannot hold a NUL.
Argument = Annotated[str, Meta(pattern=r"^[^\x00]*\Z")]
VariableName = Annotated[str, Meta(pattern=r"^[^\x00=]+\Z")]


class Message(Struct, frozen=True, omit_defaults=True, gc=False):
    """The base of what a program writes. Unknown keys are skipped, so that a later version may add some.

    Defaults are not stored, so changing one would change what old logs say.
    A message is a tree, never part of a cycle, so the garbage collector need not visit it.
    """


class Document(Message, frozen=True, forbid_unknown_fields=True):
    """The base of what a person writes. An unknown key is an error."""


def to_milli(amount: float) -> int:
    """Returns the amount in whole thousandths, in which sums are exact. Only zero becomes zero."""
    return max(round(amount * 1000), int(amount > 0))


def from_milli(thousandths: int) -> int | float:
    whole, rest = divmod(thousandths, 1000)
    return thousandths / 1000 if rest else whole


TraceContext = dict[str, str]  # W3C headers, by name
