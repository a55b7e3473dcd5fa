"""Spanloom's Python client. Only the names in `__all__` are public; the modules behind them may change."""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "Accelerator",
    "AsyncClient",
    "Client",
    "ClientError",
    "InputError",
    "JobRecord",
    "JobSpec",
    "LogEntry",
    "Parallelism",
    "PerWorker",
    "RefusalError",
    "Terminal",
    "UnavailableError",
]

if TYPE_CHECKING:
    from spanloom.client.asynchronous import AsyncClient
    from spanloom.client.blocking import Client
    from spanloom.client.watch import LogEntry
    from spanloom.errors import ClientError, RefusalError, UnavailableError
    from spanloom_schemas.api.jobs import JobRecord
    from spanloom_schemas.errors import InputError
    from spanloom_schemas.spec.job import Accelerator, JobSpec, Parallelism, PerWorker
    from spanloom_schemas.wire.sessions import Terminal
else:
    # Every command runs this file, so a name's module is loaded only when the name is used.
    _EXPORTS = {
        "spanloom.client.asynchronous": ("AsyncClient",),
        "spanloom.client.blocking": ("Client",),
        "spanloom.client.watch": ("LogEntry",),
        "spanloom.errors": ("ClientError", "RefusalError", "UnavailableError"),
        "spanloom_schemas.wire.sessions": ("Terminal",),
        "spanloom_schemas.errors": ("InputError",),
        "spanloom_schemas.spec.job": ("Accelerator", "JobSpec", "Parallelism", "PerWorker"),
        "spanloom_schemas.api.jobs": ("JobRecord",),
    }

    def __getattr__(name: str) -> object:
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module 'spanloom' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
