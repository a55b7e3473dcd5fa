"""The errors that the command line reports with exit status 1. Bad input raises InputError instead."""


class CommandError(Exception):
    """A command was refused or failed. The message is for the user."""


class ClientError(CommandError):
    """A request failed. `code` is for programs, and the message for people."""

    retry_after_s: float = 0  # how long the gateway asked the caller to wait, with a 429

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(code, detail)
        self.code = code
        self._detail = detail

    def __str__(self) -> str:
        return self._detail


class RefusalError(ClientError):
    """The gateway refused the request, and recorded nothing."""


class UnavailableError(ClientError):
    """The gateway did not answer, so a change may or may not be recorded."""

    key: str | None = None  # the idempotency key with which a submission can safely be sent again
