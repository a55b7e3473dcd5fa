"""Resolves node profiles: those that a region file declares, and the built-in ones."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from spanloom.files.region_file import ProfileEntry
from spanloom_edge.probes.detect import parse_wiring
from spanloom_schemas.errors import InputError, count, errors_in_reference, errors_under, key_path, quote
from spanloom_schemas.parsing.documents import load_document, read_text
from spanloom_schemas.spec.hardware import Nic, Profile, Wiring

_BUILT_IN = Path(__file__).with_name("profiles.yaml")


def resolve_profiles(declared: Mapping[str, ProfileEntry], folder: Path) -> dict[str, Profile]:
    """Returns every profile by name. A declared profile replaces a built-in one of the same name."""
    built_in = load_document(_BUILT_IN, dict[str, ProfileEntry])
    entries = {name: entry for name, entry in built_in.items() if name not in declared} | dict(declared)
    profiles: dict[str, Profile] = {}
    first_of_model: dict[str, str] = {}
    for name, entry in entries.items():
        with errors_under(key_path("profiles", name)):
            profile = profiles[name] = _profile(entry, folder)
            first = first_of_model.setdefault(profile.model, name)
            if profiles[first].vendor != profile.vendor:
                cause = (
                    f"profile {quote(first)} says that {profile.model} is "
                    f"from {profiles[first].vendor}; a model has one vendor"
                )
                raise InputError(cause, place="vendor")
    return profiles


def _profile(entry: ProfileEntry, folder: Path) -> Profile:
    wiring = _with_inline_keys(_base_wiring(entry, folder), entry)
    for key, value in (("vendor", entry.vendor), ("model", entry.model)):
        if wiring.gpus and not value:
            raise InputError(f"a profile with GPUs needs a `{key}`")
        if value and not wiring.gpus:
            raise InputError(f"a profile with no GPUs has no `{key}`; remove it", place=key)
    return Profile(
        wiring,
        vendor=entry.vendor,
        model=entry.model or "",
        gpu_cores=entry.gpu_cores,
        hbm_gib=entry.hbm_gib,
        cpus=entry.cpus,
        memory_gib=entry.memory_gib,
        nic_gbps=entry.nic_gbps,
        island_gbps=entry.island_gbps,
        machine=entry.machine,
    )


def _base_wiring(entry: ProfileEntry, folder: Path) -> Wiring:
    if entry.wiring is None:
        if entry.gpus is None:
            raise InputError("the key 'gpus' is missing; a CPU node has `gpus: 0`")
        return Wiring(entry.gpus, islands=())
    with errors_in_reference("wiring", path := folder / entry.wiring):
        wiring = parse_wiring(read_text(path))
    if entry.gpus not in (None, wiring.gpus):
        raise InputError(
            f"is {entry.gpus}, but {entry.wiring} shows {count(wiring.gpus, 'GPU')}; "
            "remove `gpus` to use the dump's",
            place="gpus",
        )
    return wiring


def _with_inline_keys(wiring: Wiring, entry: ProfileEntry) -> Wiring:
    if entry.islands is not None:
        wiring = _replace_checked(wiring, "islands", entry.islands)  # checks the lone GPUs too
        islands = tuple(sorted(tuple(sorted(island)) for island in entry.islands if len(island) > 1))
        # The dump's link counts may contradict the stated islands.
        wiring = replace(wiring, islands=islands, fast_links=None)
    if entry.numa is not None:
        wiring = _replace_checked(wiring, "numa", entry.numa)
    if entry.cpu_lists is not None:
        wiring = _replace_checked(wiring, "cpu_lists", entry.cpu_lists)
    if entry.nics is not None:
        nics = tuple(Nic(nic.name, tuple(sorted(set(nic.gpus)))) for nic in entry.nics)
        wiring = _replace_checked(wiring, "nics", nics)
    return wiring


def _replace_checked(wiring: Wiring, key: str, value: Any) -> Wiring:
    try:
        return Wiring(**asdict(wiring) | {key: value})
    except ValueError as error:
        raise InputError(str(error), place=key) from None
