"""Detects the format of a wiring or fabric dump and parses it. Errors name the line, but not the file."""

import re
from collections.abc import Callable

from spanloom_edge.probes.fabric import ibnetdiscover, slurm_topology, slurm_topology_yaml
from spanloom_edge.probes.fabric.tree import Fabric
from spanloom_edge.probes.text import clean
from spanloom_edge.probes.wiring import amd, nccl_xml, nvidia_smi
from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.hardware import Wiring

_NODE_DUMPS = "`nvidia-smi topo -m`, NCCL or RCCL XML, `rocm-smi --showtopo` or `amd-smi topology`"
_FABRIC_DUMPS = "Slurm's topology.conf or topology.yaml, or `ibnetdiscover`"

# nvidia-smi's signature is the loosest: the headers of rocm-smi's tables would match it too.
_FORMATS: tuple[tuple[re.Pattern[str], Callable[[str], Wiring | Fabric]], ...] = (
    (slurm_topology.SIGNATURE, slurm_topology.parse),
    (slurm_topology_yaml.SIGNATURE, slurm_topology_yaml.parse),
    (ibnetdiscover.RECORDS_SIGNATURE, ibnetdiscover.parse_records),
    (ibnetdiscover.PORTS_SIGNATURE, ibnetdiscover.parse_ports),
    (nccl_xml.SIGNATURE, nccl_xml.parse),
    (amd.ROCM_SMI_JSON, amd.parse_rocm_smi_json),
    (amd.ROCM_SMI_TEXT, amd.parse_rocm_smi_text),
    (amd.AMD_SMI_JSON, amd.parse_amd_smi_json),
    (amd.AMD_SMI_TEXT, amd.parse_amd_smi_text),
    (nvidia_smi.SIGNATURE, nvidia_smi.parse),
)


def is_dump(text: str) -> bool:
    """Returns whether the text is empty, as a failed tool leaves it, or starts like a dump that is known."""
    text = clean(text)
    return not text.strip() or any(signature.search(text) for signature, _ in _FORMATS)


def parse_dump(text: str) -> Wiring | Fabric:
    text = clean(text)
    if not text.strip():
        raise InputError("the dump is empty; check that the tool ran", place="line 1")
    for signature, parse in _FORMATS:
        if signature.search(text):
            return parse(text)
    raise InputError(
        f"this is not a whole dump of a node ({_NODE_DUMPS}) or of a fabric ({_FABRIC_DUMPS})", place="line 1"
    )


def parse_wiring(text: str) -> Wiring:
    dump = parse_dump(text)
    if not isinstance(dump, Wiring):
        raise InputError(f"this describes a fabric; a node's wiring comes from {_NODE_DUMPS}")
    return dump


def parse_fabric(text: str) -> Fabric:
    dump = parse_dump(text)
    if not isinstance(dump, Fabric):
        raise InputError(f"this describes one node; a fabric comes from {_FABRIC_DUMPS}")
    return dump
