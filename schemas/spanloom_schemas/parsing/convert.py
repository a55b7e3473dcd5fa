"""Walks a parsed tree beside its schema, to give each scalar its type and each fault its place."""

import json
import math
import re
from collections.abc import Sequence
from decimal import Decimal
from functools import cache
from typing import TypeVar, get_args

import msgspec
from msgspec import inspect

from spanloom_schemas.errors import InputError, describe_unknown, join_words, key_path, quote
from spanloom_schemas.parsing.tree import MAX_DEPTH, TOO_DEEP, PlainScalar, Repeated
from spanloom_schemas.values import Argument, Name, Token, VariableName

T = TypeVar("T")

_ANY = inspect.AnyType()
_LISTS = (inspect.ListType, inspect.VarTupleType, inspect.TupleType)
_MAPPINGS = (inspect.StructType, inspect.DictType)
_schema_of = cache(inspect.type_info)


def convert_tree(tree: object, type_: type[T]) -> T:
    schema = _schema_of(type_)  # type: ignore[arg-type]
    try:
        return msgspec.convert(_value(tree, schema, "", 0), type_)
    except msgspec.ValidationError as error:  # a struct's own check, in `__post_init__`
        cause, _, place = str(error).partition(" - at `$")
        raise InputError(cause, place=place.strip(".`")) from None


def _value(value: object, wanted: inspect.Type, place: str, depth: int) -> object:
    if depth > MAX_DEPTH:
        raise InputError(TOO_DEEP, place=place)
    if isinstance(value, Repeated):
        raise InputError("the key is repeated", place=key_path(place, value.key))
    if isinstance(wanted, inspect.AnyType):
        return _free_value(value, place, depth)
    options = wanted.types if isinstance(wanted, inspect.UnionType) else (wanted,)
    if depth and is_null(value) and isinstance(wanted, _LISTS + _MAPPINGS):
        value = [] if isinstance(wanted, _LISTS) else {}  # a key whose entries are all commented out
    if isinstance(value, list | dict):
        return _collection(value, options, place, depth)
    return read_scalar(value, options, place)


def _free_value(value: object, place: str, depth: int) -> object:
    if isinstance(value, list | dict):
        return _collection(value, (inspect.ListType(_ANY), inspect.DictType(_ANY, _ANY)), place, depth)
    return read_free_scalar(value, place)


def _collection(
    value: list[object] | dict[str, object], options: Sequence[inspect.Type], place: str, depth: int
) -> object:
    for option in options:
        if isinstance(value, list) and isinstance(option, _LISTS):
            return _list(value, option, place, depth + 1)
        if isinstance(value, dict) and isinstance(option, inspect.StructType):
            return _struct(value, option, place, depth + 1)
        if isinstance(value, dict) and isinstance(option, inspect.DictType):
            return _dict(value, option, place, depth + 1)
    raise mismatch(value, options, place)


def _list(
    items: list[object],
    wanted: inspect.ListType | inspect.VarTupleType | inspect.TupleType,
    place: str,
    depth: int,
) -> list[object]:
    if isinstance(wanted, inspect.TupleType):
        types = wanted.item_types
        if len(items) != len(types):
            raise InputError(f"must have exactly {len(types)} entries, not {len(items)}", place=place)
    else:
        types = (wanted.item_type,) * len(items)
        if wanted.min_length and not items:
            raise InputError("must not be empty", place=place)
    return [_value(item, types[index], f"{place}[{index}]", depth) for index, item in enumerate(items)]


def _dict(
    entries: dict[str, object], wanted: inspect.DictType, place: str, depth: int
) -> dict[object, object]:
    conformed = {}
    for key, value in entries.items():
        key_place = key_path(place, key)
        if isinstance(wanted.key_type, inspect.LiteralType) and key not in wanted.key_type.values:
            raise InputError(describe_unknown("key", key, map(str, wanted.key_type.values)), place=key_place)
        typed_key = _value(key, wanted.key_type, key_place, depth)
        conformed[typed_key] = _value(value, wanted.value_type, key_place, depth)
    return conformed


def _struct(
    entries: dict[str, object], wanted: inspect.StructType, place: str, depth: int
) -> dict[str, object]:
    fields = {field.encode_name: field for field in wanted.fields}
    conformed = {}
    for key, value in entries.items():
        if key in fields:
            conformed[key] = _value(value, fields[key].type, key_path(place, key), depth)
        elif wanted.forbid_unknown_fields:
            raise InputError(describe_unknown("key", key, fields), place=key_path(place, key))
    for key, field in fields.items():
        if field.required and key not in entries:
            raise InputError(f"the key {quote(key)} is missing", place=place)
    return conformed


INTEGERS = range(-(2**63), 2**63)

_NULLS = {"", "~", "null", "Null", "NULL"}
_BOOLEANS = {"true": True, "True": True, "TRUE": True, "false": False, "False": False, "FALSE": False}
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DECIMAL = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_OTHER_BASE = re.compile(r"0o[0-7]+|0x[0-9a-fA-F]+")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_DIGIT_SEPARATOR = re.compile(r"(?<=[0-9])_(?=[0-9])")
_SURROGATE = re.compile(r"[\ud800-\udfff]")

_PATTERN_RULES = {
    get_args(alias)[1].pattern: rule
    for alias, rule in (
        (Name, "must be one line of printable text"),
        (Token, "must have only letters, digits, '-' and '_', and start with a letter or a digit"),
        (Argument, "must not hold a NUL character"),
        (VariableName, "must be a variable's name, with no '=' or NUL character"),
    )
}
_KINDS: dict[type[inspect.Type], str] = {
    inspect.StrType: "text",
    inspect.IntType: "a whole number",
    inspect.FloatType: "a number",
    inspect.BoolType: "true or false",
    inspect.ListType: "a list",
    inspect.TupleType: "a list",
    inspect.VarTupleType: "a list",
    inspect.DictType: "a mapping of keys to values",
    inspect.StructType: "a mapping of keys to values",
}


