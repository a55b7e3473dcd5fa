"""Lays the edits to a region file over the running region, which `spanloom apply` may have changed."""

import logging
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from spanloom_schemas.errors import InputError
from spanloom_schemas.spec.region import AppliedLink, RegionChange, RegionConfig
from spanloom_schemas.spec.region_checks import check_change

_log = logging.getLogger(__name__)


def merge_edits(old_file: RegionConfig, new_file: RegionConfig, running: RegionConfig) -> RegionConfig:
    """Returns the running region with what differs between the files, and logs where that is not the file.

    Raises InputError if the two sets of changes make no valid region together.
    """
    merge = _Merge()
    config: RegionConfig = merge.values(old_file, new_file, running, "")
    kept = ", ".join(merge.kept)
    if kept:
        try:
            check_change(RegionChange(**asdict(config)))
        except InputError as error:
            raise InputError(
                f"its edits do not fit with what `spanloom apply` has changed ({kept}): {error}. "
                "Apply the file to drop those changes"
            ) from None
        _log.warning("The region file lacks what `spanloom apply` has changed, which is kept: %s.", kept)
    if merge.replaced:
        replaced = ", ".join(merge.replaced)
        _log.warning("The region file's edits replace what `spanloom apply` had changed: %s.", replaced)
    return config


class _Merge:
    """A three-way merge in which the file wins. An absent value is None."""

    def __init__(self) -> None:
        self.kept: list[str] = []
        self.replaced: list[str] = []

    def values(self, old: Any, new: Any, running: Any, path: str) -> Any:
        if running in (old, new):
            return new
        three = old, new, running
        if all(isinstance(value, Struct) for value in three):
            return type(new)(**self._keys(asdict(old), asdict(new), asdict(running), path))
        if all(isinstance(value, dict) for value in three):
            return self._keys(old, new, running, path)
        if all(isinstance(value, tuple) for value in three):
            items = self._keys(_by_name(old), _by_name(new), _by_name(running), path)
            return tuple(items.values())
        (self.kept if new == old else self.replaced).append(path)
        return running if new == old else new

    def _keys(
        self, old: Mapping[str, Any], new: Mapping[str, Any], running: Mapping[str, Any], path: str
    ) -> dict[str, Any]:
        merged = {
            key: self.values(old.get(key), new.get(key), running.get(key), f"{path}.{key}".lstrip("."))
            for key in {**new, **running, **old}
        }
        return {key: value for key, value in merged.items() if value is not None}


def _by_name(items: tuple[Any, ...]) -> dict[str, Any]:
    return {_name(item): item for item in items}


def _name(item: Any) -> str:
    if isinstance(item, AppliedLink):
        return "/".join(sorted(item.between))
    return str(getattr(item, "name", item))
