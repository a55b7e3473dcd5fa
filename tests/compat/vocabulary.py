"""Every tag, key and fixed value that events may hold, each by its path from the event's tag."""

from typing import NamedTuple

from msgspec import inspect


class Word(NamedTuple):
    name: str  # as spanloom_schemas.log.formats lists it
    parent: str  # the path of what holds it
    is_skipped: bool = False  # by a reader that does not know it


def vocabulary(events):
    """Returns the words of a union of events, by path."""
    return dict(_words(inspect.type_info(events), "", "", ()))


def _words(kind, path, key, enclosing):
    if isinstance(kind, inspect.StructType):
        if kind.cls not in enclosing:
            yield from _struct_words(kind, path, (*enclosing, kind.cls))
    elif isinstance(kind, inspect.LiteralType):
        yield from ((f"{path}={value}", Word(f"{key}={value}", path)) for value in kind.values)
    else:
        inner = [getattr(kind, name, None) for name in ("type", "item_type", "key_type", "value_type")]
        for each in (*filter(None, inner), *getattr(kind, "types", ()), *getattr(kind, "item_types", ())):
            yield from _words(each, path, key, enclosing)


def _struct_words(kind, path, enclosing):
    if kind.tag:
        parent, path = path, f"{path}/{kind.tag}"
        yield path, Word(kind.tag, parent)
    for field in kind.fields:
        key, inner_path = f"{kind.cls.__name__}.{field.encode_name}", f"{path}/{field.encode_name}"
        yield inner_path, Word(key, path, not kind.forbid_unknown_fields)
        yield from _words(field.type, inner_path, key, enclosing)
