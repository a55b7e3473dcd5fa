"""Decides the commands about the region itself: its configuration, hardware, tokens and log."""

from msgspec.structs import asdict

from spanloom_gateway.core.commands import (
    OPERATOR,
    Configure,
    DeclareLost,
    Drain,
    Finalise,
    IssueToken,
    RefusedError,
    RenewToken,
    RevokeToken,
    SetSilent,
    Trust,
)
from spanloom_gateway.core.decide.circuits import check_switches
from spanloom_gateway.core.decide.handlers.calendar import check_config
from spanloom_gateway.core.decide.handlers.nodes import find_nodes
from spanloom_gateway.core.state.region import RegionState
from spanloom_gateway.core.state.tenancy import Tenancy
from spanloom_schemas.errors import describe_unknown
from spanloom_schemas.log.decisions import (
    ClusterFellSilent,
    ClusterHeard,
    ClusterLost,
    Decision,
    FormatFinalised,
    NodeJudged,
    NodesDrained,
    RegionConfigured,
    TokenIssued,
    TokenRenewed,
    TokenRevoked,
)


def drain(state: RegionState, command: Drain, now_s: float) -> list[Decision]:
    nodes = find_nodes(state, command.cluster, command.nodes, command.domain)
    return [NodesDrained(now_s, command.actor, command.cluster, nodes or None, command.drained)]


def trust(state: RegionState, command: Trust, now_s: float) -> list[Decision]:
    (node,) = find_nodes(state, command.cluster, (command.node,), ())
    return [NodeJudged(now_s, command.cluster, node, "trusted", actor=command.actor)]


def configure(state: RegionState, command: Configure, now_s: float) -> list[Decision]:
    # An edited file is recorded even if it was applied before, or the next start would see it as new.
    if command.config == state.config and command.actor != OPERATOR:
        return []
    accounts = Tenancy(command.config).accounts
    for job in state.jobs.by_age:
        account = accounts.get(job.tenant)
        if (job.outcome is None or job.attempt) and (account is None or account.children):
            raise RefusedError(
                "conflict",
                f"tenant {job.tenant} still has jobs, such as {job.spec.name}, "
                "so it cannot be removed or given children; cancel them, or wait until they end",
            )
    for attempt in state.attempts.values():
        if gone := [cluster for cluster in attempt.clusters if cluster not in command.config.clusters]:
            raise RefusedError(
                "conflict",
                f"cluster {gone[0]} still runs jobs, such as {attempt.job.spec.name}; drain it first",
            )
    # Once out of the region it could neither report nor be declared lost, and all would wait for it.
    awaited = state.contact.unconfirmed | {
        name for name, (report, _) in state.contact.unknown_parts.items() if report.parts
    }
    if gone := sorted(awaited.difference(command.config.clusters)):
        raise RefusedError(
            "conflict",
            f"cluster {gone[0]} may run jobs that the restored log has lost; keep it in the region until its "
            "edge says that it runs none, or you have declared it lost",
        )
    check_switches(state, command.config)
    if state.calendar:
        check_config(state, command.config)
    return [RegionConfigured(now_s, command.actor, command.config, command.file)]


def set_silent(state: RegionState, command: SetSilent, now_s: float) -> list[Decision]:
    if command.silent == (command.cluster in state.silent):
        return []
    return [(ClusterFellSilent if command.silent else ClusterHeard)(now_s, command.cluster)]


def declare_lost(state: RegionState, command: DeclareLost, now_s: float) -> list[Decision]:
    if command.cluster not in state.config.clusters:
        raise RefusedError("not_found", describe_unknown("cluster", command.cluster, state.config.clusters))
    if command.cluster not in state.silent:
        raise RefusedError(
            "conflict", f"{command.cluster} is still heard from, so it is not lost; to empty it, drain it"
        )
    return [ClusterLost(now_s, command.actor, command.cluster)]


def issue_token(state: RegionState, command: IssueToken, now_s: float) -> list[Decision]:
    for grant in command.grants:
        if (grant.role == "member") != (grant.tenant is not None):
            raise RefusedError(
                "invalid_grant", "grants: a member needs a tenant, and no other role takes one"
            )
        if grant.tenant is not None and grant.tenant not in state.accounts:
            raise RefusedError(
                "unknown_tenant",
                f"grants: {describe_unknown('tenant', grant.tenant, filter(None, state.accounts))}",
            )
    return [TokenIssued(now_s, **asdict(command))]


def renew_token(state: RegionState, command: RenewToken, now_s: float) -> list[Decision]:
    if (token := state.tokens.get(command.token)) is None:
        raise RefusedError("not_found", f"there is no token {command.token!r}")
    if command.lasts_s is not None:
        return [TokenRenewed(now_s, command.actor, command.token, now_s + command.lasts_s)]
    if token.expires_s is None:
        raise RefusedError("conflict", "this token does not expire, so it needs no renewal")
    if token.renewal is None or not now_s < token.expires_s < token.renewal.until_s:
        further = " any further" if token.renewal else ""
        raise RefusedError("conflict", f"only an admin can renew this token{further}")
    expires_s = min(now_s + token.renewal.lasts_s, token.renewal.until_s)
    return [TokenRenewed(now_s, command.actor, command.token, max(expires_s, token.expires_s))]


def revoke_token(state: RegionState, command: RevokeToken, now_s: float) -> list[Decision]:
    if command.token not in state.tokens:
        raise RefusedError("not_found", f"there is no token {command.token!r}")
    return [TokenRevoked(now_s, command.actor, command.token)]


def finalise(state: RegionState, command: Finalise, now_s: float) -> list[Decision]:
    return [FormatFinalised(now_s, **asdict(command))] if command.format > state.log.format else []
