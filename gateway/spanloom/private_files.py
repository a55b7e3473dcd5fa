"""Writes files that no other user can read, even while they are being written."""

import os
from pathlib import Path
from typing import BinaryIO


def create_private(path: Path) -> BinaryIO:
    path.unlink(missing_ok=True)  # or it would keep its old mode
    return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")


def write_private(path: Path, content: bytes) -> None:
    """Replaces the file atomically, so that a crash leaves either the old content or the new."""
    temporary = path.with_name(f"{path.name}.new")
    with create_private(temporary) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)
