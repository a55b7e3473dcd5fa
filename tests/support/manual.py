"""Reads the README and docs/ as data."""

import itertools
import re

import click

from spanloom.cli import main
from tests.support.up import REPOSITORY

PAGES = {
    str(path.relative_to(REPOSITORY)): path.read_text()
    for path in (REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/**/*.md")))
}
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
_COMMAND = re.compile(r"^(.*<<'EOF'\n(?:.*\n)*?EOF)$|^((?:.*[|\\]\n)*.+)", re.MULTILINE)
GUIDES = [page for page in PAGES if page == "docs/tutorial.md" or page.startswith("docs/how-to/")]


def commands(page):
    """Returns the commands in the page's `sh` blocks, in order."""
    return [command for typed, _ in steps(page) for command in typed]


def steps(page):
    """Yields each `sh` block's commands, with the `text` block that follows it as their output, or ""."""
    blocks = [*_FENCED.findall(PAGES[page]), ("", "")]
    for (language, script), (following, shown) in itertools.pairwise(blocks):
        if language == "sh":
            typed = (here_document or _one_line(lines) for here_document, lines in _COMMAND.findall(script))
            yield list(filter(None, typed)), shown if following == "text" else ""


def _one_line(command):
    return re.sub(r"(^|\s+)# .*", "", re.sub(r"(?<=\|)\n\s*|\\\n\s*", " ", command))


def prose(page):
    return _FENCED.sub("", PAGES[page])


def faults_in(mention):
    """`mention` is what follows the word `spanloom`."""
    words, command = mention.partition(" -- ")[0].split(), main
    while isinstance(command, click.Group) and words and words[0].islower() and words[0][0].isalpha():
        command = command.get_command(click.Context(command), words.pop(0))
    if command is None:
        return [f"no such command: {mention}"]
    known = {"--help"} | {name for each in command.params for name in (*each.opts, *each.secondary_opts)}
    used = re.findall(r"(?<![\w-])--[a-z][a-z-]*", " ".join(words))
    return [f"no option {option}: {mention}" for option in used if option not in known]
