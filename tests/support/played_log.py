"""Turns the events of a simulated or scripted region into the log that a gateway would have kept."""

from itertools import groupby

from spanloom_gateway.fold.archive import Archive
from spanloom_gateway.fold.fold import Fold
from spanloom_schemas.log.chain import ORIGIN, Chain
from spanloom_schemas.log.observations import Observation
from tests.support.log_builder import LogBuilder, batch


class PlayedLog(LogBuilder):
    """Decisions of one instant share a record, and each observation is a batch."""

    def __init__(self, events):
        self.entries, self.chain = [], Chain()
        self.add(*events)

    def add(self, *events):
        for is_observed, group in groupby(events, lambda event: isinstance(event, Observation)):
            if is_observed:
                for event in group:
                    self.observe(batch(event, counter=len(self.entries)), event.cluster)
            else:
                for _, decisions in groupby(group, lambda event: event.at_s):
                    self.decide(*decisions)
        return self

    def folded(self, max_finished_jobs=None):
        fold = Fold(max_finished_jobs)
        for entry in self.entries:
            fold.apply(entry)
        return fold

    def archived(self, folder, at_a_time=5):
        archive, head = Archive(folder), ORIGIN
        for at in range(0, len(self.entries), at_a_time):
            head = archive.append(head, self.entries[at : at + at_a_time])
        return archive
