"""Where an edge reads health and spine counters, and the rules by which it judges them."""

import urllib.parse
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, field
from msgspec.structs import replace

from spanloom_schemas import hostlist
from spanloom_schemas.errors import InputError
from spanloom_schemas.values import Amount, Count, Document, Name, PositiveAmount, Token

NODE_PLACEHOLDER = "{node}"  # in a source, stands for each node's name

Text = Annotated[str, Meta(pattern=r"^[^\x00]+\Z", max_length=8192)]
Label = Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*\Z")]
Xid = Annotated[str, Meta(pattern=r"^[1-9][0-9]*\Z")]
Percent = Annotated[float, Meta(ge=0, le=100)]
Query = Text | Amount  # PromQL that gives one number, or the number itself


class Prometheus(Document, frozen=True):
    url: Text
    token_file: Text | None = None  # read for each request, since such tokens are rotated
    scrape_every_s: Amount = 30  # its own interval

    def __post_init__(self) -> None:
        _check_url(self.url)


class Source(Document, frozen=True):
    """A source of readings, at exactly one of `url`, `command`, `file` and `series`."""

    url: Text | None = None
    command: Annotated[tuple[Text, ...], Meta(min_length=1)] | None = None
    file: Text | None = None
    series: Text | None = None  # a selector for Prometheus, such as `{cluster="a"}`
    format: Literal["metrics", "nvidia-smi", "kernel"] = "metrics"
    nodes: Text | None = None  # a host list; None: all

    def __post_init__(self) -> None:
        if sum(place is not None for place in (self.url, self.command, self.file, self.series)) != 1:
            raise ValueError("needs exactly one of `url`, `command`, `file` and `series`")
        if self.url:
            _check_url(self.url)
        if self.series is None:
            self._check_nodes()
        elif self.format != "metrics" or self.nodes:
            raise ValueError("`series` takes neither `format` nor `nodes`")
        elif not (self.series.startswith("{") and self.series.rstrip().endswith("}")):
            raise ValueError("""`series` must be a selector, such as '{cluster="a"}', or '{}' for all""")

    @property
    def is_per_node(self) -> bool:
        """Whether the source is read for each node. Otherwise labels say which node a reading is about."""
        return self.nodes is not None or self._names_node

    @property
    def _names_node(self) -> bool:
        return any(
            NODE_PLACEHOLDER in text for text in (self.url or "", self.file or "", *(self.command or ()))
        )

    def _check_nodes(self) -> None:
        try:
            nodes = hostlist.expand(self.nodes) if self.nodes else []
        except InputError as error:
            raise ValueError(f"`nodes`: {error}") from None
        if not self._names_node and len(nodes) != 1 and (nodes or self.format != "metrics"):
            raise ValueError(
                f"cannot tell nodes apart: write {NODE_PLACEHOLDER} in it, or give one name as `nodes`"
            )


class Rules(Document, frozen=True):
    # Entries of both tables override the built-in ones.
    xids: dict[Xid, Literal["healthy", "throttled", "faulty"]] = field(default_factory=dict)
    conditions: dict[Name, Literal["healthy", "throttled", "faulty", "down"]] = field(default_factory=dict)
    hot_c: PositiveAmount = 90
    hot_junction_c: PositiveAmount = 100
    hot_memory_c: PositiveAmount = 95
    corrected_errors_per_hour: PositiveAmount = 1000
    link_errors_per_hour: PositiveAmount = 1000  # of PCIe, NVLink or a NIC, each
    link_downs_per_hour: PositiveAmount = 3
    confirm_s: Amount = 60  # how long a slowdown or a dead port must last
    recover_s: Amount = 300  # how long readings must be good before a verdict or a link improves
    most_out_s: Amount = 86400  # caps `recover_s`, which doubles each time that a node fails
    forget_s: Amount = 7 * 86400  # time without a failure that resets the doubling
    most_drained_percent: Percent = 10  # of the nodes; the larger of this and the next holds
    most_drained_nodes: Count = 2
    step_percent: Percent = 5  # of a link's built rate: a smaller change is not reported
    marks_per_s: PositiveAmount = 1000  # of ECN or PFC, at which a link is congested

    def __post_init__(self) -> None:
        for key in self.conditions:
            if key.rpartition("=")[2] not in ("True", "False", "Unknown") or "=" not in key[1:]:
                raise ValueError(f"condition {key!r} must be a type and a status, such as Ready=False")


