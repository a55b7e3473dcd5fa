"""Two Kubernetes clusters with real kubelets on this machine, for as long as a command runs in them.

python -m tests.bed pytest tests/bed     # what `make bed` runs
python -m tests.bed bash                 # to look around
"""

import os
import signal
import sys
import tempfile
from pathlib import Path

from tests.bed.machines import programs
from tests.bed.machines.sandbox import RefusedError, check_rights, sandbox

# Only the image's build has the machine's network, for pip.
_STEPS = """
mount -t tmpfs bed "$SPANLOOM_BED"
export KUBECACHEDIR=/var/cache/kube
python -m tests.bed.machines.images
unshare --net python -m tests.bed.machines.clusters "$@"
"""


def main(command):
    check_rights()
    print("bed: fetching programs", flush=True)
    folders = Path(sys.executable).parent, *programs.fetch(), os.environ["PATH"]
    with tempfile.TemporaryDirectory(prefix="bed-") as folder:
        env = os.environ | {"SPANLOOM_BED": folder, "PATH": os.pathsep.join(map(str, folders))}
        with sandbox(Path(folder).name, ["bash", "-euc", _STEPS, "bed", *command], env=env) as process:
            return process.wait()


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(main(sys.argv[1:]))
    except RefusedError as error:
        sys.exit(f"The bed cannot run here: {error}.")
