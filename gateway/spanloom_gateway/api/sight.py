"""What a member is shown. The one rule: its own subtrees whole, the tenants above them and the hardware as
totals, and of any other tenant or its jobs no name and no id.

Every answer to a member passes through `screen`. A route whose answer has no screen is closed to members.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from msgspec.structs import replace

from spanloom_gateway.api.callers import Caller, is_within
from spanloom_gateway.audit.story import JobStory, subject_of
from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.fold.fold import Event
from spanloom_schemas.api.access import Identity
from spanloom_schemas.api.console import ClusterMap, HoldingPage, JobDetail, Position, Roster
from spanloom_schemas.api.health import HealthView
from spanloom_schemas.api.jobs import (
    Endpoints,
    JobPage,
    JobRecord,
    Plan,
    RunRecord,
    SliceList,
    SliceView,
    Why,
)
from spanloom_schemas.api.region import DrainView, RegionView, TenantTree, TenantView
from spanloom_schemas.errors import describe_unknown, join_words, quote
from spanloom_schemas.log import decisions, observations
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.job import JobSpec

T = TypeVar("T")

_HIDDEN = "hidden"  # stands for the id of another tenant's job
_MAX_LISTED = 10
# The log holds these sentences whole, and a name in one cannot be traced to its job, so all lose theirs.
_OUSTED_FOR = re.compile(r"(?<= to make room for ).*", re.DOTALL)
_DRIVER_FAILED = "the fabric driver failed"  # its own words, which follow, may name any slice
_TELLING = (
    (_OUSTED_FOR, "another job"),
    (re.compile(r"(; evicted by |^evicts ).*", re.DOTALL), r"\1another job"),  # in a story
    (re.compile(r"(?<=is booked, and it starts when ).*", re.DOTALL), "the jobs there have left"),
    (re.compile(f"(?<={_DRIVER_FAILED}): .*", re.DOTALL), ""),
)
# The events that are about no job, and yet name no tenant.
_OF_HARDWARE = (
    decisions.ClusterFellSilent,
    decisions.ClusterHeard,
    decisions.ClusterLost,
    decisions.LogRestored,
    decisions.NodesDrained,
    observations.HealthChanged,
    observations.SpineReported,
)


class Sight:
    def __init__(self, caller: Caller, state: RegionState) -> None:
        self._caller = caller
        self._state = state

    def screen(self, answer: T) -> T:
        screened: T = _SCREENS[type(answer)](self, answer)
        return screened

    def events(self, events: Iterable[Event]) -> list[Event]:
        """A member gets the hardware's, and those of its own jobs for as long as the API knows them."""
        if self._caller.sees_all:
            return list(events)
        return [
            self._event(event)
            for event in events
            if isinstance(event, _OF_HARDWARE) or self._sees_job(subject_of(event) or "")
        ]

    def require_job(self, job_id: str, *, to_act: bool) -> None:
        """Another tenant's job gets the very answer that a missing one gets."""
        if not self._sees_job(job_id):
            raise RefusedError("not_found", f"there is no job {job_id!r}")
        if to_act and not self._caller.has("admin"):
            self._require_own(self._state.job(job_id).tenant)

    def own_job(self, spec: JobSpec) -> JobSpec:
        """With its tenant settled here, since the core's hints would name any tenant."""
        if self._caller.has("admin"):
            return spec
        if spec.tenant is not None:
            self._require_own(spec.tenant)
            if spec.tenant not in self._state.accounts:
                hint = describe_unknown("tenant", spec.tenant, self._own_leaves())
                raise RefusedError("unknown_tenant", f"tenant: {hint}")
            return spec
        if len(leaves := self._own_leaves()) != 1:
            choices = f"such as {', '.join(leaves[:_MAX_LISTED])}" if leaves else "but the region has none"
            raise RefusedError("unknown_tenant", f"tenant: name one of your tenants, {choices}")
        return replace(spec, tenant=leaves[0])

    def subtrees_under(self, tenant: str | None) -> list[str]:
        """The parts of a tenant, or of the region, that a member may list."""
        own = self._caller.subtrees
        below = [path for path in own if tenant is None or is_within(path, tenant)]
        if tenant is None or below:
            return [path for path in below if path in self._state.accounts]
        self._require_own(tenant)
        if tenant not in self._state.accounts:
            known = filter(self._caller.acts_for, self._state.accounts)
            raise RefusedError("unknown_tenant", f"tenant: {describe_unknown('tenant', tenant, known)}")
        return [tenant]

    def _require_own(self, tenant: str) -> None:
        if not self._caller.acts_for(tenant):
            own = join_words(self._caller.subtrees, "and")
            raise RefusedError("forbidden", f"you are a member of {own}, not of {quote(tenant)}")

    def _own_leaves(self) -> list[str]:
        accounts = self._state.accounts.values()
        return [each.path for each in accounts if not each.children and self._caller.acts_for(each.path)]

    def _sees_job(self, job_id: str) -> bool:
        job = self._state.jobs.get(job_id)
        return self._caller.sees_all or (job is not None and self._caller.sees(job.tenant))

    def _id(self, job_id: str) -> str:
        return job_id if self._sees_job(job_id) else _HIDDEN

    def _event(self, event: Event) -> Event:
        changes: dict[str, object] = {}
        if reason := getattr(event, "reason", None):
            changes["reason"] = _nameless(reason)
        if isinstance(event, decisions.RolloutHalted):
            changes["halt"] = replace(event.halt, reason=_nameless(event.halt.reason))
        if evictor := getattr(event, "preempted_by", None):
            changes["preempted_by"] = self._id(evictor)
        return replace(event, **changes)

    def _run(self, run: RunRecord) -> RunRecord:
        evictor = run.preempted_by and self._id(run.preempted_by)
        return replace(run, reason=_nameless(run.reason), preempted_by=evictor)

    def _job(self, job: JobRecord) -> JobRecord:
        return replace(job, reason=_nameless(job.reason), runs=[self._run(run) for run in job.runs])

    def _page(self, page: JobPage) -> JobPage:
        return replace(page, jobs=[self._job(job) for job in page.jobs if self._caller.sees(job.tenant)])

    def _why(self, why: Why) -> Why:
        return replace(why, job=self._job(why.job))

    def _plan(self, plan: Plan) -> Plan:
        sentences = [sentence for sentence in plan.explanation if not _OUSTED_FOR.search(sentence)]
        if plan.victims:
            sentences.append(f"Jobs that would make room for it: {len(plan.victims):,}.")
        victims = [self._id(victim) for victim in plan.victims]
        return replace(plan, victims=victims, reason=_nameless(plan.reason), explanation=sentences)

    def _drain(self, drain: DrainView) -> DrainView:
        return replace(drain, jobs=tuple(job for job in drain.jobs if self._sees_job(job.id)))

    def _holdings(self, page: HoldingPage) -> HoldingPage:
        holdings = [
            each
            if self._caller.sees(each.tenant or "")
            else replace(each, id=None, name=None, tenant=None, kind="job")
            for each in page.holdings
        ]
        return replace(page, holdings=holdings)

    def _roster(self, roster: Roster) -> Roster:
        own = (job for job in roster.jobs if self._caller.sees(job.tenant))
        return replace(roster, jobs=[replace(job, reason=_nameless(job.reason)) for job in own])

    def _detail(self, detail: JobDetail) -> JobDetail:
        return replace(detail, why=self._why(detail.why))

    def _story(self, story: JobStory) -> JobStory:
        return JobStory([replace(each, text=_discreet(each.text)) for each in story.moments])

    def _slice(self, view: SliceView) -> SliceView:
        return replace(view, reason=_nameless(view.reason))

    def _slices(self, listed: SliceList) -> SliceList:
        return SliceList([self._slice(each) for each in listed.slices if self._caller.sees(each.tenant)])

    def _region(self, region: RegionView) -> RegionView:
        if region.fabric is None or region.fabric.failure is None:
            return region
        return replace(region, fabric=replace(region.fabric, failure=_DRIVER_FAILED))

    def _tree(self, tree: TenantTree) -> TenantTree:
        return replace(tree, tenants=self._tenants(tree.tenants))

    def _tenants(self, tenants: list[TenantView]) -> list[TenantView]:
        own = self._caller.subtrees
        return [
            replace(tenant, children=self._tenants(tenant.children))
            for tenant in tenants
            if any(is_within(tenant.path, path) or is_within(path, tenant.path) for path in own)
        ]


def _nameless(reason: Reason | None) -> Reason | None:
    return reason and Reason(reason.code, _discreet(reason.message))


def _discreet(text: str) -> str:
    """Wherever the sentence stands, for one reason may quote another."""
    for pattern, in_its_place in _TELLING:
        text = pattern.sub(in_its_place, text)
    return text


def has_screen(answer: type) -> bool:
    return answer in _SCREENS


_SCREENS: dict[type, Callable[[Sight, Any], Any]] = {
    JobRecord: Sight._job,
    JobPage: Sight._page,
    Why: Sight._why,
    Plan: Sight._plan,
    DrainView: Sight._drain,
    TenantTree: Sight._tree,
    HoldingPage: Sight._holdings,
    Roster: Sight._roster,
    JobDetail: Sight._detail,
    JobStory: Sight._story,
    SliceView: Sight._slice,
    SliceList: Sight._slices,
    # Its jobs were chosen by the caller's tenants. A source's error may hold an operator's URL.
    HealthView: lambda _, health: replace(health, sources=[]),
    Endpoints: lambda _, of_own_job: of_own_job,
    ClusterMap: lambda _, hardware: hardware,
    Position: lambda _, position: position,
    RegionView: Sight._region,
    Identity: lambda _, own: own,
}
