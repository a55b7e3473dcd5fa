"""Walks a parsed tree beside its schema, to give each scalar its type and each fault its place."""

from collections.abc import Sequence
from functools import cache
from typing import TypeVar

import msgspec
from msgspec import inspect

from spanloom_schemas.errors import InputError
from spanloom_schemas.scalars import is_null, mismatch, read_free_scalar, read_scalar
from spanloom_schemas.trees import MAX_DEPTH, TOO_DEEP, Repeated
from spanloom_schemas.wording import place_of, quote, unknown

T = TypeVar("T")

_ANY = inspect.AnyType()
_LISTS = (inspect.ListType, inspect.VarTupleType, inspect.TupleType)
_MAPPINGS = (inspect.StructType, inspect.DictType)
_schema_of = cache(inspect.type_info)


def conform(tree: object, type_: type[T]) -> T:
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
        raise InputError("the key is repeated", place=place_of(place, value.key))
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
        key_place = place_of(place, key)
        if isinstance(wanted.key_type, inspect.LiteralType) and key not in wanted.key_type.values:
            raise InputError(unknown("key", key, map(str, wanted.key_type.values)), place=key_place)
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
            conformed[key] = _value(value, fields[key].type, place_of(place, key), depth)
        elif wanted.forbid_unknown_fields:
            raise InputError(unknown("key", key, fields), place=place_of(place, key))
    for key, field in fields.items():
        if field.required and key not in entries:
            raise InputError(f"the key {quote(key)} is missing", place=place)
    return conformed
