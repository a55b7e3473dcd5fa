"""What job an sbatch script becomes, and what its tasks see when it runs."""

import os
import signal
import subprocess

import pytest

from spanloom.manifests import read_jobs
from spanloom_gateway.core.decide.validation import check_job
from spanloom_schemas.errors import InputError


def read(options, body="srun train"):
    return read_jobs(f"#!/bin/bash\n#SBATCH {options}\n{body}\n", "run.sbatch")


def spec_of(options, body="srun train"):
    (entry,) = read(options, body).entries
    check_job(entry.spec)
    return entry.spec


def start(spec, node, **variables):
    env = {"PATH": os.environ["PATH"], "MASTER_ADDR": "192.0.2.1", "NODE_RANK": str(node), "WORLD_SIZE": "9"}
    env |= {"SPANLOOM_JOB_ID": "j", "SPANLOOM_ATTEMPT": "1"} | spec.env | variables
    return subprocess.Popen(spec.command, env=env, stdout=subprocess.PIPE, text=True)


def output(spec, node, **variables):
    with start(spec, node, **variables) as process:
        return sorted(process.communicate(timeout=60)[0].splitlines())


@pytest.mark.parametrize(
    ("options", "nodes", "gpus", "tasks"),
    [
        ("-N 3 --gres=gpu:4 --ntasks-per-node 4  # each", 3, 12, 12),
        ("-N2 --gres gpu:a100:2,tmp:9", 2, 4, 2),
        ("--gres=gpu", 1, 1, 1),
        ("--gres=gpu:v100", 1, 1, 1),
        ("--nodes=2 --gpus=h100:8", 2, 8, 2),
        ("-G 16 --gpus-per-node=4", 4, 16, 4),
        ("-n 8 --ntasks-per-node=4 --gpus-per-task=1", 2, 8, 8),
        ("-N 2 --tasks-per-node=2 --gpus-per-task=2", 2, 8, 4),
        ("-N 2 --gpus-per-node=4 --gpus-per-task=1", 2, 8, 8),
        ("-N 2 -G 4 --ntasks-per-gpu=2", 2, 4, 8),
        ("--nodes=1 --nodes=2-4 --gpus-per-n=8", 2, 16, 2),
        ("-N 2 --exclusive --gpus-per-node=0", 2, 0, 2),
    ],
)
def test_the_size_is_what_slurm_would_allocate(options, nodes, gpus, tasks):
    spec = spec_of(options)
    assert (spec.workers, spec.gpus, spec.env["SLURM_NTASKS"]) == (nodes, gpus, str(tasks))


@pytest.mark.parametrize(
    ("written", "seconds"),
    [
        ("90", 5400),
        ("1:30", 90),
        ("2:30:00", 9000),
        ("1-2", 93600),
        ("1-0:1", 86460),
        ("2-", 172800),
        ("0", None),
    ],
)
def test_a_time_limit_has_slurms_forms(written, seconds):
    assert spec_of(f"-t {written}").time_limit_s == seconds


def test_the_other_options_carry_over_or_are_named():
    options = "-J 'a b' -A lab -c 4 --ntasks-per-node=2 --mem-per-cpu=512 --gres=gpu:a100:1 -p big --requeue"
    found = read(f"{options} --container-image='example.org#lab/train:1'", "true\n#SBATCH -N 9")
    (entry,) = found.entries
    spec = entry.spec
    assert (spec.name, entry.queue, spec.workers, spec.image) == ("a b", "lab", 1, "example.org/lab/train:1")
    assert (spec.per_worker.cpus, spec.per_worker.memory_gib, spec.accelerator.models) == (8, 4, ("A100",))
    assert [note.split(": ")[1] for note in found.notes] == ["line 4", "line 2, --partition"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--nodes=$N", r"line 2, --nodes: \$N is a placeholder"),
        ("-N 2 --gpus=3", "3 GPUs cannot make 2 equal nodes"),
        ("-N 2 --exclusive", "however many GPUs a node has"),
        ("--gpus-per-socket=2", "depend on the nodes' sockets"),
        ("--gpus-per-nodes=2", "the nearest is 'gpus-per-node'"),
        ("--gres=gpu:1g.5gb:1", "only whole GPUs"),
        ("--gres=gpu:a100:1,gpu:v100:1", "of one model"),
        ("--array=0-999999999", "at most 1,024"),
        ("hetjob", "heterogeneous"),
        ("--dependency=afterany:1", "only afterok:JOB is read"),
        ("-d afterok:1?afterok:2", "only afterok:JOB is read"),
        ("-d afterok:$FIRST", "is a placeholder"),
        ("", "a script with no #SBATCH options"),
    ],
)
def test_what_could_mean_two_things_is_refused(options, said):
    with pytest.raises(InputError, match=f"^run.sbatch: .*{said}"):
        read(options, "srun torchrun")


