"""Answers the edges' requests to submit, read and cancel jobs. NATS vouches for a subject's cluster."""

import asyncio
import contextlib
import secrets
import time
from typing import Any

import msgspec
from nats.aio.msg import Msg

from spanloom_gateway.core.commands import Cancel, RefusedError, Submit
from spanloom_gateway.core.queries import submissions
from spanloom_gateway.core.queries.reasons import Reasons
from spanloom_gateway.runtime.edges.heartbeats import INBOX_PREFIXES
from spanloom_gateway.runtime.leader.decider import Decider
from spanloom_gateway.runtime.log.connection import TRANSIENT_ERRORS
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.process.errors import UnavailableError
from spanloom_schemas.errors import InputError
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.parsing.documents import parse_json
from spanloom_schemas.spec.job import JobSpec
from spanloom_schemas.wire.submissions import (
    EDGE_ACTOR,
    MAX_JOB_BYTES,
    JobStatus,
    SubmissionReply,
    SubmissionRequest,
)

_MAX_REASON = 1000  # characters, since a refusal may quote the job
_ID_BYTES = 6


class Submissions:
    def __init__(self, log: Log, decider: Decider) -> None:
        self._log, self._decider = log, decider
        self._requests: asyncio.Queue[tuple[str, Msg]] | None = None  # None: this gateway does not lead
        self._waiting: set[str] = set()  # the clusters that have a request in the queue

    async def listen(self) -> None:
        await self._log.connection.client.subscribe(self._log.subjects.submissions("*"), cb=self._on_message)

    async def answer(self) -> None:
        """Answers for one term. The edges take turns, and together get at most half of the thread."""
        self._requests = requests = asyncio.Queue[tuple[str, Msg]]()
        self._waiting.clear()
        try:
            while True:
                cluster, message = await requests.get()
                self._waiting.discard(cluster)
                began_s = time.monotonic()
                reply = msgspec.json.encode(await self._reply_to(cluster, message.data))
                with contextlib.suppress(*TRANSIENT_ERRORS):
                    await self._log.connection.client.publish(message.reply, reply)
                await asyncio.sleep(time.monotonic() - began_s)
        finally:
            self._requests = None

    async def _on_message(self, message: Msg) -> None:
        cluster = message.subject.rpartition(".")[2]
        is_due = cluster in self._log.fold.state.config.clusters and cluster not in self._waiting
        if self._requests and is_due and message.reply.startswith(INBOX_PREFIXES):
            self._waiting.add(cluster)
            self._requests.put_nowait((cluster, message))

    async def _reply_to(self, cluster: str, data: bytes) -> SubmissionReply:
        try:
            request = msgspec.json.decode(data, type=SubmissionRequest)
            refusals = await asyncio.gather(
                *(self._submit(cluster, *each) for each in request.submit.items())
            )
            await asyncio.gather(*(self._cancel(cluster, key) for key in request.cancel))
        except (ValueError, RecursionError, UnavailableError) as error:
            return SubmissionReply(error=str(error)[:_MAX_REASON])
        await self._log.wait_until_whole()
        state = self._log.fold.state
        reasons = Reasons(state)
        jobs = {
            key: JobStatus("rejected", reason=Reason(reason.code, reason.message[:_MAX_REASON]))
            for key, reason in zip(request.submit, refusals, strict=True)
            if reason
        }
        for key in (*request.submit, *request.cancel, *request.read):
            if job := submissions.job_of(state, cluster, key):
                jobs[key] = submissions.status_of(state, job, reasons)
        after = request.list_after
        return SubmissionReply(
            jobs, () if after is None else submissions.unfinished_keys(state, cluster, after)
        )

    async def _submit(self, cluster: str, key: str, file: dict[str, Any]) -> Reason | None:
        """Returns why the job was refused, if it was."""
        state = self._log.fold.state
        if submissions.job_of(state, cluster, key):
            return None
        if len(text := msgspec.json.encode(file)) > MAX_JOB_BYTES:
            return Reason("invalid_job", f"the job is over {MAX_JOB_BYTES:,} bytes")
        try:
            spec = submissions.authorised(state, cluster, key, parse_json(text, JobSpec))
            await self._decider.execute(Submit(EDGE_ACTOR + cluster, secrets.token_hex(_ID_BYTES), spec, key))
        except InputError as error:
            return Reason("invalid_job", str(error))
        except RefusedError as error:
            return error.reason
        return None

    async def _cancel(self, cluster: str, key: str) -> None:
        if job := submissions.job_of(self._log.fold.state, cluster, key):
            with contextlib.suppress(RefusedError):  # it has ended
                await self._decider.execute(Cancel(EDGE_ACTOR + cluster, job.id))
