"""Warns of what looks like a literal secret in a job, since the log would keep it for ever."""

import re
from collections.abc import Iterator
from itertools import islice, pairwise

import msgspec

from spanloom_schemas.errors import key_path
from spanloom_schemas.spec.job import JobChange, JobSpec

_FREE_TEXT = ("env", "command", "template", "per_cluster", "roles")
_MAX_WARNINGS = 5
_MAX_PLACE_LENGTH = 200
_MIN_SECRET_LENGTH = 6

# The word comes last, so that MAX_TOKENS, TOKENIZER and TOKEN_FILE pass.
_SECRET_NAME = re.compile(
    r"(?<![a-z])(?<![be]os[_-])(?<!(?:pad|unk|sep|cls)[_-])token\Z"
    r"|(?:secret|passw(?:or)?d|(?:api|access|secret|private)[_-]?key)\Z",
    re.IGNORECASE,
)
_SECRET_SHAPE = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{30}|gh[pousr]_[A-Za-z0-9]{30}|github_pat_\w{20}|glpat-[\w-]{20}|sk-[\w-]{32}"
    r"|xox[abps]-[\w-]{20}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|spanloom_[0-9a-f]{12}_[0-9a-f]{32}"
    r"|eyJ[\w-]{10,200}\.eyJ)"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY|://[^/\s:@]{0,128}:[^/\s@$]{1,128}@"
)
_SETTING = re.compile(r"(?<![\w-])([\w-]{1,64})=[\"']?([^\s\"']{1,64})")
_NO_SECRET = re.compile(r"[$/<{-]|\./|[0-9.]{1,12}\Z")  # a variable, path, placeholder, flag or number


def secret_warnings(spec: JobSpec | JobChange) -> list[str]:
    """Returns a warning for each suspect place. A warning omits the value, and is ASCII, to fit a header."""
    if not any(parts := [getattr(spec, key, None) for key in _FREE_TEXT]):
        return []
    tree = {key: msgspec.to_builtins(part) for key, part in zip(_FREE_TEXT, parts, strict=True) if part}
    return [
        f"{place[:_MAX_PLACE_LENGTH]!a} looks like a secret, and the log keeps a job for ever."
        " Give it in `env` as {secret: NAME, key: KEY}."
        for place in islice(_suspects(tree, "", ""), _MAX_WARNINGS)
    ]


def _suspects(value: object, place: str, name: str) -> Iterator[str]:
    """Yields the suspect places in a value. `name` is its key, its variable, or the flag before it."""
    if isinstance(value, str):
        settings = [(name, value), *_SETTING.findall(value)]
        if _SECRET_SHAPE.search(value) or any(_is_secret(*setting) for setting in settings):
            yield place
    elif isinstance(value, dict) and value.keys() != {"secret", "key"}:
        for key, inner in value.items():
            called = str(value.get("name")) if key == "value" else key  # as a pod's `env` has it
            yield from _suspects(inner, key_path(place, key), called)
    elif isinstance(value, list | tuple):
        for index, (before, inner) in enumerate(pairwise(["", *value])):
            flag = before if isinstance(before, str) and before.startswith("-") else ""
            yield from _suspects(inner, f"{place}[{index}]", flag)


def _is_secret(name: str, value: str) -> bool:
    return (
        len(value) >= _MIN_SECRET_LENGTH and not _NO_SECRET.match(value) and bool(_SECRET_NAME.search(name))
    )
