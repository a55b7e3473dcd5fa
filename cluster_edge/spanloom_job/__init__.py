"""Lets a job receive a checkpoint request and acknowledge it. It needs only the standard library."""

from spanloom_job._checkpoints import Checkpoints

__all__ = ["Checkpoints"]
