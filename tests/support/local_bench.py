"""The edge's core joined to the local backend, with the test as the gateway."""

from msgspec.structs import replace

from spanloom_edge.backends.local.backend import LocalBackend
from spanloom_edge.core.instructions import Instruction
from spanloom_edge.core.reconcile.reconciler import Reconciler
from spanloom_schemas.log.observations import PartEnded
from spanloom_schemas.wire.assignments import Step
from tests.support.edge_parts import INVENTORY, gang, part, whole
from tests.support.edge_processes import eventually


class Bench:
    def __init__(self, folder, max_processes=3):
        self.core = Reconciler("a", INVENTORY)
        self.backend = LocalBackend(self.core, self.emit, INVENTORY, folder / "data", max_processes)
        self.parts, self.observed = {}, []

    def emit(self, effects):
        for effect in effects:
            (self.backend.execute if isinstance(effect, Instruction) else self.observed.append)(effect)

    def want(self, step, of=None, job="j", **fields):
        wanted = part(job, step, of) if of else replace(self.parts[job], step=step)
        self.parts[job] = replace(wanted, **fields)
        self.emit(self.core.assign(whole(1, *self.parts.values()), 0))

    def run(self, program, nodes=("n0", "n1")):
        self.want(Step.HOLD, gang(nodes, program=program))
        self.want(Step.RUN, rendezvous=self.observed[-1].rendezvous)

    def seen(self, kind):
        return [each for each in self.observed if isinstance(each, kind)]

    async def ending(self):
        (ended,) = await eventually(lambda: self.seen(PartEnded))
        return ended.outcome, ended.message, dict(ended.exit_codes)
