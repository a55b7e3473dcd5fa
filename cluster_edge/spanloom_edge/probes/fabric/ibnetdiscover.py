"""Parses `ibnetdiscover`: its default node records, or its `--ports` form with one line for each port."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from spanloom_edge.probes.fabric.tree import Fabric, build_fabric, downward_links
from spanloom_edge.probes.text import Line, filled_lines
from spanloom_schemas.errors import InputError, first_few

RECORDS_SIGNATURE = re.compile(r'^[ \t]*(?:Switch|Ca)[ \t]+[0-9]+[ \t]+"[SH]-', re.MULTILINE)
PORTS_SIGNATURE = re.compile(r"^[ \t]*(?:SW|CA)[ \t]+[0-9]+[ \t]+[0-9]+[ \t]+0x[0-9a-f]", re.MULTILINE)

_ID = r'"(?P<id>[SHR]-[0-9a-fA-F]{1,16})"'
_RECORD = re.compile(rf'(?:Switch|Ca|Rt)\s+[0-9]+\s+{_ID}\s*#[^"]*"(?P<description>.*)".*')
_RECORD_PORT = re.compile(rf'\[(?P<port>[0-9]+)\][^"]*{_ID}\[(?P<peer_port>[0-9]+)\].*')
_END = r"(SW|CA|RT)\s+[0-9]+\s+([0-9]+)\s+0x([0-9a-fA-F]{16})"
_CABLED_PORT = re.compile(rf"{_END}\s.*?-\s+{_END}\s+\(\s*'(.*)'\s+-\s+'(.*)'\s*\)")
_EMPTY_PORT = re.compile(rf"{_END}\s[^'(]*'.*'")
_ID_PREFIXES = {"SW": "S", "CA": "H", "RT": "R"}

_HOST_NAME = re.compile(r"\w[\w.-]{0,252}(?=\s|$)")
# What firmware, or a host that does not know its name yet, gives as an adapter's description.
_NO_HOST_NAME = re.compile(
    r"(?i)(?:MT[0-9]{4,5}|localhost|HCA-[0-9]+|mlx[0-9]_[0-9]+|hfi1_[0-9]+|Mellanox|QLogic|Intel|Voltaire)(?:[\s.]|$)"
    r"|.*(?:Mellanox Technologies|Aggregation Node)"
)
_SWITCH_NAME = re.compile(r"(?:MF0;)?([\w.-]{1,200})(?::.*)?")


class _Node(NamedTuple):
    id: str  # `S-`, `H-` or `R-` for a switch, a host's adapter or a router, then its GUID
    description: str


class _Cable(NamedTuple):
    line: Line
    near: tuple[_Node, str]  # a node and its port
    far: tuple[_Node, str]


def parse_records(text: str) -> Fabric:
    nodes: dict[str, _Node] = {}
    ports: list[tuple[Line, _Node, re.Match[str]]] = []
    node = None
    for line in filled_lines(text):
        if re.match(r"(?:Switch|Ca|Rt)\s+[0-9]", line.text):
            found = _match_line(_RECORD, line)
            if found["id"] in nodes:
                raise line.error(f"{found['id']} has a second record; keep one fabric's dump in a file")
            node = nodes[found["id"]] = _Node(found["id"], found["description"])
        elif re.match(r"\[[0-9]+\]", line.text):
            if node is None:
                raise line.error("this port belongs to no node; copy the whole output")
            ports.append((line, node, _match_line(_RECORD_PORT, line)))
    cables = []
    for line, node, found in ports:
        if found["id"] not in nodes:
            raise line.error(f"this port leads to {found['id']}, which has no record; copy the whole output")
        cables.append(_Cable(line, (node, found["port"]), (nodes[found["id"]], found["peer_port"])))
    return _to_fabric(cables)


def parse_ports(text: str) -> Fabric:
    return _to_fabric(list(_cabled_ports(filled_lines(text))))


def _cabled_ports(lines: Iterable[Line]) -> Iterator[_Cable]:
    for line in lines:
        if re.match(r"(?:SW|CA|RT)(?:\s|$)", line.text) and not _EMPTY_PORT.fullmatch(line.text):
            found = _match_line(_CABLED_PORT, line)
            kind, port, guid, far_kind, far_port, far_guid, name, far_name = found.groups()
            near = _Node(f"{_ID_PREFIXES[kind]}-{guid}", name)
            far = _Node(f"{_ID_PREFIXES[far_kind]}-{far_guid}", far_name)
            yield _Cable(line, (near, port), (far, far_port))


def _match_line(pattern: re.Pattern[str], line: Line) -> re.Match[str]:
    found = pattern.fullmatch(line.text)
    if not found:
        raise line.error("the line is cut short or damaged; copy the whole output")
    return found


def _to_fabric(cables: Sequence[_Cable]) -> Fabric:
    pairs = _cabled_pairs(cables)
    names = _switch_names({node for node, _ in pairs if node.id.startswith("S")})
    hosts = defaultdict(set)
    nameless = set()
    for switch, adapter in pairs:
        if switch in names and adapter.id.startswith("H"):
            found = _HOST_NAME.match(adapter.description)
            if found and not _NO_HOST_NAME.match(adapter.description):
                hosts[found[0]].add(names[switch])
            elif "Aggregation Node" not in adapter.description:  # part of a switch, so not worth a note
                nameless.add(adapter.id)
    if not hosts:
        raise InputError(
            "no adapter on a switch has a host's name; name them with `ibnetdiscover --node-name-map`",
            place=f"line {cables[0].line.number if cables else 1}",
        )
    # A cable has no direction, so it starts as a link each way and only the downward one stays.
    links = [(names[a], names[b]) for a, b in pairs if a in names and b in names]
    downward = downward_links(set().union(*hosts.values()), links)
    notes = [f"Adapters with no host name are left out: {first_few(sorted(nameless))}."] if nameless else []
    return build_fabric(dict(sorted(hosts.items())), downward, notes)


def _cabled_pairs(cables: Iterable[_Cable]) -> set[tuple[_Node, _Node]]:
    """Returns the cabled pairs of nodes in both orders, checking that both ends of each cable agree."""
    listed: dict[tuple[str, str], _Cable] = {}
    for cable in cables:
        for node, port in (cable.near, cable.far):
            earlier = listed.setdefault((node.id, port), cable)
            if {earlier.near, earlier.far} != {cable.near, cable.far}:
                raise cable.line.error(
                    f"line {earlier.line.number} says otherwise of port {port} of {node.id}"
                )
    pairs = {(cable.near[0], cable.far[0]) for cable in listed.values()}
    return pairs | {(b, a) for a, b in pairs}


def _switch_names(switches: Iterable[_Node]) -> dict[_Node, str]:
    """Names each switch by its description, or by its GUID if the description is not unique."""
    names = {
        switch: found[1] if (found := _SWITCH_NAME.fullmatch(switch.description)) else switch.id
        for switch in switches
    }
    uses = Counter(names.values())
    return {switch: name if uses[name] == 1 else switch.id for switch, name in names.items()}
