"""A document as dicts, lists and scalars, before a schema says what they mean, and JSON parsed into one."""

import json
from typing import NamedTuple

from spanloom_schemas.errors import InputError

MAX_DEPTH = 64
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep"


class Bare(NamedTuple):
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
