"""Reads the README and docs/ as data."""

import re

from tests.support.up import REPOSITORY

PAGES = {
    str(path.relative_to(REPOSITORY)): path.read_text()
    for path in (REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md")))
}
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def commands(page):
    """Returns the commands in the page's `sh` blocks, in order, each on one line and without its comment."""
    scripts = "".join(body for language, body in _FENCED.findall(PAGES[page]) if language == "sh")
    joined = re.sub(r"(?<=\|)\n\s*|\\\n\s*", " ", scripts)
    return [command for line in joined.splitlines() if (command := re.sub(r"(^|\s+)# .*", "", line))]


def prose(page):
    return _FENCED.sub("", PAGES[page])
