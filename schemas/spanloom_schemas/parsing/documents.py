"""Loads YAML and JSON documents into the schemas. Bad input raises InputError, with its file and line."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from spanloom_schemas.errors import InputError, errors_in
from spanloom_schemas.parsing.convert import INT64, convert_tree
from spanloom_schemas.parsing.tree import MAX_DEPTH, RepeatedKey, read_json, read_yaml

T = TypeVar("T")
Resolved = TypeVar("Resolved")

_MAX_FILE_MIB = 256


class RawDocument(NamedTuple):
    """One document of a file, before a schema is applied."""

    tree: object
    source: str
    lines: dict[str, int]  # by key path; empty for JSON

    def error(self, cause: str, place: str) -> InputError:
        """Returns an error about the key path `place`, with its file and line."""
        known = place
        while known and known not in self.lines:  # the key came through an alias, or was left out
            known = re.sub(r"[.\[]?[^.\[]*\Z", "", known)
        if known in self.lines:
            place = f"line {self.lines[known]}, {place}".removesuffix(", ")
        return InputError(cause, place=place, source=self.source)

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Adds the file and the line to an InputError whose place is a key path."""
        try:
            yield
        except InputError as error:
            raise self.error(error.cause, error.place) from None


def read_text(path: Path) -> str:
    """Returns the text of a UTF-8, UTF-16 or UTF-32 file."""
    with errors_in(path):
        try:
            with path.open("rb") as file:
                data = file.read(_MAX_FILE_MIB * 2**20 + 1)
        except OSError as error:
            raise InputError(f"cannot be read: {error.strerror}") from None
        if len(data) > _MAX_FILE_MIB * 2**20:
            raise InputError(f"is larger than {_MAX_FILE_MIB} MiB")
        return _decode(data)


def load_document(path: Path, type_: type[T]) -> T:
    """Returns the one document of a YAML or JSON file."""
    return resolve_document(path, type_, lambda document: document)


def resolve_document(path: Path, type_: type[T], resolve: Callable[[T], Resolved]) -> Resolved:
    """Loads a file and passes it to `resolve`, whose errors gain the file and the line of their key path."""
    with errors_in(path):
        return resolve_text(read_text(path), type_, resolve)


def resolve_text(text: str, type_: type[T], resolve: Callable[[T], Resolved]) -> Resolved:
    """Returns what `resolve` makes of the one document of a YAML or JSON text."""
    with suppress(json.JSONDecodeError):
        return resolve(_convert_json(text, type_))
    (_, tree, lines), *others = islice(read_yaml(text), 2)
    if others:
        raise InputError("a second document starts here, but a file holds one", place=f"line {others[0][0]}")
    with RawDocument(tree, "", lines).locate_errors():
        return resolve(convert_tree(tree, type_))


def parse_documents(text: str, source: str) -> list[RawDocument]:
    """Returns every document of a YAML or JSON text, which errors call `source`."""
    with errors_in(source):
        with suppress(json.JSONDecodeError):
            return [RawDocument(read_json(text), source, {})]
        return [RawDocument(tree, source, lines | {"": line}) for line, tree, lines in read_yaml(text)]


def parse_json(data: bytes, type_: type[T]) -> T:
    """Returns a JSON request body as a `type_`."""
    try:
        return _convert_json(_decode(data), type_)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"not valid JSON: {error.msg.removesuffix(' at')}", place=place) from None


def _decode(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))  # YAML tells the encodings apart as JSON does
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError("is not UTF-8 or UTF-16 text; save it as UTF-8", place=f"line {line}") from None


def _convert_json(text: str, type_: type[T]) -> T:
    if _is_within_limits(tree := read_json(text)):
        with suppress(msgspec.DecodeError, UnicodeError):
            return msgspec.json.decode(text, type=type_)
    return convert_tree(tree, type_)  # far slower, but it reads `7e10` as an integer, and explains an error


def _is_within_limits(tree: object) -> bool:
    """Returns whether the tree has no repeated key, deep nesting or huge integer, which msgspec accepts."""
    level: list[Any] = [tree]
    for _ in range(MAX_DEPTH):
        below: list[Any] = []
        for value in level:
            if (kind := type(value)) is dict or kind is list:
                below += value.values() if kind is dict else value
            elif kind is RepeatedKey or (kind is int and value not in INT64):
                return False
        if not (level := below):
            return True
    return False
