"""Seeded damage to documents. FUZZ_SEED and FUZZ_TIMES make a run different, and longer."""

import copy
import json
import os
import random
import re

import yaml

SEED = int(os.environ.get("FUZZ_SEED", "1"))
TIMES = int(os.environ.get("FUZZ_TIMES", "1"))

_VALUES = [None, True, 0, 1, 2, 3, -1, 0.5, 1e-9, 10**12, 2**64, 1e308, [], {}, [[]], [0, 0], {"": None}]
_VALUES += [
    "",
    " ",
    "x",
    "0",
    "-1",
    "1e999",
    "a/b",
    "a[0-3",
    "a[9-0]",
    "\x00",
    "\ud800",
    "\u0663",
    "9" * 5000,
]
_SCRAPS = [
    *"\n\t \"'\\[]{}:,-#&*!|>%\x00\ufeff",
    "",
    "<<: ",
    "&a ",
    "*a",
    "---\n",
    ".inf",
    "9" * 5000,
    "[" * 99,
]


def _slots(tree):
    keys = tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ()
    for key in keys:
        yield tree, key
        yield from _slots(tree[key])


def damaged_tree(tree, rng):
    """Returns a damaged copy that is still well formed, so that it reaches the checks behind the parser."""
    tree = copy.deepcopy(tree)
    for _ in range(rng.choice([1, 1, 2, 3])):
        if not (slots := list(_slots(tree))):
            break
        parent, key = rng.choice(slots)
        alike = [each[at] for each, at in slots if type(each[at]) is type(parent[key])]
        alike += [value for value in _VALUES if type(value) is type(parent[key])]
        match rng.randrange(6):
            case 0:
                del parent[key]
            case 1 if isinstance(parent, list):
                parent.append(copy.deepcopy(parent[key]))
            case 1 | 2:
                parent[key] = copy.deepcopy(rng.choice(_VALUES))
            case _:
                parent[key] = copy.deepcopy(rng.choice(alike))
    return tree


def damaged_text(text, rng):
    pieces = re.findall(r"\w+|\W", text)
    for _ in range(rng.randint(1, 3)):
        pieces[rng.randrange(len(pieces))] = rng.choice(rng.choice([_SCRAPS, pieces]))
    return "".join(pieces[: rng.choice([None, None, rng.randrange(len(pieces))])])


def damaged_files(tree, count):
    """Yields damaged files: most have wrong values, and the rest broken JSON, YAML or encoding."""
    rng, texts = random.Random(SEED), [json.dumps(tree), yaml.safe_dump(tree)]
    for _ in range(count * TIMES):
        if rng.random() < 0.75:
            yield json.dumps(damaged_tree(tree, rng)).encode()
        else:
            yield damaged_text(rng.choice(texts), rng).encode(
                rng.choice(["utf-8", "utf-8", "utf-16", "utf-7"])
            )