class LinkSources(Document, frozen=True):
    """The sources of one spine link's readings. Rates are for the busier direction."""

    capacity_gbps: Query | None = None
    outside_gbps: Query | None = None  # where the switches count others' traffic apart from ours
    load_gbps: Query | None = None  # where they do not: all traffic, our jobs' included
    latency_us: Query | None = None
    loss: Query | None = None  # a fraction
    ecn_per_s: Query | None = None
    pfc_per_s: Query | None = None
    probe: Text | None = None  # the `probe_listen` of the peer's edge

    def __post_init__(self) -> None:
        if self.outside_gbps is not None and self.load_gbps is not None:
            raise ValueError("takes `outside_gbps` or `load_gbps`, not both")
        if self.probe:
            host_and_port(self.probe)

    @property
    def queries(self) -> dict[str, str | float]:
        given = {key: getattr(self, key) for key in self.__struct_fields__ if key != "probe"}
        return {key: _number_or_text(query) for key, query in given.items() if query is not None}


class Telemetry(Document, frozen=True):
    prometheus: Prometheus | None = None
    sources: tuple[Source, ...] = ()
    links: dict[Token, LinkSources] = field(default_factory=dict)  # by peer
    probe_listen: Text | None = None  # HOST:PORT, for UDP
    node_labels: tuple[Label, ...] = (
        "node",
        "kubernetes_node",
        "Hostname",
        "hostname",
        "HOSTNAME",
        "instance",
    )
    rules: Rules = Rules()
    every_s: Annotated[float, Meta(ge=0.05, le=86400)] = 15
    collect_every_s: Amount = 30  # the exporters' own interval, or that of whatever writes a file
    timeout_s: PositiveAmount = 10
    most_mib: PositiveAmount = 64  # the largest answer that is read
    stale_after_s: PositiveAmount = 120

    def __post_init__(self) -> None:
        queries = [query for link in self.links.values() for query in link.queries.values()]
        queries += [source.series for source in self.sources if source.series]
        if self.prometheus is None and any(isinstance(query, str) for query in queries):
            raise ValueError("has `series` or a link's query, so it needs `prometheus: {url: ...}`")
        if self.stale_after_s < 2 * self.every_s:
            raise ValueError("`stale_after_s` must be at least twice `every_s`")
        if self.probe_listen:
            host_and_port(self.probe_listen)


def resolve_paths(telemetry: Telemetry | None, folder: Path) -> Telemetry | None:
    """Returns the settings with their paths made absolute. `folder` holds the file that names them."""
    if telemetry is None:
        return None
    folder = folder.resolve()  # so that one file gives one result, however it was reached
    prometheus = telemetry.prometheus
    if prometheus and prometheus.token_file:
        prometheus = replace(prometheus, token_file=str(folder / prometheus.token_file))
    sources = tuple(_resolve_source(source, folder) for source in telemetry.sources)
    return replace(telemetry, prometheus=prometheus, sources=sources)


def host_and_port(address: str) -> tuple[str, int]:
    parts = _split_url(f"//{address}")
    if not (parts and parts.hostname and parts.port):
        raise ValueError(f"address {address[:80]!r} must be HOST:PORT")
    return parts.hostname, parts.port


def _number_or_text(query: str | float) -> str | float:
    """Returns a query as a number if it is one: where text is allowed, YAML's numbers arrive as text."""
    try:
        return msgspec.convert(float(query), Amount)  # type: ignore[no-any-return]
    except ValueError:
        return query


def _check_url(url: str) -> None:
    parts = _split_url(url)
    if not (parts and parts.scheme in ("http", "https") and parts.hostname):
        raise ValueError("`url` must be an address such as http://HOST:PORT/PATH")


def _split_url(url: str) -> urllib.parse.SplitResult | None:
    try:
        parts = urllib.parse.urlsplit(url)
        return None if parts.port == 0 else parts
    except ValueError:
        return None


def _resolve_source(source: Source, folder: Path) -> Source:
    if source.file:
        return replace(source, file=str(folder / source.file))
    if source.command and "/" in source.command[0]:  # a bare name is looked up in PATH
        return replace(source, command=(str(folder / source.command[0]), *source.command[1:]))
    return source
