"""Relays a follower's commands to the leader over NATS, and their outcomes back.

A command already names its actor, so the follower authenticates and the leader only decides.
"""

import asyncio
import contextlib
import logging
from typing import get_args

import msgspec
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription
from opentelemetry import trace

from spanloom_gateway.core.commands import Command, RefusedError
from spanloom_gateway.runtime.leader.decider import ANSWER_WITHIN_S, Decider
from spanloom_gateway.runtime.log.connection import TRANSIENT_ERRORS
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.process.errors import UnavailableError
from spanloom_gateway.runtime.process.tasks import run_until_first_done
from spanloom_schemas.log.packing import MAX_MESSAGE_BYTES, pack, unpack
from spanloom_schemas.wire.gateways import RelayedCommand, RelayReply
from spanloom_schemas.wire.subjects import leader_subject
from spanloom_schemas.wire.tracing import extract_context, inject_context

_COMMAND_TYPES: dict[str, type[Command]] = {kind.__name__: kind for kind in get_args(Command)}

_logger = logging.getLogger(__name__)


async def probe_leader(log: Log, timeout_s: float) -> RelayReply:
    """Returns the leader's sequence and its trouble. Raises TRANSIENT_ERRORS, such as NoRespondersError."""
    return await _request(log, b"", timeout_s)


async def relay(log: Log, command: Command) -> None:
    """Has the leader decide the command, and waits until this gateway has applied the outcome.

    After NoRespondersError nobody received the command. After any other of TRANSIENT_ERRORS, it may still be
    recorded.
    """
    body = msgspec.Raw(msgspec.json.encode(command))
    relayed = RelayedCommand(type(command).__name__, body, inject_context(trace.get_current_span()))
    data = pack(msgspec.json.encode(relayed))
    if len(data) > MAX_MESSAGE_BYTES:
        raise RefusedError("too_large", "it is too large for a record of the log")
    outcome = await run_until_first_done(
        _request(log, data, ANSWER_WITHIN_S), _fail_on_new_epoch(log, log.fold.epoch)
    )
    if outcome.unavailable:
        raise UnavailableError(outcome.unavailable)
    if outcome.faulted:
        raise RuntimeError(f"the leader hit a fault in {relayed.kind}; its log has the cause")
    await log.wait_for_sequence(outcome.sequence)
    if outcome.refusal:
        raise RefusedError(outcome.refusal.code, outcome.refusal.message)


async def _fail_on_new_epoch(log: Log, epoch: int) -> RelayReply:
    await log.wait_until(lambda: log.fold.epoch != epoch)
    raise ConnectionResetError("another gateway took over")


async def _request(log: Log, data: bytes, timeout_s: float) -> RelayReply:
    subject = leader_subject(log.subjects, log.fold.epoch)
    message = await log.connection.client.request(subject, data, timeout_s)
    return msgspec.json.decode(message.data, type=RelayReply)


async def serve_followers(requests: Subscription, log: Log, decider: Decider, tracer: trace.Tracer) -> None:
    """Answers followers' probes and commands concurrently. The decider bounds how many can wait."""

    async def answer(message: Msg) -> None:
        outcome = RelayReply(log.fold.sequence, trouble=decider.trouble())
        if message.data:
            outcome = await _decide(message.data, log, decider, tracer)
        with contextlib.suppress(*TRANSIENT_ERRORS):
            await message.respond(msgspec.json.encode(outcome))

    async with asyncio.TaskGroup() as answers:
        async for message in requests.messages:
            answers.create_task(answer(message))


async def _decide(data: bytes, log: Log, decider: Decider, tracer: trace.Tracer) -> RelayReply:
    try:
        relayed = msgspec.json.decode(unpack(data), type=RelayedCommand)
        command = msgspec.json.decode(relayed.command, type=_COMMAND_TYPES[relayed.kind])
    except (ValueError, KeyError) as error:
        cause = f"the leading gateway does not know this change ({error}); try again once it is upgraded"
        return RelayReply(log.fold.sequence, unavailable=cause)
    try:
        with tracer.start_as_current_span("relayed", extract_context(relayed.trace)):
            await decider.execute(command)
    except RefusedError as error:
        return RelayReply(log.fold.sequence, refusal=error.reason)
    except UnavailableError as error:
        return RelayReply(log.fold.sequence, unavailable=str(error))
    except Exception:
        _logger.exception("a follower's %s failed", relayed.kind)
        return RelayReply(log.fold.sequence, faulted=True)
    return RelayReply(log.fold.sequence)
