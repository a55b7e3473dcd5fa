"""The NATS names of one region."""

from spanloom_schemas.values import Message

FORMAT_VERSION = 1
# NATS closes the connection of a client that sends over 1 MiB, headers included.
MAX_MESSAGE_BYTES = 1_000_000


class Subjects(Message, frozen=True):
    """Methods that take a cluster also take `*`, to subscribe to all."""

    region: str

    @property
    def stream(self) -> str:
        return f"spanloom-{self.region}"

    @property
    def log(self) -> str:
        return f"spanloom.{self.region}.log.>"

    @property
    def decisions(self) -> str:
        return f"spanloom.{self.region}.log.decisions"

    def observations(self, cluster: str) -> str:
        return f"spanloom.{self.region}.log.observations.{cluster}"

    def assignments(self, cluster: str) -> str:
        return f"spanloom.{self.region}.assignments.{cluster}"

    def heartbeats(self, cluster: str) -> str:
        return f"spanloom.{self.region}.heartbeats.{cluster}"

    def worker_logs(self, cluster: str) -> str:
        return f"spanloom.{self.region}.worker-logs.{cluster}"
