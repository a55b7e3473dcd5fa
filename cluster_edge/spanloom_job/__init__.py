"""Lets a job report its steps and answer checkpoint requests. It needs only the standard library."""

from spanloom_job._checkpoints import Checkpoints
from spanloom_job._steps import alive, step

__all__ = ["Checkpoints", "alive", "step"]
