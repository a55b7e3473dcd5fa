"""The Helm charts: rendered, installed, and their containers' commands run as local processes."""

import base64
import json
import os
import re
import subprocess
from pathlib import Path

import yaml

from tests.support.kube import programs

DEPLOY = Path(__file__).parents[2] / "deploy"


class HelmError(Exception):
    pass


def helm_command(*arguments, kubeconfig=os.devnull):
    """Returns helm's command line. With no kubeconfig it reaches no cluster, not even the developer's."""
    return [programs() / "helm", *map(str, arguments), "--namespace=spanloom", f"--kubeconfig={kubeconfig}"]


def helm(*arguments, values=None, kubeconfig=os.devnull):
    given = () if values is None else ("--values=-",)
    command = helm_command(*arguments, *given, kubeconfig=kubeconfig)
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, timeout=120)
    if done.returncode:
        raise HelmError(done.stderr)
    return done.stdout


def render(chart, values, *arguments):
    """Returns the chart's objects, by kind and name."""
    text = helm("template", chart, DEPLOY / "helm" / chart, *arguments, values=values)
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each}


def install(plane, chart, values):
    where = DEPLOY / "helm" / chart
    helm(
        "upgrade", "--install", "--create-namespace", chart, where, values=values, kubeconfig=plane.kubeconfig
    )


def secret_text(secret, key):
    return base64.b64decode(secret["data"][key]).decode()


def variables_of(objects, workload, pod_name="pod"):
    """Returns the container's variables, as a kubelet would work them out from the objects."""
    (container,), variables = workload["spec"]["template"]["spec"]["containers"], {}
    for variable in container["env"]:
        if secret := variable.get("valueFrom", {}).get("secretKeyRef"):
            value = secret_text(objects["Secret", secret["name"]], secret["key"])
        else:
            value = re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], variable.get("value", pod_name))
        variables[variable["name"]] = value
    return variables


def nats_server_of(objects, pod_name="nats"):
    """Returns the configuration and the variables of a NATS pod of the gateway's chart."""
    name = "spanloom-gateway-nats"
    config = objects["ConfigMap", name]["data"]["nats.conf"]
    return config, variables_of(objects, objects["StatefulSet", name], pod_name)


def arguments_of(workload, replacements):
    """Returns the container's arguments, with the pod's paths and addresses replaced by local ones."""
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    line = json.dumps(container["args"])
    for old, new in replacements.items():
        assert old in line, f"the chart no longer passes {old}"
        line = line.replace(old, str(new))
    return json.loads(line)
