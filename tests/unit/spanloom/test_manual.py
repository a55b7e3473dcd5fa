"""The manual names only pages, headings, commands and options that exist."""

import re

import pytest

from tests.support.manual import PAGES, commands, faults_in, prose
from tests.support.up import REPOSITORY


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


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
