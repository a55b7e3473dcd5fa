"""A run's progress at a speed that may change, where 1 is its speed on a perfect fabric."""

from math import inf


class Pace:
    """Progress is in seconds at full speed. No time may be earlier than the last change of speed."""

    def __init__(self, from_s: float) -> None:
        self.from_s = from_s  # when its restart is over
        self.until_s = inf  # when it stopped working
        self.speed: float = 1
        self._changed_s = from_s
        self._progress_s: float = 0  # at that time

    def set_speed(self, speed: float, now_s: float) -> None:
        self._progress_s = self.progress_s(now_s)
        self._changed_s, self.speed = max(now_s, self.from_s), speed

    def stop(self, now_s: float) -> None:
        self.until_s = min(self.until_s, now_s)

    def progress_s(self, now_s: float) -> float:
        return self._progress_s + max(min(now_s, self.until_s) - self._changed_s, 0) * self.speed

    def elapsed_s(self, now_s: float) -> float:
        return max(min(now_s, self.until_s) - self.from_s, 0)

    def time_of(self, progress_s: float) -> float:
        """Returns when it will have made this much progress, at its present speed."""
        return self._changed_s + (progress_s - self._progress_s) / self.speed
