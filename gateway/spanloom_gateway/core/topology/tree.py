"""A cluster's domains, numbered so that a set of them is a bit mask."""

from collections import defaultdict

from msgspec import Struct

from spanloom_schemas.spec.hardware import Inventory, NodeGroup

Path = tuple[str, ...]


class Level(Struct, frozen=True):
    name: str
    paths: list[Path]  # of each domain
    parents: list[int]
    children: list[int]  # masks


class DomainTree(Struct, frozen=True):
    levels: list[Level]  # by depth, from the cluster itself down to its leaves
    heights: list[int]  # by depth, and last a node's, which is 0; comparable between clusters
    groups: list[list[NodeGroup]]  # for each leaf
    ancestors: list[tuple[int, ...]]  # of each leaf, by depth

    def depth_of(self, level: str) -> int | None:
        """A node lies one below the leaves."""
        if level == "node":
            return len(self.levels)
        return next((depth for depth, own in enumerate(self.levels) if own.name == level), None)

    def levels_cut_by_islands(self) -> list[str]:
        """Those that NVLink domains cross. This tree holds their domains piece by piece."""
        depth = self.depth_of("island")
        return [] if depth is None else [level.name for level in self.levels[depth + 1 :]]


def build_tree(inventory: Inventory) -> DomainTree:
    """NVLink domains become a level, `island`, in which a parent's other nodes share one nameless domain."""
    island_at = _levels_above_islands(inventory)
    by_path: dict[Path, list[NodeGroup]] = defaultdict(list)
    for group in inventory.groups:
        by_path[_path(group, island_at)].append(group)
    first_seen: dict[Path, int] = {}

    def siblings_together(path: Path) -> list[int]:
        return [first_seen.setdefault(path[: at + 1], len(first_seen)) for at in range(len(path))]

    return _tree(inventory, [by_path[path] for path in sorted(by_path, key=siblings_together)], island_at)


def with_whole_racks(inventory: Inventory, tree: DomainTree) -> DomainTree:
    """The same leaves, with every declared domain whole and the NVLink domains in pieces beneath them."""
    return _tree(inventory, tree.groups, len(inventory.levels))


def _path(group: NodeGroup, island_at: int | None) -> Path:
    if island_at is None:
        return group.path
    return (*group.path[:island_at], group.nvlink_domain or "", *group.path[island_at:])


def _tree(inventory: Inventory, leaves: list[list[NodeGroup]], island_at: int | None) -> DomainTree:
    names = ["cluster", *inventory.levels]
    heights = list(range(2 * len(names), 0, -2))
    if island_at is not None:
        names.insert(island_at + 1, "island")
        heights.insert(island_at + 1, heights[island_at] - 1)
    if len(names) == 1 and not leaves:  # a cluster with no levels is its own leaf, even when empty
        return DomainTree([Level("cluster", [()], [0], [0])], [*heights, 0], [[]], [()])
    leaf_paths = [_path(groups[0], island_at) for groups in leaves]
    levels = [Level("cluster", [()], [0], [0])]
    ancestors: list[tuple[int, ...]] = [()]
    for depth, name in enumerate(names[1:], start=1):
        above = levels[-1]
        numbers = {path: number for number, path in enumerate(above.paths)}
        paths = list(dict.fromkeys(path[:depth] for path in leaf_paths))
        parents = [numbers[path[:-1]] for path in paths]
        for domain, parent in enumerate(parents):
            above.children[parent] |= 1 << domain
        levels.append(Level(name, paths, parents, [0] * len(paths)))
        ancestors = [(*ancestors[parent], parent) for parent in parents]
    return DomainTree(levels, [*heights, 0], leaves, ancestors)


def _levels_above_islands(inventory: Inventory) -> int | None:
    """How many of the declared levels no NVLink domain crosses, or None if there are no such domains."""
    first_paths: dict[str, Path] = {}
    shared = len(inventory.levels)
    for group in inventory.groups:
        if group.nvlink_domain is not None:
            first = first_paths.setdefault(group.nvlink_domain, group.path)
            while first[:shared] != group.path[:shared]:
                shared -= 1
    return shared if first_paths else None
