"""Choosing victims, and one completion among many tenants: `python -m tests.benchmarks.sharing`.

The region has 10,240 GPUs in four halls, and is full. Times are the process's CPU time, in milliseconds.
"""

import argparse
import gc
import random
import time
from itertools import count
from statistics import median

from spanloom_gateway.core.commands import Cancel, Schedule, Submit
from spanloom_gateway.core.decide.dispatch import decide
from spanloom_gateway.core.decide.round import next_deadline_s
from spanloom_schemas.log.decisions import GangPlaced, GangStopped
from spanloom_schemas.log.observations import PartEnded
from spanloom_schemas.spec.region import Tenant
from spanloom_sim.world import World
from tests.support.regions import ACTOR, entry, job, rack, region

_GPUS = 10_240
_MIXES = {
    "64-GPU jobs": [64],
    "mixed jobs of 1 to 256 GPUs": [1, 1, 1, 2, 4, 8, 8, 8, 16, 32, 64, 256],
    "8-GPU jobs": [8],
    "1-GPU jobs": [1],
}
_numbers = count()


def _world(tenants):
    racks = [rack(16, block=f"b{at // 10}") for at in range(20)]
    return World(region(**dict.fromkeys("abcd", racks), tenants=tenants))


def _submit(world, gpus, **keys):
    name = f"j{next(_numbers)}"
    arrival = entry(name, gpus, **keys)
    world.workload.add(name, arrival)
    world.command(Submit(ACTOR, name, arrival.job))


def _fill(world, sizes, tenants):
    rng = random.Random(1)
    for hall in "abcd":
        left = _GPUS // 4
        while left:
            gpus = rng.choice([size for size in sizes if size <= left])
            _submit(world, gpus, tenant=rng.choice(tenants), clusters=[hall])
            left -= gpus
    world.run_until(0)


def _cpu_ms(action):
    began_s = time.process_time()
    result = action()
    return (time.process_time() - began_s) * 1000, result


def _round_ms(world, repeats, **keys):
    """The median time of the whole round that follows a submission, and the gangs that it stops."""
    times_ms = []
    for _ in range(repeats):
        name = f"j{next(_numbers)}"
        world.command(Submit(ACTOR, name, job(name, 1024, tenant="owner", **keys)))
        took_ms, events = _cpu_ms(lambda: decide(world.state, Schedule(), 0, world.memory))
        times_ms.append(took_ms)
        world.command(Cancel(ACTOR, name))
    return median(times_ms), sum(isinstance(event, GangStopped) for event in events)


def victims(mix, repeats):
    """In the second region no hall has enough victims, and the protected jobs have nowhere to move."""
    borrowers = [f"b{at}" for at in range(20)]
    world = _world((Tenant("owner", floor={"gpus": 1024}), *map(Tenant, borrowers)))
    _fill(world, _MIXES[mix], borrowers)
    gc.freeze()
    found_ms, stopped = _round_ms(world, repeats)
    world = _world(
        (Tenant("owner", floor={"gpus": 1024}), Tenant("kept", floor={"gpus": 9216}), Tenant("lent"))
    )
    _fill(world, _MIXES[mix], ["kept"] * 7 + ["lent"])
    gc.freeze()
    none_ms, none_stopped = _round_ms(world, repeats)
    if not stopped or none_stopped:
        raise SystemExit(f"{mix}: the first case must find victims, and the second none")
    print(f"  {mix:<28} {stopped:>5} victims in {found_ms:6.1f} ms   none would do in {none_ms:6.1f} ms")


def _tree(fan_out, depth):
    below = _tree(fan_out, depth - 1) if depth > 1 else ()
    return tuple(Tenant(f"t{at}", weight=1 + at % 3, children=below) for at in range(fan_out))


def completions(fan_out, depth, waiting, repeats):
    """From the edge's report until the rounds have nothing more to do, with the edges' own work left out."""
    rng, world = random.Random(1), _world(_tree(fan_out, depth))
    state = world.state
    for at in range(waiting + _GPUS // 4):
        leaf = state.tenancy.leaves[at % len(state.tenancy.leaves)]
        _submit(world, rng.choice([1, 2, 4, 8, 8, 16]), tenant=leaf.path)
    world.run_until(0)
    gc.freeze()

    def rounds():
        events = []
        while decided := decide(state, Schedule(), 0, world.memory):
            events += decided
            for event in decided:
                world.record(event)
        next_deadline_s(state, world.memory, 0)
        return events

    def complete(gang):
        world.record(PartEnded(gang.clusters[0], gang.id, "finished"))
        return rounds()

    times_ms, placed = [], 0
    for _ in range(repeats):
        gang = rng.choice([each for each in state.attempts.values() if each.run and each.is_active])
        took_ms, events = _cpu_ms(lambda gang=gang: complete(gang))
        times_ms.append(took_ms)
        placed += sum(isinstance(event, GangPlaced) for event in events)
        world.run_until(0)
    times_ms.sort()
    print(
        f"  {len(state.tenancy.leaves):,} tenants, {depth} deep, {len(state.queue.bucket_of):,} waiting: "
        f"p50 {median(times_ms):.1f} ms, p95 {times_ms[repeats * 95 // 100]:.1f} ms; "
        f"{repeats} completions placed {placed} jobs"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", choices=["victims", "completions"])
    only = parser.parse_args().only
    if only != "completions":
        print("A 1,024-GPU job claims its floor in a region full of:")
        for mix in _MIXES:
            victims(mix, repeats=9)
    if only != "victims":
        print("One completion:")
        completions(1000, 1, 100_000, repeats=40)
        completions(10, 3, 100_000, repeats=40)


if __name__ == "__main__":
    main()
