"""Collects one node's report from the GPU vendor's tools, and fills the gaps from sysfs."""

import csv
import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from spanloom_edge.backends.kubernetes.discovery.models import AMD_PRODUCTS
from spanloom_edge.node_probe.sysfs import PciDevice, Port, distance, find_gpus, find_machine, find_nics, hops
from spanloom_edge.probes.detect import parse_wiring
from spanloom_edge.probes.wiring.common import all_known, find_islands, matrix, place_nics
from spanloom_schemas.errors import InputError, count
from spanloom_schemas.spec.edge import NodeReport
from spanloom_schemas.spec.hardware import MAX_GPUS_PER_NODE, Nic, Wiring

_TOOL_TIMEOUT_S = 60  # the tools hang on a GPU that has failed
_NVIDIA_FIELDS = ("pci.bus_id", "uuid", "name", "memory.total", "mig.mode.current")
_DAMAGED_INFOROM = 14  # `nvidia-smi` exits with this after a whole answer and a warning
_AMD_TOPOLOGY = (("amd-smi", "topology"), ("rocm-smi", "--showtopo"))


class ProbeError(Exception):
    """No reliable report can be made now, so the last one should stay."""


def collect_report(sysfs: Path) -> NodeReport:
    vendor, gpus = find_gpus(sysfs)
    if len(gpus) > MAX_GPUS_PER_NODE:
        raise ProbeError(f"{sysfs} shows {len(gpus)} GPUs, but a node has at most {MAX_GPUS_PER_NODE}")
    if vendor == "amd":
        report = _amd(gpus)
    elif shutil.which("nvidia-smi"):
        report = _nvidia()
    else:
        report = NodeReport(Wiring(len(gpus)), vendor, pci_addresses=tuple(gpus))
    devices = all_known(map(gpus.get, report.pci_addresses))
    wiring = _with_pci_tree(report.wiring, devices) if devices else report.wiring
    ports = find_nics(sysfs)
    nics = _nics(wiring, devices, ports)
    gbps = min((ports[nic.name].gbps for nic in nics if nic.name in ports), default=0)
    return replace(report, wiring=replace(wiring, nics=nics), nic_gbps=gbps, machine=find_machine(sysfs))


def _nvidia() -> NodeReport:
    listing = _run("nvidia-smi", f"--query-gpu={','.join(_NVIDIA_FIELDS)}", "--format=csv,noheader,nounits")
    rows = list(filter(None, csv.reader(listing.splitlines(), skipinitialspace=True)))
    wiring = _wiring_from("nvidia-smi", "topo", "-m")
    if len(rows) != wiring.gpus or any(len(row) != len(_NVIDIA_FIELDS) for row in rows):
        raise ProbeError(
            f"`nvidia-smi --query-gpu` does not list the {count(wiring.gpus, 'GPU')} that `topo -m` does"
        )
    addresses, uuids, products, memory, mig = zip(*rows, strict=True)
    return NodeReport(
        wiring,
        "nvidia",
        products[0],
        min(map(_int_or_zero, memory)),
        tuple(address.lower()[-12:] for address in addresses),  # the kernel's domain has four digits
        uuids,
        tuple(gpu for gpu, mode in enumerate(mig) if mode == "Enabled"),
    )


def _amd(gpus: Mapping[str, PciDevice]) -> NodeReport:
    devices = list(gpus.values())
    modes = [gpu.read("current_compute_partition") for gpu in devices]
    partitioned = tuple(gpu for gpu, mode in enumerate(modes) if mode.endswith("PX") and mode != "SPX")
    command = next((command for command in _AMD_TOPOLOGY if shutil.which(command[0])), None)
    # The tools list partitions as if they were GPUs.
    wiring = _wiring_from(*command) if command and not partitioned else _hives(devices)
    if wiring.gpus != len(devices):
        raise ProbeError(f"AMD's tool lists {count(wiring.gpus, 'GPU')}, but sysfs has {len(devices)}")
    first = devices[0]
    return NodeReport(
        wiring,
        "amd",
        first.read("product_name") or AMD_PRODUCTS.get(first.read("device").removeprefix("0x"), ""),
        min(_int_or_zero(gpu.read("mem_info_vram_total")) for gpu in devices) // 2**20,
        tuple(gpus),
        all_known(f"GPU-{serial}" if (serial := gpu.read("unique_id")) else None for gpu in devices) or (),
        partitioned,
    )


def _hives(gpus: Sequence[PciDevice]) -> Wiring:
    hives = [gpu.read("xgmi_hive_info/xgmi_hive_id") for gpu in gpus]
    if not any(hives):  # as in a virtual machine, whose GPUs may be joined all the same
        return Wiring(len(gpus))
    return Wiring(len(gpus), find_islands(len(gpus), lambda a, b: hives[a] and hives[a] == hives[b]))


def _with_pci_tree(wiring: Wiring, gpus: Sequence[PciDevice]) -> Wiring:
    return replace(
        wiring,
        numa=wiring.numa or all_known(gpu.numa for gpu in gpus),
        cpu_lists=wiring.cpu_lists or all_known(gpu.read("local_cpulist") or None for gpu in gpus),
        distances=wiring.distances or matrix(len(gpus), lambda a, b: distance(gpus[a], gpus[b])),
    )


def _nics(wiring: Wiring, gpus: Sequence[PciDevice] | None, ports: Mapping[str, Port]) -> tuple[Nic, ...]:
    """Returns the NICs that are near some GPU. The others serve storage or management."""
    if not wiring.gpus:
        return tuple(map(Nic, ports))
    distances = {
        nic.name: nic.distances for nic in wiring.nics if nic.distances and (nic.name in ports or not ports)
    }
    counts = None
    if ports and gpus:
        distances = {
            name: distances.get(name) or tuple(distance(gpu, port.device) for gpu in gpus)
            for name, port in ports.items()
        }
        counts = {name: [hops(gpu, port.device) for gpu in gpus] for name, port in ports.items()}
    wiring = replace(wiring, nics=place_nics(distances, counts))
    near = {nic for gpu in range(wiring.gpus) for nic in wiring.near_nics(gpu)}
    return tuple(nic for nic in wiring.nics if nic in near)


def _wiring_from(*command: str) -> Wiring:
    try:
        return parse_wiring(_run(*command))
    except InputError as error:
        raise ProbeError(f"the output of `{shlex.join(command)}` cannot be read: {error}") from None


def _run(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=_TOOL_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ProbeError(f"`{shlex.join(command)}` did not run: {error}") from None
    if command[0] == "nvidia-smi" and done.returncode == _DAMAGED_INFOROM:
        return re.sub("(?m)^WARNING: infoROM.*", "", done.stdout)
    if done.returncode:
        output = (done.stderr or done.stdout).strip()[:300]
        raise ProbeError(f"`{shlex.join(command)}` exited with {done.returncode}: {output}")
    return done.stdout


def _int_or_zero(text: str) -> int:
    return int(text) if text.isascii() and text.isdigit() else 0
