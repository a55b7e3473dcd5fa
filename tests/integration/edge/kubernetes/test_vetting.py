"""A real API server judges a job before anything is evicted for it."""

from tests.support.kube_jobs import sleeper


def test_only_a_job_that_can_run_evicts(region):
    victim = region.submit(**sleeper(gpus=16, clusters=["a"], checkpoint_grace_s=1))
    region.wait_for(victim, "running")
    urgent = {"gpus": 16, "clusters": ["a"], "priority": 1}
    for job, code in [
        ({"command": ["train"]}, "no_image"),
        (sleeper(template={"spec": {"hostPID": True}}), "template_forbidden"),
        (sleeper(template={"spec": {"dnsPolicy": "private"}}), "invalid_pod"),  # only the server knows
    ]:
        refused = region.submit(**job, **urgent)
        assert region.wait_for(refused, "failed")["reason"]["code"] == code
    assert region.events("gang.stopped", victim) == []

    region.wait_for(region.submit(**sleeper(**urgent)), "running")
    assert region.job(victim)["runs"][0]["ended_by"] == "preempted"
