"""Cleans a dump's text of terminal escape codes, and splits it into numbered lines."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from spanloom_schemas.errors import InputError

_TERMINAL_CODE = re.compile(
    r"""
      (?:\x1b|\^\[|\ufffd|\u241b) \[ [0-9;?]* [A-Za-z]  # colours; a paste may spell the escape otherwise
    | \[ [04] m                                         # nvidia-smi's underline, with the escape lost
    | \x1b \] [^\x07\x1b\n]* (?:\x07|\x1b\\)            # a prompt setting the window's title
    | \x1b \( B
    | \ufeff
    """,
    re.VERBOSE,
)


class Line(NamedTuple):
    number: int
    text: str

    def error(self, cause: str) -> InputError:
        return InputError(cause, place=f"line {self.number}")


def clean(text: str) -> str:
    """Removes terminal codes and normalises line endings, without changing any line's number."""
    return re.sub(r"\r*\n|\r", "\n", _TERMINAL_CODE.sub("", text)).replace("\xa0", " ")


def filled_lines(text: str) -> Iterator[Line]:
    """Yields the non-blank lines, stripped."""
    for number, line in enumerate(text.split("\n"), start=1):
        if stripped := line.strip():
            yield Line(number, stripped)


def line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1
