"""Runs NATS, the gateway and an edge for each cluster, on loopback."""

import contextlib
import logging
import os
import secrets
import shlex
import shutil
import socket
import sys
import urllib.parse
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from spanloom.client import CommandClient
from spanloom.client.address import GatewayAddress, advertise
from spanloom.errors import ClientError, CommandError
from spanloom.local.data_folder import DataFolder, needs_restart
from spanloom.local.nats_server import find_or_install
from spanloom.local.supervisor import StopRequestedError, Supervisor
from spanloom.private_files import create_private
from spanloom.settings import LOOPBACK, NATS_URL_VARIABLE
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.hardware import ClusterHardware
from spanloom_schemas.spec.region import Region
from spanloom_schemas.spec.region_merge import merge_edits
from spanloom_schemas.spec.webhooks import Webhook
from spanloom_schemas.wire.fabric_driver import DriverAddress

DRIVER_VARIABLE = "_SPANLOOM_FABRIC_DRIVER"  # passes the fabric driver's address to the gateway
WEBHOOKS_VARIABLE = "_SPANLOOM_WEBHOOKS"

_NATS_PORT = 4222
_CONNECT_TIMEOUT_S = 5
# NATS and the gateway each read their whole history before they are ready.
_START_TIMEOUT_S = 300

# Without `sync_interval`, NATS acknowledges a write up to two minutes before it is on disk.
# Without `max_file_store`, it sets its limit by the space that is free at its start, and keeps to that.
# Without a token, any user of this machine could write the log, and so run commands as this one.
_NATS_CONFIG = """\
listen: "{host}:{port}"
jetstream {{ sync_interval: always, max_file_store: {disk_bytes} }}
authorization {{ token: "{token}", timeout: 10 }}
"""

_log = logging.getLogger(__name__)


def run_region(
    region: Region,
    source: Path | None,
    data: DataFolder,
    *,
    port: int,
    nats_url: str | None,
    max_processes: int,
    fabric_driver: DriverAddress | None,
    webhooks: tuple[Webhook, ...],
    on_ready: Callable[[Region, str], None],
) -> None:
    """Runs the region, and returns once a signal has stopped everything.

    `source` is the region's file, or None if the region came from the data folder. `on_ready` is called with
    the running region and the gateway's URL.
    """
    with contextlib.suppress(StopRequestedError), contextlib.ExitStack() as stack:
        lock_descriptor = stack.enter_context(data.locked())
        binary = None if nats_url else find_or_install()
        if nats_url:
            _check_listening(nats_url)
        port = _check_free(port)
        running = _region_to_run(region, source, data)
        data.offer(running)
        if fabric_driver is None and (running.config.switches or running.config.partition_keys):
            _log.info("With no --fabric-driver, circuits and partition keys are only modelled.")
        address = GatewayAddress(f"http://{LOOPBACK}:{port}", data.admin_token())
        supervisor = stack.enter_context(Supervisor(data.subfolder("logs"), lock_descriptor))
        try:
            stack.enter_context(advertise(address))
        except OSError as error:
            _log.warning("Clients will need SPANLOOM_URL and SPANLOOM_TOKEN to find this region: %s", error)

        # The URL goes in the environment, because anyone can read a process's arguments.
        env = {NATS_URL_VARIABLE: _start_nats(supervisor, binary, data, port) if binary else str(nats_url)}
        for_gateway = {DRIVER_VARIABLE: fabric_driver, WEBHOOKS_VARIABLE: webhooks}
        supervisor.start_stage(
            {"gateway": _child_command("gateway", data.path, port, "--", source or data.path)},
            env | {name: msgspec.json.encode(value).decode() for name, value in for_gateway.items()},
        )
        # An edge reports its hardware at once, and nothing of a region that is refused may reach the log.
        client = CommandClient(address.url, address.token)
        try:
            supervisor.wait_until(lambda: client.answers("/v1/region"), "the gateway", _START_TIMEOUT_S)
        except CommandError as error:
            raise _with_restore_command(error, data, has_own_nats=nats_url is None) from None
        data.mark_accepted(region if source else None)
        edges = _Edges(supervisor, data, env, max_processes)
        edges.reconcile()
        supervisor.wait_until(lambda: _is_serving(client), "the region", _START_TIMEOUT_S)
        on_ready(running, address.url)
        supervisor.keep_running(edges.reconcile)


