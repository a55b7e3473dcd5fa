import pytest
from msgspec.structs import replace

from spanloom_edge.core.instructions import Adopt, Hold, Start, Stop
from spanloom_edge.core.reconcile.feed import Position
from spanloom_edge.core.reconcile.orphans import Disposition, Orphan
from spanloom_edge.core.reconcile.reconciler import Reconciler
from spanloom_schemas.log.observations import PartStarted, UnknownPart, UnknownPartsReported
from spanloom_schemas.wire.assignments import Step
from tests.support.edge_parts import INVENTORY, attempt, delta, gang, part, whole

J = attempt("j")
OTHER = part("k", Step.HOLD, gang(["n1"]))
ORPHAN = Orphan(J, Position("log", 1, 5), {"n0": 0b11}, lost_after_s=100)


def restored(version, *parts, unknown=None):
    return whole(version, *parts, incarnation=2, unconfirmed=unknown is None, unknown=unknown or ())


def restarted():
    core = Reconciler("a", INVENTORY, "second")
    assert core.set_orphans([ORPHAN]) == []
    return core


def running(**keys):
    core = Reconciler("a", INVENTORY, "first")
    core.assign(whole(1, part("j", Step.HOLD, gang(**keys))), 0)
    (held,) = core.held(J)
    run = part("j", Step.RUN, gang(**keys), hold=held.hold)
    assert core.assign(delta(1, 5, run), 0) == [Start(run)]
    core.started(J)
    return core


def test_a_cut_off_edge_kills_a_job_that_opted_in_before_its_time_is_up():
    core = running(lost_after_s=100)
    core.confirm(50)
    assert core.tick(139) == []
    assert core.tick(140) == [Stop(J, at_once=True)]
    assert [ending.outcome for ending in core.ended(J, "stopped")] == ["lost"]


def test_silence_kills_nothing_else():
    assert running().tick(10**6) == []


def test_a_commit_that_arrives_after_the_cut_off_starts_nothing():
    core = Reconciler("a", INVENTORY)
    core.assign(whole(1, part("j", Step.HOLD, gang(lost_after_s=10))), 0)
    core.held(J)
    late = delta(1, 2, part("j", Step.RUN, gang(lost_after_s=10)))
    assert core.assign(late, 20) == [Stop(J, at_once=False)]


def test_a_deposed_gateways_late_commit_cannot_start_an_attempt_in_the_edges_next_life():
    core = Reconciler("a", INVENTORY, "second")
    core.assign(whole(1, part("j", Step.HOLD)), 0)
    core.held(J)
    assert core.assign(delta(1, 5, part("j", Step.RUN, hold="first.0")), 0) == [Stop(J, at_once=False)]


def test_a_returning_edge_stops_its_stale_attempts_before_it_holds_anything():
    core = running()
    stop, refusal = core.assign(whole(9, OTHER), 1)
    assert (stop, refusal.reason.code) == (Stop(J, at_once=False), "stopping_strays")
    core.ended(J, "stopped")
    retry = part("k", Step.HOLD, gang(["n1"]), number=2)
    assert core.assign(whole(10, retry), 2) == [Hold(retry)]


@pytest.mark.parametrize("version", [2, 9])
def test_a_restored_log_stops_nothing_and_is_told_what_it_has_lost(version):
    core = running()
    report = UnknownPartsReported("a", 2, (UnknownPart(J, {"n0": 0b11}),))
    assert core.assign(restored(version, OTHER), 1) == [Hold(OTHER), report]
    assert core.assign(restored(version + 1, OTHER, unknown=(J,)), 2) == []
    assert core.ended(J, "finished") == [UnknownPartsReported("a", 2, ())]


def test_a_restored_log_is_told_again_that_a_part_it_lists_has_started():
    effects = running().assign(restored(3, part("j", Step.RUN)), 1)
    assert effects == [PartStarted("a", J), UnknownPartsReported("a", 2, ())]


def test_an_older_attempt_that_a_restored_log_lists_is_looked_for():
    core, older = Reconciler("a", INVENTORY), part("j", Step.RUN, gang(["n1"]))
    core.assign(whole(9, part("j", Step.HOLD, number=2)), 0)
    assert Adopt(older) in core.assign(restored(3, older), 1)


def test_an_edge_that_missed_a_restore_and_was_declared_lost_stops_its_runs():
    assert Stop(J, at_once=False) in running().assign(restored(9, unknown=()), 1)


def test_a_run_that_a_restore_lost_is_stopped_once_the_log_writes_it_off():
    core = running()
    core.assign(restored(9), 1)
    assert core.assign(replace(restored(10, unknown=()), since=9), 2) == [Stop(J, at_once=False)]
    assert core.ended(J, "stopped") == [UnknownPartsReported("a", 2, ())]


