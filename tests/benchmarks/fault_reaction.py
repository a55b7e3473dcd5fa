"""From a fatal reading to the new placement: `python -m tests.benchmarks.fault_reaction [--faults N]`.

Under `spanloom up`, a job holds 512 of 10,240 GPUs. The clock starts as the exporter first serves a
double-bit error, and stops when a client sees the next placement in the log. The job has no processes to
end, and the wait for the scrape is left out. Exits with 1 if any reaction takes a second.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from spanloom.client import CommandClient
from tests.support.health import DBE, Exporter, answer, dcgm
from tests.support.nats import free_port
from tests.support.up import TWO_HALLS, User


def _region(exporter):
    racks = [{"names": f"r{at}n[0-15]", "profile": "node", "at": {"rack": f"r{at}"}} for at in range(80)]
    telemetry = {"sources": [{"url": exporter.url}], "every_s": 0.2}
    hall = {"name": "a", "levels": ["rack"], "nodes": racks, "telemetry": telemetry}
    return TWO_HALLS | {"clusters": [hall], "spine": []}


def _reaction_s(user, client, exporter, job):
    node = user.wait_for(job, "running")["runs"][-1]["workers"][0]["node"]
    after = client.get("/v1/audit/head", dict)["sequence"]
    served_s = []

    def serve_fault(handler):
        served_s.append(time.monotonic())
        answer(handler, dcgm(node, {0: {DBE: 1}}, gpus=8).encode())

    stream, seen = client.stream("/v1/events", since=after), b""
    next(stream)
    exporter.misbehave = serve_fault
    while b"gang.placed.v1" not in seen:
        seen += next(stream)
    reaction_s = time.monotonic() - served_s[0]
    stream.close()
    assert seen.index(b"health.changed.v1") < seen.index(b"gang.placed.v1")
    return reaction_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=20)
    faults = parser.parse_args().faults
    with tempfile.TemporaryDirectory() as folder, Exporter(dcgm("r0n0", gpus=8)) as exporter:
        user, port, data = User(Path(folder)), free_port(), Path(folder, "data")
        try:
            user.up(user.write("region.json", _region(exporter)), "--data", data, port=port)
            client = CommandClient(f"http://127.0.0.1:{port}", (data / "admin.token").read_text().strip())
            job = user.submit(name="train", gpus=512)["id"]
            times_s = [_reaction_s(user, client, exporter, job) for _ in range(faults)]
        finally:
            user.close()
    median_ms, max_ms = 1000 * statistics.median(times_s), 1000 * max(times_s)
    print(f"{faults} faults: median {median_ms:.0f} ms, slowest {max_ms:.0f} ms")
    raise SystemExit(max(times_s) >= 1)


if __name__ == "__main__":
    main()
