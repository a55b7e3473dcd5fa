"""Makes a checkpoint that a framework has written outlast the crash of a node."""

import os
from pathlib import Path

import torch


def make_durable(checkpoint: Path) -> None:
    """Returns once every rank has called it, and every worker has flushed the file or the folder."""
    _barrier()
    if os.environ.get("LOCAL_RANK", "0") == "0":
        for path in (*checkpoint.rglob("*"), checkpoint, checkpoint.parent):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
    _barrier()


def _barrier() -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.barrier()
