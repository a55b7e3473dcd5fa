"""The one error that bad input raises."""

from bisect import bisect
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(Exception):
    """A file or request body is wrong. The command line exits with 2, and the API answers 4xx."""

    def __init__(self, cause: str, *, place: str = "", source: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.place = place  # a key's path or a line, such as `clusters[0].levels` or `line 7`
        self.source = source  # the file

    def within(self, source: str) -> "InputError":
        """The same error with its file named, unless a nested file is named already."""
        return InputError(self.cause, place=self.place, source=self.source or source)

    def __str__(self) -> str:
        return ": ".join(part for part in (self.source, self.place, self.cause) if part)


_MAX_QUOTED = 80
_MAX_COMPARED = 1000


def quote(text: str) -> str:
    """The text as a message can carry it: short, and with nothing unprintable."""
    return repr(_shorten(text))


def key_path(parent: str, key: str) -> str:
    """The path of a key, such as `clusters[0].levels`."""
    step = _shorten(key) if key and key.isprintable() else quote(key)
    return f"{parent}.{step}" if parent else step


def join_words(words: Iterable[str], conjunction: str = "or") -> str:
    *most, last = words
    return f"{', '.join(most)} {conjunction} {last}" if most else last


def first_few(names: Sequence[str], most: int = 3) -> str:
    """The first few of what may be thousands."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def describe_unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Says that there is no such thing, and which name was probably meant."""
    name, names = _shorten(name), sorted(known)
    # Comparing is slow, and a region can have 100,000 nodes.
    first = max(0, min(bisect(names, name) - _MAX_COMPARED // 2, len(names) - _MAX_COMPARED))
    by_folded = {each.casefold(): each for each in names[first : first + _MAX_COMPARED]}
    nearest = get_close_matches(name.casefold(), by_folded, n=1, cutoff=0)
    hint = f"the nearest is {quote(by_folded[nearest[0]])}" if nearest else "there are none"
    return f"unknown {kind} {name!r}; {hint}"


def check_known(kind: str, name: str, known: Collection[str], place: str) -> None:
    if name not in known:
        raise InputError(describe_unknown(kind, name, known), place=place)


def check_distinct(kind: str, names: Iterable[str], place: str) -> None:
    """Refuses a name that a list has twice. `place` has `{}` where the index goes."""
    first_index: dict[str, int] = {}
    for index, name in enumerate(names):
        if first_index.setdefault(name, index) != index:
            cause = f"{kind} {quote(name)} is already at {place.format(first_index[name])}"
            raise InputError(cause, place=place.format(index))


@contextmanager
def errors_under(place: str) -> Iterator[None]:
    """Makes the places of the errors raised here relative to `place`."""
    try:
        yield
    except InputError as error:
        raise InputError(error.cause, place=f"{place}.{error.place}" if error.place else place) from None


def _shorten(text: str) -> str:
    return text if len(text) <= _MAX_QUOTED else f"{text[: _MAX_QUOTED - 3]}..."
