"""Generate the OpenAPI description from the functions and models that serve the API."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, get_type_hints

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from edge.formats.signals import SIGNALS
from host.web.api.queries import DEVICE_SCHEMA
from host.web.api.resources import Error

type View = Callable[..., BaseModel]
"""A function whose parameter `query` and whose result are annotated with their models."""

_ERRORS = {
    "400": "A parameter is unknown, repeated or invalid.",
    "401": "The credentials are missing, wrong or revoked.",
    "403": "The request is cross-site, or needs a login because it is not for localhost.",
    "404": "The appliance, asset or channel does not exist.",
    "503": "The fleet store cannot be read.",
}
_DEVICE_PARAMETER = {
    "name": "device",
    "in": "path",
    "required": True,
    "description": "The appliance's name.",
    "schema": DEVICE_SCHEMA,
}
_SECURITY_SCHEMES = {
    "token": {"type": "http", "scheme": "bearer", "description": "From `host token add`."},
    "user": {"type": "http", "scheme": "basic", "description": "From `host user`."},
}


class _QuerySchemaGenerator(GenerateJsonSchema):
    """Omits null, because a query expresses None by leaving the parameter out."""

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        if schema.get("default") is None:
            return self.generate_inner(schema["schema"])
        return super().default_schema(schema)


def build_description(views: Mapping[str, View]) -> dict[str, Any]:
    """Return the OpenAPI 3.1 document of `views`, whose keys are path templates."""
    models = [Error, *(get_type_hints(view)["return"] for view in views.values())]
    references, schemas = models_json_schema(
        [(model, "serialization") for model in models], ref_template="#/components/schemas/{model}"
    )

    def describe_response(description: str, model: type[BaseModel]) -> dict[str, Any]:
        content = {"application/json": {"schema": references[model, "serialization"]}}
        return {"description": description, "content": content}

    errors = {status: describe_response(text, Error) for status, text in _ERRORS.items()}
    paths = {}
    for path, view in views.items():
        types = get_type_hints(view)
        summary, _, description = (inspect.getdoc(view) or "").partition("\n\n")
        path_parameters = [_DEVICE_PARAMETER] if "device" in types else []
        operation = {
            "operationId": view.__name__,
            "summary": summary,
            "description": description,
            "parameters": path_parameters + _describe_query(types["query"]),
            "responses": {"200": describe_response("Success.", types["return"]), **errors},
        }
        paths[path] = {"get": operation}
    signal_list = "\n".join(f"- `{signal.name}`: {signal.description}" for signal in SIGNALS)
    description = f"Read-only access to the fleet. Each channel has these signals:\n\n{signal_list}"
    return {
        "openapi": "3.1.0",
        "info": {"title": "pdwatch", "version": "1", "description": description},
        "security": [{name: []} for name in _SECURITY_SCHEMES],
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": _SECURITY_SCHEMES},
    }


def _describe_query(model: type[BaseModel]) -> list[dict[str, Any]]:
    properties = model.model_json_schema(schema_generator=_QuerySchemaGenerator)["properties"]
    return [
        {"name": name, "in": "query", "description": schema.pop("description"), "schema": schema}
        for name, schema in properties.items()
    ]
