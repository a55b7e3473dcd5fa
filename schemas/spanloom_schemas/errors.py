"""InputError, which all bad input raises, and the helpers that locate and word it."""

from bisect import bisect
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

_MAX_QUOTED = 80
_MAX_COMPARED = 1000


class InputError(Exception):
    """A file or request body is wrong. The command line exits with 2, and the API answers 4xx."""

    def __init__(self, cause: str, *, place: str = "", source: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.place = place  # a key path or a line, such as `clusters[0].levels` or `line 7`
        self.source = source  # the file

    def within(self, source: str) -> "InputError":
        """Returns this error with `source` as its file, unless it names a file already."""
        return InputError(self.cause, place=self.place, source=self.source or source)

    def __str__(self) -> str:
        return ": ".join(part for part in (self.source, self.place, self.cause) if part)


@contextmanager
def errors_in(source: object) -> Iterator[None]:
    """Names the file `source` in an InputError that names no file yet."""
    try:
        yield
    except InputError as error:
        raise error.within(str(source)) from None


@contextmanager
def errors_in_reference(key: str, source: object) -> Iterator[None]:
    """Reports an InputError in the file `source` at the key that refers to it, so that both places show."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error.within(str(source))), place=key) from None


@contextmanager
def errors_under(place: str) -> Iterator[None]:
    """Prefixes the key path `place` to the place of an InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(error.cause, place=".".join(filter(None, (place, error.place)))) from None


def quote(text: str) -> str:
    """Returns the text in quotes for a message, shortened and with unprintable characters escaped."""
    return repr(_shorten(text))


def key_path(parent: str, key: str) -> str:
    """Returns the path of `key` under `parent`, such as `clusters[0].levels`."""
    step = _shorten(key) if key and key.isprintable() else quote(key)
    return f"{parent}.{step}" if parent else step


def join_words(words: Iterable[str], conjunction: str = "or") -> str:
    """Returns the words as a phrase, such as `a, b or c`."""
    *others, last = words
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def count(amount: int, noun: str) -> str:
    """Returns an amount with its noun, such as `1 GPU` or `1,024 GPUs`."""
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def first_few(names: Sequence[str], limit: int = 3) -> str:
    """Returns the first few names, and a count of the rest."""
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def describe_unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Returns a message that `name` is unknown, with the nearest of the `known` names."""
    from difflib import get_close_matches  # here, because every command imports this module

    name, names = _shorten(name), sorted(known)
    # Comparing is slow, and a region can have 100,000 nodes.
    first = max(0, min(bisect(names, name) - _MAX_COMPARED // 2, len(names) - _MAX_COMPARED))
    by_folded = {candidate.casefold(): candidate for candidate in names[first : first + _MAX_COMPARED]}
    nearest = get_close_matches(name.casefold(), by_folded, n=1, cutoff=0)
    hint = f"the nearest is {quote(by_folded[nearest[0]])}" if nearest else "there are none"
    return f"unknown {kind} {name!r}; {hint}"


def check_known(kind: str, name: str, known: Collection[str], place: str) -> None:
    if name not in known:
        raise InputError(describe_unknown(kind, name, known), place=place)


def check_distinct(kind: str, names: Iterable[str], place: str) -> None:
    """Raises InputError if a name is repeated. `place` has `{}` where the index goes."""
    first_index: dict[str, int] = {}
    for index, name in enumerate(names):
        if first_index.setdefault(name, index) != index:
            cause = f"{kind} {quote(name)} is already at {place.format(first_index[name])}"
            raise InputError(cause, place=place.format(index))


def _shorten(text: str) -> str:
    return text if len(text) <= _MAX_QUOTED else f"{text[: _MAX_QUOTED - 3]}..."
