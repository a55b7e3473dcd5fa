"""The tenant tree as the API shows it: each tenant's floor, ceiling, use and share."""

from msgspec.structs import replace

from spanloom_gateway.core.queries.visibility import AUDITOR, Reader, is_within
from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.floors import OTHER_MODELS
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.resources import Amounts
from spanloom_schemas.api.region import TenantTree, TenantView
from spanloom_schemas.values import from_milli


def tenant_tree(state: RegionState, reader: Reader = AUDITOR) -> TenantTree:
    """Returns the tree, cut down to the reader's subtrees and the tenants above them."""
    tenants = [_view(state, child) for child in state.tenancy.root.children]
    return TenantTree(_pruned(tenants, reader), floor_warnings(state))


def _pruned(tenants: list[TenantView], reader: Reader) -> list[TenantView]:
    if reader.subtrees is None:
        return tenants
    return [
        replace(tenant, children=_pruned(tenant.children, reader))
        for tenant in tenants
        if reader.sees(tenant.path) or any(is_within(subtree, tenant.path) for subtree in reader.subtrees)
    ]


def floor_warnings(state: RegionState) -> list[str]:
    """Returns a warning for each resource of which the floors promise more than is healthy."""
    return [
        f"Floors promise {from_milli(promised)} {resource}, but the healthy hardware has "
        f"{from_milli(healthy)}, so they are all scaled down."
        for resource, (promised, healthy) in sorted(state.tenancy.floors_short.items())
    ]


def _view(state: RegionState, account: Account) -> TenantView:
    tenancy, used = state.tenancy, account.used
    floor = {resource: amount for resource, amount in account.floor.items() if resource != OTHER_MODELS}
    by_model = {
        key: min(used.get(key, 0), amount) for key, amount in floor.items() if key.startswith("gpus/")
    }
    covered = {"gpus": sum(by_model.values())} | floor
    shares = {resource: used[resource] * unit for resource, unit in tenancy.units.items() if resource in used}
    dominant = max(shares, key=shares.__getitem__, default=None)
    children = [_view(state, child) for child in account.children]
    return TenantView(
        path=account.path,
        weight=account.tenant.weight,
        floor=_in_units(floor),
        ceiling=_in_units(account.ceiling),
        used=_in_units(used),
        borrowed=_in_units(
            {key: used[key] - amount for key, amount in covered.items() if used.get(key, 0) > amount}
        ),
        dominant_resource=dominant,
        share=shares[dominant] / tenancy.whole if dominant else 0,
        waiting_jobs=state.count_waiting(account) + sum(child.waiting_jobs for child in children),
        children=children,
    )


def _in_units(amounts: Amounts) -> dict[str, float]:
    return {resource: from_milli(amount) for resource, amount in sorted(amounts.items())}
