"""The `spanloom` command, but a gateway notes on standard error each time that its event loop is late."""

import asyncio
import sys
import time

from spanloom.cli import main
from spanloom_gateway.api import server
from spanloom_gateway.runtime.process.tasks import run_until_first_done

MARK = "stall"
_TICK_S = 0.002
_WORTH_NOTING_S = 0.003


async def _watch():
    while True:
        began_s, began_cpu_s = time.monotonic(), time.thread_time()
        await asyncio.sleep(_TICK_S)
        if (late_s := time.monotonic() - began_s - _TICK_S) > _WORTH_NOTING_S:
            sys.stderr.write(f"{MARK} {time.monotonic()} {late_s} {time.thread_time() - began_cpu_s}\n")


if __name__ == "__main__":
    run_gateway = server.run_gateway
    server.run_gateway = lambda settings: run_until_first_done(run_gateway(settings), _watch())
    main()
