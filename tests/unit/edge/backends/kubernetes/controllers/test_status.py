"""What the edge makes of pods that exist."""

import msgspec
import pytest

from spanloom_edge.backends.kubernetes.client.objects import Pod, PodSpec
from spanloom_edge.backends.kubernetes.controllers import status
from spanloom_edge.backends.kubernetes.controllers.status import PartStatus, WorkerStatus
from spanloom_edge.backends.kubernetes.discovery import Access
from spanloom_edge.backends.kubernetes.pods import usage
from spanloom_edge.backends.kubernetes.pods.devices import Node
from spanloom_edge.runtime.backend import PartResult
from spanloom_schemas.log.observations import Restriction
from spanloom_schemas.spec.edge import Advertise, EdgeConfig
from spanloom_schemas.spec.hardware import Profile, Wiring
from spanloom_schemas.spec.quantity import amounts

CONFIG = EdgeConfig("west", "a", Advertise("edge"), pull_timeout_s=60, ready_timeout_s=10)
FINISHED = WorkerStatus("finished", exit_code=0, may_run=False)


def container(name="main", **state):
    return {"name": name, "state": state}


def read(metadata=None, spec=None, **pod_status):
    pod = {"metadata": metadata or {}, "spec": spec or {}, "status": pod_status}
    return status.worker_status(msgspec.convert(pod, Pod), "main")


def gated_by(*names):
    gated = {"type": "PodScheduled", "status": "False", "reason": "SchedulingGated"}
    return read(spec={"schedulingGates": [{"name": name} for name in names]}, conditions=[gated])


def exited(code, reason=""):
    return [container(terminated={"exitCode": code, "reason": reason, "message": "exec: private"})]


@pytest.mark.parametrize(
    ("reading", "state", "message"),
    [
        (gated_by("spanloom.io/gang"), "pending", ""),
        (gated_by("their/queue"), "starting", "never started: it is behind the scheduling gate their/queue"),
        (gated_by(), "starting", "never started: no scheduler has bound it"),
        (
            read(phase="Running", containerStatuses=[container("side", running={}), *exited(0)]),
            "finished",
            "",
        ),
        (
            read(phase="Failed", containerStatuses=exited(137, "OOMKilled")),
            "failed",
            "exited with code 137 (OOMKilled)",
        ),
        (
            read({"deletionTimestamp": "t"}, containerStatuses=exited(0)),
            "lost",
            "lost its pod, which was deleted",
        ),
        (
            read(phase="Failed", reason="TopologyAffinityError"),
            "lost",
            "was turned away by its node: TopologyAffinityError",
        ),
        (
            read(phase="Failed", reason="DeadlineExceeded", containerStatuses=exited(0)),
            "failed",
            "was stopped by its kubelet: DeadlineExceeded",
        ),
        (
            read(phase="Failed", reason="Evicted", message="Pod was rejected: DiskPressure"),
            "lost",
            "was stopped by its kubelet: Evicted: Pod was rejected: DiskPressure",
        ),
        (
            read(phase="Failed", containerStatuses=exited(128, "StartError")),
            "failed",
            "could not start its command: is it in the image, and executable?",
        ),
        (
            read(phase="Failed", containerStatuses=exited(255, "Unknown")),
            "lost",
            "lost its container, as in a reboot",
        ),
        (
            read(phase="Failed", initContainerStatuses=exited(2)),
            "failed",
            "had an init container exit with code 2",
        ),
        (
            read(containerStatuses=exited(143), conditions=[{"type": "DisruptionTarget", "status": "True"}]),
            "lost",
            "was evicted",
        ),
        (
            read(containerStatuses=[container(waiting={"reason": "InvalidImageName"})]),
            "failed",
            "cannot pull its image: InvalidImageName",
        ),
    ],
)
def test_a_pods_status_says_whose_fault_it_is(reading, state, message):
    assert (reading.state, reading.message) == (state, message)


def test_a_container_that_never_started_has_no_exit_code():
    deleted = read({"deletionTimestamp": "t"}, containerStatuses=exited(137, "ContainerStatusUnknown"))
    assert deleted.exit_code is None


def judged(*turns):
    """Each turn is a time and the workers' readings."""
    judge = PartStatus(CONFIG, range(len(turns[0]) - 1), start_timeout_s=1805)
    for now_s, *statuses in turns:
        judge.update(dict(enumerate(statuses)), now_s)
    return judge


def pulling(reason, message=""):
    return read(containerStatuses=[container(waiting={"reason": reason, "message": message})])


@pytest.mark.parametrize(
    ("error", "timeout_s"),
    [
        ("docker.io/library/x:1: not found", 60),
        ("pull access denied, repository does not exist", 60),
        ("pull QPS exceeded", 1800),
        ("429 Too Many Requests", 1800),
        ("dial tcp: i/o timeout", 1800),
    ],
)
def test_only_a_pull_that_cannot_succeed_fails_before_the_start_timeout(error, timeout_s):
    judge = judged((0, pulling("ErrImagePull", error)), (30, pulling("ImagePullBackOff", "Back-off pulling")))
    assert judge.result(timeout_s - 1) is None
    assert "cannot pull its image" in judge.result(timeout_s).message


