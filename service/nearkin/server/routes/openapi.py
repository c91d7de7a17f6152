"""The OpenAPI document, with examples that succeed, in order, on one of the served galleries."""

import copy
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response

from nearkin.errors import NearkinError
from nearkin.gallery.filters import BOUND_OPERATORS, OPERATORS
from nearkin.gallery.snapshot import Snapshot
from nearkin.server.http.json_bodies import make_json_response
from nearkin.server.http.routing import GalleryName, WorkerDependency
from nearkin.server.workers.gallery_registry import GalleryRegistry

type _JsonObject = dict[str, Any]
type _Operations = dict[str, _JsonObject]
"""By method and path, such as `POST /search`."""

router = APIRouter(include_in_schema=False)

_EXAMPLE_IDS = ("docs-example-1", "docs-example-2")
_EXAMPLE_GALLERY, _EXAMPLE_ALIAS = "docs-example", "docs-example-alias"
_FITS = ("POST /fit", "POST /fit/truth")
_ITEM_WRITES = (
    "PUT /items",
    "PATCH /items",
    "POST /items/delete",
    "DELETE /items/{id}",
    "POST /compact",
    *_FITS,
)
_GALLERY_WRITES = ("PUT /galleries/{name}", "DELETE /galleries/{name}")
_ALIAS_WRITES = ("PUT /aliases/{name}", "DELETE /aliases/{name}")
_IDENTIFICATIONS = ("POST /identify", "POST /identify/batch", "POST /identify/image")
_ITEM_READS = (
    "GET /items/{id}",
    "GET /pictures/{id}",
    *_IDENTIFICATIONS,
    "POST /evaluate",
    "POST /tune",
    *_FITS,
)


@router.get("/openapi.json")
async def get_openapi_document(
    request: Request, worker: WorkerDependency, gallery: GalleryName = None
) -> Response:
    """Return the document. For a request that may search, its examples use the items of one gallery."""
    registry, served = worker.galleries, None
    if request.state.permission and gallery is not None:
        served = registry.get_gallery(gallery)
    elif request.state.permission:
        served = registry.get_default() or next(iter(registry.list_galleries().values()), None)
    document = copy.deepcopy(request.app.openapi())
    _add_filter_schemas(document["components"]["schemas"])
    operations = {
        f"{method.upper()} {path}": operation
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
    }
    _set_body_examples(operations, {"PUT /galleries/{name}": {"For vectors": {"dimension": 3}}})
    _set_path_examples(operations, dict.fromkeys(_GALLERY_WRITES, _EXAMPLE_GALLERY))
    if served:
        with suppress(NearkinError):
            await served.get_snapshot()
        if snapshot := served.latest_snapshot:
            _set_gallery_examples(operations, served.name, snapshot, is_required=gallery is not None)
            _mark_unavailable(operations, _find_unavailable_routes(registry, served.name, snapshot))
    return make_json_response(document)


def _add_filter_schemas(schemas: dict[str, _JsonObject]) -> None:
    """Describe each field named `filter`. Its model takes any object, which `parse_filter` validates."""
    filter, condition = ({"$ref": f"#/components/schemas/{name}"} for name in ("Filter", "FieldCondition"))
    value = {"anyOf": [{"type": name} for name in ("string", "number", "boolean", "null")]}
    values, bound = {"type": "array", "items": value}, {"anyOf": [{"type": "number"}, {"type": "string"}]}
    operands: _JsonObject = {
        **dict.fromkeys(("eq", "ne"), value),
        **dict.fromkeys(("in", "nin"), values),
        **dict.fromkeys(BOUND_OPERATORS, bound),
        "exists": {"type": "boolean"},
        "contains": {"type": "string"},
        "elem_match": {"anyOf": [filter, condition]},
    }
    for schema in schemas.values():
        if field := schema.get("properties", {}).get("filter"):
            field["anyOf"] = [filter, {"type": "null"}]
    schemas["FieldCondition"] = {
        "description": "Operators on one field, all of which must match.",
        "type": "object",
        "properties": {operator: operands[operator] for operator in OPERATORS},
        "additionalProperties": False,
        "minProperties": 1,
    }
    filters = {"type": "array", "items": filter}
    schemas["Filter"] = {
        "description": "A value or operators for each field, or a combination of filters. `$id` is the id.",
        "anyOf": [
            {"type": "object", "additionalProperties": {"anyOf": [*value["anyOf"], condition]}},
            *(
                {"type": "object", "properties": {name: operand}, "required": [name]}
                for name, operand in (("and", filters), ("or", filters), ("not", filter))
            ),
        ],
    }


def _set_gallery_examples(operations: _Operations, name: str, snapshot: Snapshot, is_required: bool) -> None:
    """Add examples for the gallery `name`. With `is_required`, the document allows no other gallery."""
    ids = [snapshot.get_id(row) for row in snapshot.live_rows[:4].tolist()]
    _set_body_examples(operations, _build_body_examples(name, snapshot, ids))
    path_values = {"DELETE /items/{id}": _EXAMPLE_IDS[1], "GET /galleries/{name}": name}
    path_values |= dict.fromkeys(_ALIAS_WRITES, _EXAMPLE_ALIAS)
    if ids:
        path_values |= dict.fromkeys(("GET /items/{id}", "GET /pictures/{id}"), ids[0])
    _set_path_examples(operations, path_values)
    for operation in operations.values():
        for parameter in operation.get("parameters", ()):
            if parameter["name"] == "gallery":
                parameter["example"] = name
                if is_required:
                    parameter["description"] = "The examples are for this one. Choose another at the top."
                    parameter |= {"required": True, "schema": {"type": "string", "enum": [name]}}


