"""The manual names only pages, headings, commands and options that exist."""

import re

import click
import pytest

from spanloom.cli import main
from tests.support.manual import PAGES, commands, prose
from tests.support.up import REPOSITORY


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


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


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        path = ((REPOSITORY / page).parent / target).resolve() if target else REPOSITORY / page
        assert path.exists(), target
        assert not anchor or anchor in anchors(str(path.relative_to(REPOSITORY))), f"{target}#{anchor}"


@pytest.mark.parametrize("page", PAGES)
def test_every_command_and_option_exists(page):
    mentions = re.findall(r"`spanloom ([^`]+)`", prose(page))
    for command in commands(page):
        mentions += re.findall(r"(?:^|&& |-- |<\()spanloom ([^&|>)]+)", command)
    assert [fault for mention in mentions for fault in faults_in(mention)] == []


def test_the_check_of_commands_can_fail():
    assert faults_in("slice grow lab") == ["no such command: slice grow lab"]
    assert faults_in("jobs --everything") == ["no option --everything: jobs --everything"]


def test_the_readme_links_to_every_page():
    assert set(re.findall(r"\((docs/[\w/-]+\.md)", PAGES["README.md"])) == PAGES.keys() - {"README.md"}
