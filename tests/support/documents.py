"""Parses a document from text, as the product parses one from a file."""

from spanloom_schemas.parsing.documents import T, resolve_text


def parse_document(text: str, type_: type[T]) -> T:
    return resolve_text(text, type_, lambda document: document)
