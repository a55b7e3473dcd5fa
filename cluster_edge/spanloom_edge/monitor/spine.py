"""Reads a cluster's spine links, and reports their significant changes."""

import asyncio
from collections.abc import Callable, Iterable, Mapping

from spanloom_edge.core.health.links import LinkTracker
from spanloom_edge.monitor import echo
from spanloom_edge.monitor.fetch import Fetcher, ReadError
from spanloom_edge.monitor.freshness import Freshness
from spanloom_edge.monitor.sources import SourceStats, read_number
from spanloom_schemas.errors import InputError, describe_unknown
from spanloom_schemas.log.observations import SpineReported
from spanloom_schemas.spec.hardware import SpineLink
from spanloom_schemas.spec.telemetry import LinkSources, Telemetry


class SpineMonitor:
    def __init__(
        self, cluster: str, telemetry: Telemetry, nominal: Iterable[SpineLink], clock: Callable[[], float]
    ) -> None:
        self._cluster, self._telemetry, self._clock = cluster, telemetry, clock
        self._trackers = {link.peer: LinkTracker(link, telemetry, clock()) for link in nominal}
        self.links = tuple(tracker.link for tracker in self._trackers.values())  # as last reported
        self.stepped_s = dict.fromkeys(self._trackers, clock())
        scrape_s = telemetry.prometheus.scrape_every_s if telemetry.prometheus else 0
        self.freshness = Freshness(
            telemetry, scrape_s + telemetry.every_s
        )  # a fall counts at its second reading
        self.stats = {
            (peer, key): SourceStats(cluster, f"links.{peer}.{key}")
            for peer, sources in telemetry.links.items()
            for key in (*sources.queries, *(["probe"] if sources.probe else []))
        }

    async def read(self, fetcher: Fetcher) -> list[SpineReported]:
        began_s, links = self._clock(), self._telemetry.links
        await asyncio.gather(*(self._read_link(fetcher, *link) for link in links.items()))
        measured = (
            peer for peer, sources in links.items() if isinstance(sources.queries.get("capacity_gbps"), str)
        )
        self.freshness.read_s |= dict.fromkeys(measured, began_s)
        return self._report()

    def inject(self, peer: str, gbps: float | None) -> list[SpineReported]:
        """Caps a link's bandwidth to simulate a fault. None removes the cap."""
        if peer not in self._trackers:
            raise InputError(f"cluster {self._cluster} has no link to {peer}")
        self._trackers[peer].injected_gbps = gbps
        return self._report()

    def note_reserved(self, reserved_gbps: Mapping[str, float]) -> None:
        for peer, tracker in self._trackers.items():
            tracker.note_reserved(reserved_gbps.get(peer, 0), self._clock())

    def reconcile(self, logged: Iterable[SpineLink]) -> list[SpineReported]:
        return [] if set(logged) == set(self.links) else [SpineReported(self._cluster, self.links)]

    async def _read_link(self, fetcher: Fetcher, peer: str, sources: LinkSources) -> None:
        values: dict[str, float] = {}
        if sources.probe:
            with self.stats[peer, "probe"].count_read():
                self._require(peer)
                values |= await echo.probe(sources.probe, self._telemetry.timeout_s)
        # A switch sees the path that jobs take, so its figures replace the probe's.
        for key, query in sources.queries.items():
            values.pop(key, None)
            with self.stats[peer, key].count_read():
                self._require(peer)
                values[key] = await read_number(fetcher, self._telemetry, query)
        if peer in self._trackers:
            self._trackers[peer].observe(values, self._clock())

    def _require(self, peer: str) -> None:
        if peer not in self._trackers:
            raise ReadError("unreachable", describe_unknown("link to", peer, self._trackers))

    def _report(self) -> list[SpineReported]:
        before, self.links = self.links, tuple(tracker.link for tracker in self._trackers.values())
        stepped = [link.peer for link in self.links if link not in before]
        self.stepped_s |= dict.fromkeys(stepped, self._clock())
        return [SpineReported(self._cluster, self.links)] if stepped else []
