"""Converts a parsed tree to a schema's type.

msgspec builds the structs. The tree is first walked beside the schema, because an unquoted YAML scalar takes
its type from its key, and because msgspec's errors name neither a mapping's key nor the nearest known one.
"""

import json
import math
import re
from collections.abc import Sequence
from decimal import Decimal
from functools import cache
from typing import Any, TypeVar, get_args

import msgspec
from msgspec import inspect

from spanloom_schemas.errors import InputError, describe_unknown, join_words, key_path, quote
from spanloom_schemas.parsing.tree import MAX_DEPTH, TOO_DEEP, PlainScalar, RepeatedKey
from spanloom_schemas.values import Argument, Name, Token, VariableName

T = TypeVar("T")

INT64 = range(-(2**63), 2**63)

_LISTS = (inspect.ListType, inspect.VarTupleType, inspect.TupleType)
_MAPPINGS = (inspect.StructType, inspect.DictType)
_ANY = inspect.AnyType()
_ANY_COLLECTION = inspect.UnionType((inspect.ListType(_ANY), inspect.DictType(_ANY, _ANY)))
_type_info = cache(inspect.type_info)

_NULLS = {None, *map(PlainScalar, ("", "~", "null", "Null", "NULL"))}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DECIMAL = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_PATTERN_RULES = {
    get_args(Name)[1].pattern: "must be one line of printable text",
    get_args(Token)[1].pattern: "must have only letters, digits, '-' and '_', "
    "and start with a letter or a digit",
    get_args(Argument)[1].pattern: "must not hold a NUL character",
    get_args(VariableName)[1].pattern: "must be a variable's name, with no '=' or NUL character",
}
_TYPE_NAMES: dict[type, str] = {
    inspect.StrType: "text",
    inspect.BytesType: "base64 text",
    inspect.IntType: "a whole number",
    inspect.FloatType: "a number",
    inspect.BoolType: "true or false",
    **dict.fromkeys(_LISTS, "a list"),
    **dict.fromkeys(_MAPPINGS, "a mapping of keys to values"),
}


def convert_tree(tree: object, type_: type[T]) -> T:
    """Returns the tree as a `type_`. Raises InputError with the key path of the first bad value."""
    try:
        return msgspec.convert(_value(tree, _type_info(type_), "", 0), type_)  # type: ignore[arg-type]
    except msgspec.ValidationError as error:  # such as a struct's own check, in `__post_init__`
        cause, _, place = str(error).partition(" - at `$")
        raise InputError(cause, place=place.strip(".`")) from None


def _value(value: object, wanted: inspect.Type, place: str, depth: int) -> object:
    if depth > MAX_DEPTH:
        raise InputError(TOO_DEEP, place=place)
    if isinstance(value, RepeatedKey):
        raise InputError("the key is repeated", place=key_path(place, value.key))
    if isinstance(wanted, inspect.AnyType):
        if not isinstance(value, list | dict):
            return _untyped_scalar(value, place)
        wanted = _ANY_COLLECTION
    if depth and isinstance(wanted, _LISTS + _MAPPINGS) and _is_null(value):
        value = [] if isinstance(wanted, _LISTS) else {}  # a key whose entries are all commented out
    options = wanted.types if isinstance(wanted, inspect.UnionType) else (wanted,)
    for option in options:
        if isinstance(value, list) and isinstance(option, _LISTS):
            return _list(value, option, place, depth + 1)
        if isinstance(value, dict) and isinstance(option, _MAPPINGS):
            convert = _struct if isinstance(option, inspect.StructType) else _dict
            return convert(value, option, place, depth + 1)
    return _scalar(value, options, place)


def _list(items: list[object], wanted: Any, place: str, depth: int) -> list[object]:
    types = wanted.item_types if isinstance(wanted, inspect.TupleType) else [wanted.item_type] * len(items)
    if len(items) != len(types):
        raise InputError(f"must have exactly {len(types)} entries, not {len(items)}", place=place)
    if not items and getattr(wanted, "min_length", None):
        raise InputError("must not be empty", place=place)
    return [_value(item, types[index], f"{place}[{index}]", depth) for index, item in enumerate(items)]


def _dict(entries: dict[str, object], wanted: Any, place: str, depth: int) -> dict[Any, object]:
    converted = {}
    for key, value in entries.items():
        key_place = key_path(place, key)
        if isinstance(wanted.key_type, inspect.LiteralType) and key not in wanted.key_type.values:
            raise InputError(describe_unknown("key", key, map(str, wanted.key_type.values)), place=key_place)
        typed_key = _value(key, wanted.key_type, key_place, depth)
        converted[typed_key] = _value(value, wanted.value_type, key_place, depth)
    return converted


def _struct(entries: dict[str, object], wanted: Any, place: str, depth: int) -> dict[Any, object]:
    fields, converted = {field.encode_name: field for field in wanted.fields}, {}
    for key, value in entries.items():
        if key in fields:
            converted[key] = _value(value, fields[key].type, key_path(place, key), depth)
        elif wanted.forbid_unknown_fields:
            raise InputError(describe_unknown("key", key, fields), place=key_path(place, key))
    if missing := [key for key, field in fields.items() if field.required and key not in entries]:
        raise InputError(f"the key {quote(missing[0])} is missing", place=place)
    return converted


