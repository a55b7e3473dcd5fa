"""Builds the bed's images. Spanloom's is deploy/Dockerfile as it stands, and the others are stand-ins."""

import os
import subprocess

import yaml

from tests.bed.machines import programs
from tests.bed.machines.layout import REGISTRY
from tests.support.charts import DEPLOY

_CHART = DEPLOY / "helm/spanloom-gateway"
_NATS = "{repository}:{tag}".format_map(yaml.safe_load((_CHART / "values.yaml").read_text())["nats"]["image"])
_SPANLOOM = "spanloom:{appVersion}".format_map(yaml.safe_load((_CHART / "Chart.yaml").read_text()))
BUSYBOX = "busybox:1.37"

_PYTHON_FILE = """
FROM scratch
COPY . /
ENV PATH=/usr/sbin:/usr/bin:/sbin:/bin
RUN cp /usr/share/base-passwd/passwd.master /etc/passwd && cp /usr/share/base-passwd/group.master /etc/group
RUN python -m compileall -q /usr/lib/python3.*
"""
_NATS_FILE = """
FROM python:3.11-slim
COPY nats-server /usr/bin/
ENTRYPOINT ["nats-server"]
"""
# It is also the pods' pause container.
_BUSYBOX_FILE = """
FROM scratch
COPY bin/busybox /bin/
RUN ["/bin/busybox", "--install", "-s", "/bin"]
CMD ["sleep", "inf"]
"""


def build():
    print("bed: building images", flush=True)
    _build("docker.io/library/python:3.11-slim", programs.python_root(), "--file=-", text=_PYTHON_FILE)
    _build(_NATS, programs.nats_server().parent, "--file=-", text=_NATS_FILE)
    _build(BUSYBOX, programs.debian_root(), "--file=-", text=_BUSYBOX_FILE)
    # The base has no certificates of its own, and pip needs them.
    certificates = "--volume=/etc/ssl/certs:/etc/ssl/certs:ro"
    _build(_SPANLOOM, DEPLOY.parent, f"--file={DEPLOY / 'Dockerfile'}", certificates)


def push():
    for image in (BUSYBOX, _NATS, _SPANLOOM):
        target = f"docker://{REGISTRY}/library/{image}"
        _buildah("push", "--tls-verify=false", "--compression-level=1", image, target)


def _build(tag, context, *options, text=None):
    # By default buildah asks for higher limits than a build needs, or than the machine may allow.
    limits = "--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096"
    _buildah("build", "--isolation=chroot", "--pull=never", *limits, "-t", tag, *options, context, text=text)


def _buildah(verb, *arguments, text=None):
    policy = programs.cni_plugins().parents[1] / "etc/containers/policy.json"
    command = ["buildah", "--storage-driver=overlay", verb, f"--signature-policy={policy}", *arguments]
    helpers = programs.debian_root() / "usr/lib/podman"
    env = os.environ | {"TMPDIR": "/var/tmp", "CONTAINERS_HELPER_BINARY_DIR": str(helpers)}
    done = subprocess.run(command, input=text, env=env, text=True, capture_output=True)
    if done.returncode:
        raise SystemExit(f"buildah {verb} failed:\n{done.stdout}{done.stderr}")


if __name__ == "__main__":
    build()
