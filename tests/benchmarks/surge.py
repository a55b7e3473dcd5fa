"""Times a surge on a live region: from the last victim's acknowledgement until every new replica runs.

    python -m tests.benchmarks.surge [REPLICAS] [ROUNDS]

The region is the example, of over 10,000 GPUs, and it is full. Each replica takes a node from a job of its
own. Victims and replicas are real processes, and every write to the log is synced.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import yaml

from spanloom.client import CommandClient
from spanloom.files.region import EXAMPLE_REGION
from tests.support.up import User, eventually

# It notes the time just before it acknowledges, so the acknowledgement's own journey is counted.
VICTIM = """
call() { curl --silent --noproxy '*' "$@"; }
call --output /dev/null "$SPANLOOM_CHECKPOINT_URL"
: >"$SPANLOOM_JOB_ID.listening"
until call "$SPANLOOM_CHECKPOINT_URL?wait_s=60" | grep -q '"requested": *true'; do :; done
sleep 3
: >"$SPANLOOM_JOB_ID.saved"
call --data '{"path": "saved", "final": true}' "$SPANLOOM_CHECKPOINT_URL"
exec sleep 600
"""
REPLICA = ': >"$SPANLOOM_JOB_ID.started"; exec sleep 600'
ALL_GPUS = {"H100": 8192, "MI300X": 2048, "L40S": 256, "B200": 32}
NODE = {"gpus": 8, "accelerator": {"models": ["H100"]}}


def last_of(home, suffix, count):
    """When the last of that many workers left its file."""
    files = eventually(lambda: len(found := list(home.glob(f"*.{suffix}"))) == count and found)
    last_s = max(file.stat().st_mtime for file in files)
    for file in files:
        file.unlink()
    return last_s


def fill(client, victims):
    """Idle holders inside a floor have all the other GPUs."""
    client.submit(
        {"name": "victim", "tenant": "train", "array": victims, "command": ["sh", "-c", VICTIM]} | NODE
    )
    for model, gpus in ALL_GPUS.items():
        holders = (gpus - victims * 8 * (model == "H100")) // 8
        client.submit(
            {
                "name": "held",
                "tenant": "held",
                "array": holders,
                "gpus": 8,
                "accelerator": {"models": [model]},
            }
        )
    eventually(lambda: not any(pool.free_gpus for each in client.region().clusters for pool in each.pools))


def surge(client, home, service, replicas):
    last_of(home, "listening", replicas)
    sequence, asked_s = client.sequence(), time.time()
    client.change(service, replicas=replicas)
    started_s = last_of(home, "started", replicas)
    saved_s = last_of(home, "saved", replicas)
    bodies = [
        json.loads(line).get("body", {})
        for line in client.get("/v1/audit/export", bytes, since=sequence).splitlines()
    ]
    records = sum(any("preempted_by" in event for event in body.get("events", ())) for body in bodies)
    print(
        f"all {replicas} replicas ran {started_s - saved_s:.2f} s after the last acknowledgement, and "
        f"{started_s - asked_s:.2f} s after the request, with 3 s saves; records that evicted: {records}"
    )
    client.change(service, replicas=0)


def main(replicas=100, rounds=3):
    tenants = [
        {"name": "held", "floor": {"gpus": sum(ALL_GPUS.values()) - replicas * 8}},
        {"name": "train"},
        {"name": "serve", "classes": ["inference"]},
    ]
    region = yaml.safe_load(EXAMPLE_REGION.read_text()) | {"tenants": tenants}
    chat = {"name": "chat", "kind": "service", "tenant": "serve", "class": "inference", "replicas": 0}
    with tempfile.TemporaryDirectory() as folder:
        user = User(Path(folder))
        try:
            welcome = json.loads(user.up(user.write("region.json", region), "--json").welcome)
            client = CommandClient(welcome["url"], Path(welcome["token_file"]).read_text().strip())
            fill(client, replicas)
            service = client.submit(chat | NODE | {"command": ["sh", "-c", REPLICA], "checkpoint_grace_s": 0})
            for _ in range(rounds):
                surge(client, user.home, service, replicas)
        finally:
            user.close()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
