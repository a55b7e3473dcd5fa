import random

import pytest

from spanloom_edge.core.instructions import Adopt, Hold, RequestCheckpoint, Start, Stop
from spanloom_edge.core.reconcile.feed import Position
from spanloom_edge.core.reconcile.orphans import Orphan
from spanloom_edge.core.reconcile.reconciler import Reconciler
from spanloom_schemas.log.gang import Rendezvous
from spanloom_schemas.log.observations import (
    CheckpointPolled,
    CheckpointSaved,
    PartEnded,
    PartHeld,
    PartRefused,
    PartStarted,
)
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.hardware import Inventory
from spanloom_schemas.wire.assignments import Step
from tests.support.edge_parts import INVENTORY, attempt, delta, gang, part, whole

HOLD, RUN, CHECKPOINT, STOP = (part("j", step, seconds_left=30) for step in Step)
J = attempt("j")
OTHER = part("k", Step.HOLD, gang(["n1"]))


@pytest.fixture
def core():
    return Reconciler("a", INVENTORY)


@pytest.fixture
def held(core):
    assert core.assign(whole(1, HOLD), 0) == [Hold(HOLD)]
    assert core.held(J, Rendezvous("h", 1)) == [PartHeld("a", J, Rendezvous("h", 1))]
    return core


@pytest.fixture
def running(held):
    assert held.assign(delta(1, 5, RUN), 1) == [Start(RUN)]
    assert held.started(J) == [PartStarted("a", J)]
    return held


def test_repeated_assignments_and_reports_do_nothing(running):
    assert running.assign(whole(5, RUN), 2) == running.assign(delta(1, 5, RUN), 2) == []
    assert running.held(J, None) == running.started(J) == []
    assert running.version == 5


def test_a_step_never_falls(running):
    assert running.assign(delta(5, 6, HOLD), 2) == running.assign(delta(6, 7, RUN), 2) == []


def test_a_commit_that_overtakes_the_hold_waits_for_it(core):
    core.assign(whole(1, HOLD), 0)
    assert core.assign(delta(1, 2, RUN), 0) == []
    assert core.held(J, None) == [PartHeld("a", J), Start(RUN)]


def test_a_stop_is_gentle_unless_the_grace_is_spent(running):
    assert running.assign(delta(5, 6, STOP), 2) == [Stop(J, at_once=False)]


def test_a_stop_after_a_checkpoint_request_is_at_once(running):
    assert running.assign(delta(5, 6, CHECKPOINT), 2) == [RequestCheckpoint(CHECKPOINT)]
    assert running.assign(delta(6, 7, STOP), 3) == [Stop(J, at_once=True)]


def test_a_part_that_never_ran_is_stopped_and_not_asked_to_save(held):
    assert held.assign(delta(1, 6, CHECKPOINT), 2) == [Stop(J, at_once=False)]
    assert held.assign(delta(6, 7, STOP), 3) == []


def test_an_ended_part_is_not_started_again(running):
    assert running.ended(J, "failed", "why", ((0, 3),)) == [PartEnded("a", J, "failed", "why", ((0, 3),))]
    assert running.assign(whole(6, RUN), 2) == running.assign(delta(6, 7, STOP), 2) == []
    assert running.ended(J, "stopped") == []


def test_an_older_attempt_is_ignored(core):
    core.assign(whole(1, part("j", Step.HOLD, gang(["n1"]), number=2)), 0)
    assert core.assign(delta(1, 2, HOLD), 0) == []


@pytest.mark.parametrize(
    ("met", "effects"),
    [
        (RUN, [Adopt(RUN)]),
        (CHECKPOINT, [Adopt(CHECKPOINT), RequestCheckpoint(CHECKPOINT)]),
        (STOP, [PartEnded("a", J, "stopped")]),
    ],
)
def test_a_part_from_an_earlier_life_is_never_started(core, met, effects):
    assert core.assign(whole(1, met), 0) == effects


def test_an_adopted_part_keeps_its_gpus(core):
    _, refusal = core.assign(whole(1, RUN, part("k", Step.HOLD)), 0)
    assert refusal.reason.code == "gpu_taken"


