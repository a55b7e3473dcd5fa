"""Reads what people write, in YAML or JSON, into the schemas. Whatever is wrong raises InputError."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from spanloom_schemas.errors import InputError
from spanloom_schemas.parsing.convert import INTEGERS, convert_tree
from spanloom_schemas.parsing.tree import MAX_DEPTH, Repeated, read_json, read_yaml, read_yaml_documents

T = TypeVar("T")
Resolved = TypeVar("Resolved")

_MAX_FILE_MIB = 256
_LAST_STEP = re.compile(r"[.\[]?[^.\[]*\Z")


class RawDocument(NamedTuple):
    """One document of a file that may hold several, before any schema has been applied."""

    tree: object
    source: str
    lines: dict[str, int]  # by place

    def error(self, cause: str, place: str) -> InputError:
        return InputError(cause, place=_with_line(place, self.lines), source=self.source)

    @contextmanager
    def at_fault(self) -> Iterator[None]:
        """Errors raised here need only a key's path to gain file and line."""
        try:
            yield
        except InputError as error:
            raise self.error(error.cause, error.place) from None


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_MIB * 2**20 + 1)
        if len(data) > _MAX_FILE_MIB * 2**20:
            raise InputError(f"is larger than {_MAX_FILE_MIB} MiB")
        return _decode(data)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", source=str(path)) from None
    except InputError as error:
        raise error.within(str(path)) from None


def parse_json(data: bytes, type_: type[T]) -> T:
    try:
        return _from_json(_decode(data), type_)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"not valid JSON: {error.msg.removesuffix(' at')}", place=place) from None


def parse_document(text: str, type_: type[T]) -> T:
    with _adding_lines() as lines:
        return _parse(text, type_, lines)


def load_document(path: Path, type_: type[T]) -> T:
    return resolve_document(path, type_, lambda document: document)


def resolve_document(path: Path, type_: type[T], resolve: Callable[[T], Resolved]) -> Resolved:
    """Loads a file and passes it to `resolve`, whose errors need only a key's path to gain file and line."""
    try:
        with _adding_lines() as lines:
            return resolve(_parse(read_text(path), type_, lines))
    except InputError as error:
        raise error.within(str(path)) from None


def parse_documents(text: str, source: str) -> list[RawDocument]:
    try:
        with _adding_lines() as lines:
            with suppress(json.JSONDecodeError):
                return [RawDocument(read_json(text), source, {})]
            found = read_yaml_documents(text, lines)
            return [RawDocument(tree, source, lines | {"": line}) for line, tree in found]
    except InputError as error:
        raise error.within(source) from None


def _decode(data: bytes) -> str:
    # YAML tells UTF-8, UTF-16 and UTF-32 apart by the same rule as JSON, with or without a byte-order mark.
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError("is not UTF-8 or UTF-16 text; save it as UTF-8", place=f"line {line}") from None


def _parse(text: str, type_: type[T], lines: dict[str, int]) -> T:
    with suppress(json.JSONDecodeError):
        return _from_json(text, type_)
    return convert_tree(read_yaml(text, lines), type_)


def _from_json(text: str, type_: type[T]) -> T:
    tree = read_json(text)
    if _is_ordinary(tree):
        with suppress(msgspec.DecodeError, UnicodeError):
            return msgspec.json.decode(text, type=type_)
    # Far slower, but it reads `7e10` as an integer, and can say what is wrong.
    return convert_tree(tree, type_)


def _is_ordinary(tree: object) -> bool:
    """Whether it is free of what msgspec lets through: repeated keys, deep nesting and huge integers."""
    level: list[Any] = [tree]
    for _ in range(MAX_DEPTH):
        below: list[Any] = []
        for value in level:
            kind = type(value)
            if kind is dict:
                below += value.values()
            elif kind is list:
                below += value
            elif kind is Repeated or (kind is int and value not in INTEGERS):
                return False
        if not below:
            return True
        level = below
    return False


@contextmanager
def _adding_lines() -> Iterator[dict[str, int]]:
    """Yields a table of lines by place, to be filled, and puts the line in front of an error's place."""
    lines: dict[str, int] = {}
    try:
        yield lines
    except InputError as error:
        raise InputError(error.cause, place=_with_line(error.place, lines), source=error.source) from None


def _with_line(place: str, lines: dict[str, int]) -> str:
    written = place
    while written and written not in lines:  # it came through an alias, or was left out
        written = _LAST_STEP.sub("", written)
    return f"line {lines[written]}, {place}".removesuffix(", ") if written in lines else place


@contextmanager
def following(key: str, path: Path) -> Iterator[None]:
    """An error in the named file is reported at the key that names it, so that it shows both places."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error.within(str(path))), place=key) from None


def read_dump(key: str, path: Path, parse: Callable[[str], T]) -> T:
    with following(key, path):
        return parse(read_text(path))
