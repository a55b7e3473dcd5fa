"""Events from an hour of noisy readings: `python -m tests.benchmarks.health_noise [--nodes N] [--seed N]`.

Every GPU and NIC is healthy, and is judged by the default rules. Exits with 1 at 100 events or more.
"""

import argparse
import random
import time

from spanloom_edge.core.health.cluster import ClusterHealth
from spanloom_edge.core.health.readings import Reading, Signal
from spanloom_edge.probes.health import exporters
from spanloom_schemas.spec.telemetry import Telemetry
from tests.support.health import NICS, dcgm, inventory

_GPUS = 8
_LOST_SCRAPES, _BLANK_VALUES, _PORT_BLIPS = 0.02, 0.01, 0.001
# A slowdown comes in bursts, which is harder on the rules than noise that forgets its last value.
_BURST_BEGINS, _BURST_GOES_ON = 0.002, 0.2


class NoisyGpu:
    def __init__(self, rng):
        self._rng = rng
        self._usual_c = rng.uniform(60, 78)
        self._corrected, self._replays = rng.randrange(10**6), rng.randrange(10**4)
        self._xid, self._slowed = 0, False

    def reading(self, node, index):
        rng = self._rng
        self._slowed = rng.random() < (_BURST_GOES_ON if self._slowed else _BURST_BEGINS)
        self._corrected += rng.randrange(50) if rng.random() < 0.01 else 0
        self._replays += rng.random() < 0.1
        if rng.random() < 0.001:
            self._xid = rng.choice((13, 31, 43, 45, 68, 109))
        values = {
            Signal.UNCORRECTED_ERRORS: 0,
            Signal.REMAP_FAILED: 0,
            Signal.SLOWDOWN: rng.choice((0, 0x1, 0x4)) | 0x20 * self._slowed,
            Signal.TEMPERATURE: rng.gauss(self._usual_c, 5),
            Signal.MEMORY_TEMPERATURE: rng.gauss(self._usual_c + 5, 5),
            Signal.CORRECTED_ERRORS: self._corrected,
            Signal.PCIE_REPLAYS: self._replays,
        }
        kept = {signal: value for signal, value in values.items() if rng.random() > _BLANK_VALUES}
        return Reading(node, index, kept, (self._xid,))


def noisy_hour(nodes, seed):
    """The events, and the CPU seconds that judging one round takes."""
    rng, telemetry = random.Random(seed), Telemetry()
    judge = ClusterHealth("a", telemetry)
    judge.set_inventory(inventory(nodes, _GPUS), 0)
    fleet = {node: [NoisyGpu(rng) for _ in range(_GPUS)] for node in judge.nodes}
    events, judging_s, rounds = [], 0, int(3600 / telemetry.every_s)
    for turn in range(rounds):
        readings = []
        for node, gpus in fleet.items():
            if rng.random() > _LOST_SCRAPES:
                readings += (gpu.reading(node, index) for index, gpu in enumerate(gpus))
                readings += (
                    Reading(node, nic.name, {Signal.PORT_ACTIVE: rng.random() > _PORT_BLIPS}) for nic in NICS
                )
        began_s = time.process_time()
        events += judge.observe("noise", readings, turn * telemetry.every_s)
        judging_s += time.process_time() - began_s
    return events, judging_s / rounds


def parsing_s(nodes):
    """CPU seconds for a round of direct scrapes, once their labels have been seen."""
    scrapes = [dcgm(f"n{at}", gpus=_GPUS) for at in range(nodes)]
    for _ in range(2):
        began_s = time.process_time()
        for scrape in scrapes:
            exporters.parse_scrape(scrape, lambda labels: labels["Hostname"])
    return time.process_time() - began_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1280)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    events, judging_s = noisy_hour(options.nodes, options.seed)
    print(f"{options.nodes * _GPUS:,} GPUs for an hour: {len(events)} events")
    print(f"CPU for a round: {judging_s:.2f} s to judge, {parsing_s(options.nodes):.2f} s to parse 4 fields")
    raise SystemExit(len(events) >= 100)


if __name__ == "__main__":
    main()
