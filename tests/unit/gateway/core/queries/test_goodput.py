"""GPU time over a period. Jobs have 8 GPUs, so each hour is 8 GPU-hours."""

import msgspec
import pytest

from spanloom_gateway.core import effort
from spanloom_gateway.core.queries.goodput import goodput_history
from spanloom_gateway.core.queries.visibility import Reader
from spanloom_gateway.core.snapshot import restore, save
from spanloom_schemas.log.gpu_time import TimeAccount
from spanloom_schemas.log.saved_state import SavedState
from spanloom_schemas.spec.region import Tenant
from tests.support.regions import RecordedWorld, region

HOUR_S = 3600


def wait_until(world, hours):
    world.clock.at(hours * HOUR_S, lambda: None)
    world.run_until(hours * HOUR_S)


def evicted(**saving):
    """`victim` is asked to stop after two hours, and goes a quarter of an hour later."""
    world = RecordedWorld(region(a=[1], tenants=(Tenant("guest"), Tenant("owner", floor={"gpus": 8}))))
    world.place("victim", 8, tenant="guest", runs_s=4 * HOUR_S, checkpoint_grace_s=900, **saving)
    wait_until(world, 2)
    world.submit("claim", 8, tenant="owner", runs_s=HOUR_S)
    wait_until(world, 10)
    return world


def test_lost_work_is_shown_when_it_was_done_with_its_job_and_cause():
    history = goodput_history(evicted().state, now_s=10 * HOUR_S)
    assert history.period == "day"
    assert [step.time.redone for step in history.steps] == [8, 8, 2, 0, 0, 0, 0, 0, 0, 0]
    assert [step.time.kept for step in history.steps] == [0, 0, 6, 8, 8, 8, 8, 2, 0, 0]
    assert (history.total.redone_by, history.total.goodput) == ({"eviction": 18}, round(40 / 58, 4))
    assert {path: time.kept for path, time in history.tenants.items()} == {"guest": 32, "owner": 8}
    (loss,) = history.losses
    assert (loss.name, loss.cause, loss.redone, loss.is_upper_bound) == ("victim", "eviction", 18, True)


def test_a_restart_is_put_down_to_the_stop_before_it():
    (loss,) = goodput_history(evicted(checkpoint_s=450, restart_s=900).state).losses
    assert (loss.cause, loss.redone, loss.overhead) == ("eviction", 0, 3)


def test_a_member_and_a_filter_get_only_their_tenants():
    state = evicted().state
    for history in (
        goodput_history(state, reader=Reader(("owner",))),
        goodput_history(state, tenant="owner"),
    ):
        assert (list(history.tenants), history.total.kept, history.losses) == (["owner"], 8, [])
        assert b"guest" not in msgspec.json.encode(history)


def test_only_the_tenants_that_are_shown_make_a_history_long():
    state = evicted().state
    state.ledger.tenants.update({(f"t{number}", "H100"): TimeAccount() for number in range(1000)})
    with effort.Limit():
        assert goodput_history(state, reader=Reader(("owner",))).total.kept == 8
    with pytest.raises(effort.TooLong), effort.Limit():
        goodput_history(state)


def test_the_history_is_bounded_and_outlasts_a_snapshot():
    world = evicted()
    world.place("long", 8, tenant="owner")
    wait_until(world, 24 * 90 + 0.51)
    world.submit("late", 8, tenant="owner")
    assert [len(readings) for readings in world.state.ledger.history.values()] == [30, 24, 30]
    copy = restore(msgspec.json.decode(msgspec.json.encode(save(world.state)), type=SavedState))
    for period, steps in (("hour", 30), ("day", 24), ("month", 30)):
        history = goodput_history(copy, period)
        assert history == goodput_history(world.state, period)
        assert (len(history.steps), history.total.goodput, history.losses) == (steps, 1, [])
        assert history.steps[0].time.kept == round(8 * history.step_s / HOUR_S, 6)


def test_readings_share_and_a_snapshot_omits_the_accounts_that_have_not_changed():
    world = evicted()
    world.place("long", 8, tenant="owner")
    wait_until(world, 24 * 40)
    world.submit("late", 8, tenant="owner")
    ledger = world.state.ledger
    readings = [reading for period in ledger.history.values() for reading in period]
    assert (len(readings), len({id(reading.accounts) for reading in readings})) == (84, 1)

    ledger.advance(ledger.now_s + 120)
    before, after = (reading.accounts for reading in ledger.history["hour"][-2:])
    assert [key for key in after if after[key] is not before[key]] == [("owner", "")]
    sizes = [len(reading.changed) for reading in ledger.save().history["hour"]]
    assert sizes == [len(ledger.tenants), *[0] * 28, 1]
