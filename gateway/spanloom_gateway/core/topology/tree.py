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
        """Returns a level's depth, or None if the tree lacks it. Nodes are one below the leaves."""
        if level == "node":
            return len(self.levels)
        return next((depth for depth, candidate in enumerate(self.levels) if candidate.name == level), None)

    def domain_at(self, depth: int, leaf: int) -> int:
        """Returns the domain at this depth that holds the leaf."""
        for level in self.levels[:depth:-1]:
            leaf = level.parents[leaf]
        return leaf

    def levels_cut_by_islands(self) -> list[str]:
        """Returns the levels that NVLink domains cross, whose domains this tree splits up."""
        depth = self.depth_of("island")
        return [] if depth is None else [level.name for level in self.levels[depth + 1 :]]


def build_tree(inventory: Inventory) -> DomainTree:
    """Builds the tree. NVLink domains form a level, `island`, where other nodes share a nameless one."""
    levels_above = _levels_above_islands(inventory)
    by_path: dict[Path, list[NodeGroup]] = defaultdict(list)
    for group in inventory.groups:
        by_path[_path(group, levels_above)].append(group)
    first_seen: dict[Path, int] = {}

    def siblings_together(path: Path) -> list[int]:
        return [first_seen.setdefault(path[: depth + 1], len(first_seen)) for depth in range(len(path))]

    return _tree(inventory, [by_path[path] for path in sorted(by_path, key=siblings_together)], levels_above)


def with_whole_racks(inventory: Inventory, tree: DomainTree) -> DomainTree:
    """Returns a tree of the same leaves that keeps declared domains whole and splits NVLink domains."""
    return _tree(inventory, tree.groups, len(inventory.levels))


def _path(group: NodeGroup, levels_above: int | None) -> Path:
    if levels_above is None:
        return group.path
    return (*group.path[:levels_above], group.nvlink_domain or "", *group.path[levels_above:])


def _tree(inventory: Inventory, leaves: list[list[NodeGroup]], levels_above: int | None) -> DomainTree:
    names = ["cluster", *inventory.levels]
    heights = list(range(2 * len(names), 0, -2))
    if levels_above is not None:
        names.insert(levels_above + 1, "island")
        heights.insert(levels_above + 1, heights[levels_above] - 1)
    if len(names) == 1 and not leaves:  # a cluster with no levels is its own leaf, even when empty
        return DomainTree([Level("cluster", [()], [0], [0])], [*heights, 0], [[]], [()])
    leaf_paths = [_path(groups[0], levels_above) for groups in leaves]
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
    """Returns how many declared levels no NVLink domain crosses, or None if there is no such domain."""
    first_paths: dict[str, Path] = {}
    shared = len(inventory.levels)
    for group in inventory.groups:
        if group.nvlink_domain is not None:
            first = first_paths.setdefault(group.nvlink_domain, group.path)
            while first[:shared] != group.path[:shared]:
                shared -= 1
    return shared if first_paths else None
