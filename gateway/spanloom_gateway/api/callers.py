"""Who is asking, and what their grants allow."""

from typing import Literal

from spanloom_schemas.api.access import Identity
from spanloom_schemas.spec.access import Role

Needs = Role | Literal["any"]


class UnauthorizedError(Exception):
    """The request does not show who sent it."""


class Caller(Identity, frozen=True):
    def has(self, needs: Needs) -> bool:
        return any(needs == "any" or grant.role in (needs, "admin") for grant in self.grants)

    @property
    def subtrees(self) -> list[str]:
        """Of which it is a member. None lies inside another."""
        paths = {grant.tenant for grant in self.grants if grant.tenant}
        return sorted(path for path in paths if not any(is_within(path, other) for other in paths - {path}))

    @property
    def sees_all(self) -> bool:
        return self.has("auditor")

    def acts_for(self, tenant: str) -> bool:
        return any(
            grant.role == "admin" or (grant.tenant is not None and is_within(tenant, grant.tenant))
            for grant in self.grants
        )

    def sees(self, tenant: str) -> bool:
        return self.sees_all or self.acts_for(tenant)


def is_within(path: str, subtree: str) -> bool:
    return f"{path}/".startswith(f"{subtree}/")
