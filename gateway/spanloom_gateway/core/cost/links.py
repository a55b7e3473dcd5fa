"""What a gang's flows put on the links between hosts, and what that does to the gangs already there.

Links are shared as processors are: a transfer takes longer by the load that others have on its link.
A link's *fill* is the transfers that it carries in one call of a flow, for each of its Gb/s.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter, mul

from msgspec import Struct

from spanloom_gateway.core.topology.routing import FULL, Channel, Exposure

_USERS = attrgetter("users")


class Bottleneck(Struct, frozen=True):
    fill: float
    name: str
    gbps: float
    load: float = 0  # of other gangs or outside traffic, where 1 is a link that is always busy


class Demands(Struct, frozen=True):
    """What a flow asks of its links in a step, on an idle fabric."""

    share: float  # of the step, for which a fill of 1 keeps a link busy
    limit: float  # the fill above which it would take longer


class ChannelUse(Struct, frozen=True):
    """One flow's transfers on switched links."""

    channels: Sequence[Channel]
    transfers: Sequence[float]
    fill: float  # the greatest, with each raised by the load that it meets

    @property
    def is_shared(self) -> bool:
        return any(map(_USERS, self.channels))

    def fills(self) -> list[float]:
        return [count / channel.gbps for count, channel in zip(self.transfers, self.channels, strict=True)]

    def idle_fill(self) -> float:
        return max(self.fills())

    def bottleneck(self, *, shared: bool) -> Bottleneck | None:
        """Returns the fullest link: on an idle fabric, or else of those that others use too."""
        fills = self.fills()
        if shared:
            fills = [*map(mul, fills, [1 + own.load / FULL if own.load else 0 for own in self.channels])]
        channel = self.channels[fills.index(fill := max(fills))]
        return Bottleneck(fill, channel.name, channel.gbps, channel.load / FULL) if fill else None

    def pressure(self) -> float:
        """Returns the sum of the cubes of the fills."""
        return sum([fill * fill * fill for fill in map(mul, self.transfers, slowness_of(self.channels))])


def slowness_of(channels: Iterable[Channel]) -> list[float]:
    """Returns what one transfer adds to each channel's fill, under its load."""
    return [(1 + channel.load / FULL) / channel.gbps for channel in channels]


def harm_on(uses: Iterable[tuple[ChannelUse, Demands]]) -> float:
    """Returns the GPUs whose time other gangs would lose to these flows."""
    added: dict[Channel, float] = defaultdict(float)
    for use, demands in uses:
        for channel, count in zip(use.channels, use.transfers, strict=True):
            if channel.users:
                added[channel] += count * demands.share
    worst: dict[object, int] = {}  # a gang goes at the pace of its slowest link
    for channel, busy in added.items():
        before = channel.load
        after = before + int(busy * FULL / channel.gbps)
        for user, exposures in channel.users.items():
            lost = 0
            for limit, gpus in exposures:
                if after > limit:
                    lost += gpus * (after - max(before, limit))
            if lost > worst.get(user, 0):
                worst[user] = lost
    return sum(worst.values()) / FULL**2


class ChannelLoad:
    """What one gang's flows keep on switched links."""

    def __init__(self, uses: Iterable[tuple[ChannelUse, Demands]], gpus: int) -> None:
        by_channel: dict[Channel, list[tuple[float, Demands]]] = defaultdict(list)
        for use, demands in uses:
            for channel, fill in zip(use.channels, use.fills(), strict=True):
                if fill > 0:
                    by_channel[channel].append((fill, demands))
        self._entries: list[tuple[Channel, int, list[Exposure]]] = []
        for channel, flows in by_channel.items():
            load = round(FULL * sum([fill * own.share for fill, own in flows]))
            exposures = [
                (load + int(FULL * (own.limit / fill - 1)), round(FULL * gpus * fill * own.share))
                for fill, own in flows
            ]
            self._entries.append((channel, load, exposures))

    def add(self, times: int) -> None:
        for channel, load, exposures in self._entries:
            channel.add_load(load, times)
            if times > 0:
                channel.users[self] = exposures
            else:
                del channel.users[self]
