"""A real `mpirun` runs from its manifest, in a network namespace with nothing but loopback."""

import os
import subprocess
import sys

import pytest

from tests.support.conda import installed
from tests.support.up import TWO_HALLS, User

_PROGRAM = """
import ctypes, os, sys
mpi = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
handles = (ctypes.c_int.in_dll(mpi, f"ompi_mpi_{name}") for name in ("comm_world", "int", "op_sum"))
world, kind, add = map(ctypes.byref, handles)
rank, total = int(os.environ["OMPI_COMM_WORLD_RANK"]), ctypes.c_int()
mpi.MPI_Init(None, None)
mpi.MPI_Allreduce(ctypes.byref(ctypes.c_int(rank + 1)), ctypes.byref(total), 1, kind, add, world)
os.write(1, f"rank {rank} has {total.value}\\n".encode())
mpi.MPI_Finalize()
"""


@pytest.fixture
def user(tmp_path):
    script = "ip link set lo up && echo ready && exec cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "--map-root-user", "--net", "sh", "-c", script], **pipes) as holder:
        assert holder.stdout.readline() == b"ready\n"
        enter = ("nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials")
        user = User(tmp_path, (*enter, sys.executable, "-m", "spanloom"))
        yield user
        user.close()


def pod(**container):
    return {"spec": {"containers": [{"name": "main", "image": "example.org/mpi:1"} | container]}}


def test_an_mpi_launcher_with_no_gpus_runs_a_rank_for_each_slot_and_ends_the_job(user):
    programs = installed("openmpi", "openmpi 4.*")
    user.env["PATH"] = f"{programs}{os.pathsep}{user.env['PATH']}"
    user.up(user.write("region.json", TWO_HALLS))
    ranks = [sys.executable, "-c", _PROGRAM, str(programs.parent / "lib/libmpi.so")]
    launcher = pod(command=["mpirun", "--allow-run-as-root", "--bind-to", "none", *ranks])
    worker = pod(resources={"limits": {"nvidia.com/gpu": 8}})
    replicas = {"Launcher": {"template": launcher}, "Worker": {"replicas": 2, "template": worker}}
    manifest = {
        "apiVersion": "kubeflow.org/v2beta1",
        "kind": "MPIJob",
        "metadata": {"name": "sum"},
        "spec": {"slotsPerWorker": 2, "runPolicy": {"backoffLimit": 0}, "mpiReplicaSpecs": replicas},
    }
    said = user.run("submit", user.write("mpijob.json", manifest), "--follow").stdout
    assert sorted(line for line in said.splitlines() if line.startswith("rank")) == [
        f"rank {rank} has 10" for rank in range(4)
    ]
    (run,) = user.wait_for("sum", "succeeded")["runs"]
    assert [len(worker["gpus"]) for worker in run["workers"]] == [0, 8, 8]
