"""The elements of NCCL's XML, each with its line and its ancestors."""

import re
from dataclasses import dataclass
from xml.sax import ContentHandler, SAXParseException
from xml.sax.xmlreader import AttributesImpl, Locator

import defusedxml.sax

from spanloom_edge.probes.text import line_at
from spanloom_schemas.errors import InputError

_MAX_DEPTH = 64


@dataclass(frozen=True, eq=False)
class Element:
    tag: str
    attributes: dict[str, str]
    place: str
    ancestors: tuple["Element", ...]  # from the root down

    def get(self, key: str) -> str:
        return self.attributes.get(key, "").strip()

    def number(self, key: str) -> int | None:
        if not self.get(key):
            return None
        if not re.fullmatch("-?[0-9]{1,9}", self.get(key)):
            raise self.error(f"`{key}` of <{self.tag}> must be a number, not {self.get(key)[:40]!r}")
        return int(self.get(key))

    def error(self, cause: str) -> InputError:
        return InputError(cause, place=self.place)


def read_elements(text: str) -> list[Element]:
    """<system> and everything in it, in document order. What lies outside it is ignored."""
    # NCCL allows `--` inside a comment, and XML does not.
    text = re.sub(r"(?s)<!--.*?(?:-->|\Z)", lambda comment: "\n" * comment[0].count("\n"), text)
    start = text.find("<system")
    if start < 0:
        raise InputError("the XML has no <system> element; copy the whole file", place="line 1")
    body, closing, _ = text[start:].rpartition("</system>")
    document = "\n" * (line_at(text, start) - 1) + (body + closing or text[start:])
    collector = _Collector()
    try:
        defusedxml.sax.parseString(document.encode(errors="replace"), collector)
    except SAXParseException as error:
        cause = f"the XML is cut short or damaged: {error.getMessage()}"
        raise InputError(cause, place=f"line {error.getLineNumber()}") from None
    return collector.elements


class _Collector(ContentHandler):
    def __init__(self) -> None:
        super().__init__()
        self.elements: list[Element] = []
        self._open: list[Element] = []

    def setDocumentLocator(self, locator: Locator) -> None:  # noqa: N802
        self._position = locator

    def startElement(self, name: str, attrs: AttributesImpl) -> None:  # noqa: N802
        element = Element(
            name, dict(attrs.items()), f"line {self._position.getLineNumber()}", tuple(self._open)
        )
        if len(self._open) > _MAX_DEPTH:
            raise element.error(f"elements are nested more than {_MAX_DEPTH} deep")
        self.elements.append(element)
        self._open.append(element)

    def endElement(self, name: str) -> None:  # noqa: N802
        self._open.pop()
