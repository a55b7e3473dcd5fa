"""Hands the news in each applied entry to the webhooks that want it.

Every gateway words the same messages with the same ids, and only the leader sends them. So what one leader
leaves unsent, the next has.
"""

import asyncio
import logging
from collections.abc import Sequence

from prometheus_client import CollectorRegistry

from spanloom_gateway.core.queries.visibility import Reader
from spanloom_gateway.fold.fold import Event
from spanloom_gateway.runtime.log.live import Log
from spanloom_gateway.runtime.log.writer import Writer
from spanloom_gateway.runtime.process.tasks import run_until_first_done
from spanloom_gateway.runtime.webhooks.messages import encode_message, news_in
from spanloom_gateway.runtime.webhooks.positions import StoredPosition
from spanloom_gateway.runtime.webhooks.sender import Message, Sender, WebhookMetrics, has_expired
from spanloom_schemas.log.decisions import RegionConfigured
from spanloom_schemas.spec.webhooks import Webhook

_logger = logging.getLogger(__name__)


class Notifier:
    def __init__(
        self, webhooks: Sequence[Webhook], log: Log, writer: Writer, registry: CollectorRegistry
    ) -> None:
        self._fold = log.fold
        self._writer = writer
        metrics = WebhookMetrics(registry)
        self._senders: dict[Sender, str] = {}  # with the ends of their messages' ids
        for index, webhook in enumerate(webhooks):
            position = StoredPosition(log, webhook)
            sender = Sender(webhook, f"webhooks[{index}], for {webhook.tenant},", position, metrics)
            self._senders[sender] = position.webhook_id[:8]
        if webhooks:
            log.fold.watchers.append(self._observe)

    async def run(self) -> None:
        """Delivers for one term of leadership."""
        await run_until_first_done(asyncio.Event().wait(), *(sender.run() for sender in self._senders))

    def warn_of_unknown_tenants(self) -> None:
        """An unknown tenant is no error, since `apply` may add or remove one at any time."""
        for sender in self._senders:
            if sender.webhook.tenant not in self._fold.state.accounts:
                _logger.warning("%s gets nothing: the region has no such tenant", sender.name)

    def _observe(self, events: Sequence[Event]) -> None:
        if has_expired(self._fold.state.now_s):  # which keeps the replay of a long log quick
            return
        try:
            self._queue_news(events)
        except Exception:  # webhooks must never stop the reader of the log
            _logger.exception("could not word the news in record %d", self._fold.sequence)
        if self._writer.leads and any(isinstance(event, RegionConfigured) for event in events):
            self.warn_of_unknown_tenants()

    def _queue_news(self, events: Sequence[Event]) -> None:
        state, sequence = self._fold.state, self._fold.sequence
        entry = f"{state.log.id}-{state.log.incarnation}-{sequence}"
        for number, news in enumerate(news_in(state, events)):
            for sender, suffix in self._senders.items():
                reader = Reader((sender.webhook.tenant,))
                if news.kind in sender.webhook.events and reader.sees(news.job.tenant):
                    body = encode_message(state, news, reader)
                    position = (state.log.incarnation, sequence, number)
                    sender.send_later(Message(f"{entry}-{number}-{suffix}", body, position, state.now_s))
