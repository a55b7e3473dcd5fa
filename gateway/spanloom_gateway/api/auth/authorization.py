"""A caller, and what its grants allow. `core/queries/visibility.py` filters what it is shown."""

from functools import cached_property
from typing import Literal, get_args

from msgspec.structs import replace

from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.queries.visibility import AUDITOR, Reader, is_within
from spanloom_gateway.core.state.region import RegionState
from spanloom_schemas.api.access import Identity
from spanloom_schemas.errors import describe_unknown, join_words, quote
from spanloom_schemas.spec.access import Role
from spanloom_schemas.spec.job import JobSpec

Needs = Role | Literal["any"]

_MAX_TENANTS_HINTED = 10


class UnauthorizedError(Exception):
    """The request has no valid token."""


class Caller(Identity, frozen=True, dict=True):
    def has(self, needs: Needs) -> bool:
        """Returns whether it has the role. An admin has every role."""
        return needs in self._roles

    @cached_property
    def _roles(self) -> set[Needs]:
        roles: set[Needs] = {grant.role for grant in self.grants}
        return {"any", *(get_args(Role) if "admin" in roles else roles)} if roles else roles

    @cached_property
    def subtrees(self) -> list[str]:
        """The tenants of which it is a member, without those that lie beneath another."""
        paths = {grant.tenant for grant in self.grants if grant.tenant}
        return sorted(path for path in paths if not any(is_within(path, other) for other in paths - {path}))

    @cached_property
    def reader(self) -> Reader:
        return AUDITOR if self.has("auditor") else Reader(tuple(self.subtrees))

    def acts_for(self, tenant: str) -> bool:
        """Returns whether it may submit and change the tenant's jobs."""
        return any(
            grant.role == "admin" or (grant.tenant is not None and is_within(tenant, grant.tenant))
            for grant in self.grants
        )

    def require_job(self, state: RegionState, job_id: str, *, to_act: bool) -> None:
        """Refuses a job that it may not read or act on. Another tenant's gets a missing job's answer."""
        if not self.reader.sees_job(state, job_id):
            raise RefusedError("not_found", f"there is no job {job_id!r}")
        if to_act and not self.has("admin"):
            self._require_member(state.job(job_id).tenant)

    def require_listable(self, tenant: str | None) -> None:
        """Refuses a filter by a tenant that lies neither in nor above one of a member's subtrees."""
        if tenant and not self.has("auditor") and not any(is_within(path, tenant) for path in self.subtrees):
            self._require_member(tenant)

    def with_tenant(self, state: RegionState, spec: JobSpec) -> JobSpec:
        """Returns a member's job with its tenant checked or filled in. The core's hints name any tenant."""
        if self.has("admin"):
            return spec
        if spec.tenant is not None:
            self._require_member(spec.tenant)
            if spec.tenant not in state.accounts:
                hint = describe_unknown("tenant", spec.tenant, self._leaves(state))
                raise RefusedError("unknown_tenant", f"tenant: {hint}")
            return spec
        if len(leaves := self._leaves(state)) != 1:
            hint = (
                f"such as {', '.join(leaves[:_MAX_TENANTS_HINTED])}" if leaves else "but the region has none"
            )
            raise RefusedError("unknown_tenant", f"tenant: name one of your tenants, {hint}")
        return replace(spec, tenant=leaves[0])

    def _require_member(self, tenant: str) -> None:
        if not self.acts_for(tenant):
            subtrees = join_words(self.subtrees, "and")
            raise RefusedError("forbidden", f"you are a member of {subtrees}, not of {quote(tenant)}")

    def _leaves(self, state: RegionState) -> list[str]:
        accounts = state.accounts.values()
        return [account.path for account in accounts if not account.children and self.acts_for(account.path)]
