"""The tenant tree, as the API gives it."""

from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.floors import OTHER_MODELS
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.resources import Amounts
from spanloom_schemas.api.region import TenantTree, TenantView
from spanloom_schemas.values import from_milli


def tenant_tree(state: RegionState) -> TenantTree:
    return TenantTree([_view(state, child) for child in state.tenancy.root.children], floor_warnings(state))


def floor_warnings(state: RegionState) -> list[str]:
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
        floor=_written(floor),
        ceiling=_written(account.ceiling),
        used=_written(used),
        borrowed=_written(
            {key: used[key] - most for key, most in covered.items() if used.get(key, 0) > most}
        ),
        dominant_resource=dominant,
        share=shares[dominant] / tenancy.whole if dominant else 0,
        waiting_jobs=state.count_waiting(account) + sum(child.waiting_jobs for child in children),
        children=children,
    )


def _written(amounts: Amounts) -> dict[str, float]:
    return {resource: from_milli(amount) for resource, amount in sorted(amounts.items())}
