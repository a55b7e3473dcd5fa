"""A cluster's DNS zone, for CoreDNS to serve.

The CoreDNS that conda-forge has is too old for its own plugin to follow this Kubernetes.
"""

import contextlib
import itertools
import time

from tests.bed.machines.layout import HALL_A, NATS_HOST
from tests.support.kube import ApiError


def write_corefile(hall):
    _write_zone(hall, 1, [])
    corefile = hall.folder / "Corefile"
    corefile.write_text(f". {{\n bind {hall.address}\n file {hall.folder / 'zone'} {{\n reload 1s\n }}\n}}\n")
    return corefile


def keep_zone(hall, api):
    """Never returns."""
    for serial in itertools.count(2):
        with contextlib.suppress(OSError, ApiError):
            _write_zone(hall, serial, list(_records(api)))
        time.sleep(1)


def _records(api):
    yield NATS_HOST, HALL_A.nodes[0].address
    for service in api.items("/api/v1/services"):
        name, namespace = service["metadata"]["name"], service["metadata"]["namespace"]
        if (address := service["spec"]["clusterIP"]) != "None":
            yield f"{name}.{namespace}.svc.cluster.local", address
    for each in api.items("/apis/discovery.k8s.io/v1/endpointslices"):
        name, namespace = (
            each["metadata"]["labels"]["kubernetes.io/service-name"],
            each["metadata"]["namespace"],
        )
        for endpoint in each["endpoints"] or ():
            if "hostname" in endpoint and endpoint["conditions"]["ready"]:
                yield f"{endpoint['hostname']}.{name}.{namespace}.svc.cluster.local", endpoint["addresses"][0]


def _write_zone(hall, serial, records):
    lines = [f". 1 IN SOA dns. admin. {serial} 1 1 1 1", *(f"{name}. 1 IN A {to}" for name, to in records)]
    (hall.folder / "zone.new").write_text("\n".join(lines) + "\n")
    (hall.folder / "zone.new").replace(hall.folder / "zone")
