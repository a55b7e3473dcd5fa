"""A document as dicts, lists and scalars, before a schema says what they mean, and JSON parsed into one."""

import json
import re
from collections.abc import Iterator
from itertools import islice, product
from typing import Any, NamedTuple

import yaml

from spanloom_schemas.errors import InputError, describe_unknown, key_path, quote

MAX_DEPTH = 64
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"


class PlainScalar(NamedTuple):
    """A YAML scalar without quotes. `007` is a name or a number, depending on what is wanted there."""

    text: str


class Repeated(NamedTuple):
    """Stands for a JSON object that has a key twice, until its place is known."""

    key: str


def read_json(text: str) -> object:
    """Raises JSONDecodeError for what is not JSON, since that may yet be YAML."""
    try:
        return _json_decoder.decode(text)
    except RecursionError:
        raise InputError(f"the document {TOO_DEEP}") from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise InputError("a number has thousands of digits") from None


def _json_object(pairs: list[tuple[str, object]]) -> dict[str, object] | Repeated:
    entries = dict(pairs)
    if len(entries) == len(pairs):
        return entries
    last_index = {key: index for index, (key, _) in enumerate(pairs)}
    return Repeated(next(key for index, (key, _) in enumerate(pairs) if last_index[key] != index))


_json_decoder = json.JSONDecoder(object_pairs_hook=_json_object)


# What aliases may add to a document, in characters. Each value counts for a few more than its text.
_MAX_ALIASED = 16_000_000
_VALUE_SIZE = 16

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_STANDARD = "tag:yaml.org,2002:"
_TAGS = {None, "!", *(_STANDARD + name for name in ("str", "int", "float", "bool", "null", "seq", "map"))}

_SLIPS = (
    (r"^ *\t", "has a tab; indent with spaces"),
    (r"\xa0", "has a non-breaking space; type a plain one"),
    (r"^```", "is a Markdown fence; remove it"),
    (r"^\s*//", "is not a comment; comments start with '#'"),
    (r"[\[{,:] *[\w.-]+\[[0-9].*\].*[\]}]", "has a host list inside brackets or braces; put it in quotes"),
)


def read_yaml(text: str, lines: dict[str, int]) -> object:
    """Notes in `lines` where each place starts, as far as it gets."""
    (_, tree), *others = islice(read_yaml_documents(text, lines), 2)
    if others:
        raise InputError("a second document starts here, but a file holds one", place=f"line {others[0][0]}")
    return tree


def read_yaml_documents(text: str, lines: dict[str, int]) -> Iterator[tuple[int, object]]:
    """Each that is not empty, with its first line. `lines` holds the places of the one just given."""
    try:
        yield from _Composer(text, lines).documents()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    except yaml.reader.ReaderError as error:
        raise _unprintable_error(chr(error.character), text) from None
    except UnicodeEncodeError as error:
        raise _unprintable_error(text[error.start], text) from None


def _unprintable_error(character: str, text: str) -> InputError:
    line = text.count("\n", 0, text.find(character)) + 1
    return InputError(f"YAML does not allow the character {quote(character)}", place=f"line {line}")


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> InputError:
    cause = f"not valid YAML or JSON: {error.problem}"
    if error.context and error.context_mark:
        cause += f" {error.context} that starts on line {error.context_mark.line + 1}"
    line, column = (error.problem_mark.line, error.problem_mark.column) if error.problem_mark else (0, 0)
    # The parser often stumbles a line or two after the slip.
    nearby = list(enumerate(text.splitlines()[: line + 1], start=1))[-3:]
    for (number, written), (slip, advice) in product(reversed(nearby), _SLIPS):
        if re.search(slip, written[:200]):  # generated files can be one huge line
            cause += f"; line {number} {advice}"
            break
    return InputError(cause, place=f"line {line + 1}, column {column + 1}")


class _Composer:
    """Builds the tree from the parser's events. PyYAML's own composer has no bounds, and forgets places."""

    def __init__(self, text: str, lines: dict[str, int]) -> None:
        self._events = yaml.parse(text, _LOADER)
        self._lines = lines
        self._anchors: dict[str, tuple[object, int]] = {}  # with their sizes
        self._size = 0
        self._aliased = 0

    def documents(self) -> Iterator[tuple[int, object]]:
        is_empty = True
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                first = next(self._events)
                if isinstance(first, yaml.CollectionStartEvent):
                    self._lines.clear()
                if (tree := self._value(first, "", 0)) != PlainScalar(""):
                    is_empty = False
                    yield _line(event), tree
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
        self._size += _VALUE_SIZE
        value: object
        if isinstance(event, yaml.ScalarEvent):
            self._size += len(event.value)
            is_text = event.tag in ("!", _STANDARD + "str") or (event.style and not event.tag)
            value = event.value if is_text else PlainScalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._sequence(place, depth + 1)
        else:
            value = self._mapping(place, depth + 1)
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

    def _sequence(self, place: str, depth: int) -> list[object]:
        items: list[object] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            item_place = f"{place}[{len(items)}]"
            self._lines[item_place] = _line(event)
            items.append(self._value(event, item_place, depth))
        return items

    def _mapping(self, place: str, depth: int) -> dict[str, object]:
        own: dict[str, object] = {}
        merged: dict[str, object] = {}
        first_lines: dict[str, int] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            written = self._value(event, place, depth)
            key = written.text if isinstance(written, PlainScalar) else written
            if not isinstance(key, str):
                raise _error_at(event, "a key must be text, not a list or a mapping")
            key_place = key_path(place, key)
            self._lines[key_place] = _line(event)
            if key in first_lines:
                raise InputError(f"the key is repeated from line {first_lines[key]}", place=key_place)
            first_lines[key] = _line(event)
            value = self._value(next(self._events), key_place, depth)
            if written == PlainScalar("<<"):
                merged = _merge(value, key_place)
            else:
                own[key] = value
        return merged | own


def _merge(value: object, place: str) -> dict[str, object]:
    merged: dict[str, object] = {}
    for source in reversed(value if isinstance(value, list) else [value]):  # the first one wins
        if not isinstance(source, dict):
            raise InputError("only a mapping, or a list of mappings, can be merged", place=place)
        merged |= source
    return merged


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _error_at(event: Any, cause: str) -> InputError:
    return InputError(cause, place=f"line {_line(event)}")
