"""An edge logs when a part falls quiet or idle and when that ends, and nothing in between."""

import pytest

from spanloom_edge.core.health.cluster import ClusterHealth
from spanloom_edge.core.reconcile.reconciler import Reconciler
from spanloom_edge.probes.health.exporters import parse_scrape
from spanloom_schemas.log.observations import ProgressChanged
from spanloom_schemas.spec.telemetry import Telemetry
from spanloom_schemas.wire.assignments import Program, Step
from tests.support.edge_parts import INVENTORY, attempt, gang, part, whole

J = attempt("j")
QUIET, WELL = ProgressChanged("a", J, quiet_s=10), ProgressChanged("a", J)


class Edge:
    """It has adopted the part, which has then shown progress."""

    def __init__(self, **keys):
        self.now_s, self.is_idle = 0, False
        self.core = Reconciler("a", INVENTORY, is_idle=lambda *_: self.is_idle)
        of = gang(program=Program(command=("train",)), progress_timeout_s=10, stalled_after_s=30, **keys)
        self.core.assign(whole(1, part("j", Step.RUN, of)), 0)
        self.core.started(J)
        self.core.progressed(J)
        assert self.core.tick(0) == [WELL]  # since the log may still have it as quiet

    def run(self, seconds, each_second=lambda: None):
        effects = []
        for _ in range(seconds):
            each_second()
            self.now_s += 1
            effects += self.core.tick(self.now_s)
        return effects


def test_only_the_changes_are_reported():
    edge = Edge()
    assert (edge.run(9), edge.run(1), edge.run(100)) == ([], [QUIET], [])
    assert edge.run(100, lambda: edge.core.progressed(J)) == [WELL]


@pytest.mark.parametrize(
    "sign",
    [
        lambda edge: edge.core.stepped(J, edge.now_s % 7),
        lambda edge: edge.core.saved(J, "latest", None, False),
        lambda edge: edge.core.output_unreadable(J),
    ],
)
def test_a_part_with_signs_of_progress_is_not_quiet(sign):
    edge = Edge()
    assert edge.run(100, lambda: sign(edge)) == []


def test_the_same_step_again_is_no_progress_and_its_end_has_the_step():
    edge = Edge()
    assert edge.run(11, lambda: (edge.core.stepped(J, 5), edge.core.output_unreadable(J))) == [
        ProgressChanged("a", J, quiet_s=10, step=5)
    ]
    assert edge.core.ended(J, "stopped")[0].step == 5


def test_an_interactive_job_is_flagged_only_for_idle_gpus():
    edge = Edge(interactive=True)
    assert edge.run(100) == []
    edge.is_idle = True
    assert edge.run(100) == [ProgressChanged("a", J, idle_s=30)]


def test_a_pause_of_the_edge_is_not_held_against_the_job():
    assert Edge().core.tick(3600) == []


def test_idle_gpus_are_reported_although_it_prints():
    edge = Edge()
    edge.is_idle = True
    assert edge.run(30, lambda: edge.core.progressed(J)) == [ProgressChanged("a", J, idle_s=30)]
    edge.is_idle = False
    assert edge.run(1) == [WELL]


@pytest.mark.parametrize(
    "series", ['DCGM_FI_DEV_GPU_UTIL{gpu="%d"} %d\n', 'gpu_gfx_activity{gpu_id="%d"} %d\n']
)
def test_gpus_are_idle_only_while_fresh_readings_say_so_of_them_all(series):
    health = ClusterHealth("a", Telemetry())
    health.set_inventory(INVENTORY, 0)

    def is_idle(*percents, age_s=0):
        health.observe(
            "s", parse_scrape("".join(series % each for each in enumerate(percents)), lambda _: "n0"), 0
        )
        return health.is_idle(gang(), False, age_s)

    assert [is_idle(0), is_idle(0, 1), is_idle(0, 0, 99), is_idle(0, 0, age_s=121)] == [
        False,
        False,
        True,
        False,
    ]


def test_a_restarted_edge_does_not_let_the_peers_of_its_dead_workers_take_the_blame():
    (ending,) = Reconciler("a", INVENTORY).assign(whole(1, part("j", Step.STOP, seeks_fault=True)), 0)
    assert ending.outcome == "lost"
