"""Fits the gateway's largest messages under NATS's limit. Small ones stay readable JSON."""

import zlib

_COMPRESS_ABOVE_BYTES = 128 * 1024


def pack(json: bytes) -> bytes:
    return zlib.compress(json, level=1) if len(json) > _COMPRESS_ABOVE_BYTES else json


def unpack(message: bytes) -> bytes:
    """Only for what a gateway wrote: edges send plain JSON, so theirs cannot expand."""
    return message if message.startswith(b"{") else zlib.decompress(message)


FORMAT_VERSION = 1


# NATS closes the connection of a client that sends over 1 MiB, headers included.
MAX_MESSAGE_BYTES = 1_000_000
