"""A gateway with several tenants, and callers of each role."""

import contextlib

from msgspec.structs import replace

from spanloom_schemas.spec.region import Tenant
from tests.support.running_gateway import RunningGateway

TENANTS = (
    Tenant("research", children=(Tenant("llm"), Tenant("vision"))),
    Tenant("zebra", classes=("batch", "critical")),
    Tenant("research-two"),
)


@contextlib.asynccontextmanager
async def shared_gateway(nats_url, access=None, **policy):
    gateway = RunningGateway(nats_url, **policy)
    gateway.settings["config"] = replace(gateway.settings["config"], tenants=TENANTS)
    if access:
        gateway.settings["access"] = replace(gateway.settings["access"], **access)
    async with gateway:
        yield gateway


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


async def issue(gateway, holder, *grants, **more):
    """A grant is a role, or else a tenant to be a member of. Gives the headers to send."""
    written = [
        {"role": grant} if grant in ("admin", "auditor") else {"role": "member", "tenant": grant}
        for grant in grants
    ]
    status, issued = await gateway.call("POST", "/v1/tokens", {"holder": holder, "grants": written} | more)
    assert status == 201, issued
    return bearer(issued["token"])
