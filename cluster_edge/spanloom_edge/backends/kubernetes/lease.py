"""The Lease that keeps two edges of one cluster from both acting. Each leaves a note on it for the next."""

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
_TRUSTED_SHARE = 2 / 3  # of the duration. The rest is for writes in flight, and for clocks that drift.
_MAX_STANDBY_PAUSE_S = 2  # a Lease that is given up is free at once, however long its duration
_RELEASE_TIMEOUT_S = 5
_CONFIRMED = f"{PREFIX}confirmed-at"  # the Unix time of the last heartbeat that the gateway answered


class Leadership:
    """A rival's Lease has run out once it has stood still for its duration, whatever its clock says."""

    def __init__(self, api: Api, lease: Lease) -> None:
        self._api, self._lease = api, lease
        self._leases = f"/apis/coordination.k8s.io/v1/namespaces/{lease.namespace}/leases"
        self._path = f"{self._leases}/{lease.name}"
        self._me = f"{socket.gethostname()}_{uuid.uuid4().hex[:8]}"
        self._trusted_until_s = -math.inf
        self._rival: tuple[Json, float] = ({}, 0)  # its record, and since when it has stood
        self._said = ""
        self._core: Reconciler | None = None
        self._confirmed_at_s: float | None = None  # as the Lease has it

    @property
    def is_held(self) -> bool:
        return time.monotonic() < self._trusted_until_s

    def attend(self, core: Reconciler) -> None:
        """An edge that restarts while it is cut off must know since when, to keep to `lost_after_s`."""
        now_s = time.monotonic()
        ago_s = 0 if self._confirmed_at_s is None else max(time.time() - self._confirmed_at_s, 0)
        core.restore_contact(now_s - ago_s, now_s)
        self._core = core

    async def acquire(self) -> None:
        await self._try()
        while not self.is_held:
            await asyncio.sleep(min(self._lease.duration_s / _TRIES_PER_DURATION, _MAX_STANDBY_PAUSE_S))
            await self._try()

    async def keep(self) -> None:
        """Returns once the Lease can no longer be trusted."""
        while self.is_held:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._trusted_until_s - time.monotonic()):
                    await asyncio.sleep(self._lease.duration_s / _TRIES_PER_DURATION)
                    await self._try()

    async def release(self) -> None:
        """Spares the next edge its wait."""
        self._trusted_until_s = -math.inf
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_RELEASE_TIMEOUT_S):
                lease = msgspec.json.decode(await self._api.get(self._path))
                if lease["spec"].pop("holderIdentity", None) == self._me:
                    await self._api.call("PUT", self._path, lease)

    async def _try(self) -> None:
        began_s = time.monotonic()
        try:
            lease = await self._read()
            if rival := self._live_rival(lease.get("spec", {})):
                self._trusted_until_s = -math.inf
                self._say(f"stands by, because {rival} holds the Lease")
                return
            lease["spec"] = {
                "holderIdentity": self._me,
                "leaseDurationSeconds": self._lease.duration_s,
                "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            }
            self._note_confirmed(lease["metadata"].setdefault("annotations", {}))
            # Of two edges that write at once, the server refuses one for its resource version.
            is_new = "resourceVersion" not in lease["metadata"]
            await self._api.call(*(("POST", self._leases) if is_new else ("PUT", self._path)), lease)
        except ApiError as error:
            self._say(f"cannot write the Lease, and keeps trying: {error}")
        else:
            self._trusted_until_s = began_s + self._lease.duration_s * _TRUSTED_SHARE
            self._say("holds the Lease")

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

    def _live_rival(self, spec: Json) -> str | None:
        holder: str | None = spec.get("holderIdentity")
        if holder == self._me:
            return None
        if spec != self._rival[0]:
            self._rival = spec, time.monotonic()
        duration_s = spec.get("leaseDurationSeconds", self._lease.duration_s)
        return holder if time.monotonic() < self._rival[1] + duration_s else None

    def _say(self, news: str) -> None:
        if news != self._said:
            self._said = news
            _log.info("edge %s %s", self._me, news)
