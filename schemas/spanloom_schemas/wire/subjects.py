"""The NATS subjects of one region."""

import hashlib

from spanloom_schemas.values import Message


class Subjects(Message, frozen=True):
    """The subjects of the log and the edges. A method that takes a cluster also takes `*`, for all."""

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

    def submissions(self, cluster: str) -> str:
        return f"spanloom.{self.region}.submissions.{cluster}"

    def worker_logs(self, cluster: str) -> str:
        return f"spanloom.{self.region}.worker-logs.{cluster}"

    def sessions(self, cluster: str) -> str:
        return f"spanloom.{self.region}.sessions.{cluster}"


def beacons_subject(subjects: Subjects) -> str:
    return f"spanloom.{subjects.region}.gateways.beacons"


def leader_subject(subjects: Subjects, epoch: int) -> str:
    """Returns the subject of one epoch's leader, so that a deposed leader gets none of its requests."""
    return f"spanloom.{subjects.region}.gateways.leader.{epoch}"


def archive_subject(subjects: Subjects, gateway: str) -> str:
    """Returns the subject on which a gateway answers an ArchiveRequest. Its name may hold any character."""
    return f"spanloom.{subjects.region}.archives.{hashlib.sha256(gateway.encode()).hexdigest()}"


def reserve_stream(subjects: Subjects) -> str:
    """Returns a name that no region's log can have, because this stream gets deleted."""
    return f"spanloom_reserve-{subjects.region}"


def reserve_subject(subjects: Subjects, part: str) -> str:
    return f"spanloom.{subjects.region}.reserve.{part}"


def monitor_subject(subjects: Subjects, cluster: str) -> str:
    """Returns the subject on which an edge answers a packed MonitorRequest with a MonitorReply."""
    return f"spanloom.{subjects.region}.monitor.{cluster}"
