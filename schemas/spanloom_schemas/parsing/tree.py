"""Parses YAML or JSON into a tree of dicts, lists and scalars, to which no schema has been applied yet."""

import json
import re
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import yaml

from spanloom_schemas.errors import InputError, describe_unknown, key_path, quote

MAX_DEPTH = 64
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"

_MAX_ALIASED = 16_000_000  # the characters that aliases may add to a file
_NODE_SIZE = 16  # the characters that a value counts for, besides its text
_STANDARD = "tag:yaml.org,2002:"
_TAGS = {None, "!", *(_STANDARD + name for name in ("str", "int", "float", "bool", "null", "seq", "map"))}
_SYNTAX_HINTS = {
    r"^ *\t": "has a tab; indent with spaces",
    r"\xa0": "has a non-breaking space; type a plain one",
    r"^```": "is a Markdown fence; remove it",
    r"^\s*//": "is not a comment; comments start with '#'",
    r"[\[{,:] *[\w.-]+\[[0-9].*\].*[\]}]": "has a host list inside brackets or braces; put it in quotes",
}


class PlainScalar(NamedTuple):
    """An unquoted YAML scalar. The schema decides whether `007` is a name or a number."""

    text: str


class RepeatedKey(NamedTuple):
    """Replaces a JSON object that has a key twice, so that the error can be given its key path later."""

    key: str


def read_json(text: str) -> object:
    """Returns the tree of a JSON text. Raises JSONDecodeError if the text is not JSON."""
    try:
        return _json_decoder.decode(text)
    except RecursionError:
        raise InputError(f"the document {TOO_DEEP}") from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise InputError("a number has thousands of digits") from None


def _json_object(pairs: list[tuple[str, object]]) -> dict[str, object] | RepeatedKey:
    if len(entries := dict(pairs)) == len(pairs):
        return entries
    last_index = {key: index for index, (key, _) in enumerate(pairs)}
    return RepeatedKey(next(key for index, (key, _) in enumerate(pairs) if last_index[key] != index))


_json_decoder = json.JSONDecoder(object_pairs_hook=_json_object)


def read_yaml(text: str) -> Iterator[tuple[int, object, dict[str, int]]]:
    """Yields the first line, the tree, and the lines by key path of each document that is not empty."""
    try:
        yield from _TreeBuilder(text).documents()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    except (yaml.reader.ReaderError, UnicodeEncodeError) as error:
        character = text[error.start] if isinstance(error, UnicodeError) else chr(error.character)
        line = text.count("\n", 0, text.find(character)) + 1
        cause = f"YAML does not allow the character {quote(character)}"
        raise InputError(cause, place=f"line {line}") from None


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> InputError:
    cause = f"not valid YAML or JSON: {error.problem}"
    if error.context and error.context_mark:
        cause += f" {error.context} that starts on line {error.context_mark.line + 1}"
    line, column = (error.problem_mark.line, error.problem_mark.column) if error.problem_mark else (0, 0)
    # The parser often fails a line or two after the mistake.
    nearby = list(enumerate(text.splitlines()[: line + 1], start=1))[-3:]
    for (number, written), (pattern, hint) in product(reversed(nearby), _SYNTAX_HINTS.items()):
        if re.search(pattern, written[:200]):  # generated files can be one huge line
            cause += f"; line {number} {hint}"
            break
    return InputError(cause, place=f"line {line + 1}, column {column + 1}")


class _TreeBuilder:
    """Builds trees from libyaml's events. `yaml.compose` has no limits, and takes twice as long."""

    def __init__(self, text: str) -> None:
        self._events = yaml.parse(text, yaml.CBaseLoader)
        self._anchors: dict[str, tuple[object, int]] = {}  # each with its size
        self._size = self._aliased = 0

    def documents(self) -> Iterator[tuple[int, object, dict[str, int]]]:
        is_empty = True
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                self._lines: dict[str, int] = {}
                if (tree := self._value(next(self._events), "", 0)) != PlainScalar(""):
                    is_empty = False
                    yield _line(event), tree, self._lines
        if is_empty:
            raise InputError("the document is empty")

    def _value(self, event: Any, place: str, depth: int) -> object:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        if depth > MAX_DEPTH:
            raise _error_at(event, f"the document {TOO_DEEP}")
        if event.tag not in _TAGS:
            tag = quote(event.tag.replace(_STANDARD, "!!"))
            raise _error_at(event, f"the tag {tag} is not supported; if it is text, put it in quotes")
        size_before = self._size
        self._size += _NODE_SIZE + len(getattr(event, "value", ""))
        if isinstance(event, yaml.ScalarEvent):
            is_text = event.tag in ("!", _STANDARD + "str") or (event.style and not event.tag)
            value: object = event.value if is_text else PlainScalar(event.value)
        else:
            build = self._list if isinstance(event, yaml.SequenceStartEvent) else self._dict
            value = build(place, depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = (value, self._size - size_before)
        return value

    def _alias(self, event: Any) -> object:
        if event.anchor not in self._anchors:
            raise _error_at(event, describe_unknown("anchor", event.anchor, self._anchors))
        value, size = self._anchors[event.anchor]
        self._size += size
        self._aliased += size
        if self._aliased > _MAX_ALIASED:
            raise _error_at(event, f"aliases expand the document by more than {_MAX_ALIASED // 10**6} MB")
        return value

    def _list(self, place: str, depth: int) -> list[object]:
        items: list[object] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            self._lines[item_place := f"{place}[{len(items)}]"] = _line(event)
            items.append(self._value(event, item_place, depth))
        return items

    def _dict(self, place: str, depth: int) -> dict[str, object]:
        entries: dict[str, object] = {}
        merged: dict[str, object] = {}
        key_lines: dict[str, int] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            written = self._value(event, place, depth)
            if not isinstance(key := written.text if isinstance(written, PlainScalar) else written, str):
                cause = "a key must be text, not a list or a mapping; fill in any {{ template }} first"
                raise _error_at(event, cause)
            key_place = key_path(place, key)
            if key in key_lines:
                raise _error_at(event, f"the key is repeated from line {key_lines[key]}", key_place)
            self._lines[key_place] = key_lines[key] = _line(event)
            value = self._value(next(self._events), key_place, depth)
            if written != PlainScalar("<<"):
                entries[key] = value
                continue
            for source in reversed(value if isinstance(value, list) else [value]):  # the first one wins
                if not isinstance(source, dict):
                    raise _error_at(event, "only a mapping, or a list of mappings, can be merged", key_place)
                merged |= source
        return merged | entries


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _error_at(event: Any, cause: str, place: str = "") -> InputError:
    return InputError(cause, place=f"line {_line(event)}, {place}".removesuffix(", "))
