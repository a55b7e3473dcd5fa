"""The bed's clusters and nodes, with their addresses. All of them are in its own network namespaces."""

import os
from dataclasses import dataclass
from pathlib import Path

ROUTER = "10.0.0.1"
REGISTRY = f"{ROUTER}:5000"
NATS_HOST = "nats.example.org"
GPUS_PER_NODE = 8


def bed_folder():
    return Path(os.environ["SPANLOOM_BED"])


@dataclass(frozen=True)
class Hall:
    name: str
    number: int

    @property
    def folder(self):
        return bed_folder() / self.name

    @property
    def kubeconfig(self):
        return self.folder / "admin.kubeconfig"

    @property
    def address(self):
        """Of its API server and its DNS server."""
        return f"10.0.{self.number}.1"

    @property
    def nodes(self):
        return [Node(self, index) for index in range(3)]


@dataclass(frozen=True)
class Node:
    hall: Hall
    index: int

    @property
    def name(self):
        return f"{self.hall.name[-1]}{self.index}"

    @property
    def folder(self):
        return self.hall.folder / self.name

    @property
    def address(self):
        return f"10.0.{self.hall.number}.{10 + self.index}"

    @property
    def pod_range(self):
        return f"10.{self.hall.number}.{self.index}.0/24"

    @property
    def has_gpus(self):
        return self.index > 0


HALL_A, HALL_B = HALLS = Hall("hall-a", 1), Hall("hall-b", 2)
NODES = {node.name: node for hall in HALLS for node in hall.nodes}
