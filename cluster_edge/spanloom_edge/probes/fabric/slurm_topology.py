"""Parses Slurm's `topology.conf`, for the tree and block plugins, and `scontrol show topology`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from spanloom_edge.probes.fabric.tree import Fabric, Link, build_fabric, downward_links
from spanloom_edge.probes.text import Line, filled_lines
from spanloom_schemas import hostlist
from spanloom_schemas.errors import InputError, first_few

SIGNATURE = re.compile(r"^[ \t]*(?:SwitchName|BlockName)[ \t]*=", re.IGNORECASE | re.MULTILINE)

# The keys that each kind of line may have. The first opens the line.
_KEYS = {
    "switchname": ("SwitchName", "Nodes", "Switches", "LinkSpeed", "Level"),
    "blockname": ("BlockName", "Nodes", "BlockIndex", "BlockSize"),
    "blocksizes": ("BlockSizes",),
    "aggregatedblock": ("AggregatedBlock", "Nodes", "BlockIndex", "BlockSize"),
}
_SETTING = re.compile(r'(\w+)\s*=(?:\s*"([^"]*)"|\s*(?!\w+\s*=)(\S+)|)\s*')
_PROMPT = re.compile(r"[^=#]*?(?:[@$%>~`\u276f\u279c]|\S#)")
_NAME = re.compile(r"[^\s,\[\]\x00-\x1f\x7f-\x9f]{1,200}")


@dataclass(frozen=True)
class _Entry:
    """A switch or a block."""

    line: Line
    kind: str
    hosts: list[str]
    switches: list[str]


def parse(text: str) -> Fabric:
    last = Line(text.count("\n") + 1, text.rpartition("\n")[2])
    if last.text.endswith((",", "=")) and "#" not in last.text:
        raise last.error("the file is cut short; copy the whole file")
    return fabric_of((line, _settings(line)) for line in _statements(text))


def fabric_of(statements: Iterable[tuple[Line, dict[str, str]]]) -> Fabric:
    """Builds the fabric from each line's settings, whose keys are in lower case."""
    entries = _read_entries(statements)
    if not any(entry.hosts for entry in entries.values()):
        raise InputError("no switch or block has Nodes", place="line 1")
    hosts = defaultdict(set)
    for name, entry in entries.items():
        for host in entry.hosts:
            hosts[host].add(name)
    links = _links(entries)
    downward = downward_links([name for name, entry in entries.items() if entry.hosts], links)

    notes = []
    if cyclic := [f"{high} over {low}" for high, low in sorted({*links} - {*downward})]:
        notes.append(
            f"Switches form a cycle; links that lead no nearer to the hosts are ignored: {first_few(cyclic)}."
        )
    if empty := [name for name, entry in entries.items() if not entry.hosts and not entry.switches]:
        notes.append(f"Entries that hold nothing are left out: {first_few(empty)}.")
    blocks = any(entry.kind == "blockname" for entry in entries.values())
    return build_fabric(hosts, downward, notes, lowest="block" if blocks else "rack")


def _read_entries(statements: Iterable[tuple[Line, dict[str, str]]]) -> dict[str, _Entry]:
    entries: dict[str, _Entry] = {}
    names_listed = 0
    for line, settings in statements:
        kind, name = next(iter(settings.items()))
        if kind not in ("switchname", "blockname"):
            continue
        if not _NAME.fullmatch(name):
            raise line.error(f"{name[:80]!r} is not the name of one switch or block")
        if name in entries:
            raise line.error(f"{name} is already defined on line {entries[name].line.number}")
        if entries and kind != next(iter(entries.values())).kind:
            raise line.error("a file describes switches or blocks, not both")
        switches = _names(line, settings.get("switches", ""))
        # `scontrol`, which alone writes a Level, repeats every host at each switch above it.
        hosts = [] if switches and "level" in settings else _names(line, settings.get("nodes", ""))
        names_listed += len(hosts) + len(switches)
        if names_listed > hostlist.MAX_NAMES:
            raise line.error(f"the file lists more than {hostlist.MAX_NAMES:,} names")
        entries[name] = _Entry(line, kind, hosts, switches)
    return entries


def _statements(text: str) -> Iterator[Line]:
    """Yields the lines without comments or shell prompts, joining those that end in a backslash."""
    unfinished: Line | None = None
    started = False  # text above the first setting may be anything, such as a title
    for line in filled_lines(text):
        content = line.text.partition("#")[0].rstrip()
        if unfinished:
            joint = " " if re.match(r"\w+\s*=", content) else ""
            statement = Line(unfinished.number, unfinished.text + joint + content)
        elif (
            content and not _PROMPT.match(line.text) and (started or re.search(r"(?i)=|^include\s", content))
        ):
            statement = Line(line.number, content)
        else:
            continue
        started = True
        unfinished = None
        if statement.text.endswith("\\"):
            unfinished = Line(statement.number, statement.text[:-1].rstrip())
        else:
            yield statement
    if unfinished:
        raise unfinished.error("the file ends in a continued line; copy the whole file")


def _settings(line: Line) -> dict[str, str]:
    if re.match(r"(?i)include\s", line.text):
        raise line.error("Include is not followed; use the output of `scontrol show topology`")
    settings: dict[str, str] = {}
    at = 0
    while at < len(line.text):
        found = _SETTING.match(line.text, at)
        if not found:
            raise line.error(f"expected Key=value, not {line.text[at : at + 40]!r}")
        key = found[1].lower()
        allowed = _KEYS[next(iter(settings))] if settings else tuple(keys[0] for keys in _KEYS.values())
        if key not in map(str.lower, allowed):
            raise line.error(f"{found[1][:40]!r} is not one of {', '.join(allowed)}")
        if key in settings:
            raise line.error(f"{found[1]} is repeated")
        settings[key] = found[2] or found[3] or ""
        at = found.end()
    return settings


def _names(line: Line, value: str) -> list[str]:
    try:
        return [] if value in ("", "(null)") else hostlist.expand(value)
    except InputError as error:
        raise line.error(error.cause) from None


def _links(entries: Mapping[str, _Entry]) -> list[Link]:
    for entry in entries.values():
        for switch in entry.switches:
            if switch not in entries:
                raise entry.line.error(f"switch {switch} is not defined; add its line or copy the whole file")
    return [(name, switch) for name, entry in entries.items() for switch in entry.switches]