@pytest.mark.parametrize(
    "body",
    [
        "GPUS_PER_NODE=4 # or 8\nsrun torchrun --nproc_per_node=$GPUS_PER_NODE t.py",
        'export GPUS_PER_NODE="${GPUS_PER_NODE:-4}"\nsrun train',
        "# --nproc-per-node 8\nsrun torchrun --nproc-per-node 4 t.py",
    ],
)
def test_whole_nodes_have_the_gpus_that_the_commands_use(body):
    found = read("-N 3 --exclusive", body)
    assert found.entries[0].gpus == 12
    assert "--gpus-per-node=4, as its commands suggest" in found.notes[0]


@pytest.mark.parametrize(
    ("options", "body"),
    [
        ("", "if big; then GPUS_PER_NODE=8; else GPUS_PER_NODE=4; fi"),
        ("", "GPUS_PER_NODE=4\ntorchrun --nproc_per_node=$N"),
        ("", "torchrun --nproc_per_node=32"),
        ("--ntasks-per-node=2", "srun torchrun --nproc_per_node=4"),
    ],
)
def test_whole_nodes_are_refused_if_the_commands_leave_doubt(options, body):
    with pytest.raises(InputError, match="however many GPUs a node has"):
        read(f"-N 2 --exclusive {options}", body)


def test_a_script_that_uses_gpus_and_asks_for_none_is_warned():
    assert "no option asks for GPUs" in read("-p gpu", "nvidia-smi").notes[0]


def test_srun_starts_each_nodes_tasks_with_their_ranks_and_gpus():
    say = "$SLURM_PROCID/$SLURM_NTASKS $SLURM_LOCALID $SLURM_NODEID $CUDA_VISIBLE_DEVICES$WORLD_SIZE"
    spec = spec_of("-N 2 --ntasks-per-node=2 --gpus-per-task=2", f"srun -l --mpi pmix sh -c 'echo {say}'")
    assert output(spec, 1, CUDA_VISIBLE_DEVICES="4,5,6,7") == ["2/4 0 1 4,5", "3/4 1 1 6,7"]


def test_every_node_finds_the_first_in_the_usual_way():
    body = """head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
    srun --nodes=1 --ntasks=1 -w "$head" hostname --ip-address
    srun -N1 -n1 echo once"""
    assert [output(spec_of("-N 2", body), node) for node in (0, 1)] == [["192.0.2.1", "once"], ["192.0.2.1"]]


def test_a_script_with_no_srun_runs_once_and_an_array_keeps_its_indices():
    spec = spec_of("-N 2 --array=10-20:5", "echo $SLURM_ARRAY_TASK_ID")
    assert (spec.array, [output(spec, node, SPANLOOM_ARRAY_INDEX="1") for node in (0, 1)]) == (
        3,
        [["15"], []],
    )


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_other_line_ends_make_the_same_job(end):
    assert read_jobs(end.join(["#!/bin/bash", "#SBATCH -N 2", "srun train", ""]), "run.sbatch") == read(
        "-N 2"
    )


def test_a_failed_task_fails_the_script():
    with start(spec_of("-N 1 -n 2", "srun sh -c 'exit $((SLURM_PROCID * 7))'"), 0) as process:
        assert process.wait(timeout=60) == 7


def test_a_task_has_time_to_save_after_sigterm(tmp_path):
    task = f'trap "sleep 0.3; touch {tmp_path}/saved; exit" TERM; echo up; while :; do sleep 0.1; done'
    with start(spec_of("-N 1", f"srun sh -c '{task}'"), 0) as process:
        assert process.stdout.readline() == "up\n"
        process.send_signal(signal.SIGTERM)
        process.wait(timeout=60)
    assert (tmp_path / "saved").exists()


def test_afterok_becomes_after():
    assert spec_of("--dependency=afterok:prepare:4f2a,afterok:sweep-3").after == (
        "prepare",
        "4f2a",
        "sweep-3",
    )
