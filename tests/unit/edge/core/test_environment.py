import pytest

from spanloom_edge.core.environment import inheritable, worker_variables
from spanloom_schemas.log.gang import Devices, Rendezvous
from spanloom_schemas.wire.assignments import Program, Step
from tests.support.edge_parts import gang, part


def test_a_worker_learns_its_place_in_the_whole_gang():
    wanted = gang(
        ["n0", "n1"],
        first_worker=2,
        workers=6,
        sizes={"tensor": 2, "pipeline": 1, "data": 6},
        devices=[Devices((4, 5), ("mlx5_1", "mlx5_2"), (1,), "56-111")],
        resume_from="/ckpt/7",
    )
    running = part("j", Step.RUN, wanted, number=4, rendezvous=Rendezvous("10.0.0.1", 29500))
    assert worker_variables(running, 1, "nvidia", "URL") == {
        "MASTER_ADDR": "10.0.0.1",
        "MASTER_PORT": "29500",
        "NODE_RANK": "3",
        "WORLD_SIZE": "12",
        "PET_MASTER_ADDR": "10.0.0.1",
        "PET_MASTER_PORT": "29500",
        "PET_NODE_RANK": "3",
        "PET_NNODES": "6",
        "PET_NPROC_PER_NODE": "2",
        "PET_SHUTDOWN_TIMEOUT": "0",
        "SPANLOOM_JOB_ID": "j",
        "SPANLOOM_ATTEMPT": "4",
        "SPANLOOM_TENSOR": "2",
        "SPANLOOM_PIPELINE": "1",
        "SPANLOOM_DATA": "6",
        "SPANLOOM_CPUS": "56-111",
        "SPANLOOM_CHECKPOINT_URL": "URL",
        "SPANLOOM_RESUME_FROM": "/ckpt/7",
        "CUDA_VISIBLE_DEVICES": "4,5",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "NCCL_IB_HCA": "=mlx5_1,mlx5_2",
    }


@pytest.mark.parametrize(
    ("vendor", "gpus", "visible", "ranks"),
    [
        ("amd", [2, 3], {"ROCR_VISIBLE_DEVICES": "2,3"}, "4"),
        ("nvidia", [], {"CUDA_VISIBLE_DEVICES": ""}, "2"),
        (None, [], {"CUDA_VISIBLE_DEVICES": "", "ROCR_VISIBLE_DEVICES": ""}, "2"),
    ],
)
def test_a_worker_sees_only_its_own_gpus(vendor, gpus, visible, ranks):
    variables = worker_variables(part("j", Step.RUN, gang(["n0", "n1"], gpus)), 0, vendor, "URL")
    assert {name: value for name, value in variables.items() if "VISIBLE" in name} == visible
    assert variables["WORLD_SIZE"] == ranks
    assert not {"NCCL_IB_HCA", "SPANLOOM_RESUME_FROM"} & set(variables)


def test_nics_that_a_dump_only_numbered_are_left_for_nccl_to_choose():
    wanted = gang(["n0"], devices=[Devices((0, 1), ("NIC0", "NIC1"), (0,), "0-55")])
    variables = worker_variables(part("j", Step.RUN, wanted), 0, "nvidia", "URL")
    assert variables["CUDA_VISIBLE_DEVICES"] == "0,1"
    assert "NCCL_IB_HCA" not in variables


def test_a_jobs_own_choice_of_nics_is_not_overridden():
    wanted = gang(devices=[Devices((0,), ("mlx5_0",))], program=Program(env={"NCCL_IB_HCA": "^mlx5_0"}))
    assert "NCCL_IB_HCA" not in worker_variables(part("j", Step.RUN, wanted), 0, "nvidia", "URL")


def test_the_edges_token_and_pins_are_not_inherited():
    own = {"PATH": "/bin", "SPANLOOM_TOKEN": "t", "SPANLOOM_RESUME_FROM": "/c", "HIP_VISIBLE_DEVICES": "0"}
    assert inheritable(own) == {"PATH": "/bin"}
