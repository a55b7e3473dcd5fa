"""Which events are news of a job, and how a webhook's message words them."""

import html
from collections.abc import Iterator, Sequence

import msgspec
from msgspec import Struct

from spanloom_gateway.core.queries.visibility import (
    Reader,
    StoredReason,
    reason_in_event,
    visible_reason,
)
from spanloom_gateway.core.state.job import Job
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.fold.fold import Event
from spanloom_schemas.log.decisions import (
    GangCommitted,
    GangStopped,
    JobCancelled,
    JobFailed,
    JobSucceeded,
    RunStalled,
    subject_of,
)
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.webhooks import WebhookEvent

_MAX_TEXT_CHARS = 3000  # Slack's limit for a text object
_MAX_REASON_CHARS = 2000
_RUN_EVENTS: dict[type[Event], WebhookEvent] = {
    GangCommitted: "started",
    RunStalled: "stalled",
    GangStopped: "stopping",
}
_ENDINGS = (JobSucceeded, JobFailed, JobCancelled)
_OUTCOMES: dict[str, WebhookEvent] = {"succeeded": "finished", "failed": "failed", "cancelled": "cancelled"}
_PHRASES: dict[WebhookEvent, str] = {
    "started": "has started",
    "stopping": "is being stopped",
    "stalled": "has stalled",
    "failed": "has failed",
    "finished": "has finished",
    "cancelled": "is cancelled",
}


class News(Struct, frozen=True):
    kind: WebhookEvent
    job: Job
    cause: Event


def news_in(state: RegionState, events: Sequence[Event]) -> Iterator[News]:
    """Yields the news in one entry, which has been applied.

    A service's replicas and an array's copies can number thousands, so only their stalls are news.
    """
    ended = set[Job]()
    for event in events:
        kind = _RUN_EVENTS.get(type(event))
        if not (kind or isinstance(event, _ENDINGS)) or not (job := state.jobs.get(subject_of(event) or "")):
            continue
        if kind:
            if kind == "stalled" or not (job.membership.array or job.membership.replica):
                yield News(kind, job, event)
            continue
        job = job.membership.array or job  # which ends with its last copy, and has no event of its own
        if job.outcome and not job.membership.replica and job not in ended:
            ended.add(job)
            yield News(_OUTCOMES[job.outcome], job, event)


def encode_message(state: RegionState, news: News, reader: Reader) -> bytes:
    """Returns a request's body: Slack's keys for people, and `spanloom` for programs."""
    job, reason = news.job, _reason(state, news, reader)
    at_s = getattr(news.cause, "at_s", state.now_s)
    attempt, save_by_s = getattr(news.cause, "attempt", None), getattr(news.cause, "save_by_s", None)
    words = f"Job {job.spec.name} ({job.id}) of {job.tenant} in {state.config.name} {_PHRASES[news.kind]}"
    if save_by_s is not None:
        words += f", and has {save_by_s - at_s:.0f} s to save"
    text = _as_slack_text(f"{words}: {reason.message}" if reason else words)
    facts = {
        "event": news.kind,
        "at_s": at_s,
        "region": state.config.name,
        "job": job.id,
        "name": job.spec.name,
        "tenant": job.tenant,
        "submitted_by": job.submission.actor,
        "attempt": attempt.number if attempt else None,
        "save_by_s": save_by_s,
        "reason": reason,
    }
    # Slack shows the block, in which nothing is markup, and puts `text` in notifications.
    block = {"type": "section", "text": {"type": "plain_text", "text": text, "emoji": False}}
    return msgspec.json.encode(
        {"text": text, "mrkdwn": False, "unfurl_links": False, "blocks": [block], "spanloom": facts}
    )


def _reason(state: RegionState, news: News, reader: Reader) -> Reason | None:
    if isinstance(news.cause, _ENDINGS):
        stored = StoredReason(news.job.reason) if news.job.reason else None
    else:
        stored = reason_in_event(state, news.cause)
    if stored is None:
        return None
    reason = visible_reason(state, news.job, stored, reader)
    return Reason(reason.code, reason.message[:_MAX_REASON_CHARS])


def _as_slack_text(words: str) -> str:
    """Escapes `&`, `<` and `>`, with which Slack writes links and mentions, and cuts to its limit."""
    text = html.escape(words, quote=False)[:_MAX_TEXT_CHARS]
    whole, ampersand, rest = text.rpartition("&")
    return whole if ampersand and ";" not in rest else text
