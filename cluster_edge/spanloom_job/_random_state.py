"""Saves and restores a rank's random generators, as values that `torch.load(weights_only=True)` takes."""

import random
import sys
from collections.abc import Sequence
from typing import Any

import torch

RandomState = dict[str, Any]


def capture(loaders: Sequence[object]) -> RandomState:
    state: RandomState = {"python": random.getstate()}
    state["torch"] = [generator.get_state() for generator in _torch_generators(loaders)]
    if numpy := sys.modules.get("numpy"):
        kind, keys, *rest = numpy.random.get_state()
        state["numpy"] = (kind, keys.tolist(), *rest)
    return state


def restore(state: RandomState, loaders: Sequence[object]) -> None:
    random.setstate(state["python"])
    for generator, saved in zip(_torch_generators(loaders), state["torch"], strict=False):
        generator.set_state(saved.cpu())
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])


def _torch_generators(loaders: Sequence[object]) -> list[torch.Generator]:
    """Returns the CPU's, the data loaders' own, and that of this rank's GPU."""
    owners = [owner for loader in loaders for owner in (loader, getattr(loader, "sampler", None))]
    found = [torch.default_generator, *(getattr(owner, "generator", None) for owner in owners)]
    if torch.cuda.is_initialized():
        found.append(torch.cuda.default_generators[torch.cuda.current_device()])
    return [generator for generator in found if isinstance(generator, torch.Generator)]
