"""What `spanloom up` keeps in its data folder."""

import contextlib
import fcntl
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from spanloom.errors import CommandError
from spanloom.local.private_files import write_private
from spanloom.services import read_token
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.hardware import ClusterHardware, Inventory
from spanloom_schemas.spec.region import Region, RegionChange

# After a SIGKILL, the last run's processes take a moment to go.
_LOCK_WAIT_S = 3
_LOCK_POLL_S = 0.05
_NO_HARDWARE = ClusterHardware(Inventory((), {}, ()))


class DataFolder(msgspec.Struct, frozen=True):
    path: Path

    @property
    def token_file(self) -> Path:
        return self.path / "admin.token"

    @property
    def archive(self) -> Path:
        return self.path / "archive"

    @property
    def _last_file(self) -> Path:
        return self.path / "last-region.json"

    @property
    def _offered_file(self) -> Path:
        return self.path / "offered-region.json"

    @property
    def _named_file(self) -> Path:
        return self.path / "named-region.json"

    def subfolder(self, name: str) -> Path:
        """Private even where the data folder is not, because the log and the workers' output hold secrets."""
        folder = self.path / name
        folder.mkdir(mode=0o700, exist_ok=True)
        return folder

    @contextlib.contextmanager
    def locked(self) -> Iterator[int]:
        """Gives the lock's descriptor. Children inherit it, so the folder is free only when all are gone."""
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = (self.path / "up.lock").open("ab")
        except OSError as error:
            raise InputError(f"cannot be the data folder: {error.strerror}", source=str(self.path)) from error
        with lock:
            deadline = time.monotonic() + _LOCK_WAIT_S
            while not _try_lock(lock.fileno()):
                if time.monotonic() > deadline:
                    raise CommandError(
                        f"{self.path} is in use by another `spanloom up`, or by a process that one left. "
                        "Stop it, or choose another folder with --data."
                    )
                time.sleep(_LOCK_POLL_S)
            yield lock.fileno()

    def last_region(self) -> Region | None:
        """The last that the gateway accepted."""
        return _read_region(self._last_file)

    def named_region(self) -> Region | None:
        """What the region file said at the last start that had one, whatever has been applied since."""
        return _read_region(self._named_file)

    def offered_region(self) -> Region:
        if region := _read_region(self._offered_file):
            return region
        raise CommandError(f"{self.path} no longer holds a region")

    def offer_stamp(self) -> tuple[int, int] | None:
        """Changes with each offer, and costs less to poll than the offer does to read."""
        with contextlib.suppress(FileNotFoundError):
            status = self._offered_file.stat()
            return status.st_ino, status.st_mtime_ns
        return None

    def offer(self, region: Region) -> None:
        """Children read this copy, so one that restarts is not surprised by an edit to the region file."""
        last = self.last_region()
        if last and last.config.name != region.config.name:
            raise InputError(
                f"holds region {last.config.name!r}, not {region.config.name!r}. "
                "Choose another folder with --data.",
                source=str(self.path),
            )
        write_private(self._offered_file, msgspec.json.encode(region))

    def remember(self, named: Region | None) -> None:
        """The gateway has accepted the offer."""
        write_private(self._last_file, msgspec.json.encode(self.offered_region()))
        if named:
            write_private(self._named_file, msgspec.json.encode(named))

    def restarted_by(self, change: RegionChange) -> list[str]:
        before = self.offered_region().hardware
        return [name for name, new in change.hardware.items() if needs_restart(before.get(name, new), new)]

    def save_change(self, change: RegionChange) -> None:
        known = self.offered_region().hardware | change.hardware
        self.offer(Region(change.config, {name: known.get(name, _NO_HARDWARE) for name in change.clusters}))
        self.remember(None)

    def admin_token(self) -> str:
        if not self.token_file.exists():
            write_private(self.token_file, f"{secrets.token_hex(32)}\n".encode())
        self.token_file.chmod(0o600)
        return read_token(self.token_file)


def needs_restart(old: ClusterHardware, new: ClusterHardware) -> bool:
    """Links change in the region's configuration, with no help from an edge."""
    return msgspec.structs.replace(old, links=new.links) != new


def _read_region(path: Path) -> Region | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Region)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        cause = f"is damaged ({error}). Delete it, and name the region file again."
        raise InputError(cause, source=str(path)) from error


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
