"""The tests' training job. Its workers step together over TCP, and each writes down every step that it does.

It runs until its folder on the shared volume has a file called `finish`.
"""

import itertools
import os
import socket
import time
from pathlib import Path

from spanloom_job import Checkpoints

RANK, WORKERS = int(os.environ["NODE_RANK"]), int(os.environ["PET_NNODES"])
MASTER = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
FOLDER, ATTEMPT = Path("/shared", os.environ["NAME"]), os.environ["SPANLOOM_ATTEMPT"]


def meet():
    if RANK == 0:
        server = socket.create_server(MASTER)
        return [server.accept()[0] for _ in range(WORKERS - 1)]
    while True:
        try:
            return [socket.create_connection(MASTER)]
        except ConnectionRefusedError:
            time.sleep(0.2)


def agree(flag):
    if RANK:
        peers[0].sendall(bytes([flag]))
        return bool(peers[0].recv(1)[0])
    flag = max([flag, *(peer.recv(1)[0] for peer in peers)])
    for peer in peers:
        peer.sendall(bytes([flag]))
    return bool(flag)


def save(step):
    path = FOLDER / f"checkpoint-{ATTEMPT}-{step}"
    if RANK == 0:
        path.write_text(str(step))
    agree(True)
    return str(path)


print(f"worker {RANK} has {os.environ['NVIDIA_VISIBLE_DEVICES']}")
peers = meet()
with Checkpoints(agree=agree) as checkpoints, (FOLDER / f"steps-{ATTEMPT}-{RANK}").open("w", 1) as steps:
    for step in itertools.count(
        int(Path(checkpoints.resume_from).read_text()) if checkpoints.resume_from else 0
    ):
        if checkpoints.requested():
            checkpoints.acknowledge(save(step), step)
            break
        if agree((FOLDER / "finish").exists()):
            break
        if step % 25 == 10:
            checkpoints.report(save(step), step)
        print(step, file=steps)
        time.sleep(0.2)