def _build_body_examples(gallery: str, snapshot: Snapshot, ids: list[str]) -> dict[str, _JsonObject]:
    """Return the example bodies of each route, by title."""
    vector = [1.0] * snapshot.dimension
    query: _JsonObject = {"vector": vector}
    searches = {"By vector": {"k": 5, **query}}
    candidates = [{"id": "a", "vector": [0, 1]}, {"id": "b", "vector": [2, 1]}]
    pools: _JsonObject = {"Own vectors": {"vector": [1, 0], "candidates": candidates}}
    if ids:
        stored_vector = snapshot.raw_vectors.copy_vector(snapshot.require_row(ids[0]))
        vector, query = [float(f"{value:.3g}") for value in stored_vector], {"id": ids[0]}
        searches = {"By id": {**query, "k": 5}, "By vector": {"k": 5, "vector": vector}}
        pools = {"Items of the gallery": {**query, "ids": ids[1:] or ids}, **pools}
    new_items = [{"id": id, "metadata": {"example": True}, "vector": vector} for id in _EXAMPLE_IDS]
    return {
        "POST /search": {
            **searches,
            "Without re-ranking": {"k": 5, "rerank": {"method": "none"}, **query},
            "With explanations": {"k": 2, "explain": True, **query},
        },
        "POST /search/batch": {"Two queries": {"queries": [{"k": 3, **query}, {"k": 1, **query}]}},
        "POST /rerank": pools,
        "POST /identify": {"One query": query},
        "POST /facets": {"One field": {"field": _find_example_field(snapshot) or "example", "limit": 10}},
        "POST /fit": {"From the default field": {}, "Back to the raw vectors": {"reset": True}},
        "POST /identify/batch": {"One vector": {"vectors": [[0.5] * snapshot.dimension]}},
        "POST /cluster": {"All items": {}},
        "POST /duplicates": {"All items": {}},
        "PUT /items": {"Two items": {"items": new_items}},
        "PATCH /items": {
            "By id": {"items": [{"id": _EXAMPLE_IDS[0], "metadata": {"price": 12}}], "missing_ok": True},
            "By filter": {"filter": {"$id": {"in": _EXAMPLE_IDS}}, "metadata": {"price": None}},
        },
        "POST /items/delete": {
            "By id": {"ids": [_EXAMPLE_IDS[0]], "missing_ok": True},
            "By filter": {"filter": {"$id": _EXAMPLE_IDS[0]}},
        },
        "PUT /aliases/{name}": {"To this gallery": {"gallery": gallery}},
    }


def _find_example_field(snapshot: Snapshot) -> str | None:
    return min(filter(snapshot.catalogue.has_field, snapshot.catalogue.fields.get_names()), default=None)


def _set_body_examples(operations: _Operations, examples_by_route: dict[str, _JsonObject]) -> None:
    for route, examples in examples_by_route.items():
        content = operations[route]["requestBody"]["content"]["application/json"]
        content["examples"] = {title: {"value": body} for title, body in examples.items()}


def _set_path_examples(operations: _Operations, values_by_route: dict[str, str]) -> None:
    for route, value in values_by_route.items():
        (parameter,) = (
            parameter for parameter in operations[route]["parameters"] if parameter["in"] == "path"
        )
        # Swagger UI renders `example` as Markdown, and `examples` as text.
        if set(value).isdisjoint("<[*`"):
            parameter["example"] = value
        else:
            parameter["examples"] = {"An item": {"value": value}}


def _find_unavailable_routes(registry: GalleryRegistry, name: str, snapshot: Snapshot) -> dict[str, str]:
    """Return the routes that reject every request on this gallery or server, each with the reason."""
    build_request = snapshot.manifest.request
    reasons: dict[str, str] = {}
    if not any(map(snapshot.catalogue.has_field, ("identity", "label"))):
        reasons |= dict.fromkeys(_IDENTIFICATIONS, "the items have no metadata field `identity` or `label`")
    if snapshot.size and not _find_example_field(snapshot):
        reasons["POST /facets"] = "the items have no metadata"
    if not (build_request.images or snapshot.catalogue.has_thumbnails):
        reasons["GET /pictures/{id}"] = "this gallery has no images"
    if not build_request.embedding:
        reasons |= dict.fromkeys(
            ("POST /search/image", "POST /embed", "POST /identify/image"), "this gallery records no model"
        )
    if not snapshot.size:
        reasons |= dict.fromkeys(_ITEM_READS, "this gallery is empty")
    if build_request.read_only:
        reasons |= dict.fromkeys(_ITEM_WRITES, "this gallery is read-only")
    if not registry.root:
        reasons |= dict.fromkeys(_GALLERY_WRITES + _ALIAS_WRITES, "this server was started without `--root`")
    elif not registry.root.has_gallery(name):
        reasons |= dict.fromkeys(_ALIAS_WRITES, "this gallery is outside the root")
    return reasons


def _mark_unavailable(operations: _Operations, reasons_by_route: dict[str, str]) -> None:
    for route, reason in reasons_by_route.items():
        operations[route]["x-unavailable"] = reason
        operations[route]["description"] += f"\n\n**It cannot be tried here:** {reason}."
