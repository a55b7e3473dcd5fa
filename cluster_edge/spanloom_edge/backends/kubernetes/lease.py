"""Elects one active edge for each cluster with a Lease, which also records the last gateway contact."""

import asyncio
import contextlib
import logging
import math
import socket
import time
import uuid
from datetime import UTC, datetime
from http import HTTPStatus

import msgspec

from spanloom_edge.backends.kubernetes.client.api import Api, ApiError
from spanloom_edge.backends.kubernetes.client.objects import Json
from spanloom_edge.backends.kubernetes.pods.identity import PREFIX
from spanloom_edge.core.reconcile.reconciler import Reconciler
from spanloom_schemas.spec.edge import Lease

_log = logging.getLogger(__name__)

_TRIES_PER_DURATION = 8
_RENEW_DEADLINE_SHARE = 2 / 3  # of the duration. The rest is for writes in flight, and for clocks that drift.
_MAX_STANDBY_PAUSE_S = 2  # a Lease that is given up is free at once, however long its duration
_RELEASE_TIMEOUT_S = 5
_CONFIRMED = f"{PREFIX}confirmed-at"  # the Unix time of the last heartbeat that the gateway answered


class LeaderElection:
    """Holds the Lease. Another holder's expires once unchanged for its duration, so clocks need not agree."""

    def __init__(self, api: Api, lease: Lease) -> None:
        self._api, self._lease = api, lease
        self._leases = f"/apis/coordination.k8s.io/v1/namespaces/{lease.namespace}/leases"
        self._path = f"{self._leases}/{lease.name}"
        self._identity = f"{socket.gethostname()}_{uuid.uuid4().hex[:8]}"
        self._held_until_s = -math.inf
        self._observed: tuple[Json, float] = ({}, 0)  # the Lease's spec, and since when it is unchanged
        self._last_status = ""
        self._core: Reconciler | None = None
        self._confirmed_at_s: float | None = None  # as the Lease has it

    @property
    def is_held(self) -> bool:
        return time.monotonic() < self._held_until_s

    def attach(self, core: Reconciler) -> None:
        """Restores the reconciler's last gateway contact from the Lease, and keeps it recorded there."""
        now_s = time.monotonic()
        ago_s = 0 if self._confirmed_at_s is None else max(time.time() - self._confirmed_at_s, 0)
        core.restore_contact(now_s - ago_s, now_s)
        self._core = core

    async def acquire(self) -> None:
        await self._try_acquire()
        while not self.is_held:
            await asyncio.sleep(min(self._lease.duration_s / _TRIES_PER_DURATION, _MAX_STANDBY_PAUSE_S))
            await self._try_acquire()

    async def keep(self) -> None:
        """Renews the Lease, and returns once it may have expired."""
        while self.is_held:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._held_until_s - time.monotonic()):
                    await asyncio.sleep(self._lease.duration_s / _TRIES_PER_DURATION)
                    await self._try_acquire()

    async def release(self) -> None:
        """Gives up the Lease, so that the next edge need not wait for it to expire."""
        self._held_until_s = -math.inf
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_RELEASE_TIMEOUT_S):
                lease = msgspec.json.decode(await self._api.get(self._path))
                if lease["spec"].pop("holderIdentity", None) == self._identity:
                    await self._api.call("PUT", self._path, lease)

    async def _try_acquire(self) -> None:
        began_s = time.monotonic()
        try:
            lease = await self._read()
            if holder := self._other_holder(lease.get("spec", {})):
                self._held_until_s = -math.inf
                self._log_status(f"stands by, because {holder} holds the Lease")
                return
            lease["spec"] = {
                "holderIdentity": self._identity,
                "leaseDurationSeconds": self._lease.duration_s,
                "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            }
            self._note_confirmed(lease["metadata"].setdefault("annotations", {}))
            # Of two edges that write at once, the server refuses one for its resource version.
            is_new = "resourceVersion" not in lease["metadata"]
            await self._api.call(*(("POST", self._leases) if is_new else ("PUT", self._path)), lease)
        except ApiError as error:
            self._log_status(f"cannot write the Lease, and keeps trying: {error}")
        else:
            self._held_until_s = began_s + self._lease.duration_s * _RENEW_DEADLINE_SHARE
            self._log_status("holds the Lease")

    def _note_confirmed(self, annotations: dict[str, str]) -> None:
        times_s = []
        if (noted := annotations.get(_CONFIRMED, "")).isdecimal():
            times_s.append(float(noted))
        if self._core and self._core.confirmed_s is not None:
            times_s.append(time.time() - (time.monotonic() - self._core.confirmed_s))
        if times_s:
            self._confirmed_at_s = max(times_s)
            annotations[_CONFIRMED] = str(int(self._confirmed_at_s))

    async def _read(self) -> Json:
        try:
            return msgspec.json.decode(await self._api.get(self._path), type=Json)
        except ApiError as error:
            if error.status.code != HTTPStatus.NOT_FOUND:
                raise
            return {"metadata": {"name": self._lease.name}}

    def _other_holder(self, spec: Json) -> str | None:
        holder: str | None = spec.get("holderIdentity")
        if holder == self._identity:
            return None
        if spec != self._observed[0]:
            self._observed = spec, time.monotonic()
        duration_s = spec.get("leaseDurationSeconds", self._lease.duration_s)
        return holder if time.monotonic() < self._observed[1] + duration_s else None

    def _log_status(self, status: str) -> None:
        if status != self._last_status:
            self._last_status = status
            _log.info("edge %s %s", self._identity, status)
