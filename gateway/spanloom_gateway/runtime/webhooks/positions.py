"""Stores how far into the log each webhook has been served, in NATS, where the next leader finds it."""

import asyncio
import hashlib
import logging

import msgspec
from nats.js.errors import NotFoundError

from spanloom_gateway.runtime.log.connection import RETRY_AFTER_S, TRANSIENT_ERRORS
from spanloom_gateway.runtime.log.live import Log
from spanloom_schemas.spec.webhooks import Webhook

Position = tuple[int, int, int]  # the log's incarnation, an entry's sequence, and a piece of news in that

_logger = logging.getLogger(__name__)


class StoredPosition:
    def __init__(self, log: Log, webhook: Webhook) -> None:
        self._log = log
        self._bucket = f"spanloom_webhooks-{log.subjects.region}"
        # The address is a secret, and the order of the file may change.
        identity = msgspec.json.encode((webhook.tenant, webhook.url, sorted(webhook.events)))
        self.webhook_id = hashlib.sha256(identity).hexdigest()

    async def load(self) -> Position:
        """Waits until NATS answers. A new webhook begins at the present, and so gets no history."""
        connection, fold = self._log.connection, self._log.fold
        present = (fold.state.log.incarnation, fold.sequence + 1, -1)
        has_warned = False
        while True:
            await connection.wait_until_up()
            try:
                stored = await (await connection.jetstream.key_value(self._bucket)).get(self._key)
                position: Position = msgspec.json.decode(stored.value or b"", type=Position)
            except (NotFoundError, msgspec.DecodeError):
                await self.save(present)
                return present
            except TRANSIENT_ERRORS as error:
                if not has_warned:
                    _logger.warning("a webhook waits until bucket %s can be read: %r", self._bucket, error)
                has_warned = True
                await asyncio.sleep(RETRY_AFTER_S)
            else:
                return position

    async def save(self, position: Position) -> None:
        jetstream = self._log.connection.jetstream
        try:
            try:
                store = await jetstream.key_value(self._bucket)
            except NotFoundError:
                replicas = (await jetstream.stream_info(self._log.subjects.stream)).config.num_replicas
                store = await jetstream.create_key_value(bucket=self._bucket, replicas=replicas)
            await store.put(self._key, msgspec.json.encode(position))
        except TRANSIENT_ERRORS as error:
            _logger.warning(
                "cannot write to bucket %s, so a new leader may repeat or miss a webhook's messages: %r",
                self._bucket,
                error,
            )

    @property
    def _key(self) -> str:
        return f"{self._log.fold.state.log.id}.{self.webhook_id}"
