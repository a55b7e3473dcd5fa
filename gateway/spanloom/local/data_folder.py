"""The data folder of `spanloom up`: its lock, its admin token and its copies of the region."""

import contextlib
import fcntl
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from spanloom.daemon import read_admin_token
from spanloom.errors import CommandError
from spanloom.private_files import write_private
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
        """Creates a subfolder that only this user can read, as the log and workers' output hold secrets."""
        folder = self.path / name
        folder.mkdir(mode=0o700, exist_ok=True)
        return folder

    @contextlib.contextmanager
    def locked(self) -> Iterator[int]:
        """Locks the folder, and yields the descriptor. Children inherit it, and so hold the lock too."""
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
        """Returns the last region that the gateway accepted."""
        return _read_region(self._last_file)

    def named_region(self) -> Region | None:
        """Returns the region file's content at the last start that named one, without later `apply`s."""
        return _read_region(self._named_file)

    def offered_region(self) -> Region:
        """Returns the region of the latest start or `apply`, accepted or not. The children run this one."""
        if region := _read_region(self._offered_file):
            return region
        raise CommandError(f"{self.path} no longer holds a region")

    def offer_stamp(self) -> tuple[int, int] | None:
        """Returns a value that changes with each new offer, and is cheaper to poll than the offer itself."""
        with contextlib.suppress(FileNotFoundError):
            status = self._offered_file.stat()
            return status.st_ino, status.st_mtime_ns
        return None

    def offer(self, region: Region) -> None:
        """Saves the region for the children, so that one that restarts ignores edits to the region file."""
        last = self.last_region()
        if last and last.config.name != region.config.name:
            raise InputError(
                f"holds region {last.config.name!r}, not {region.config.name!r}. "
                "Choose another folder with --data.",
                source=str(self.path),
            )
        _write_region(self._offered_file, region)

    def mark_accepted(self, named: Region | None) -> None:
        """Records that the gateway has accepted the offered region."""
        _write_region(self._last_file, self.offered_region())
        if named:
            _write_region(self._named_file, named)

    def restarted_by(self, change: RegionChange) -> list[str]:
        """Returns the clusters whose edges the change would restart."""
        before = self.offered_region().hardware
        return [name for name, new in change.hardware.items() if needs_restart(before.get(name, new), new)]

    def save_change(self, change: RegionChange) -> None:
        """Saves a change that the gateway has applied, which makes `up` start and stop edges to match."""
        known = self.offered_region().hardware | change.hardware
        self.offer(Region(change.config, {name: known.get(name, _NO_HARDWARE) for name in change.clusters}))
        self.mark_accepted(None)

    def admin_token(self) -> str:
        if not self.token_file.exists():
            write_private(self.token_file, f"{secrets.token_hex(32)}\n".encode())
        self.token_file.chmod(0o600)
        return read_admin_token(self.token_file)


def needs_restart(old: ClusterHardware, new: ClusterHardware) -> bool:
    """Returns whether an edge must restart for the new hardware. A change of links alone needs none."""
    return msgspec.structs.replace(old, links=new.links) != new


def _read_region(path: Path) -> Region | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Region)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        cause = f"is damaged ({error}). Delete it, and name the region file again."
        raise InputError(cause, source=str(path)) from error


def _write_region(path: Path, region: Region) -> None:
    """Leaves an unchanged file alone, so that a region can start again on a full disk."""
    content = msgspec.json.encode(region)
    if path.exists() and path.read_bytes() == content:
        return
    try:
        write_private(path, content)
    except OSError as error:
        raise CommandError(f"{path} cannot be written: {error.strerror}") from error


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