def _scalar(value: object, options: Sequence[inspect.Type], place: str) -> object:
    """Returns the value as the first of the `options` that it can be."""
    if _is_null(value) and inspect.NoneType() in options:
        return None
    text = value.text if isinstance(value, PlainScalar) else value
    for option in options:
        match option:
            case inspect.StrType() if isinstance(text, str):
                return _check_text(text, option, place)
            case inspect.BytesType() if isinstance(text, str):
                return _check_text(text, inspect.StrType(), place)
            case inspect.LiteralType() if text in option.values:
                return text
            case inspect.EnumType() if _number(value) in [member.value for member in option.cls]:
                return _number(value)
            case inspect.BoolType() if (
                isinstance(value, bool | PlainScalar) and str(text).lower() in _BOOLEANS
            ):
                return _BOOLEANS[str(text).lower()]
            case inspect.IntType() | inspect.FloatType() if (number := _number(value)) is not None:
                if isinstance(option, inspect.FloatType) or isinstance(number, int) or math.isinf(number):
                    return _check_number(number, option, value, place)
    raise _type_error(value, options, place)


def _untyped_scalar(value: object, place: str) -> object:
    """Returns the value by YAML 1.2's core schema. Refuses a number that JSON cannot store."""
    if _is_null(value):
        return None
    if isinstance(value, PlainScalar):
        value = text = value.text
        if text in ("true", "True", "TRUE", "false", "False", "FALSE"):
            return _BOOLEANS[text.lower()]
        if re.fullmatch(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)", text):
            value = math.nan
        elif (number := _parse_number(text)) is not None:
            value = float(text) if _DECIMAL.fullmatch(text) and not text.lstrip("+-").isdigit() else number
    if (isinstance(value, int) and value not in INT64) or (
        isinstance(value, float) and not math.isfinite(value)
    ):
        raise InputError("a number must be finite and fit 64 bits; if it is text, quote it", place=place)
    return _check_text(value, inspect.StrType(), place) if isinstance(value, str) else value


def _is_null(value: object) -> bool:
    return not isinstance(value, list | dict) and value in _NULLS


def _number(value: object) -> float | None:
    """Returns the value as a number, or None. A whole number is an int, however it is written."""
    if isinstance(value, PlainScalar):
        return _parse_number(re.sub(r"(?<=[0-9])_(?=[0-9])", "", value.text))
    if isinstance(value, bool) or not isinstance(value, int | float) or value != value:  # NaN
        return None
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _parse_number(text: str) -> float | None:
    if not _DECIMAL.fullmatch(text):
        return int(text, 0) if re.fullmatch(r"0o[0-7]+|0x[0-9a-fA-F]+", text) else None
    if not (rough := float(text)).is_integer():
        return rough
    # A float is exact only to 2**53. Asking it first keeps `1e999999999` from being written out.
    return int(Decimal(text)) if abs(rough) >= 2**53 else int(rough)


def _check_number(
    number: float, bounds: inspect.IntType | inspect.FloatType, value: object, place: str
) -> float:
    if bounds.gt is not None and number <= bounds.gt:
        rule = f"more than {bounds.gt:,}"
    elif number < (minimum := INT64[0] if bounds.ge is None else bounds.ge):
        rule = f"at least {minimum:,}"
    elif number > (maximum := INT64[-1] if bounds.le is None else bounds.le):
        rule = f"at most {maximum:,}"
    else:
        return number
    raise InputError(f"must be {rule}, not {_describe(value)}", place=place)


def _check_text(text: str, rules: inspect.StrType, place: str) -> str:
    fits_pattern = rules.pattern is None or re.search(rules.pattern, text)
    if not text.isascii() and re.search(r"[\ud800-\udfff]", text):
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


def _type_error(value: object, options: Sequence[inspect.Type], place: str) -> InputError:
    names: list[str] = []
    for option in options:
        if isinstance(option, inspect.LiteralType):
            names += map(repr, option.values)
        elif isinstance(option, inspect.EnumType):
            names += (str(member.value) for member in option.cls)
        elif type(option) in _TYPE_NAMES:
            names.append(_TYPE_NAMES[type(option)])
    if {"a number", "a whole number"} <= {*names}:
        names.remove("a whole number")
    cause = f"must be {join_words(dict.fromkeys(names))}, not {_describe(value)}"
    if "text" in names and isinstance(value, int | float):
        cause += "; put it in quotes"
    elif {"a number", "a whole number"} & {*names} and isinstance(value, str) and _DECIMAL.fullmatch(value):
        cause += "; remove the quotes"
    return InputError(cause if place else f"the document {cause}", place=place)


def _describe(value: object) -> str:
    if isinstance(value, PlainScalar):
        return quote(value.text) if value.text else "empty"
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "a mapping"
    return f"the text {quote(value)}" if isinstance(value, str) else quote(json.dumps(value)).strip("'")
