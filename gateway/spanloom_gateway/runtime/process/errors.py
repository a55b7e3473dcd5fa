"""How the runtime fails: for good, or for one request."""


class GatewayError(Exception):
    """The gateway cannot start, or cannot go on. The message is for its operator."""


class ConfigRefusedError(GatewayError):
    """The region cannot take the configuration that the gateway was started with."""


class DeposedError(Exception):
    """Another gateway has taken the fence."""


class UnavailableError(Exception):
    """The request cannot be served now, and may be sent again."""