def test_a_pulls_clock_starts_again_after_any_progress():
    missing = pulling("ErrImagePull", "not found")
    judge = judged((0, missing), (30, pulling("PodInitializing")), (500, missing))
    assert (judge.result(559), judge.result(560).outcome) == (None, "failed")


def test_a_pod_whose_volume_never_mounts_runs_out_of_time_from_its_release():
    stuck = read(
        spec={"nodeName": "n"}, containerStatuses=[container(waiting={"reason": "ContainerCreating"})]
    )
    judge = judged((0, gated_by("spanloom.io/gang")), (5000, stuck))
    assert judge.result(6799) is None
    assert judge.result(6800).message.startswith("worker 0 never started: a volume")


def test_a_worker_that_was_ready_once_may_stop_being_so():
    assert (
        judged(
            (0, WorkerStatus("unready")), (1, WorkerStatus("ready")), (99, WorkerStatus("unready"))
        ).result(99)
        is None
    )


def test_a_finished_worker_stays_finished_when_its_pod_is_deleted():
    judge = judged((0, FINISHED, WorkerStatus("ready")), (1, status.DELETED, FINISHED))
    assert judge.result(1) == PartResult("finished")


@pytest.mark.parametrize(
    ("last_words", "outcome"),
    [
        ({}, "finished"),
        ({"reason": "Evicted", "message": "The node was low on resource: memory."}, "lost"),
        ({"conditions": [{"type": "DisruptionTarget", "status": "True"}]}, "lost"),  # the node shuts down
    ],
)
def test_an_exit_with_zero_is_believed_only_with_the_pods_last_phase(last_words, outcome):
    judge = judged((0, read(phase="Running", containerStatuses=exited(0))))
    assert (judge.result(0), judge.result_while_saving(was_notified=False)) == (None, None)
    judge.update({0: read(phase="Succeeded", containerStatuses=exited(0), **last_words)}, 1)
    assert judge.result(1).outcome == outcome


def test_a_lost_worker_is_blamed_before_the_peers_that_fail_without_it():
    assert judged((0, WorkerStatus("failed", "exited", 1), status.DELETED)).result(0).outcome == "lost"


def test_the_worker_that_exited_first_is_named_even_if_its_kubelet_is_the_last_to_say():
    def crashed(code, second, **metadata):
        ending = {"exitCode": code, "finishedAt": f"2030-01-01T00:00:{second}Z"}
        return read(metadata, containerStatuses=[container(terminated=ending)])

    first = PartResult("failed", "worker 1 exited with code 7", 1)
    assert judged((0, crashed(1, 12), crashed(7, 10))).result(0) == first
    judge = judged((0, crashed(1, 12), WorkerStatus("ready")))
    hasty = judge.result(0)
    judge.update({1: crashed(7, 10, deletionTimestamp="2030-01-01T00:00:13Z")}, 1)
    assert (hasty.worker, judge.naming_first(hasty)) == (0, first)


def test_while_saving_no_exit_cuts_the_others_short():
    crashed = WorkerStatus("failed", "exited", 1, may_run=False)
    assert judged((0, crashed, WorkerStatus("ready"))).result_while_saving(was_notified=True) is None
    assert judged((0, FINISHED)).result_while_saving(was_notified=True) == PartResult("stopped")
    assert judged((0, FINISHED)).result_while_saving(was_notified=False) == PartResult("finished")


def test_a_pods_requests_are_counted_as_the_scheduler_counts_them():
    def asking(cpu, **fields):
        return {"resources": {"requests": {"cpu": cpu}}} | fields

    def cpus(init):
        spec = {
            "initContainers": [asking("1", restartPolicy="Always"), asking(init)],
            "containers": [asking("500m"), asking("2")],
            "overhead": {"cpu": "100m"},
        }
        return usage.requested(msgspec.convert(spec, PodSpec))["cpu"]

    assert (cpus("1"), cpus("8")) == (3600, 9100)


def test_gpus_that_a_plugin_gave_to_others_are_counted_among_those_that_are_not_ours():
    node = Node("n", Profile(Wiring(4)), Access("nvidia.com/gpu"), {}, {})
    foreign = amounts({"nvidia.com/gpu": "2", "cpu": "250m", "memory": "1536Mi"})
    assert usage.restriction(node, None, foreign, (), {3}) == Restriction("n", None, (1, 2), 0.25, 1.5)


def test_gpus_that_a_plugin_gave_to_others_are_a_slices_only_if_no_others_are_free():
    node, foreign = (
        Node("n", Profile(Wiring(4)), Access("nvidia.com/gpu"), {}, {}),
        amounts({"nvidia.com/gpu": 2}),
    )
    assert usage.restriction(node, None, foreign, (), {3}, {1, 2}).foreign_gpus == (0, 2)