@pytest.mark.parametrize(
    ("wanted", "code", "nodes"),
    [
        (gang(["n1", "x", "y"]), "unknown_node", ("x", "y")),
        (gang(["n1"], [7, 8]), "unknown_gpu", ("n1",)),
        (gang(["n1"], [-1]), "unknown_gpu", ("n1",)),
        (gang(["n1", "n0"], [1, 2]), "gpu_taken", ("n0",)),
        (gang(["n1", "n1"]), "gpu_taken", ("n1",)),
    ],
)
def test_a_hold_against_the_ledger_is_refused_and_takes_nothing(running, wanted, code, nodes):
    (refusal,) = running.assign(delta(5, 6, part("k", Step.HOLD, wanted)), 2)
    assert (refusal.reason.code, refusal.nodes, refusal.lasting) == (code, nodes, False)
    everything = part("l", Step.HOLD, gang(["n1"], range(8)))
    assert running.assign(delta(6, 7, everything), 2) == [Hold(everything)]


def test_gpus_are_free_only_once_the_workers_are_gone(running):
    running.assign(delta(5, 6, STOP), 2)
    assert isinstance(running.assign(delta(6, 7, part("k", Step.HOLD)), 2)[0], PartRefused)
    running.ended(J, "stopped")
    assert isinstance(running.assign(delta(7, 8, part("l", Step.HOLD)), 2)[0], Hold)


def test_a_backends_refusal_is_passed_on_and_frees_the_gpus(core):
    core.assign(whole(1, HOLD), 0)
    reason = Reason("unsupported", "no")
    assert core.refused(J, reason, (), True) == [PartRefused("a", J, reason, (), True)]
    assert isinstance(core.assign(delta(1, 2, part("k", Step.HOLD)), 0)[0], Hold)


def test_a_hold_is_lost_when_its_lease_runs_out(held):
    assert held.next_deadline_s() == 90
    assert held.tick(89) == []
    assert held.tick(90) == [Stop(J, at_once=False)]
    assert held.assign(delta(1, 2, RUN), 91) == []
    assert held.ended(J, "stopped")[0].outcome == "lost"


def test_silence_kills_nothing(running):
    assert running.next_deadline_s() is None
    assert running.tick(1e9) == []


def test_only_the_first_poll_and_only_a_live_parts_checkpoints_are_reported(running):
    assert running.polled(J) + running.polled(J) == [CheckpointPolled("a", J)]
    assert running.saved(J, "/c", 7, True) == [CheckpointSaved("a", J, "/c", 7, True)]
    running.ended(J, "stopped")
    assert running.saved(J, "/d", 8, False) == []


@pytest.mark.parametrize("message", [whole(6), delta(5, 6, gone=[J])])
def test_a_stray_is_stopped(running, message):
    assert running.assign(message, 2) == [Stop(J, at_once=False)]


def test_after_a_gap_only_the_whole_state_counts(running):
    assert running.assign(delta(6, 7, STOP), 2) == []
    assert running.version is None
    assert running.assign(whole(7, STOP), 2) == [Stop(J, at_once=False)]
    assert running.version == 7


def test_a_fresh_edge_takes_no_delta(core):
    assert (core.assign(delta(0, 1, HOLD), 0), core.version) == ([], None)


def test_pages_apply_together(running):
    assert running.assign(whole(6, OTHER, page=0, pages=2), 2) == []
    assert running.assign(whole(6, RUN, page=1, pages=2), 2) == [Hold(OTHER)]


@pytest.mark.parametrize("last", [whole(6, page=2, pages=3), whole(7, page=1, pages=3)])
def test_a_lost_page_stops_nothing(running, last):
    assert running.assign(whole(6, OTHER, page=0, pages=3), 2) + running.assign(last, 2) == []
    assert running.version is None


STRANGE = [whole(9, OTHER, log_id="new"), whole(4, OTHER)]


@pytest.mark.parametrize("message", STRANGE)
def test_another_or_a_rewound_log_stops_nothing_and_is_followed_once_idle(running, message):
    assert running.assign(message, 2) == []
    assert running.divergence
    assert (running.version, running.log_changes) == (None, 0)
    running.ended(J, "finished")
    assert running.assign(message, 3) == [Hold(OTHER)]
    assert (running.version, running.log_changes, running.divergence) == (message.version, 1, None)


def test_a_rewound_log_that_grows_past_the_old_version_still_stops_nothing(running):
    running.assign(whole(4), 2)
    assert running.assign(delta(5, 6, gone=[J]), 3) + running.assign(whole(9), 3) == []