def test_a_start_that_a_restore_lost_is_given_up():
    core = Reconciler("a", INVENTORY)
    core.assign(whole(1, part("j", Step.HOLD)), 0)
    assert core.assign(restored(3), 1)[0] == Stop(J, at_once=False)


def test_a_slice_that_a_restore_lost_ends_with_the_last_job_in_it():
    core = Reconciler("a", INVENTORY)
    own = part("s", Step.RUN, gang(slice="s", is_slice=True))
    core.assign(whole(1, own, part("j", Step.RUN, gang(slice="s"))), 0)
    core.started(J)
    assert len(core.assign(restored(3), 1)) == 1
    assert core.ended(J, "finished")[0] == Stop(own.attempt, at_once=False)


@pytest.mark.parametrize("unknown", [None, (J,)])
def test_a_restarted_edge_reports_the_orphans_that_a_restore_lost_until_they_end(unknown):
    core, report = restarted(), UnknownPartsReported("a", 2, (UnknownPart(J, {"n0": 0b11}),))
    assert core.assign(restored(3, unknown=unknown), 1) == [report]
    assert (core.disposition_of(ORPHAN), core.set_orphans([ORPHAN])) == (Disposition.UNKNOWN, [])
    assert core.set_orphans([replace(ORPHAN, is_running=False)]) == [UnknownPartsReported("a", 2, ())]


def test_an_orphan_that_a_restored_log_lists_is_adopted_and_not_reported():
    run = part("j", Step.RUN)
    assert restarted().assign(restored(3, run), 1) == [Adopt(run), UnknownPartsReported("a", 2, ())]


@pytest.mark.parametrize("message", [whole(9, OTHER), restored(9, OTHER, unknown=())])
def test_a_restarted_edge_stops_the_orphans_that_were_given_up_before_it_holds_anything(message):
    core = restarted()
    refusal = core.assign(message, 1)[0]
    assert (core.disposition_of(ORPHAN), refusal.reason.code) == (Disposition.STALE, "stopping_strays")


def test_an_orphan_that_is_listed_after_a_hold_is_not_stale():
    run = part("j", Step.RUN)
    assert restarted().assign(whole(9, OTHER, run), 1) == [Adopt(run), Hold(OTHER)]


def test_an_orphan_that_a_rewound_log_lost_runs_on_although_the_log_grows():
    core = restarted()
    for version in (4, 9):
        core.assign(whole(version), 1)
        assert core.disposition_of(ORPHAN) is Disposition.FOREIGN


@pytest.mark.parametrize(("confirmed_s", "killed_s"), [(-50, 40), (-500, 3)])
def test_an_edge_that_restarts_while_cut_off_counts_on_from_its_last_life(confirmed_s, killed_s):
    core = restarted()
    core.restore_contact(confirmed_s, 0)
    core.tick(killed_s - 1)
    assert core.disposition_of(ORPHAN) is Disposition.PENDING
    core.tick(killed_s)
    assert core.disposition_of(ORPHAN) is Disposition.CUT_OFF
    assert core.disposition_of(replace(ORPHAN, lost_after_s=None)) is Disposition.PENDING


def test_a_deposed_leaders_late_whole_state_does_not_keep_a_stray_alive():
    core = running()
    core.assign(whole(6, part("j", Step.RUN), epoch=2), 1)
    assert (core.assign(whole(5, part("j", Step.RUN), epoch=1), 2), core.divergence) == ([], None)
    assert core.assign(whole(7, epoch=2), 3) == [Stop(J, at_once=False)]


def test_a_leaders_own_overtaken_whole_state_does_not_keep_a_stray_alive():
    core = running()
    for version in (7, 6):
        core.assign(whole(version, part("j", Step.RUN), leader="one"), 1)
    assert core.assign(whole(8, leader="one"), 3) == [Stop(J, at_once=False)]


def test_an_earlier_leader_that_keeps_answering_leads_a_rewound_log():
    core = running()
    core.assign(whole(6, part("j", Step.RUN), epoch=3), 1)
    for now_s in range(2, 8):
        assert core.assign(whole(4, epoch=2), now_s) == []
    assert "gone back" in core.divergence


def test_a_late_hold_for_workers_that_already_run_is_neither_taken_nor_refused():
    core = restarted()
    assert core.assign(whole(1, part("j", Step.HOLD)), 0) == []
    assert core.disposition_of(ORPHAN) is not Disposition.STALE
    run = part("j", Step.RUN)
    assert core.assign(whole(6, run), 1) == [Adopt(run)]


def test_an_edge_that_first_hears_from_a_restored_log_reports_its_hardware_again():
    for first, log_changes in ((whole(1), 0), (restored(1), 1)):
        core = Reconciler("a", INVENTORY)
        core.assign(first, 0)
        assert core.log_changes == log_changes
