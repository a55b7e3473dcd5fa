"""Describes the API in OpenAPI 3.1, from the same routes and types that serve it."""

import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import msgspec

from spanloom_gateway.api.http import problems
from spanloom_gateway.api.http.routing import JSON, Route, needs_token

Json = dict[str, Any]


def describe(routes: Sequence[Route]) -> bytes:
    named = (kind for route in routes for kind in (route.response, route.body) if isinstance(kind, type))
    types = list(dict.fromkeys([problems.Problem, *named]))
    references, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(types, references, strict=True))
    paths: dict[str, Json] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas)
    document = {
        "openapi": "3.1.0",
        "info": {"title": "Spanloom", "version": version("spanloom")},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
    # JSON Schema's patterns are ECMAScript's, whose `$` is Python's `\Z`.
    return msgspec.json.encode(document).replace(rb'\\Z"', b'$"')


def _operation(route: Route, schemas: dict[type, Json]) -> Json:
    content = (
        {route.response: {}}
        if isinstance(route.response, str)
        else {JSON: {"schema": schemas[route.response]}}
    )
    problem = {problems.CONTENT_TYPE: {"schema": schemas[problems.Problem]}}
    operation: Json = {
        "summary": " ".join((route.handler.__doc__ or "").split()),
        "parameters": _parameters(route),
        "responses": {
            str(route.status.value): {"description": route.status.phrase, "content": content},
            "default": {"description": "What went wrong", "content": problem},
        },
    }
    if route.body:
        operation["requestBody"] = {"required": True, "content": {JSON: {"schema": schemas[route.body]}}}
    if needs_token(route.path):
        operation["security"] = [{"token": []}]
        operation["x-role"] = route.needs
    return operation


def _parameters(route: Route) -> list[Json]:
    query = msgspec.structs.fields(route.query) if route.query else ()
    parameters: list[tuple[str, str, Any]] = [
        *(("path", name, str) for name in re.findall(r"\{(\w+)\}", route.path)),
        *(("query", field.encode_name, field.type) for field in query),
        *(("header", name, type_) for name, type_ in route.headers.items()),
    ]
    return [
        {"name": name, "in": place, "required": place == "path", "schema": msgspec.json.schema(type_)}
        for place, name, type_ in parameters
    ]
