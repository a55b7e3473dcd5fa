"""Programs that tests need, fetched from conda-forge into the user's cache on first use."""

import asyncio
import fcntl
from concurrent.futures import ThreadPoolExecutor

import platformdirs
import rattler


def installed(name, *packages):
    """Installs the packages once, and returns their programs' folder. Each set needs its own `name`."""
    prefix = platformdirs.user_cache_path("spanloom", ensure_exists=True) / name
    with prefix.with_name(f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "complete").exists():
            with ThreadPoolExecutor() as pool:  # the caller may be inside an event loop
                pool.submit(asyncio.run, _fetch(prefix, packages)).result()
            (prefix / "complete").touch()
    return prefix / "bin"


async def _fetch(prefix, packages):
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)
