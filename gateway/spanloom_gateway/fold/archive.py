"""Stores the log as a folder of gzipped exports, each named by its first sequence.

Only the last file changes, and it is replaced atomically, so it never holds half a record.
"""

import contextlib
import fcntl
import gzip
import io
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from spanloom_gateway.fold.export import Extent, Line, open_export, read_lines, write_line
from spanloom_schemas.errors import InputError
from spanloom_schemas.log.chain import ORIGIN, BrokenLogError, Chain, Head, Tip
from spanloom_schemas.log.records import Entry

_DIGITS = 12
_SUFFIX = ".jsonl.gz"
_MAX_FILE_BYTES = 512 * 1024  # each append copies the last file, so it must stay small
_DAMAGED = (gzip.BadGzipFile, EOFError, zlib.error)

# What reading or writing an archive may raise.
ARCHIVE_ERRORS = (OSError, InputError, BrokenLogError)


class ArchiveBusyError(OSError):
    """Another process is writing to the archive, or has just done so."""


class Archive:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._cached_tip: tuple[tuple[Path, int], Tip] | None = None  # with the last file and its size

    def starts(self) -> list[int]:
        """Returns the first sequence of each file, in ascending order."""
        return sorted(int(path.name[:_DIGITS]) for path in self.folder.glob("[0-9]" * _DIGITS + _SUFFIX))

    def texts(self) -> Iterator[bytes]:
        """Yields the lines of all the files, which together form one export."""
        for start in self.starts():
            yield from self._texts(start)

    def lines(self, start: int) -> list[Line]:
        """Returns the parsed lines of the file that begins at sequence `start`."""
        return list(read_lines(self._texts(start)))

    def head_before(self, sequence: int) -> Head:
        """Returns the latest archived head at or before `sequence`."""
        start = max((start for start in self.starts() if start <= sequence), default=None)
        if start is None:
            return ORIGIN
        line = [line for line in self.lines(start) if line.sequence <= sequence][-1]
        return Head(line.sequence, line.chain)

    def tip(self) -> Tip | None:
        if not (starts := self.starts()):
            return None
        stamp = _stamp(self._path(starts[-1]))
        if self._cached_tip is None or self._cached_tip[0] != stamp:
            *earlier, last = self.lines(starts[-1])
            previous = last.export.previous if last.export else earlier[-1].chain if earlier else ORIGIN.hash
            self._cached_tip = stamp, Tip(Head(last.sequence - 1, previous), Head(last.sequence, last.chain))
        return self._cached_tip[1]

    def head(self) -> Head:
        tip = self.tip()
        return tip.head if tip else ORIGIN

    def append(self, after: Head, entries: Sequence[Entry]) -> Head:
        """Writes the entries durably and returns the new head. The archive must end at `after`."""
        return self._append(after, after, entries)

    def file_with(self, sequence: int) -> bytes:
        """Returns the file that holds a sequence, or the first one if earlier files were moved away."""
        starts = self.starts()
        start = max((start for start in starts if start <= sequence), default=min(starts, default=1))
        return self._path(start).read_bytes()

    def append_file(self, after: Head, file: bytes) -> Head:
        """Appends what another archive's file holds past `after`. An empty archive begins where that does."""
        try:
            texts = io.BytesIO(gzip.decompress(file))
        except _DAMAGED as error:
            raise BrokenLogError(
                after.sequence + 1, f"the other archive's file is damaged: {error}"
            ) from None
        chain, checked = open_export(texts, noted=after if after.sequence else None)
        previous = after if after.sequence else chain.head
        entries = [entry for entry in checked if entry.sequence > after.sequence]
        if not entries:
            raise BrokenLogError(after.sequence + 1, "the other archive lacks it")
        return self._append(after, previous, entries)

    def _append(self, end: Head, after: Head, entries: Sequence[Entry]) -> Head:
        chain, texts = Chain(after), []
        extent: Extent | None = Extent(after.hash, entries[-1].sequence)
        for entry in entries:
            previous = chain.head
            chain.extend(entry)
            texts.append(write_line(entry, chain.head.hash, extent, redact=False))
            extent = None
        member = gzip.compress(b"".join(texts), compresslevel=6, mtime=0)
        with self._locked():
            if self.head() != end:
                raise ArchiveBusyError(f"another process has written to {self.folder}")
            path = self._path(max(self.starts(), default=entries[0].sequence))
            existing = path.read_bytes() if path.exists() else b""
            if len(existing) >= _MAX_FILE_BYTES:
                path, existing = self._path(entries[0].sequence), b""
            _write_atomically(path, existing + member)
            self._cached_tip = _stamp(path), Tip(previous, chain.head)
        return chain.head

    def _path(self, start: int) -> Path:
        return self.folder / f"{start:0{_DIGITS}}{_SUFFIX}"

    def _texts(self, start: int) -> Iterator[bytes]:
        path = self._path(start)
        try:
            with gzip.open(path) as file:
                yield from file
        except _DAMAGED as error:
            raise BrokenLogError(
                start, f"the file that begins with it, {path.name}, is damaged: {error}"
            ) from None

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Holds the folder's lock. Raises ArchiveBusyError if it is taken, since its holder may be paused."""
        if not self.folder.is_dir():
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            _sync_folder(self.folder.parent)
        with open(self.folder / "lock", "ab", opener=_open_private) as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ArchiveBusyError(f"another process is writing to {self.folder}") from None
            yield


def _stamp(path: Path) -> tuple[Path, int]:
    return path, path.stat().st_size


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _write_atomically(path: Path, content: bytes) -> None:
    temporary = path.with_name("draft")
    with open(temporary, "wb", opener=_open_private) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)
    _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
