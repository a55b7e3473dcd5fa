"""Lets a role's pods find each other by name, as the controllers of Kubernetes workloads arrange."""

from spanloom_edge.backends.kubernetes.client.objects import Json
from spanloom_edge.backends.kubernetes.pods import identity
from spanloom_edge.core.environment import fill

_SUBDOMAIN_LABEL = f"{identity.PREFIX}subdomain"


def named(pod: Json, variables: dict[str, str], search_domain: str) -> Json:
    """The pod with its own values filled in where its role's template refers to them."""
    metadata, spec = pod["metadata"], pod["spec"]
    labels, annotations = (fill(metadata[kind], variables) for kind in ("labels", "annotations"))
    spec = spec | fill({key: spec[key] for key in ("hostname", "subdomain") if key in spec}, variables)
    if subdomain := spec.get("subdomain"):
        labels[_SUBDOMAIN_LABEL] = subdomain
        # So that a bare host name resolves too, with no Service for each pod.
        dns = spec.get("dnsConfig", {})
        spec["dnsConfig"] = dns | {"searches": [*dns.get("searches", ()), f"{subdomain}.{search_domain}"]}
    return {"metadata": metadata | {"labels": labels, "annotations": annotations}, "spec": spec}


def headless_service(pod: Json) -> Json | None:
    """The Service without which the pod's subdomain has no DNS records."""
    subdomain = pod["metadata"]["labels"].get(_SUBDOMAIN_LABEL)
    if subdomain is None:
        return None
    selector = {_SUBDOMAIN_LABEL: subdomain}
    return {
        "metadata": {"name": subdomain, "labels": selector | {identity.MANAGER_LABEL: identity.MANAGER}},
        # Workers must find each other before they can become ready.
        "spec": {"clusterIP": "None", "selector": selector, "publishNotReadyAddresses": True},
    }
