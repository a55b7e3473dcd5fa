"""`token` and `whoami`: issue, list, renew and revoke API tokens, and show the caller's roles."""

from collections.abc import Sequence
from datetime import UTC, datetime

import click

from spanloom.cli.options import json_option, validate_options
from spanloom.cli.output import echo, print_json, print_table, warn
from spanloom.client import connect
from spanloom.client.routes import segment
from spanloom_schemas.api.access import Identity, NewToken, RenewalRequest, TokenList, TokenRequest, TokenView
from spanloom_schemas.spec.access import Grant

_DAY_S = 86400
_DAYS = click.FloatRange(0, 36500, min_open=True)


@click.group()
def token() -> None:
    """Issue, list, renew and revoke API tokens."""


@token.command()
@click.argument("holder")
@click.option("--member", "tenants", metavar="TENANT", multiple=True, help="Of this subtree. Repeatable.")
@click.option("--auditor", is_flag=True, help="Reads every tenant's jobs, and the log.")
@click.option("--admin", is_flag=True, help="May do anything.")
@click.option("--days", type=_DAYS, help="Until it expires; by default, never.")
@click.option("--renewable-days", type=_DAYS, help="Its holder may renew it until it is this old.")
@json_option
def create(
    holder: str,
    tenants: tuple[str, ...],
    auditor: bool,
    admin: bool,
    days: float | None,
    renewable_days: float | None,
    as_json: bool,
) -> None:
    """Print a new token, this once. The log names HOLDER as the actor of what is done with it."""
    grants = [{"role": "member", "tenant": tenant} for tenant in tenants]
    grants += [{"role": "auditor"}] * auditor + [{"role": "admin"}] * admin
    if not grants:
        raise click.UsageError("give it a role: --member TENANT, --auditor or --admin")
    keys = {"holder": holder, "grants": grants, "lasts_s": days and days * _DAY_S}
    keys["renewable_for_s"] = renewable_days and renewable_days * _DAY_S
    request = validate_options(keys, TokenRequest)
    issued = connect().call("POST", "/v1/tokens", NewToken, request)
    if as_json:
        print_json(issued)
    else:
        warn(f"Token {issued.id} for {issued.holder}: {_roles(issued.grants)}. It is not shown again.")
        echo(issued.token)


@token.command("list")
@json_option
def list_tokens(as_json: bool) -> None:
    """List the tokens that are not revoked."""
    found = connect().get("/v1/tokens", TokenList)
    if as_json:
        print_json(found)
    elif found.tokens:
        rows = (
            (view.id, view.holder, _roles(view.grants), view.issued_by, _lifetime(view))
            for view in found.tokens
        )
        print_table(("ID", "HOLDER", "ROLES", "ISSUED BY", "EXPIRES"), rows)
    else:
        echo("No tokens.")


@token.command()
@click.argument("token_id", metavar="[ID]", required=False)
@click.option("--days", type=_DAYS, help="With an ID: how long it lasts from now.")
@json_option
def renew(token_id: str | None, days: float | None, as_json: bool) -> None:
    """Renew your own token or, as an admin, any by its id. The token stays the same."""
    if token_id is None and days is None:
        renewed = connect().renew_token()
    elif token_id is not None and days is not None:
        request = validate_options({"lasts_s": days * _DAY_S}, RenewalRequest)
        renewed = connect().call("PATCH", f"/v1/tokens/{segment(token_id)}", TokenView, request)
    else:
        raise click.UsageError("give both an ID and --days or, for your own token, neither")
    if as_json:
        print_json(renewed)
    else:
        echo(f"Token {renewed.id} of {renewed.holder} expires at {_lifetime(renewed)}.")


@token.command()
@click.argument("token_id", metavar="ID")
@json_option
def revoke(token_id: str, as_json: bool) -> None:
    """Revoke a token. The jobs that it submitted run on."""
    revoked = connect().call("DELETE", f"/v1/tokens/{segment(token_id)}", TokenView)
    if as_json:
        print_json(revoked)
    else:
        echo(f"Revoked token {revoked.id} of {revoked.holder}.")


@click.command()
@json_option
def whoami(as_json: bool) -> None:
    """Say who the gateway takes you for, and with which roles."""
    identity = connect().get("/v1/identity", Identity)
    if as_json:
        print_json(identity)
    else:
        echo(f"{identity.actor}: {_roles(identity.grants)}")


def _roles(grants: Sequence[Grant]) -> str:
    return ", ".join(f"member of {grant.tenant}" if grant.tenant else grant.role for grant in grants)


def _lifetime(view: TokenView) -> str:
    renewable = f", renewable until {_expiry(view.renewable_until_s)}" if view.renewable_until_s else ""
    return _expiry(view.expires_s) + renewable


def _expiry(at_s: float | None) -> str:
    return "never" if at_s is None else f"{datetime.fromtimestamp(at_s, UTC):%Y-%m-%d %H:%M} UTC"
