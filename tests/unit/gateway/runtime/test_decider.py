import asyncio
from unittest.mock import AsyncMock, MagicMock, Mock

import pytest

from spanloom_gateway.core import effort
from spanloom_gateway.core.commands import Cancel, Submit
from spanloom_gateway.core.decide import dispatch
from spanloom_gateway.core.decide.round import run_round
from spanloom_gateway.core.evolve.dispatch import evolve
from spanloom_gateway.core.placement.search import find_placement
from spanloom_gateway.runtime.leader import decider
from spanloom_gateway.runtime.process.errors import UnavailableError
from spanloom_schemas.log.decisions import GangPlaced, JobSubmitted
from tests.support.regions import ACTOR, RecordedWorld, job, region

WITHIN_S = 0.15


@pytest.mark.parametrize(("is_forked", "cause"), [(False, "the log"), (True, "a long scheduling round")])
async def test_each_command_that_is_never_answered_fails_after_its_own_wait(is_forked, cause, monkeypatch):
    monkeypatch.setattr(decider, "ANSWER_WITHIN_S", WITHIN_S)
    stuck, now_s = (
        decider.Decider(Mock(), Mock(trouble=lambda: None), Mock()),
        asyncio.get_running_loop().time,
    )

    stuck._is_forked = is_forked

    async def waited_s(after_s):
        await asyncio.sleep(after_s)
        sent_s = now_s()
        with pytest.raises(UnavailableError, match=f"^{cause} .* may still be recorded"):
            await stuck.execute(Cancel("mia", "job"))
        return now_s() - sent_s

    abandoned = asyncio.ensure_future(waited_s(0))
    asyncio.get_running_loop().call_later(0.01, abandoned.cancel)
    # The last is sent once all the others have failed.
    waits_s = await asyncio.wait_for(asyncio.gather(*map(waited_s, (0, 0.05, 0.1, 0.4))), 30)
    assert min(waits_s) >= WITHIN_S


async def test_commands_share_a_record_though_every_round_goes_to_a_fork(monkeypatch):
    state, records, has_placed = RecordedWorld(region(a=[4])).state, [], asyncio.Event()

    def long_round(*arguments):
        effort.spend(effort.MAX_INLINE_STEPS + 1)
        return run_round(*arguments)

    async def append(events, _):
        records.append([type(event) for event in events])
        for event in events:
            evolve(state, event)
        if records[-1].count(GangPlaced) > 1:
            has_placed.set()

    monkeypatch.setattr(dispatch, "run_round", long_round)
    log = MagicMock(fold=Mock(state=state), reserve=Mock(is_released=False))
    log.connection.wait_until_up = AsyncMock()
    log.catch_up = log.wait_until_whole = AsyncMock()
    writer = Mock(fits=None, append=append, wait_for_rival=asyncio.Event().wait)
    leader = decider.Decider(log, writer, MagicMock(timed_search=find_placement))
    monkeypatch.setattr(decider, "TimeBudget", lambda: AsyncMock(is_spent=False))
    answers = asyncio.gather(*(leader.execute(Submit(ACTOR, name, job(name, 1))) for name in "abcdefgh"))
    running = asyncio.ensure_future(leader.run())
    try:
        await answers
        assert records[:2] == [[JobSubmitted], [JobSubmitted] * 7]
        await asyncio.wait_for(has_placed.wait(), 30)  # the round that gave way follows
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
