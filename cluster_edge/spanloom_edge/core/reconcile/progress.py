"""Times how long a running part has shown no progress, and how long its GPUs have been idle."""

from msgspec import Struct

_LONGEST_TICK_S = 5  # an edge that was paused for longer could not have heard its workers


class Progress(Struct, gc=False):
    step: int | None = None  # the highest
    quiet_s: float = 0
    idle_s: float = 0
    # Whether the log has it as quiet and as idle. None while that is unknown, after the edge's restart.
    logged: tuple[bool, bool] | None = (False, False)
    has_sign: bool = False  # of progress, since the last tick
    _last_step: int | None = None
    _ticked_s: float | None = None

    def note_step(self, step: int) -> None:
        """Any other step than the last is a sign, since a job may count each epoch from zero."""
        self.has_sign |= step != self._last_step
        self._last_step, self.step = step, max(step, self.step or 0)

    def tick(
        self, now_s: float, is_idle: bool, quiet_after_s: float, idle_after_s: float
    ) -> tuple[bool, bool] | None:
        """Returns whether it counts as quiet and as idle, if the log must be told."""
        passed_s = 0 if self._ticked_s is None else min(now_s - self._ticked_s, _LONGEST_TICK_S)
        had_sign, self.has_sign, self._ticked_s = self.has_sign, False, now_s
        self.quiet_s = 0 if had_sign else self.quiet_s + passed_s
        self.idle_s = self.idle_s + passed_s if is_idle else 0
        found = self.quiet_s >= quiet_after_s, self.idle_s >= idle_after_s
        if found == self.logged or (self.logged is None and not (had_sign or any(found))):
            return None
        self.logged = found
        return found
