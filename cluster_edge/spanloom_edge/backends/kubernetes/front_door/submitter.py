"""Keeps the gateway's jobs in step with those that the cluster's objects ask for."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

import msgspec
import nats.errors
from nats.aio.client import Client

from spanloom_edge.backends.kubernetes.client.objects import Json
from spanloom_edge.waiting import wait_up_to
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.wire.submissions import (
    MAX_BATCH,
    MAX_JOB_BYTES,
    JobStatus,
    SubmissionReply,
    SubmissionRequest,
)

_log = logging.getLogger(__name__)

_TIMEOUT_S = 10
_READ_EVERY_S = 1
_READ_PAUSES = 4  # for each second that reading took, so that a long queue is read less often
_LIST_EVERY_S = 60
_RETRY_REFUSED_S = 10
_TOO_LARGE = Reason("invalid_job", f"the job is over {MAX_JOB_BYTES:,} bytes")
_FORGOTTEN = Reason("forgotten", "the gateway no longer knows this job, so how it ended is not known")


class _NoAnswerError(Exception):
    pass


class Submitter:
    """Cancels every job of the edge's that is not wanted, so no object needs a finalizer."""

    def __init__(self, subject: str, on_change: Callable[[], None]) -> None:
        self._subject, self._on_change = subject, on_change
        self._wanted: Mapping[str, Json | None] | None = None
        self.statuses: dict[str, JobStatus] = {}
        self.withdrawn: set[str] = set()  # the keys that it has cancelled, until they are forgotten
        self.trouble: str | None = None
        self._unfinished: set[str] = set()
        self._refused_s: dict[str, float] = {}
        self._list_at_s = self._read_at_s = 0.0
        self._wake = asyncio.Event()

    def want(self, jobs: Mapping[str, Json | None], known: set[str]) -> None:
        """Takes the job file of each key, or None to follow a job and never submit it.

        What it knows of other keys is kept while they are `known`.
        """
        if self._wanted is None or jobs.keys() != self._wanted.keys():
            self._wake.set()
        self._wanted, kept = jobs, known | jobs.keys()
        self.statuses = {key: status for key, status in self.statuses.items() if key in kept}
        self._refused_s = {key: at_s for key, at_s in self._refused_s.items() if key in kept}
        self.withdrawn &= kept

    async def run(self, client: Client) -> None:
        while True:
            await wait_up_to(_READ_EVERY_S, self._wake.wait())
            self._wake.clear()
            try:
                if self._wanted is not None:
                    await self._sync(client, self._wanted)
                self.trouble = None
            except _NoAnswerError as error:
                if self.trouble != str(error):
                    _log.warning("cannot submit or follow jobs, and keeps trying: %s", error)
                self.trouble = str(error)

    async def _sync(self, client: Client, wanted: Mapping[str, Json | None]) -> None:
        if time.monotonic() >= self._list_at_s:
            await self._list(client)
        for keys in _batches(self._unfinished - (self._wanted or {}).keys()):
            self.withdrawn.update(keys)
            await self._ask(client, SubmissionRequest(cancel=keys))
            self._unfinished.difference_update(keys)
        for files in self._due(wanted):
            self._unfinished.update(files)  # even if no answer comes
            await self._ask(client, SubmissionRequest(submit=files))
            self._refused_s |= dict.fromkeys(files, time.monotonic())
        if (began_s := time.monotonic()) >= self._read_at_s:
            await self._read(client, wanted)
            self._read_at_s = time.monotonic() + _READ_PAUSES * (time.monotonic() - began_s)

    async def _list(self, client: Client) -> None:
        after = ""
        while keys := (await self._ask(client, SubmissionRequest(list_after=after))).keys:
            self._unfinished.update(keys)
            after = keys[-1]
        self._list_at_s = time.monotonic() + _LIST_EVERY_S

    async def _read(self, client: Client, wanted: Mapping[str, Json | None]) -> None:
        followed = (
            key
            for key, file in wanted.items()
            if ((status := self.statuses.get(key)) is None and file is None)
            or (status and status.id and not status.has_ended)
        )
        for keys in _batches(followed):
            for key in set(keys) - (await self._ask(client, SubmissionRequest(read=keys))).jobs.keys():
                self.statuses.pop(key, None)  # a new or a restored log, to which it is submitted again
                if wanted[key] is None:
                    self.statuses[key] = JobStatus("failed", reason=_FORGOTTEN)

    def _due(self, wanted: Mapping[str, Json | None]) -> Iterator[dict[str, Json]]:
        """Yields the files to submit, in order, in batches that fit a message."""
        batch, size, now_s = dict[str, Json](), 0, time.monotonic()
        for key, file in wanted.items():
            status = self.statuses.get(key)
            is_retried = status and status.state == "rejected" and not status.id
            if file is None or (
                status and not (is_retried and now_s > self._refused_s.get(key, 0) + _RETRY_REFUSED_S)
            ):
                continue
            if (length := len(msgspec.json.encode(file))) > MAX_JOB_BYTES:
                self.statuses[key], self._refused_s[key] = JobStatus("rejected", reason=_TOO_LARGE), now_s
                continue
            if len(batch) == MAX_BATCH or size + length > MAX_JOB_BYTES:
                yield batch
                batch, size = {}, 0
            batch[key], size = file, size + length
        if batch:
            yield batch

    async def _ask(self, client: Client, request: SubmissionRequest) -> SubmissionReply:
        try:
            message = await client.request(self._subject, msgspec.json.encode(request), _TIMEOUT_S)
            reply = msgspec.json.decode(message.data, type=SubmissionReply)
        except (nats.errors.Error, msgspec.DecodeError) as error:
            raise _NoAnswerError(f"the gateway does not answer: {error}") from None
        if reply.error:
            raise _NoAnswerError(reply.error)
        if not reply.jobs.items() <= self.statuses.items():
            self.statuses |= reply.jobs
            self._on_change()
        return reply


def _batches(keys: Iterable[str]) -> list[tuple[str, ...]]:
    listed = tuple(keys)
    return [listed[start : start + MAX_BATCH] for start in range(0, len(listed), MAX_BATCH)]
