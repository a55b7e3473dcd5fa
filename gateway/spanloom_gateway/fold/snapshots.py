"""Encodes and decodes snapshots as JSON compressed with zlib, whose checksum detects damage."""

import zlib

import msgspec

from spanloom_schemas.log.chain import Head, Tip
from spanloom_schemas.log.snapshot import SNAPSHOT_FORMAT, Snapshot
from spanloom_schemas.values import Message


class _Versioned(Message, frozen=True):
    format: int


def encode_snapshot(snapshot: Snapshot) -> bytes:
    return zlib.compress(msgspec.json.encode(snapshot), zlib.Z_BEST_SPEED)


def decode_snapshot(data: bytes) -> Snapshot:
    """Returns the snapshot. Raises ValueError if it is damaged, or its format is too new."""
    try:
        json = zlib.decompress(data)
        version = msgspec.json.decode(json, type=_Versioned).format
        if not 1 <= version <= SNAPSHOT_FORMAT:
            raise ValueError(f"it has format {version}, but this Spanloom reads up to {SNAPSHOT_FORMAT}")
        snapshot = msgspec.json.decode(json, type=Snapshot)
    except (zlib.error, msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"it is damaged: {error}") from None
    if not snapshot.earlier_hashes:
        raise ValueError("it follows no record")
    return snapshot


def tip_of(snapshot: Snapshot) -> Tip:
    """Returns the chain's heads before and after the snapshot's last entry."""
    return Tip(Head(snapshot.head.sequence - 1, snapshot.earlier_hashes[-1]), snapshot.head)
