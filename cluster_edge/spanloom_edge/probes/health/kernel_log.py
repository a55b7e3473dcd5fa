"""Parses the NVIDIA driver's XID lines from `dmesg`, `journalctl -k` or a syslog file."""

import re

from spanloom_edge.core.health.readings import Reading

_XID = re.compile(r"NVRM: +Xid +\((?:PCI:)?([0-9a-fA-F:]{10})(?:\.[0-7])?\): +([0-9]{1,4}),(.*)")
_FALLEN = re.compile(r"NVRM: +GPU (?:at )?([0-9a-fA-F:]{10})\.[0-7]:? (?:GPU )?has fallen off the bus")
_FALLEN_XID = 79
_FRESH_START = re.compile(r"Linux version [0-9]|NVRM: loading NVIDIA")
_INSTANCE = re.compile(r"\bGPU([0-9]{1,2})\b")

SIGNATURE = re.compile(f"{_XID.pattern}|{_FALLEN.pattern}")


def parse(text: str, node: str | None) -> list[Reading]:
    """Returns a reading for each GPU named, in bus order, with the XIDs since the last boot.

    A reading's `device` is the driver's number for the GPU, if a line gives it, and may not be its index.
    """
    codes: dict[str, dict[int, None]] = {}
    numbers: dict[str, int] = {}
    for line in text.split("\n"):
        if _FRESH_START.search(line):
            codes = {bus: {} for bus in codes}
        elif xid := _XID.search(line):
            bus, detail = xid[1].lower(), xid[3]
            seen = codes.setdefault(bus, {})
            if "Nonfatal" not in detail:  # NVLink's XIDs say which they are
                seen[int(xid[2])] = None
            if instance := _INSTANCE.search(detail):
                numbers[bus] = int(instance[1])
        elif fallen := _FALLEN.search(line):
            codes.setdefault(fallen[1].lower(), {})[_FALLEN_XID] = None
    return [Reading(node, numbers.get(bus), kernel_xids=tuple(codes[bus]), bus=bus) for bus in sorted(codes)]
