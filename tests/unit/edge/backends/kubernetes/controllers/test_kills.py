"""Which events show that a clean exit was the kubelet's doing."""

import json

import msgspec
import pytest

from spanloom_edge.backends.kubernetes.cache import WorkerPod
from spanloom_edge.backends.kubernetes.client.objects import Pod
from spanloom_edge.backends.kubernetes.controllers.kills import find_kills
from spanloom_edge.backends.kubernetes.pods.identity import Identity

PROBED = {"containers": [{"name": "main", "livenessProbe": {"exec": {}}}]}
LIMITED = {"containers": [{"name": "main", "resources": {"limits": {"ephemeral-storage": "1Gi"}}}]}


class OneEvent:
    def __init__(self, uid, reason, message):
        self._event = {"involvedObject": {"uid": uid}, "reason": reason, "message": message}

    async def get(self, path, **query):
        is_asked = query["fieldSelector"] == f"reason={self._event['reason']}"
        return json.dumps({"metadata": {}, "items": [self._event] * is_asked}).encode()


@pytest.mark.parametrize(
    ("spec", "event", "is_kill"),
    [
        (LIMITED, ("ours", "Evicted", "exceeded its local ephemeral storage limit"), True),
        (LIMITED, ("another", "Evicted", "exceeded its local ephemeral storage limit"), False),
        ({"activeDeadlineSeconds": 5}, ("ours", "DeadlineExceeded", "Pod was active too long"), True),
        (PROBED, ("ours", "Killing", "Container main failed liveness probe"), True),
        (PROBED, ("ours", "Killing", "Stopping container shipper"), False),
    ],
)
async def test_an_event_counts_if_it_is_the_pods_own_and_stopped_its_worker(spec, event, is_kill):
    pod = msgspec.convert({"metadata": {"uid": "ours"}, "spec": spec}, Pod)
    kills = await find_kills(OneEvent(*event), "jobs", [WorkerPod(Identity(None, 3, "main", ()), pod)])
    assert kills == {3: f"{event[1]}: {event[2]}" if is_kill else ""}
