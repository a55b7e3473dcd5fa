"""The host names by which a manifest's pods refer to each other."""

import re
from collections.abc import Iterator

from spanloom.manifests.pod_sets import PodSet, with_containers
from spanloom.manifests.shapes import Json
from spanloom_schemas.spec.job import MASTER_ADDRESS

FIRST_WORKER = f"$({MASTER_ADDRESS})"


def with_first_worker_addressed(pods: PodSet, host: str, subdomain: str) -> PodSet:
    """Puts worker 0's address in place of its name. Unlike the name, that holds in every cluster."""
    in_cluster = r"\.[a-z0-9-]+(?:\.svc(?:\.cluster\.local)?)?"
    # Alone and with no port, it may be compared with `hostname`, or name a run.
    suffix = rf"\.{re.escape(subdomain)}(?:{in_cluster})?|\.[a-z0-9-]+\.svc(?:\.cluster\.local)?|(?=:[0-9$])"
    name = re.compile(rf"(?<![\w.-]){re.escape(host)}(?:{suffix})(?![\w.-])")

    def rewrite(text: str) -> str:
        return name.sub(FIRST_WORKER, text)

    def change(container: Json) -> Json:
        words = {key: list(map(rewrite, container[key])) for key in ("command", "args") if key in container}
        env = [v | {"value": rewrite(v["value"])} if "value" in v else v for v in container.get("env", ())]
        return container | words | {"env": env}

    return with_containers(pods, change)


def names_peers(pod_sets: list[PodSet]) -> bool:
    """Whether some command or variable still relies on the cluster's DNS to find a worker."""
    specs = [pods.template["spec"] for pods in pod_sets]
    named = [spec for spec in specs if "subdomain" in spec and "hostname" in spec]
    signs = {sign for spec in named for sign in (spec["hostname"].partition("$")[0], f".{spec['subdomain']}")}
    return any(sign in text for spec in specs for text in texts_of(spec) for sign in signs)


def texts_of(spec: Json) -> Iterator[str]:
    for container in (*spec["containers"], *spec.get("initContainers", ())):
        yield " ".join((*container.get("command", ()), *container.get("args", ())))
        yield from (variable.get("value", "") for variable in container.get("env", ()))
