"""Nodes and ResourceSlices as the vendors' plugins and drivers would publish them."""

import json

POOL = {"spanloom.test/pool": "gpu"}
TAINT = {"key": "spanloom.test/pool", "value": "gpu", "effect": "NoSchedule"}
GPU_DRIVER, NIC_DRIVER, IMEX_DRIVER = "gpu.nvidia.com", "dra.net", "compute-domain.nvidia.com"
GPUS = 8


def uuid(node, gpu):
    return f"GPU-{node}-{gpu}"


def node(name, *, dra=False, kubelet_port=10250, labels=None):
    resources = {"cpu": "64", "memory": "512Gi", "pods": "110"}
    labels = {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3", "nvidia.com/gpu.memory": "81559"} | (
        labels or {}
    )
    metadata = {"name": name, "labels": POOL | {"kubernetes.io/hostname": name} | labels}
    if not dra:
        resources |= {"nvidia.com/gpu": str(GPUS), "rdma/ib": "4"}
        probed = {"wiring": {"gpus": GPUS}, "vendor": "nvidia", "uuids": [uuid(name, i) for i in range(GPUS)]}
        metadata["annotations"] = {"spanloom.io/probe": json.dumps(probed)}
    status = {
        "capacity": resources,
        "allocatable": resources,
        "conditions": [{"type": "Ready", "status": "True"}],
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet_port}},
    }
    return {"metadata": metadata, "spec": {"taints": [TAINT]}, "status": status}


def slices(name):
    """A NIC for each GPU. The GPUs are listed and named backwards, so that no lazy choice is right."""

    def device(title, index, bus, **attributes):
        attributes = {
            key: {"bool" if value is True else "string": value} for key, value in attributes.items()
        }
        attributes["resource.kubernetes.io/pciBusID"] = {"string": f"0000:{bus + index:02x}:00.0"}
        attributes["resource.kubernetes.io/pcieRoot"] = {"string": f"pci0000:{index:02x}"}
        return {"name": title, "attributes": attributes}

    gpus = [
        device(
            f"gpu-{GPUS - 1 - i}",
            i,
            0x10,
            type="gpu",
            uuid=uuid(name, i),
            productName="NVIDIA H100 80GB HBM3",
        )
        for i in reversed(range(GPUS))
    ]
    nics = [device(f"nic-{i}", i, 0x40, rdma=True, rdmaDevice=f"mlx5_{i}") for i in range(GPUS)]
    pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
    return [
        {
            "metadata": {"name": f"{name}-{driver}", "labels": POOL},
            "spec": {"driver": driver, "nodeName": name, "pool": pool, "devices": devices},
        }
        for driver, devices in ((GPU_DRIVER, gpus), (NIC_DRIVER, nics))
    ]


def channel_slice(name):
    pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": IMEX_DRIVER, "nodeName": name, "pool": pool, "devices": [{"name": "channel-0"}]}
    return {"metadata": {"name": f"{name}-{IMEX_DRIVER}", "labels": POOL}, "spec": spec}


def device_class(driver):
    selector = {"cel": {"expression": f'device.driver == "{driver}"'}}
    return {"metadata": {"name": driver}, "spec": {"selectors": [selector]}}
