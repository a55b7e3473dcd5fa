"""The region as it was at any point of an export. Replay applies what was recorded, and never decides."""

import itertools
from collections.abc import Iterable, Iterator

from msgspec import Struct

from spanloom_gateway.audit.fold import Event, Fold
from spanloom_gateway.audit.opening import open_export
from spanloom_gateway.core import views
from spanloom_gateway.core.evolve import evolve
from spanloom_schemas.chain import BrokenLogError
from spanloom_schemas.errors import InputError
from spanloom_schemas.records import Entry, decode_batch, decode_record, public_body
from spanloom_schemas.tenant_views import TenantView
from spanloom_schemas.views import JobRecord, RegionView

_MAX_FINISHED_JOBS = 1000  # so that a report on any log fits in memory


class AuditState(Struct, frozen=True):
    sequence: int  # the last that was applied
    hash: str
    jobs: list[JobRecord]
    region: RegionView | None  # None before the region is configured
    tenants: list[TenantView]
    set_aside: list[int]  # the sequences of the latest malformed observations


class Replay:
    """Walks a whole log, one event at a time."""

    def __init__(self, entries: Iterator[Entry], most_finished_jobs: int | None = _MAX_FINISHED_JOBS) -> None:
        self.fold = Fold(most_finished_jobs)
        self.state = self.fold.state
        self._entries = entries

    def applied(self) -> Iterator[Event]:
        """Yields each event once the state has taken it in."""
        for entry in self._entries:
            for event in self.fold.admit(entry):
                try:
                    evolve(self.state, event)
                except LookupError as error:
                    raise BrokenLogError(
                        entry.sequence, f"it names {error}, which the region lacks"
                    ) from None
                yield event
            self.state.changed.clear()  # no edge is to be told, so it would only grow

    def finish(self) -> None:
        for _ in self.applied():
            pass


def whole_log(lines: Iterable[bytes]) -> Iterator[Entry]:
    chain, entries = open_export(lines)
    if chain.sequence:
        raise InputError(
            f"it begins at record {chain.sequence + 1}, but replay needs the whole log; "
            "export it without --since, or put the archive's earlier files back"
        )
    return entries


def state_at(
    lines: Iterable[bytes], *, sequence: int | None = None, time_s: float | None = None
) -> AuditState:
    """Verifies as far as it replays: up to a sequence or a Unix time, or else to the end."""
    entries = whole_log(lines)
    timely = entries if time_s is None else until_time(entries, time_s)
    replay = Replay(itertools.islice(timely, sequence), None)
    replay.finish()
    fold, state = replay.fold, replay.state
    if sequence is not None and fold.sequence < sequence and time_s is None:
        raise InputError(f"the export ends at record {fold.sequence}, before record {sequence}")
    return AuditState(
        sequence=fold.sequence,
        hash=fold.chain.head.hash,
        jobs=views.job_page(state, limit=len(state.jobs)).jobs if state.jobs else [],
        region=views.region_view(state) if state.config.name else None,
        tenants=views.tenant_tree(state).tenants if state.config.name else [],
        set_aside=list(fold.set_aside.latest),
    )


def until_time(entries: Iterator[Entry], time_s: float) -> Iterator[Entry]:
    """Only a gateway's clock ends the replay. An edge's, which may be wrong, sorts out the last stretch."""
    doubtful: list[Entry] = []
    for entry in entries:
        if not entry.holds_decisions:
            doubtful.append(entry)
            continue
        if any(event.at_s > time_s for event in public_body(decode_record(entry.data)).events):
            break
        yield from doubtful
        doubtful.clear()
        yield entry
    yield from itertools.takewhile(lambda entry: not _observed_after(entry, time_s), doubtful)


def _observed_after(entry: Entry, time_s: float) -> bool:
    try:
        return decode_batch(entry).at_s > time_s
    except ValueError:
        return False
