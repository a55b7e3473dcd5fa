"""Reasons are worded for people."""

from spanloom_schemas.log.reasons import Eviction


def test_a_job_that_shrinks_to_one_gpu_is_not_told_of_gpus():
    reason = Eviction("shrunk", None, from_gpus=2, to_gpus=1).reason()
    assert reason.message == "shrunk from 2 to 1 GPU to make room for another job"
