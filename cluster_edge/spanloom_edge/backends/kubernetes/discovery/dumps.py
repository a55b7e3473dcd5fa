"""Reads saved `kubectl get` and `kubectl describe` output, and lists of labels, as input to discovery.

A fragment, such as ResourceSlices with no Node, is completed to a ready node.
"""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml

from spanloom_edge.backends.kubernetes.client.objects import Json
from spanloom_edge.backends.kubernetes.discovery.gpus import GPU_RESOURCES, read_labels
from spanloom_edge.backends.kubernetes.discovery.objects import Node, ResourceSlice
from spanloom_edge.backends.kubernetes.discovery.slices import GPU_DRIVERS, NIC_DRIVER
from spanloom_schemas.errors import InputError
from spanloom_schemas.parsing.documents import read_text
from spanloom_schemas.parsing.tree import TOO_DEEP

_EXPECTED = "expected the output of `kubectl get nodes,resourceslices -o json`, or a node's labels"
_LABEL = re.compile(r"([\w./-]+)=([\w.-]*)")
_DESCRIBED = re.compile(r"^[ \t]*Name:[ \t]+(\S+)", re.MULTILINE)
_HEADING = re.compile(r"^[ \t]*([A-Z][A-Za-z ]*):", re.MULTILINE)
_READY = [{"type": "Ready", "status": "True"}]


class ClusterDump(msgspec.Struct):
    nodes: dict[str, Json] = msgspec.field(default_factory=dict)  # by name: a later file's replaces it
    slices: list[Json] = msgspec.field(default_factory=list)
    completed: set[str] = msgspec.field(default_factory=set)  # the nodes whose status is assumed


def read_dumps(paths: Sequence[Path]) -> ClusterDump:
    dump = ClusterDump()
    for path in paths:
        try:
            objects = list(_objects("\n".join(read_text(path).splitlines()), path.stem))
            if not objects:
                raise InputError(f"has no Nodes, ResourceSlices or labels; {_EXPECTED}")
            for index, item in enumerate(objects):
                _add(dump, item, f"object {index + 1}")
        except InputError as error:
            raise error.within(str(path)) from None
    for name in {item["spec"].get("nodeName") for item in dump.slices} - {"", None} - dump.nodes.keys():
        dump.nodes[name] = _node(name, {})
    for name, node in dump.nodes.items():
        if not node["status"]["conditions"]:
            has_slices = any(item["spec"].get("nodeName") == name for item in dump.slices)
            _complete(node, has_slices)
            dump.completed.add(name)
    return dump


def _objects(text: str, name: str) -> Iterator[Json]:
    if _DESCRIBED.search(text) and "Labels:" in text:
        _, *parts = _DESCRIBED.split(text)
        yield from map(_described, parts[::2], parts[1::2])
    elif (words := text.replace(",", " ").split()) and all(map(_LABEL.fullmatch, words)):
        yield _node(name, dict(_LABEL.findall(text)))
    else:
        for document in _documents(text):
            yield from _unpacked(document, name)


def _documents(text: str) -> list[Any]:
    try:
        if text.lstrip().startswith("{") and '"' in text:
            return [json.loads(text)]
        # Every scalar stays text: `007` and `no` are a label's value as much as any other word.
        return [item for item in yaml.load_all(text, yaml.BaseLoader) if item]
    except json.JSONDecodeError as error:
        raise InputError(f"not valid JSON: {error.msg}", place=f"line {error.lineno}") from None
    except yaml.MarkedYAMLError as error:
        place = f"line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"not valid YAML: {error.problem}", place=place) from None
    except RecursionError:
        raise InputError(f"the document {TOO_DEEP}") from None
    except (yaml.YAMLError, ValueError):
        raise InputError(_EXPECTED) from None


def _unpacked(document: Any, name: str) -> Iterator[Json]:
    if not isinstance(document, dict):
        raise InputError(_EXPECTED)
    if isinstance(items := document.get("items"), list):
        kind = str(document.get("kind")).removesuffix("List")  # the API's own lists leave it off their items
        typed = ({"kind": kind} | item for item in items if isinstance(item, dict))
        yield from (item for item in typed if item["kind"] in ("Node", "ResourceSlice"))
    elif document.get("kind") in ("Node", "ResourceSlice"):
        yield document
    elif "kind" not in document and any("/" in key for key in document):
        yield _node(name, document)


def _described(name: str, text: str) -> Json:
    _, *parts = _HEADING.split(text)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    status = {
        heading.lower(): dict(re.findall(r"(\S+):[ \t]+(\S+)", sections.get(heading, "")))
        for heading in ("Capacity", "Allocatable")
    }
    ready = re.findall(r"^\s*(Ready)\s+(\w+)", sections.get("Conditions", ""), re.MULTILINE)
    taints = re.findall(r"([\w./-]+)(?:=([\w.-]*))?:(\w+)", sections.get("Taints", ""))
    return _node(name, dict(_LABEL.findall(sections.get("Labels", "")))) | {
        "spec": {
            "unschedulable": sections.get("Unschedulable", "").strip() == "true",
            "taints": [{"key": key, "value": value, "effect": effect} for key, value, effect in taints],
        },
        "status": status | {"conditions": [{"type": kind, "status": state} for kind, state in ready]},
    }


def _node(name: str, labels: Json) -> Json:
    metadata = {"name": labels.get("kubernetes.io/hostname", name), "labels": labels}
    return {"kind": "Node", "metadata": metadata, "status": {"allocatable": {}, "conditions": []}}


def _add(dump: ClusterDump, item: Json, place: str) -> None:
    try:
        if item["kind"] == "Node":
            node = msgspec.convert(item, Node, strict=False)
            dump.nodes[node.metadata.name] = msgspec.to_builtins(node)
        else:
            dump.slices.append(
                msgspec.to_builtins(msgspec.convert(_with_driver(item), ResourceSlice, strict=False))
            )
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        raise InputError(str(error).replace("`$.", "`"), place=place) from None


def _with_driver(item: Json) -> Json:
    """Fills in a truncated ResourceSlice's driver and node from its name, which is NODE-DRIVER-SUFFIX."""
    metadata, spec = item.get("metadata"), item.get("spec")
    if isinstance(metadata, dict) and isinstance(spec, dict) and "driver" not in spec:
        for driver in (*GPU_DRIVERS, NIC_DRIVER):
            node, found, _ = str(metadata.get("name")).partition(f"-{driver}")
            if found:
                return {"spec": {"driver": driver, "nodeName": node} | spec}
    return item


def _complete(node: Json, has_slices: bool) -> None:
    status, labelled = node["status"], read_labels(node["metadata"].get("labels", {}))
    status["conditions"] = _READY
    if labelled.vendor and not has_slices and not status["allocatable"]:
        status["allocatable"] = {GPU_RESOURCES[labelled.vendor]: labelled.count or 1}
