"""The format version and the size limit of messages, and the compression that fits large ones under it."""

import zlib

FORMAT_VERSION = 2
# NATS closes the connection of a client that sends over 1 MiB, headers included.
MAX_MESSAGE_BYTES = 1_000_000
_COMPRESS_ABOVE_BYTES = 128 * 1024


def pack(json: bytes) -> bytes:
    """Returns the JSON, compressed if it is large."""
    return zlib.compress(json, level=1) if len(json) > _COMPRESS_ABOVE_BYTES else json


def unpack(message: bytes) -> bytes:
    """Reverses `pack`. Use it only on a gateway's messages, because it does not bound their expansion."""
    return message if message.startswith(b"{") else zlib.decompress(message)
