"""An event that concerns many jobs is applied one job at a time, so that a live gateway can give way.

Its function returns `Steps`, and the event is applied only once they have all been taken.
A step must not change the region's hardware, which `evolve` may count before it is taken.
"""

from collections.abc import Iterator

Steps = Iterator[None]


def take_all(steps: Steps) -> None:
    for _ in steps:
        pass
