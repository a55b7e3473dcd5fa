"""The runtime's errors."""


class GatewayError(Exception):
    """The gateway cannot start or continue. The message is for its operator."""


class ConfigRefusedError(GatewayError):
    """The region cannot take the configuration that the gateway was started with."""


class DeposedError(Exception):
    """Another gateway has become the leader."""


class UnavailableError(Exception):
    """The request cannot be served now, and may be sent again."""
