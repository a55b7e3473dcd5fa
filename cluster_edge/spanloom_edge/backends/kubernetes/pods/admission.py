"""Decides whether the edge accepts a gang, and words each refusal for the job's owner."""

from bisect import bisect_left
from collections.abc import Iterator
from http import HTTPStatus

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from spanloom_edge.backends.kubernetes.client.api import Status
from spanloom_edge.backends.kubernetes.client.objects import Json
from spanloom_edge.backends.kubernetes.pods.devices import VISIBLE_GPUS, Node, is_advisory
from spanloom_edge.backends.kubernetes.pods.identity import namespace_of
from spanloom_edge.backends.kubernetes.pods.policy import violations
from spanloom_schemas.log.reasons import Reason
from spanloom_schemas.spec.edge import EdgeConfig
from spanloom_schemas.spec.pod_template import Requirement, Spec, Template, Term, read_template
from spanloom_schemas.wire.assignments import Gang, Program

MAX_MESSAGE = 600  # characters of what Kubernetes says
_MAX_NODES_NAMED = 1536  # this many of the longest node names still fit in one batch
_DENIALS = ("violates PodSecurity", "denied the request", "denied request")


class Refusal(Struct, frozen=True):
    reason: Reason
    nodes: tuple[str, ...] = ()
    lasting: bool = False
    role: int | None = None  # the index of the only role that the nodes do not suit


def admit(gang: Gang, config: EdgeConfig, nodes: dict[str, Node]) -> str | Refusal:
    """Returns the gang's namespace, or a refusal if a check that needs no pods rules the gang out."""
    if config.mode != "active":
        return Refusal(Reason("edge_not_active", f"its edge is in {config.mode} mode"))
    if gang.workload:  # its templates are only outlines
        return Refusal(
            Reason(
                "front_door_closed",
                "its edge's `front_door` no longer takes workloads that were applied with kubectl",
            ),
            lasting=True,
        )
    namespace = namespace_of(gang.tenant, config.namespaces)
    if namespace is None:
        return Refusal(
            Reason(
                "no_namespace",
                f"tenant {gang.tenant} has no namespace there: "
                "ask an operator to add it to the edge's `namespaces`",
            )
        )
    if gang.is_slice:  # it has no pods, which would keep its jobs' pods off its GPUs
        return namespace
    program, shapes = gang.program or Program(), []
    templates: list[Json | None] = [role.template for role in program.roles]
    for written in templates or [program.template]:
        template = _template(gang, written, config)
        if isinstance(template, Refusal):
            return template
        shapes.append(template.shape)
    if not config.templates.env_from and _could_name_others_gpus(gang, shapes, nodes):
        message = (
            f"on part of a node, a worker's `envFrom` could set {VISIBLE_GPUS} and reach others' GPUs: "
            "give it a `prefix`, list the variables under `env`, or ask the operator for `templates.env_from`"
        )
        return Refusal(Reason("template_forbidden", message), lasting=True)
    if closed := {
        name: f"takes no new work: {nodes[name].closed}" for name in gang.placed.nodes if nodes[name].closed
    }:
        return of_nodes("node_unavailable", closed)
    return next(filter(None, _of_selections(gang, shapes, nodes)), namespace)


def of_nodes(code: str, problems: dict[str, str]) -> Refusal:
    """Returns a refusal that blames nodes. `problems` maps each to a phrase that follows its name."""
    node, problem = next(iter(problems.items()))
    others = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
    return Refusal(Reason(code, f"node {node} {problem}{others}"), tuple(problems)[:_MAX_NODES_NAMED])


def _could_name_others_gpus(gang: Gang, shapes: list[Spec], nodes: dict[str, Node]) -> bool:
    """The variable can be pinned in every other container, but here the device plugin may need to set it."""
    if not any(VISIBLE_GPUS.startswith(source.prefix) for spec in shapes for source in spec.worker.env_from):
        return False
    placed = zip(gang.placed.nodes, gang.placed.devices, strict=True)
    return any(
        nodes[name].profile.vendor == "nvidia" and is_advisory(nodes[name], gang.devices[at])
        for name, at in placed
    )


