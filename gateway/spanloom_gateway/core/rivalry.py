"""Commands that share a record are all decided on the state before it. These must not share one."""

from spanloom_schemas.log.decisions import Decision, JobSubmitted, ServiceUpdated


def must_follow(events: list[Decision], earlier: list[Decision]) -> bool:
    """Whether the command behind `events` must be decided again, once the earlier ones are applied."""
    stakes = set(map(_at_stake, events)) - {None}
    return bool(stakes) and not stakes.isdisjoint(map(_at_stake, earlier))


def _at_stake(event: Decision) -> tuple[str, ...] | None:
    """A name that only one may have, or a program that was checked and compared as a whole."""
    if isinstance(event, JobSubmitted) and event.spec.kind in ("service", "slice"):
        return event.spec.kind, event.tenant, event.spec.name
    return (event.job,) if isinstance(event, ServiceUpdated) else None