@contextlib.contextmanager
def run_nats_only(data: DataFolder) -> Iterator[str]:
    """Runs only the data folder's NATS server, and yields its URL."""
    with data.locked() as lock_descriptor, Supervisor(data.subfolder("logs"), lock_descriptor) as supervisor:
        yield _start_nats(supervisor, find_or_install(), data)


def _is_serving(client: CommandClient) -> bool:
    """A region whose log is full must still come up, so that its jobs can be cancelled."""
    with contextlib.suppress(ClientError):
        return bool(client.get("/readyz", bytes, local="true"))
    return False


def _with_restore_command(error: CommandError, data: DataFolder, *, has_own_nats: bool) -> CommandError:
    """If the gateway's last words advise a restore, adds the command that restores this folder."""
    if "`spanloom restore`" not in str(error):
        return error
    arguments = ["--data", str(data.path)] if has_own_nats else [str(data.archive), "--nats-url", "URL"]
    return CommandError(f"{error}\nTo restore this folder, run: spanloom restore {shlex.join(arguments)}")


def _region_to_run(region: Region, source: Path | None, data: DataFolder) -> Region:
    """Returns the region as last applied, with the edits made to its file since the last start."""
    last, named = data.last_region(), data.named_region()
    if source is None or last is None or named is None or region.config.name != last.config.name:
        return region
    try:
        config = merge_edits(named.config, region.config, last.config)
    except InputError as error:
        raise error.within(str(source)) from None
    edited = {name: nodes for name, nodes in region.hardware.items() if nodes != named.hardware.get(name)}
    hardware = region.hardware | last.hardware | edited
    return Region(config, {name: hardware[name] for name in config.clusters})


class _Edges:
    """Keeps one edge running for each cluster of the offered region, which `spanloom apply` may change."""

    def __init__(
        self, supervisor: Supervisor, data: DataFolder, env: dict[str, str], max_processes: int
    ) -> None:
        self._supervisor, self._data, self._env, self._max_processes = supervisor, data, env, max_processes
        self._stamp: tuple[int, int] | None = None
        self._running: dict[str, ClusterHardware] = {}
        supervisor.start_stage({}, env)

    def reconcile(self) -> None:
        stamp = self._data.offer_stamp()
        if stamp in (self._stamp, None):
            return
        self._stamp, desired = stamp, self._data.offered_region().hardware
        kept = {
            name
            for name, old in self._running.items()
            if name in desired and not needs_restart(old, desired[name])
        }
        self._supervisor.remove_from_stage([f"edge-{name}" for name in self._running if name not in kept])
        self._supervisor.add_to_stage(
            {f"edge-{name}": self._command(name) for name in desired if name not in kept}, self._env
        )
        self._running = desired

    def _command(self, cluster: str) -> list[str]:
        return _child_command("edge", self._data.path, cluster, self._max_processes)


def _start_nats(supervisor: Supervisor, binary: Path, data: DataFolder, gateway_port: int = 0) -> str:
    store = data.subfolder("nats")
    config = store / "nats.conf"
    port, token = gateway_port, secrets.token_hex(32)
    while port == gateway_port:  # which is still free, so the system may offer it
        port = _check_free(0)
    text = _NATS_CONFIG.format(
        host=LOOPBACK, port=port, token=token, disk_bytes=shutil.disk_usage(store).total
    )
    with create_private(config) as file:  # in the last one's room, as the disk may be full
        file.write(text.encode())
    supervisor.start_stage({"nats": [binary, "--config", config, "--store_dir", store]}, {})
    supervisor.wait_until(lambda: _is_listening(LOOPBACK, port), "nats-server", _START_TIMEOUT_S)
    return f"nats://{token}@{LOOPBACK}:{port}"


def _child_command(*arguments: object) -> list[str]:
    # -P keeps the user's working folder off the import path.
    return [sys.executable, "-P", "-m", "spanloom.cli.child", *map(str, arguments)]


def _check_free(port: int) -> int:
    """Returns the port if it is free, or any free port for 0."""
    try:
        with socket.create_server((LOOPBACK, port)) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise CommandError(f"cannot listen on port {port}: {cause}. Choose another with --port.") from error


def _check_listening(nats_url: str) -> None:
    """Fails early on a mistyped address, for which the gateway and the edges would wait for ever."""
    parts = urllib.parse.urlsplit(nats_url)
    host, port = parts.hostname or "", parts.port or _NATS_PORT
    if not _is_listening(host, port):
        raise CommandError(f"no NATS server answers at {host}:{port}. Start it, or leave out --nats-url.")


def _is_listening(host: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((host, port), _CONNECT_TIMEOUT_S):
        return True
    return False
