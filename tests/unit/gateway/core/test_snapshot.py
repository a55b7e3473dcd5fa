import msgspec
import pytest

from spanloom_gateway.core.commands import RefusedError, Submit
from spanloom_gateway.core.evolve.dispatch import evolve
from spanloom_gateway.core.queries.jobs import job_page
from spanloom_gateway.core.snapshot import restore, save
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.log.saved_state import SavedState
from tests.simulation.test_random_days import play_day
from tests.support.invariants import check, fingerprint
from tests.support.regions import ACTOR, job, region
from tests.support.scripted import ScriptedCore


def through_json(state):
    return restore(msgspec.json.decode(msgspec.json.encode(save(state)), type=SavedState))


@pytest.mark.parametrize("seed", range(8))
def test_a_snapshot_and_the_tail_give_what_a_full_replay_gives(seed):
    events = play_day(seed)[1].events
    replayed, resumed = RegionState(), RegionState()
    for at, event in enumerate(events):
        evolve(replayed, event)
        evolve(resumed, event)
        if at > 1 and at % 7 == 0:
            resumed = through_json(resumed)
            assert fingerprint(resumed) == fingerprint(replayed)
    check(resumed)
    assert job_page(resumed, limit=100) == job_page(replayed, limit=100)


def test_the_jobs_that_ended_first_are_forgotten_with_their_request_keys():
    core = ScriptedCore(region(a=[1]))
    core.state = restore(save(core.state), max_finished_jobs=10)
    core.run("stays", 8)
    for number in range(100):
        core.do(Submit(ACTOR, f"j{number}", job("j", 8), f"key-{number}"))
        core.cancel(f"j{number}")
    kept = [record.id for record in job_page(core.state, limit=100).jobs]
    assert kept[0] == "stays"
    assert kept[-10:] == [f"j{number}" for number in range(90, 100)]
    assert len(kept) <= 13
    assert len(core.state.jobs.request_keys) == len(kept) - 1
    assert [record.id for record in job_page(core.state, limit=2, cursor="99").jobs] == ["j98", "j99"]
    with pytest.raises(RefusedError, match="no job"):
        core.job("j0")
