"""TODO: say what this module is for."""

from spanloom_schemas.values import Message


class Reason(Message, frozen=True):
    code: str  # for programs
    message: str  # for people
