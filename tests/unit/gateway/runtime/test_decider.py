import asyncio
from unittest.mock import Mock

import pytest

from spanloom_gateway.core.commands import Cancel
from spanloom_gateway.runtime.leader import decider
from spanloom_gateway.runtime.process.errors import UnavailableError

WITHIN_S = 0.15


async def test_each_command_that_the_log_never_answers_fails_after_its_own_wait(monkeypatch):
    monkeypatch.setattr(decider, "ANSWER_WITHIN_S", WITHIN_S)
    stuck, now_s = (
        decider.Decider(Mock(), Mock(trouble=lambda: None), Mock()),
        asyncio.get_running_loop().time,
    )

    async def waited_s(after_s):
        await asyncio.sleep(after_s)
        sent_s = now_s()
        with pytest.raises(UnavailableError, match="may still be recorded"):
            await stuck.execute(Cancel("mia", "job"))
        return now_s() - sent_s

    abandoned = asyncio.ensure_future(waited_s(0))
    asyncio.get_running_loop().call_later(0.01, abandoned.cancel)
    # The last is sent once all the others have failed.
    waits_s = await asyncio.wait_for(asyncio.gather(*map(waited_s, (0, 0.05, 0.1, 0.4))), 30)
    assert min(waits_s) >= WITHIN_S
