"""How much defragmentation has moved lately, and when it is worth looking for moves again."""

from collections import deque

from spanloom_schemas.spec.region import Policy

_HOUR_S = 3600
_PAUSE_S = 60


class Moves:
    def __init__(self) -> None:
        self.counted: deque[tuple[float, int]] = deque()  # when each stops counting, and its GPUs
        # A search for moves takes milliseconds, so rounds pause after one that fails. The log does not know.
        self._paused_until_s: float = 0
        self._missed_a_look = False

    def add(self, at_s: float, gpus: int) -> None:
        while self.counted and self.counted[0][0] <= at_s:
            self.counted.popleft()
        self.counted.append((at_s + _HOUR_S, gpus))

    def allowance(self, policy: Policy, now_s: float) -> int:
        return policy.defrag_gpus_per_hour - sum(gpus for until_s, gpus in self.counted if until_s > now_s)

    def may_look(self, now_s: float) -> bool:
        self._missed_a_look = now_s < self._paused_until_s
        return not self._missed_a_look

    def looked_in_vain(self, now_s: float) -> None:
        self._paused_until_s = now_s + _PAUSE_S

    def next_chance_s(self, now_s: float) -> float | None:
        if self._missed_a_look and now_s < self._paused_until_s:
            return self._paused_until_s
        return next((until_s for until_s, _ in self.counted if until_s > now_s), None)
