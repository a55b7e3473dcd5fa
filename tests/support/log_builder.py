"""Builds the entries of a log, and its export, with no server."""

import msgspec

from spanloom_gateway.fold.export import Extent, write_line
from spanloom_schemas.log.chain import Chain
from spanloom_schemas.log.decisions import JobSubmitted, LogOpened, RegionConfigured
from spanloom_schemas.log.observations import InventoryReported, ObservationBatch
from spanloom_schemas.log.packing import FORMAT_VERSION
from spanloom_schemas.log.records import Body, Entry, encode_record, make_record
from spanloom_schemas.spec.hardware import Inventory, NodeGroup, Profile, Wiring
from spanloom_schemas.spec.job import JobSpec
from spanloom_schemas.spec.region import RegionConfig
from spanloom_schemas.wire.subjects import Subjects

SUBJECTS = Subjects("west")


def inventory_report(cluster, nodes=2):
    profile = Profile(Wiring(8, islands=(tuple(range(8)),)), "nvidia", "H100", 132, 80, 112, 2000)
    names = tuple(f"{cluster}{index}" for index in range(nodes))
    return InventoryReported(cluster, Inventory((), {"h100": profile}, (NodeGroup(names, "h100"),)))


def batch(*events, counter=1, session="s", at_s=0.0):
    return msgspec.json.encode(ObservationBatch(FORMAT_VERSION, session, counter, at_s, list(events)))


def submitted(job, at_s=1.0, **spec):
    return JobSubmitted(at_s, "admin", job, JobSpec(job, 8, **spec), "default")


class LogBuilder:
    def __init__(self):
        self.entries = []
        self.chain = Chain()
        self.decide(
            LogOpened(0.0, "log", 1, FORMAT_VERSION),
            RegionConfigured(0.0, "operator", RegionConfig("west", ("a",))),
        )

    def record(self, *events, read=None, format=FORMAT_VERSION):
        """The next entry, not yet added."""
        read = len(self.entries) if read is None else read
        record = make_record(Body(format, 1, 1, read, list(events)), self.chain.hash_at(read))
        return Entry(len(self.entries) + 1, SUBJECTS.decisions, encode_record(record))

    def decide(self, *events, read=None):
        return self._add(self.record(*events, read=read))

    def observe(self, data, cluster="a"):
        return self._add(Entry(len(self.entries) + 1, SUBJECTS.observations(cluster), data))

    def export(self, since=0, redact=False):
        extent = Extent(self.chain.hash_at(since), len(self.entries))
        return [
            write_line(entry, self.chain.hash_at(entry.sequence), None if index else extent, redact=redact)
            for index, entry in enumerate(self.entries[since:])
        ]

    def _add(self, entry):
        self.chain.extend(entry)
        self.entries.append(entry)
        return entry
