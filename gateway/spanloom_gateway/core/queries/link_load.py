"""The modelled load on a cluster's links, where 1 is a link that is always busy."""

from collections.abc import Iterator, Sequence

from spanloom_gateway.core.topology.cluster import Cluster
from spanloom_gateway.core.topology.federation import Federation
from spanloom_gateway.core.topology.routing import FULL, Routing
from spanloom_schemas.api.region import LevelLoad, LinkKind, LoadedLink, NetworkView


def network_view(federation: Federation, cluster: Cluster) -> NetworkView | None:
    """Returns None for a cluster that declares no network, since its NICs fill before any link."""
    if not cluster.inventory.network:
        return None
    federation.load.refresh()
    return NetworkView(list(_levels(cluster.routing)), list(_loaded_links(cluster.routing)))


def _levels(routing: Routing) -> Iterator[LevelLoad]:
    if links := routing.torus:
        # A ring of two has no link besides the direct one.
        wraps = links.torus.wrap
        count = sum(2 * links.size // side * (side - (not wraps or side < 3)) for side in links.torus.shape)
        yield _level("torus", "node", count, links.loads.tolist())
        return
    for depth, level in enumerate(routing.levels):
        paths = [path for path in routing.nic_gbps if len(path) == depth + 1]
        if routing.network.dragonfly and not depth:
            loads = [link.load for link in routing.global_links.values()]
            yield _level("global", level, len(paths) * (len(paths) - 1), loads)
        elif routing.ratios[depth] > 1:
            uplinks = [routing.uplink(path) for path in paths]
            yield _level("uplink", level, len(uplinks), [uplink.load for uplink in uplinks])
            if rails := [rail.load for uplink in uplinks for rail in uplink.rails]:
                yield _level("rail", level, len(rails), rails)


def _level(kind: LinkKind, level: str, count: int, loads: Sequence[int]) -> LevelLoad:
    """`loads` may leave out idle links."""
    return LevelLoad(
        kind, level, count, max(loads, default=0) / FULL, round(sum(loads) / max(count, 1)) / FULL
    )


def _loaded_links(routing: Routing) -> Iterator[LoadedLink]:
    for path, link in sorted(routing.uplinks.items()):
        if link.load:
            yield LoadedLink("uplink", link.level, path, None, link.gbps, link.load / FULL)
    for (source, target), link in sorted(routing.global_links.items()):
        if link.load:
            yield LoadedLink("global", link.level, (source,), (target,), link.gbps, link.load / FULL)
