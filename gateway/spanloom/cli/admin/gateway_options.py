"""The gateway's options, in groups that each reach the command as one or two parameters."""

import functools
import ssl
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from spanloom_schemas.api.access import DEFAULT_MAX_REQUESTS_PER_S
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.access import OidcConfig
from spanloom_schemas.wire.fabric_driver import DriverAddress


def access_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the authentication and TLS options, and passes them on as `access` and `tls`."""

    @click.option("--token-file", type=Path, metavar="FILE", required=True, help="Holds the admin token.")
    @click.option("--oidc", type=Path, metavar="FILE", help="Also accept an OpenID Connect issuer's tokens.")
    @click.option(
        "--most-requests-per-s",
        "max_requests_per_s",
        type=click.IntRange(min=1),
        metavar="N",
        default=DEFAULT_MAX_REQUESTS_PER_S,
        help="For each tenant.",
    )
    @click.option("--tls-cert", type=Path, metavar="FILE", help="Serve HTTPS with this PEM certificate.")
    @click.option("--tls-key", type=Path, metavar="FILE", help="Its key, unless the same file holds it.")
    @functools.wraps(command)
    def wrapper(
        *,
        token_file: Path,
        oidc: Path | None,
        max_requests_per_s: int,
        tls_cert: Path | None,
        tls_key: Path | None,
        **rest: Any,
    ) -> None:
        from spanloom.daemon import read_admin_token
        from spanloom_gateway.api.auth.authentication import AccessConfig
        from spanloom_schemas.parsing.documents import load_document

        if tls_key and not tls_cert:
            raise click.UsageError("--tls-key needs --tls-cert")
        tls = _server_context(tls_cert, tls_key) if tls_cert else None
        issuer = load_document(oidc, OidcConfig) if oidc else None
        access = AccessConfig(read_admin_token(token_file), issuer, max_requests_per_s)
        command(access=access, tls=tls, **rest)

    return wrapper


def _server_context(certificate: Path, key: Path | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate, key, password="")  # else OpenSSL would prompt for one
    except OSError as error:
        cause = f"expected a PEM certificate and its unencrypted key ({error.strerror})"
        raise InputError(cause, source=f"{certificate} and {key}" if key else str(certificate)) from None
    return context


def retention_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options for archives, snapshots and finished jobs, and passes them on as `retention`."""

    @click.option(
        "--archive",
        type=Path,
        metavar="DIR",
        help="Archive the log here, instead of in the state folder. Gateways may share one.",
    )
    @click.option("--no-archive", is_flag=True, help="Keep the whole log in NATS, until that is full.")
    @click.option(
        "--snapshot-every", type=click.IntRange(min=1), metavar="N", help="Events between snapshots."
    )
    @click.option(
        "--most-finished-jobs",
        "max_finished_jobs",
        type=click.IntRange(min=100),
        metavar="N",
        help="Older ones leave memory, and stay open to audit.",
    )
    @functools.wraps(command)
    def wrapper(**options: Any) -> None:
        from spanloom_gateway.runtime.log.live import Retention

        given = {name: options.pop(name) for name in Retention.__struct_fields__}
        command(retention=Retention(**{name: value for name, value in given.items() if value}), **options)

    return wrapper


def _driver_url(text: str) -> str:
    parts = urllib.parse.urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("expected an address such as https://fabric.example.org")
    if parts.username is not None or parts.query or parts.fragment:
        raise ValueError("expected no user, query or fragment; give a credential with --fabric-token-file")
    return text


def fabric_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the fabric driver's options, and passes them on as `fabric_driver`."""

    @click.option(
        "--fabric-driver",
        type=_driver_url,
        metavar="URL",
        help="The controller that sets optical circuits and partition keys.",
    )
    @click.option("--fabric-token-file", type=Path, metavar="FILE", help="Holds its bearer token.")
    @functools.wraps(command)
    def wrapper(*, fabric_driver: str | None, fabric_token_file: Path | None, **rest: Any) -> None:
        from spanloom.daemon import read_token

        if fabric_token_file and not fabric_driver:
            raise click.UsageError("--fabric-token-file needs --fabric-driver")
        token = read_token(fabric_token_file) if fabric_token_file else None
        command(fabric_driver=DriverAddress(fabric_driver, token) if fabric_driver else None, **rest)

    return wrapper


def webhooks_option(command: Callable[..., None]) -> Callable[..., None]:
    """Adds `--webhooks`, and passes on the file's entries as `webhooks`."""

    @click.option("--webhooks", type=Path, metavar="FILE", help="Where to send news of each tenant's jobs.")
    @functools.wraps(command)
    def wrapper(*, webhooks: Path | None, **rest: Any) -> None:
        from spanloom.daemon import read_webhooks

        command(webhooks=read_webhooks(webhooks) if webhooks else (), **rest)

    return wrapper
