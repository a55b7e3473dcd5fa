"""Hands the news in each applied entry to the webhooks that want it.

A gateway does so only for the entries of its own terms as leader. So none sends history, and no two send
the same message.
"""

import asyncio
import logging
from collections.abc import Sequence

from prometheus_client import CollectorRegistry

from spanloom_gateway.core.queries.visibility import Reader
from spanloom_gateway.fold.fold import Event, Fold
from spanloom_gateway.runtime.log.writer import Writer
from spanloom_gateway.runtime.process.tasks import run_until_first_done
from spanloom_gateway.runtime.webhooks.messages import encode_message, news_in
from spanloom_gateway.runtime.webhooks.sender import Sender, WebhookMetrics
from spanloom_schemas.log.decisions import RegionConfigured
from spanloom_schemas.spec.webhooks import Webhook

_logger = logging.getLogger(__name__)


class Notifier:
    def __init__(
        self, webhooks: Sequence[Webhook], fold: Fold, writer: Writer, registry: CollectorRegistry
    ) -> None:
        self._fold = fold
        self._writer = writer
        metrics = WebhookMetrics(registry)
        self._senders = [
            Sender(webhook, f"webhooks[{index}], for {webhook.tenant},", metrics)
            for index, webhook in enumerate(webhooks)
        ]
        if webhooks:
            fold.watchers.append(self._observe)

    async def run(self) -> None:
        """Delivers until cancelled. A deposed leader goes on with what it has queued."""
        await run_until_first_done(asyncio.Event().wait(), *(sender.run() for sender in self._senders))

    def warn_of_unknown_tenants(self) -> None:
        """An unknown tenant is no error, since `apply` may add or remove one at any time."""
        for sender in self._senders:
            if sender.webhook.tenant not in self._fold.state.accounts:
                _logger.warning("%s gets nothing: the region has no such tenant", sender.name)

    def _observe(self, events: Sequence[Event]) -> None:
        if not self._writer.leads:
            return
        try:
            self._queue_news(events)
        except Exception:  # webhooks must never stop the reader of the log
            _logger.exception("could not word the news in record %d", self._fold.sequence)
        if any(isinstance(event, RegionConfigured) for event in events):
            self.warn_of_unknown_tenants()

    def _queue_news(self, events: Sequence[Event]) -> None:
        state = self._fold.state
        entry = f"{state.log.id}-{state.log.incarnation}-{self._fold.sequence}"
        for number, news in enumerate(news_in(state, events)):
            for index, sender in enumerate(self._senders):
                reader = Reader((sender.webhook.tenant,))
                if news.kind in sender.webhook.events and reader.sees(news.job.tenant):
                    sender.send_later(f"{entry}-{number}-{index}", encode_message(state, news, reader))
