"""`token` and `whoami`: issue, list and revoke API tokens, and show the caller's roles."""

from collections.abc import Sequence
from datetime import UTC, datetime

import click

from spanloom.cli.options import json_option, validate_options
from spanloom.cli.output import echo, print_json, print_table, warn
from spanloom.client import connect
from spanloom.client.routes import segment
from spanloom_schemas.api.access import Identity, NewToken, TokenList, TokenRequest, TokenView
from spanloom_schemas.spec.access import Grant

_DAY_S = 86400


@click.group()
def token() -> None:
    """Issue, list and revoke API tokens."""


@token.command()
@click.argument("holder")
@click.option("--member", "tenants", metavar="TENANT", multiple=True, help="Of this subtree. Repeatable.")
@click.option("--auditor", is_flag=True, help="Reads every tenant's jobs, and the log.")
@click.option("--admin", is_flag=True, help="May do anything.")
@click.option(
    "--days", type=click.FloatRange(0, 36500, min_open=True), help="Until it expires; by default, never."
)
@json_option
def create(
    holder: str, tenants: tuple[str, ...], auditor: bool, admin: bool, days: float | None, as_json: bool
) -> None:
    """Print a new token, this once. The log names HOLDER as the actor of what is done with it."""
    grants = [{"role": "member", "tenant": tenant} for tenant in tenants]
    grants += [{"role": "auditor"}] * auditor + [{"role": "admin"}] * admin
    if not grants:
        raise click.UsageError("give it a role: --member TENANT, --auditor or --admin")
    keys = {"holder": holder, "grants": grants, "lasts_s": days and days * _DAY_S}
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
            (view.id, view.holder, _roles(view.grants), view.issued_by, _expiry(view.expires_s))
            for view in found.tokens
        )
        print_table(("ID", "HOLDER", "ROLES", "ISSUED BY", "EXPIRES"), rows)
    else:
        echo("No tokens.")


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


def _expiry(at_s: float | None) -> str:
    return "never" if at_s is None else f"{datetime.fromtimestamp(at_s, UTC):%Y-%m-%d %H:%M} UTC"
