"""Refuses, at once, a job that names what the region lacks or that could never run in it."""

from collections.abc import Collection

from msgspec import Struct

from spanloom_gateway.core.commands import RefusedError
from spanloom_gateway.core.decide.booking import AtCeiling, min_charges, within_ceilings
from spanloom_gateway.core.decide.validation import check_job
from spanloom_gateway.core.demand import Demand, demand_of
from spanloom_gateway.core.elasticity import resized, sizes_of, sizes_to_try
from spanloom_gateway.core.placement.diagnosis.wording import describe_never_fits
from spanloom_gateway.core.placement.options import options_for
from spanloom_gateway.core.state.accounts import Account
from spanloom_gateway.core.state.floors import OTHER_MODELS, tested_by_floor
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.slices import as_gang
from spanloom_schemas.errors import describe_unknown
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.hardware import IMPLIED_LEVELS, Vendor
from spanloom_schemas.spec.job import JobSpec
from spanloom_schemas.spec.region import DEFAULT_TENANT
from spanloom_schemas.values import from_milli


class ResolvedJob(Struct, frozen=True):
    """A job that is well formed and names only what exists."""

    spec: JobSpec
    account: Account
    vendor: Vendor | None  # from the policy
    demand: Demand


def resolve(state: RegionState, spec: JobSpec) -> ResolvedJob:
    """Checks the job, and looks up what it names. Raises RefusedError."""
    check_job(spec)
    given, spec = spec, as_gang(spec)
    account = _find_account(state, spec)
    for key, names in (("clusters", spec.clusters or ()), ("per_cluster", spec.per_cluster)):
        for name in names:
            _require_known(key, "cluster", name, state.config.clusters)
    for name in spec.storage:
        _require_known("storage", "volume", name, [volume.name for volume in state.config.storage])
    if (spec.within or spec.groups_within) and _all_reported(state, state.config.clusters):
        declared = (level for cluster in state.clusters.values() for level in cluster.inventory.levels)
        levels = list(dict.fromkeys((*IMPLIED_LEVELS, *declared)))
        bounds = {"within": spec.within} | {
            f"groups_within.{key}": at for key, at in spec.groups_within.items()
        }
        for key, level in bounds.items():
            _require_known(key, "level", level or "region", levels)
    vendor = _default_vendor(state, spec)
    demand = demand_of(spec, vendor, account.clusters, state.config, account.path)
    return ResolvedJob(given, account, vendor, demand)


def why_never(state: RegionState, account: Account, spec: JobSpec, demand: Demand) -> Reason | None:
    """Returns why no amount of waiting would start the job at any of its sizes, if that is certain."""
    reason = None
    for gpus in sizes_to_try(sizes_of(as_gang(spec)), 0, spec.gpus):
        sized = resized(demand, gpus)
        reason = _never_fits(state, account, sized) or (
            None if spec.preemptible else _never_inside_floor(state, account, sized)
        )
        if reason is None:
            break
    return reason


def _never_inside_floor(state: RegionState, account: Account, demand: Demand) -> Reason | None:
    floor, charges = account.full_floor, state.federation.cached(min_charges, demand).values()
    for amounts in (tested_by_floor(floor, charge) for charge in charges):
        if amounts and all(amount <= floor[resource] for resource, amount in amounts.items()):
            return None
    if floor and not charges:  # its clusters have not reported
        return None
    stated = ", ".join(f"{from_milli(amount)} {key}" for key, amount in floor.items() if key != OTHER_MODELS)
    return Reason(
        "outside_floor",
        f"preemptible: false is allowed only inside the floor of {account.path}, which is {stated or 'none'}",
    )


def _never_fits(state: RegionState, account: Account, demand: Demand) -> Reason | None:
    if not demand.clusters:
        return Reason(
            "no_cluster", "no cluster is allowed by the tenant, by `clusters` and by `storage` at once"
        )
    exceeded = account.exceeded_ceiling({"gpus": demand.gpus * 1000}, alone=True)
    if exceeded is None and _all_reported(state, demand.clusters):
        if not state.federation.cached(options_for, demand).could_fit:
            return describe_never_fits(state.federation, demand)
        narrowed = within_ceilings(state.federation, account, demand, alone=True)
        exceeded = (narrowed.account, narrowed.resource) if isinstance(narrowed, AtCeiling) else None
    if exceeded is None:
        return None
    owner, resource = exceeded
    ceiling = from_milli(owner.ceiling[resource])
    return Reason(
        "over_ceiling", f"the job alone needs more than {owner.path}'s ceiling of {ceiling} {resource}"
    )


def _all_reported(state: RegionState, clusters: Collection[str]) -> bool:
    return all(map(state.clusters.__contains__, clusters))


def _require_known(key: str, kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise RefusedError(f"unknown_{kind}", f"{key}: {describe_unknown(kind, name, known)}")


def _find_account(state: RegionState, spec: JobSpec) -> Account:
    path = spec.tenant or DEFAULT_TENANT
    account = state.accounts.get(path)
    if account is None or account.children:
        leaves = [leaf.path for leaf in state.accounts.values() if not leaf.children]
        if spec.tenant is None and len(leaves) == 1:
            account = state.accounts[leaves[0]]
        elif spec.tenant is None or account is not None:
            choices = ", ".join(
                [leaf for leaf in leaves if account is None or leaf.startswith(f"{path}/")][:10]
            )
            raise RefusedError("unknown_tenant", f"tenant: name one that has no children, such as {choices}")
        else:
            _require_known("tenant", "tenant", path, leaves)
    assert account is not None
    if spec.job_class not in account.classes:
        granted = ", ".join(account.classes) or "nothing"
        raise RefusedError(
            "class_not_granted", f"class: {account.path} may submit {granted}, not {spec.job_class}"
        )
    return account


def _default_vendor(state: RegionState, spec: JobSpec) -> Vendor | None:
    """Returns the vendor for a job that brings an image but names none: an image is built for one."""
    brings_image = spec.image or any(override.image for override in spec.per_cluster.values())
    if not brings_image or not spec.gpus or spec.accelerator.vendor or spec.accelerator.models:
        return None
    if state.config.policy.default_vendor:
        return state.config.policy.default_vendor
    vendors = {kind.profile.vendor for kind in state.federation.node_types() if kind.gpus}
    if len(vendors) > 1:
        raise RefusedError(
            "vendor_required",
            "accelerator: the region has two vendors, so a job with an image must name a vendor or a model",
        )
    return None
