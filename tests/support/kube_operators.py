"""Workloads for the front door, and the kinds for whose operators the tests themselves stand in."""

import sys

GATE = "spanloom.io/admission"


def _definition(group, version, kind):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    plural = f"{kind.lower()}s"
    return {
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


STAND_IN_KINDS = [
    _definition("jobset.x-k8s.io", "v1alpha2", "JobSet"),
    _definition("kubeflow.org", "v2beta1", "MPIJob"),
]


def template(gpus=8, script=None, env=(), gates=(GATE,), **spec):
    """Returns a pod template. With no script, its pod waits to be deleted."""
    command = [sys.executable, "-S", "-u", "-c", script] if script else ["sleep", "300"]
    container = {"name": "main", "image": "trainer", "command": command, "env": list(env)}
    if gpus:
        container["resources"] = {"limits": {"nvidia.com/gpu": str(gpus)}}
    gated = {"schedulingGates": [{"name": gate} for gate in gates]}
    return {
        "spec": {"containers": [container], "restartPolicy": "Never", "shareProcessNamespace": True}
        | gated
        | spec
    }


def indexed_job(name, pods=2, annotations=None, pod=None, **spec):
    spec = {"completionMode": "Indexed", "completions": pods, "parallelism": pods, "backoffLimit": 0} | spec
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "annotations": annotations or {}},
        "spec": spec | {"template": pod or template()},
    }


def pod_of(owner, name, labels, pod):
    """Returns a pod as its owner's operator would create it."""
    reference = {key: owner[key] for key in ("apiVersion", "kind")}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")} | {"controller": True}
    return pod | {"metadata": {"name": name, "labels": labels, "ownerReferences": [reference]}}
