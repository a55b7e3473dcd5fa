"""The NATS names of one region."""

from spanloom_schemas.values import Message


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


def beacons_subject(subjects: Subjects) -> str:
    return f"spanloom.{subjects.region}.gateways.beacons"


def leader_subject(subjects: Subjects, epoch: int) -> str:
    """One for each epoch, so that nothing meant for a leader reaches the one that it deposed."""
    return f"spanloom.{subjects.region}.gateways.leader.{epoch}"


def monitor_subject(subjects: Subjects, cluster: str) -> str:
    """Takes a packed MonitorRequest, and answers with a MonitorReply."""
    return f"spanloom.{subjects.region}.monitor.{cluster}"