def _of_selections(gang: Gang, shapes: list[Spec], nodes: dict[str, Node]) -> Iterator[Refusal | None]:
    placed, first = gang.placed, 0
    if not gang.worker_sets:  # equal workers are placed without regard to their roles
        yield from (_of_selection(shape, placed.nodes, nodes) for shape in shapes)
    for role, each in enumerate(gang.worker_sets):
        rows = slice(bisect_left(placed.workers, first), bisect_left(placed.workers, first + each.workers))
        if refusal := _of_selection(shapes[role if len(shapes) > 1 else 0], placed.nodes[rows], nodes):
            yield replace(refusal, role=role)
        first += each.workers


def _of_selection(spec: Spec, placed: list[str], nodes: dict[str, Node]) -> Refusal | None:
    """Refuses if a placed node fails the selector. It names all failing nodes, so one retry is enough."""
    excluded = [name for name in placed if not selects(spec, nodes[name])]
    if not excluded:
        return None
    excluded += (name for name, node in nodes.items() if not selects(spec, node))
    problem = "does not match the job's node selector or affinity"
    return of_nodes("node_not_selected", dict.fromkeys(excluded, problem))


def of_status(status: Status) -> Refusal:
    """Returns the refusal for a pod or a claim that the API server would not create."""
    detail = status.message[:MAX_MESSAGE]
    if any(denial in status.message for denial in _DENIALS):
        return Refusal(Reason("admission_denied", detail), lasting=True)
    if status.code == HTTPStatus.FORBIDDEN and "quota" in status.message.partition("forbidden")[2]:
        return Refusal(Reason("quota_exceeded", detail))
    if status.code in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY):
        # Between the field and the rule stands the value, which is private.
        causes = [f"{cause.field}: {cause.message.rpartition(': ')[2]}" for cause in status.details.causes]
        message = f"the pod is not valid: {'; '.join(causes)[:MAX_MESSAGE] or detail}"
        return Refusal(Reason("invalid_pod", message), lasting=True)
    return Refusal(Reason("kubernetes_error", detail))


def _template(gang: Gang, written: Json | None, config: EdgeConfig) -> Template | Refusal:
    try:
        template = read_template(written)
    except msgspec.ValidationError as error:
        message = f"the template is not valid: {error}"
        return Refusal(Reason("invalid_pod", message[:MAX_MESSAGE]), lasting=True)
    if places := ", ".join(violations(template, config.templates)):
        message = (
            f"the operator's policy does not let a template set {places}: "
            "remove that, or ask an operator to allow it in the edge's `templates`"
        )
        return Refusal(Reason("template_forbidden", message[:MAX_MESSAGE]), lasting=True)
    if gang.program and not (gang.program.image or template.shape.containers):
        return Refusal(Reason("no_image", "a pod needs an image: give the job an `image`"), lasting=True)
    return template


def selects(spec: Spec, node: Node) -> bool:
    terms = spec.affinity.node_affinity.required.node_selector_terms
    return spec.node_selector.items() <= node.labels.items() and (
        not terms or any(_matches_term(term, node) for term in terms)
    )


def _matches_term(term: Term, node: Node) -> bool:
    matches = [_matches_rule(rule, node.labels) for rule in term.match_expressions]
    matches += (_matches_rule(rule, {"metadata.name": node.name}) for rule in term.match_fields)
    return bool(matches) and all(matches)


def _matches_rule(rule: Requirement, labels: dict[str, str]) -> bool:
    value = labels.get(rule.key)
    match rule.operator:
        case "In" | "NotIn":
            return (value in rule.values) == (rule.operator == "In")
        case "Exists" | "DoesNotExist":
            return (value is not None) == (rule.operator == "Exists")
        case "Gt" | "Lt":
            try:
                difference = int(value or "") - int(rule.values[0])
            except (ValueError, IndexError):
                return False
            return difference > 0 if rule.operator == "Gt" else difference < 0
    return True  # the API server will say what is wrong with it
