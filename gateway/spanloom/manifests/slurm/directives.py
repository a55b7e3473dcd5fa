"""Parses the #SBATCH lines of a script, and the forms that their values take."""

import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from spanloom.manifests.objects import placeholder_message
from spanloom_schemas.errors import InputError, describe_unknown, join_words, quote
from spanloom_schemas.spec.job import MAX_ARRAY_JOBS

_MARK = "#SBATCH"
_LETTERS = """
A=account a=array b=begin B=extra-node-info C=constraint c=cpus-per-task D=chdir d=dependency e=error
F=nodefile G=gpus H=hold i=input J=job-name k=no-kill L=licenses M=clusters m=distribution N=nodes n=ntasks
O=overcommit o=output p=partition Q=quiet q=qos S=core-spec s=oversubscribe t=time v=verbose W=wait
w=nodelist x=exclude
"""
# These take no value, or take one only after `=`.
_FLAG_NAMES = """
container-mount-home container-readonly container-remap-root container-writable contiguous exclusive
get-user-env hold ignore-pbs nice no-container-mount-home no-container-remap-root no-kill no-requeue
overcommit oversubscribe parsable propagate quiet reboot requeue spread-job test-only use-min-nodes verbose
wait
"""
_OTHER_NAMES = """
comment container-image cores-per-socket cpus-per-gpu export gpu-bind gpus-per-node gpus-per-socket
gpus-per-task gres gres-flags hint mail-type mail-user mem mem-bind mem-per-cpu mem-per-gpu mincpus
ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket open-mode reservation segment signal
sockets-per-node switches tasks-per-node threads-per-core time-min tmp tres-per-task wait-all-nodes wckey
"""
_SHORT = dict(pair.split("=") for pair in _LETTERS.split())
_FLAGS = set(_FLAG_NAMES.split())
_OPTIONS = {*_SHORT.values(), *_FLAGS, *_OTHER_NAMES.split()}
_PLACEHOLDER = re.compile(r"\$\{[^}]*\}|\$\w+|<[\w -]+>|\{+[^{}]*\}+")
_MIB = {"K": 2**-10, "M": 1, "G": 2**10, "T": 2**20}


class Directive(NamedTuple):
    name: str  # the long one
    value: str
    line: int

    @property
    def place(self) -> str:
        return f"line {self.line}, --{self.name}"

    def error(self, cause: str) -> InputError:
        found = _PLACEHOLDER.search(self.value)
        return InputError(placeholder_message(found[0]) if found else cause, place=self.place)

    def number(self, text: str | None = None, least: int = 1) -> int:
        text = self.value if text is None else text
        if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < least:
            raise self.error(f"must be a whole number of at least {least}, not {quote(text)}")
        return int(text)

    def gib(self) -> float:
        if not (found := re.fullmatch(r"([0-9]{1,12})(?:([KMGT])(?:I?B)?)?", self.value.upper())):
            raise self.error(f"must be a size, such as 500M or 64G, not {quote(self.value)}")
        return int(found[1]) * _MIB[found[2] or "M"] / 1024

    def seconds(self) -> int | None:
        """Reads M, M:S, H:M:S, D-, D-H, D-H:M or D-H:M:S. Returns None for no limit."""
        if self.value.lower() in ("unlimited", "infinite", "-1"):
            return None
        text = f"{self.value}0" if self.value.endswith("-") else self.value
        if not (found := re.fullmatch(r"(?:([0-9]{1,5})-)?([0-9]{1,7}(?::[0-9]{1,7}){0,2})", text)):
            raise self.error(f"must be minutes, H:M:S or D-H:M:S, not {quote(self.value)}")
        parts = list(map(int, found[2].split(":")))
        units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
        return (
            int(found[1] or 0) * 86400 + sum(n * unit for n, unit in zip(parts, units, strict=False)) or None
        )

    def indices(self) -> list[int]:
        """Reads an array's indices, such as `0-15:4,20`, less any `%` limit."""
        indices: set[int] = set()
        for part in self.value.partition("%")[0].strip("[]").split(","):
            found = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9})(?::([1-9][0-9]{0,8}))?)?", part)
            if not (
                found and (span := range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1)))
            ):
                raise self.error(f"must be indices, such as 0-15 or 1,3,5, not {quote(part)}")
            indices.update(span[: MAX_ARRAY_JOBS + 1])
            if len(indices) > MAX_ARRAY_JOBS:
                raise self.error(f"an array has at most {MAX_ARRAY_JOBS:,} jobs; split it")
        return sorted(indices)


def read_directives(text: str) -> tuple[dict[str, Directive], list[int]]:
    """Returns the options by name, of which the last counts, and the #SBATCH lines that Slurm would skip."""
    directives, skipped, in_header = dict[str, Directive](), [], True
    for number, line in enumerate(text.split("\n"), start=1):
        if in_header and line.startswith(_MARK):
            directives |= {each.name: each for each in _options(line.removeprefix(_MARK), number)}
        elif line.lstrip().startswith(_MARK):
            skipped.append(number)
        elif line.strip() and not line.lstrip().startswith("#"):
            in_header = False
    return directives, skipped


def _options(text: str, line: int) -> Iterator[Directive]:
    place = f"line {line}"
    try:
        words = iter(shlex.split(text, comments=True))
    except ValueError as error:
        raise InputError(str(error).lower(), place=place) from None
    for word in words:
        if word in ("hetjob", "packjob"):
            raise InputError("a heterogeneous job is not read; write it as a job with `roles`", place=place)
        if found := re.fullmatch(r"--([\w-]+)(?:(=)(.*))?", word):
            name, has_value, value = _long_name(found[1], place), bool(found[2]), found[3] or ""
        elif word[:1] == "-" and word[1:2] in _SHORT:
            name, has_value, value = _SHORT[word[1]], len(word) > 2, word[2:]
        else:
            raise _not_an_option(word, text, place)
        if not has_value and name not in _FLAGS:
            value = next(words, "")
        yield Directive("ntasks-per-node" if name == "tasks-per-node" else name, value, line)


def _not_an_option(word: str, text: str, place: str) -> InputError:
    found = _PLACEHOLDER.search(text)
    cause = (
        f"{quote(word)} is not an option of sbatch; quote a value that has spaces, or start a comment with #"
    )
    return InputError(placeholder_message(found[0]) if found else cause, place=place)


def _long_name(written: str, place: str) -> str:
    """Completes an abbreviation, as sbatch does. A name that is not known here may be a plugin's."""
    matches = (
        [written] if written in _OPTIONS else sorted(name for name in _OPTIONS if name.startswith(written))
    )
    if len(matches) > 1:
        raise InputError(f"--{written} could be {join_words(f'--{name}' for name in matches)}", place=place)
    if not matches and re.match(
        r"n?(gpu(?!-freq|_cmode)|node|task|gres)", written
    ):  # a slip here would change the size
        raise InputError(describe_unknown("option", written, _OPTIONS), place=place)
    return matches[0] if matches else written
