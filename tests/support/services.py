"""A simulated world with one service in it, `chat`."""

import msgspec

from spanloom_gateway.core.commands import Change
from spanloom_gateway.core.queries.jobs import job_page
from spanloom_schemas.spec.job import JobChange
from spanloom_schemas.spec.region import Tenant
from tests.support.invariants import check
from tests.support.regions import ACTOR, RecordedWorld
from tests.support.stories import advance

TRAIN_AND_SERVE = (Tenant("train"), Tenant("serve", classes=("batch", "inference")))


def change_of(**keys):
    return Change(ACTOR, "chat", msgspec.convert(keys, JobChange))


def replicas_in(state):
    """The records of those that have not ended."""
    records = job_page(state, limit=len(state.jobs)).jobs
    return [each for each in records if each.service == "chat" and state.jobs[each.id].outcome is None]


class ServingWorld(RecordedWorld):
    """Keeps each round's events, which are what one record of the log would hold."""

    def __init__(self, where):
        self.rounds = []
        super().__init__(where)

    def command(self, command):
        before = len(self.events)
        if decided := super().command(command):
            self.rounds.append(self.events[before:])
            check(self.state)
        return decided

    def serve(self, replicas, gpus=8, **keys):
        return self.submit("chat", gpus, kind="service", replicas=replicas, **keys)

    def change(self, **keys):
        self.command(change_of(**keys))
        self.wait(0)

    def wait(self, seconds):
        advance(self, seconds)

    def running(self):
        return [each for each in replicas_in(self.state) if each.state == "running"]

    def nodes(self):
        """Of each running replica's worker 0."""
        return sorted(each.runs[-1].workers[0].node for each in self.running())
