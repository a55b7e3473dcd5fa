"""`python -m spanloom_sim.faults FIRST LAST` plays those seeds, and prints each that fails."""

import sys

from spanloom_sim.faults.checkers import ViolationError
from spanloom_sim.faults.runner import play


def _main(first: int, last: int) -> int:
    failures = 0
    for seed in range(first, last + 1):
        try:
            play(seed)
        except ViolationError as error:
            failures += 1
            print(error, flush=True)
    print(f"{last + 1 - first - failures} seeds passed and {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    if len(sys.argv) != 3 or not all(word.isdecimal() for word in sys.argv[1:]):
        sys.exit(__doc__)
    sys.exit(_main(*map(int, sys.argv[1:])))
