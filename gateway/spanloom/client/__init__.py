"""The clients of the HTTP API. The command line uses the blocking one, which does not import asyncio."""

from spanloom.client.address import is_header_safe
from spanloom.client.blocking import Client, CommandClient, connect
from spanloom.errors import RefusalError, UnavailableError

__all__ = ["Client", "CommandClient", "RefusalError", "UnavailableError", "connect", "is_header_safe"]
