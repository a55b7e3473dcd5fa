"""Two Kubernetes clusters with real kubelets on this machine, for as long as a command runs in them.

python -m tests.bed pytest tests/bed     # what `make bed` runs
python -m tests.bed bash                 # to look around

In that shell `pytest tests/bed`, `kubectl` and `helm` work, with the kubeconfigs in $SPANLOOM_BED/hall-*/.
The image is built once, when the bed starts.

Each cluster has an API server, a scheduler, a controller manager, CoreDNS and three nodes, two of which offer
eight GPUs. Pod addresses are routed between the clusters, and no plugin enforces NetworkPolicies. NATS and
the archives have local volumes, and both clusters share one folder. Spanloom runs as three NATS servers, two
gateways and an edge in each cluster, with TLS from a private authority. So that a dead kubelet is noticed
quickly, the node controller waits 30 s, and the edges' `not_ready_s` and `abandon_after_s` are 5.

Images come from a registry in the bed. The stand-ins for `python`, `nats` and `busybox` are made from
Debian's packages, so Python is in /usr/bin. Only the build of Spanloom's image has the machine's network. The
machine's kernel settings are read-only, and every file is on a private tmpfs.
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
