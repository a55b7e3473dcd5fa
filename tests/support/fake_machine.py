"""A sysfs tree and vendors' tools for an imaginary server."""

from tests.support.dumps import NVIDIA_SMI

# Two GPUs under one switch on each socket. They are the machine of `dumps.NVIDIA_SMI`.
GPU_ROUTES = [
    (0, "pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:00.0/0000:13:00.0"),
    (0, "pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:01.0/0000:14:00.0"),
    (1, "pci0000:80/0000:80:01.0/0000:81:00.0/0000:82:00.0/0000:83:00.0"),
    (1, "pci0000:80/0000:80:01.0/0000:81:00.0/0000:82:01.0/0000:84:00.0"),
]
NIC_ROUTES = {
    "mlx5_7": (0, "pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:02.0/0000:15:00.0"),
    "mlx5_2": (1, "pci0000:80/0000:80:02.0/0000:90:00.0"),
    "mlx5_9": (0, "pci0000:40/0000:40:01.0/0000:41:00.0"),  # for storage
}


class FakeMachine:
    def __init__(self, folder, vendor_id="0x10de"):
        self.sysfs, self.tools = folder / "sys", folder / "tools"
        self.tools.mkdir()
        gpu = {"vendor": vendor_id, "class": "0x030200" if vendor_id == "0x10de" else "0x120000"}
        self.gpus = [self.add_device(numa, route, gpu) for numa, route in GPU_ROUTES]
        self.add_device(0, "pci0000:00/0000:00:02.0", {"vendor": "0x1a03", "class": "0x030000"})  # the BMC's
        for name, (numa, route) in NIC_ROUTES.items():
            self.add_nic(name, numa, route, 100 if name == "mlx5_9" else 400)

    def add_nic(self, name, numa, route, gbps=400, link_layer="InfiniBand"):
        device = self.add_device(numa, route, {"vendor": "0x15b3", "class": "0x020700"})
        nic = self.sysfs / "class/infiniband" / name
        write(
            nic / "ports/1", {"state": "4: ACTIVE", "rate": f"{gbps} Gb/sec (4X)", "link_layer": link_layer}
        )
        (nic / "device").symlink_to(device)
        return device

    def add_device(self, numa, route, attributes):
        device = self.sysfs / "devices" / route
        write(device, attributes | {"numa_node": numa, "local_cpulist": f"{12 * numa}-{12 * numa + 11}"})
        link = self.sysfs / "bus/pci/devices" / device.name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(device)
        return device

    def add_tool(self, name, answers, status=0):
        """`answers` has the output for each first argument, which may be a pattern."""
        cases = "".join(f"{argument}) printf '%s' '{text}' ;;\n" for argument, text in answers.items())
        (self.tools / name).write_text(f'#!/bin/sh\ncase "$1" in\n{cases}esac\nexit {status}\n')
        (self.tools / name).chmod(0o755)

    def add_nvidia_smi(self, mig=("Disabled",) * 4, status=0, warning=""):
        listing = "".join(
            f"0000{gpu.name.upper()}, GPU-{index}, NVIDIA H100 NVL, 95830, {mig[index]}\n"
            for index, gpu in enumerate(self.gpus)
        )
        self.add_tool(
            "nvidia-smi", {"topo": NVIDIA_SMI + warning, "--query-gpu=*": listing + warning}, status
        )


def write(folder, attributes):
    for name, value in attributes.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{value}\n")
