"""The recent failures that count against nodes, and the nodes that they have made suspect or closed."""

from bisect import bisect_right, insort
from math import inf
from operator import attrgetter

from spanloom_schemas.log.decisions import NodeBlamed, NodeJudged

_time = attrgetter("at_s")


class Offenders:
    """One cluster's."""

    def __init__(self) -> None:
        self.failures: list[NodeBlamed] = []  # oldest first
        self.judged: dict[str, NodeJudged] = {}  # by node, for those that are not trusted
        self.closed = 0  # how many of them
        self.oldest_s = inf  # of the failures behind those judgements
        self._by_node: dict[str, list[NodeBlamed]] = {}

    def against(self, node: str, since_s: float) -> list[NodeBlamed]:
        return [failure for failure in self._by_node.get(node, ()) if failure.at_s > since_s]

    def count(self, since_s: float) -> int:
        return len(self.failures) - bisect_right(self.failures, since_s, key=_time)

    def blame(self, failure: NodeBlamed) -> None:
        # A new leader's clock may be behind the old one's.
        insort(self.failures, failure, key=_time)
        insort(self._by_node.setdefault(failure.node, []), failure, key=_time)

    def expire(self, until_s: float) -> None:
        expired = bisect_right(self.failures, until_s, key=_time)
        for failure in self.failures[:expired]:
            del self._by_node[failure.node][0]
        del self.failures[:expired]

    def clear(self, node: str) -> None:
        if self._by_node.pop(node, None):
            self.failures = [failure for failure in self.failures if failure.node != node]

    def judge(self, event: NodeJudged) -> None:
        self.judged.pop(event.node, None)
        if event.standing != "trusted":
            self.judged[event.node] = event
        self.closed = sum(each.standing == "closed" for each in self.judged.values())
        self.oldest_s = min((each.oldest_s for each in self.judged.values()), default=inf)