def test_a_late_whole_state_does_not_wedge_the_edge(running):
    running.assign(whole(1, HOLD), 2)
    assert running.assign(whole(6, RUN, OTHER), 3) == [Hold(OTHER)]


def test_a_rewound_log_is_told_again_of_an_ending_it_lost(running):
    ending = running.ended(J, "finished")
    assert running.assign(whole(1, HOLD), 2) == ending


class World:
    """A gateway that books GPUs carelessly, over a channel that loses and repeats, and a slow backend."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.core = Reconciler("a", INVENTORY)
        self.version, self.listed = 0, {}
        self.kept, self.starts, self.endings, self.owed = {}, [], [], []

    def change(self):
        if self.listed and self.random.random() < 0.6:
            old = self.random.choice(list(self.listed.values()))
            new = part(old.attempt.job, Step(self.random.randint(old.step, Step.STOP)), old.gang)
        else:
            wanted = gang(self.random.sample(["n0", "n1", "n2"], 2), self.random.sample(range(8), 2))
            new = part(f"j{self.version}", Step.HOLD, wanted)
        # A real gateway commits only what the edge has accepted.
        if new.step in (Step.HOLD, Step.STOP) or new.attempt in self.kept:
            self.listed[new.attempt] = new
            self.version += 1
            for _ in range(self.random.choice([0, 1, 1, 1, 2])):
                self.take(self.core.assign(delta(self.version - 1, self.version, new), 0))

    def heartbeat(self):
        self.listed = {key: each for key, each in self.listed.items() if key not in self.endings}
        self.version += 1
        self.take(self.core.assign(whole(self.version, *self.listed.values()), 0))

    def answer(self):
        if self.owed:
            report, key, *rest = self.owed.pop(0)
            if report == self.core.ended:
                self.kept.pop(key, None)
            self.take(report(key, *rest))

    def take(self, effects):
        for effect in effects:
            match effect:
                case Hold(wanted):
                    gpus = {
                        (node, gpu)
                        for node in wanted.gang.placed.nodes
                        for gpu in wanted.gang.devices[0].gpus
                    }
                    assert not any(gpus & others for others in self.kept.values())
                    self.kept[wanted.attempt] = gpus
                    self.owed.append((self.core.held, wanted.attempt))
                case Start(wanted):
                    self.starts.append(wanted.attempt)
                    self.owed.append((self.core.started, wanted.attempt))
                case Stop(key):
                    self.owed.append((self.core.ended, key, "stopped"))
                case PartEnded() | PartRefused():
                    self.endings.append(effect.attempt)


@pytest.mark.parametrize("seed", range(25))
def test_under_loss_no_gpu_is_held_twice_and_every_part_starts_and_ends_at_most_once(seed):
    world = World(seed)
    for _ in range(400):
        world.random.choices([world.change, world.answer, world.heartbeat], [5, 5, 1])[0]()
    world.listed = {key: part(key.job, Step.STOP, each.gang) for key, each in world.listed.items()}
    world.heartbeat()
    while world.owed:
        world.answer()
    world.heartbeat()
    assert (world.listed, world.kept) == ({}, {})
    assert 0 < len(world.starts) == len(set(world.starts))
    assert len(world.endings) == len(set(world.endings))
    everything = part("last", Step.HOLD, gang(["n0", "n1", "n2"], range(8)))
    assert world.core.assign(whole(world.version + 1, everything), 0) == [Hold(everything)]


def test_a_part_that_outlived_the_edge_is_stopped_before_it_is_reported_gone():
    core, doomed = Reconciler("a", INVENTORY), part("j", Step.STOP)
    core.set_orphans([Orphan(doomed.attempt, Position("log", 1, 1), {})])
    assert core.assign(whole(1, doomed), 0) == [Adopt(doomed), Stop(doomed.attempt, at_once=False)]


def test_gpus_stay_taken_while_their_node_leaves_the_inventory_and_returns():
    core = Reconciler("a", INVENTORY)
    core.assign(whole(1, part("j", Step.HOLD)), 0)
    core.set_inventory(Inventory((), {}, ()))
    core.set_inventory(INVENTORY)
    (refused,) = core.assign(delta(1, 2, part("k", Step.HOLD)), 0)
    assert refused.reason.code == "gpu_taken"
