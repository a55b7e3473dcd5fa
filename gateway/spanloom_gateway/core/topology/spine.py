"""The links between clusters and between switched groups: their capacity, reservations and routes."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import combinations, pairwise
from math import inf

import rustworkx
from msgspec.structs import replace

from spanloom_schemas.spec.hardware import SpineLink
from spanloom_schemas.spec.region import AppliedLink, Switch
from spanloom_schemas.values import to_milli


@dataclass(unsafe_hash=True)
class Ports:
    """The ports that one cluster or group has on one optical switch. Its links there share them."""

    switch: str
    end: str
    count: int
    used: int = field(default=0, hash=False)
    links: list["Link"] = field(default_factory=list, compare=False, repr=False)


class Link:
    """A link between two clusters or groups. Rates are in Mb/s for each direction.

    A removed link stays, with no capacity. Every two ends of a switch have a link, whose capacity is
    what it would have with all their ports.
    """

    def __init__(self, between: tuple[str, str]) -> None:
        self.between = between
        self.built_mbps = 0
        self.working_mbps = 0  # the current capacity, less traffic from outside Spanloom
        self.outside_mbps = 0
        self.reserved_mbps = 0
        self.load_mbps = dict.fromkeys(
            between, 0
        )  # what gangs are modelled to send from each end, on average
        self.latency_us: float = 0
        self.stale = False
        self.switch: Switch | None = None
        self.ports: tuple[Ports, ...] = ()  # at both ends, if it is switched
        self.port_mbps = 0

    def circuits_for(self, mbps: int) -> int:
        return -(-mbps // self.port_mbps)

    def circuits_added_by(self, mbps: int) -> int:
        if not self.ports:
            return 0
        return self.circuits_for(self.reserved_mbps + mbps) - self.circuits_for(self.reserved_mbps)

    def reserve(self, mbps: int) -> None:
        """Reserves bandwidth and the ports that it takes. A negative rate releases them."""
        for ports in self.ports:
            ports.used += self.circuits_added_by(mbps)
        self.reserved_mbps += mbps

    def competing_links(self) -> set["Link"]:
        """Returns this link and those that share its ports."""
        return {self, *(link for ports in self.ports for link in ports.links)}

    @property
    def joined_mbps(self) -> int:
        """The bandwidth between the ends now. On a switch, that is of the circuits in use."""
        return self.circuits_for(self.reserved_mbps) * self.port_mbps if self.ports else self.working_mbps

    @property
    def free_mbps(self) -> int:
        if self.ports:
            free_ports = min(ports.count - ports.used for ports in self.ports)
            return self.joined_mbps + free_ports * self.port_mbps - self.reserved_mbps
        free_mbps = self.working_mbps - self.reserved_mbps
        return min(free_mbps, 0) if self.stale else free_mbps


def have_ports(wanted_mbps: Mapping[Link, int], *, as_built: bool) -> bool:
    """Returns whether the switches have enough ports for all these reservations together."""
    wanted = Counter[Ports]()
    for link, mbps in wanted_mbps.items():
        for ports in link.ports:
            wanted[ports] += link.circuits_for(mbps) if as_built else link.circuits_added_by(mbps)
    return all(count + (0 if as_built else ports.used) <= ports.count for ports, count in wanted.items())


def _working_gbps(end: SpineLink, built_gbps: float) -> float:
    return built_gbps if end.working_gbps is None else end.working_gbps


class Spine:
    def __init__(self) -> None:
        self.links: dict[tuple[str, str], Link] = {}
        self.reports: dict[str, dict[str, SpineLink]] = {}
        self.ports: list[Ports] = []
        self.switched_clusters: set[str] = set()  # those whose groups only circuits join
        self._applied: dict[tuple[str, str], AppliedLink] | None = None
        self._graph: rustworkx.PyGraph[str, Link] = rustworkx.PyGraph()
        self._vertices: dict[str, int] = {}  # safe to keep only because no vertex is ever removed

    def link(self, one: str, other: str) -> Link | None:
        return self.links.get((one, other) if one < other else (other, one))

    def report(self, cluster: str, links: Iterable[SpineLink]) -> None:
        """Replaces one cluster's report of its links. Where two ends disagree, the worse value is used."""
        self.reports[cluster] = {link.peer: link for link in links if link.peer != cluster}
        for peer in self.reports[cluster]:
            self.add(cluster, peer)
        for link in self.links.values():
            if cluster in link.between:
                self._update_rates(link)

    def apply(self, links: Iterable[AppliedLink] | None, switches: Iterable[Switch]) -> None:
        """Sets the configured switches and links, which override the edges' reports unless they are None."""
        self._applied = None if links is None else {self.add(*link.between): link for link in links}
        self.ports, self.switched_clusters = [], set()
        for link in self.links.values():
            link.switch, link.ports, link.port_mbps = None, (), 0
        for switch in switches:
            self._add_switch(switch)
        for link in self.links.values():
            self._update_rates(link)

    def _add_switch(self, switch: Switch) -> None:
        ends = [Ports(switch.name, end, count) for end, count in sorted(switch.ports_by_end.items())]
        self.ports += ends
        if switch.cluster:
            self.switched_clusters.add(switch.cluster)
        for pair in combinations(ends, 2):
            link = self.links[self.add(pair[0].end, pair[1].end)]
            link.switch, link.ports, link.port_mbps = switch, pair, to_milli(switch.port_gbps)
            for ports in pair:
                ports.links.append(link)
                ports.used += link.circuits_for(link.reserved_mbps)

    def add(self, one: str, other: str) -> tuple[str, str]:
        between = (min(one, other), max(one, other))
        if between not in self.links:
            self.links[between] = Link(between)
            self._graph.add_edge(self._vertex(one), self._vertex(other), self.links[between])
        return between

    def _vertex(self, cluster: str) -> int:
        if cluster not in self._vertices:
            self._vertices[cluster] = self._graph.add_node(cluster)
        return self._vertices[cluster]

    def _update_rates(self, link: Link) -> None:
        if link.switch:
            link.built_mbps = link.working_mbps = min(ports.count for ports in link.ports) * link.port_mbps
            link.latency_us, link.stale, link.outside_mbps = link.switch.latency_us, False, 0
            return
        ends = [
            self.reports[end].get(peer, SpineLink(peer, 0))
            for end, peer in (link.between, link.between[::-1])
            if end in self.reports
        ] or [SpineLink(link.between[0], 0)]
        if self._applied is not None:
            applied = self._applied.get(link.between) or AppliedLink(link.between, 0)
            ends = [
                replace(
                    end,
                    gbps=applied.gbps,
                    working_gbps=min(_working_gbps(end, applied.gbps), applied.gbps),
                    latency_us=max(end.latency_us, applied.latency_us),
                )
                for end in ends
            ]
        capacity_mbps = min(to_milli(_working_gbps(end, end.gbps)) for end in ends)
        link.outside_mbps = max(to_milli(end.outside_gbps) for end in ends)
        link.working_mbps = max(capacity_mbps - link.outside_mbps, 0)
        link.built_mbps = max(capacity_mbps, min(to_milli(end.gbps) for end in ends))
        link.latency_us = max(end.latency_us for end in ends)
        link.stale = any(end.stale for end in ends)

    def route(self, one: str, other: str, is_usable: Callable[[Link], bool]) -> list[Link] | None:
        """Returns the path of usable links with the fewest hops and then the least latency, if any."""
        direct = self.link(one, other)
        if direct is not None and is_usable(direct):
            return [direct]
        if one not in self._vertices or other not in self._vertices:
            return None
        source, target = self._vertices[one], self._vertices[other]
        paths = rustworkx.dijkstra_shortest_paths(
            self._graph,
            source,
            target,
            weight_fn=lambda link: 1 + link.latency_us / 1e9 if is_usable(link) else inf,
        )
        if target not in paths:
            return None
        links = [self._graph.get_edge_data(*hop) for hop in pairwise(paths[target])]
        return links if all(map(is_usable, links)) else None

    def connected_groups(self, is_usable: Callable[[Link], bool]) -> list[set[str]]:
        """Returns the sets of clusters that can reach each other over usable links."""
        usable = self._graph.copy()
        for edge, (_, _, link) in self._graph.edge_index_map().items():
            if not is_usable(link):
                usable.remove_edge_from_index(edge)
        return [{usable[vertex] for vertex in group} for group in rustworkx.connected_components(usable)]