def is_null(value: object) -> bool:
    return value is None or (isinstance(value, PlainScalar) and value.text in _NULLS)


def read_scalar(value: object, options: Sequence[inspect.Type], place: str) -> object:
    """The value as the first of the options that it can be."""
    if is_null(value) and any(isinstance(option, inspect.NoneType) for option in options):
        return None
    text = value.text if isinstance(value, PlainScalar) else value
    for option in options:
        match option:
            case inspect.StrType() if isinstance(text, str):
                return _checked_text(text, option, place)
            case inspect.LiteralType() if text in option.values:
                return text
            case inspect.EnumType() if (number := _number(value)) in [each.value for each in option.cls]:
                return number
            case inspect.BoolType() if isinstance(value, bool):
                return value
            case inspect.BoolType() if isinstance(value, PlainScalar) and value.text.lower() in _SWITCHES:
                return _SWITCHES[value.text.lower()]
            case inspect.IntType() | inspect.FloatType() if (number := _number(value)) is not None:
                if isinstance(option, inspect.FloatType) or isinstance(number, int) or math.isinf(number):
                    return _checked_number(number, option, value, place)
    raise mismatch(value, options, place)


def read_free_scalar(value: object, place: str) -> object:
    """Where any type will do: YAML 1.2's core schema, less what JSON cannot store."""
    if isinstance(value, PlainScalar):
        value = _core_value(value.text)
    if isinstance(value, str):
        return _checked_text(value, inspect.StrType(), place)
    if (isinstance(value, int) and value not in INTEGERS) or (
        isinstance(value, float) and not math.isfinite(value)
    ):
        raise InputError("a number must be finite and fit 64 bits; if it is text, quote it", place=place)
    return value


def mismatch(value: object, options: Sequence[inspect.Type], place: str) -> InputError:
    kinds: dict[str, None] = {}
    for option in options:
        if isinstance(option, inspect.LiteralType):
            kinds |= dict.fromkeys(map(repr, option.values))
        elif isinstance(option, inspect.EnumType):
            kinds |= dict.fromkeys(str(member.value) for member in option.cls)
        elif type(option) in _KINDS:
            kinds[_KINDS[type(option)]] = None
    if "a number" in kinds:
        kinds.pop("a whole number", None)
    cause = f"must be {join_words(kinds)}, not {_describe(value)}"
    if "text" in kinds and isinstance(value, int | float):
        cause += "; put it in quotes"
    elif (
        isinstance(value, str) and _DECIMAL.fullmatch(value) and kinds.keys() & {"a number", "a whole number"}
    ):
        cause += "; remove the quotes"
    return InputError(cause if place else f"the document {cause}", place=place)


def _describe(value: object) -> str:
    match value:
        case PlainScalar(text):
            return quote(text) if text else "empty"
        case str():
            return f"the text {quote(value)}"
        case list():
            return "a list"
        case dict():
            return "a mapping"
    return quote(json.dumps(value)).strip("'")


def _core_value(text: str) -> object:
    if text in _NULLS or text in _BOOLEANS:
        return _BOOLEANS.get(text)
    if _NOT_FINITE.fullmatch(text):
        return math.nan
    number = _parse_number(text)
    if number is None:
        return text
    return float(text) if _DECIMAL.fullmatch(text) and not text.lstrip("+-").isdigit() else number


def _number(value: object) -> int | float | None:
    """A whole number is an int, however it is written."""
    if isinstance(value, PlainScalar):
        return _parse_number(_DIGIT_SEPARATOR.sub("", value.text))
    if isinstance(value, bool) or not isinstance(value, int | float) or value != value:  # NaN
        return None
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _parse_number(text: str) -> int | float | None:
    if _OTHER_BASE.fullmatch(text):
        return int(text, 0)
    if not _DECIMAL.fullmatch(text):
        return None
    rough = float(text)
    if not rough.is_integer():
        return rough
    # A float is exact only to 2**53. Asking it first keeps `1e999999999` from being written out.
    return int(Decimal(text)) if abs(rough) >= 2**53 else int(rough)


def _checked_number(
    number: float, bounds: inspect.IntType | inspect.FloatType, written: object, place: str
) -> float:
    most = INTEGERS[-1] if bounds.le is None else bounds.le
    least = INTEGERS[0] if bounds.ge is None else bounds.ge
    if bounds.gt is not None and number <= bounds.gt:
        rule = f"more than {bounds.gt:,}"
    elif number < least:
        rule = f"at least {least:,}"
    elif number > most:
        rule = f"at most {most:,}"
    else:
        return number
    raise InputError(f"must be {rule}, not {_describe(written)}", place=place)


def _checked_text(text: str, rules: inspect.StrType, place: str) -> str:
    fits_pattern = rules.pattern is None or re.search(rules.pattern, text)
    if _SURROGATE.search(text):
        cause = f"{quote(text)} holds half of a surrogate pair, which is not a character"
    elif not text and (rules.min_length or not fits_pattern):
        cause = "must not be empty"
    elif rules.max_length is not None and len(text) > rules.max_length:
        cause = f"must have at most {rules.max_length} characters, not {len(text):,}"
    elif not fits_pattern:
        cause = f"{quote(text)} {_PATTERN_RULES.get(rules.pattern, 'is not in the right form')}"
    else:
        return text
    raise InputError(cause, place=place)
