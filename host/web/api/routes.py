"""Bind the operations of the JSON API to their URLs."""

from functools import cache, partial
from typing import get_type_hints

from flask import Flask, Response, abort, request
from pydantic import ValidationError
from werkzeug.exceptions import BadRequest

from host.web.api import views
from host.web.api.openapi import View, build_description
from host.web.api.queries import Query

_VIEWS: dict[str, View] = {
    "/api/v1/assets": views.list_assets,
    "/api/v1/assets/{device}": views.get_asset,
    "/api/v1/assets/{device}/trend": views.get_trend,
    "/api/v1/alarms": views.list_active_alarms,
    "/api/v1/alarms/history": views.list_all_alarms,
}


def install_api(app: Flask) -> None:
    """Add the routes under `/api/v1` to `app`, which provides the access control."""
    for path, view in _VIEWS.items():
        rule = path.replace("{", "<").replace("}", ">")
        handler = partial(_handle_request, view, get_type_hints(view)["query"])
        app.add_url_rule(rule, f"api_{view.__name__}", handler)
    get_description = cache(partial(build_description, _VIEWS))
    app.add_url_rule("/api/v1/openapi.json", "api_description", get_description)


def _handle_request(view: View, query_type: type[Query], **path_values: str) -> Response:
    result = view(_parse_query(query_type), **path_values)
    return Response(result.model_dump_json(), mimetype="application/json")


def _parse_query(query_type: type[Query]) -> Query:
    """Return the request's parameters, or abort it with status 400."""
    for name, values in request.args.lists():
        if len(values) > 1:
            abort(400, f"The parameter `{name}` is given more than once.")
    try:
        return query_type.model_validate(request.args.to_dict())
    except ValidationError as error:
        raise BadRequest(_describe_error(error, query_type)) from None


def _describe_error(error: ValidationError, query_type: type[Query]) -> str:
    details = error.errors()[0]
    subject = f"The parameter `{details['loc'][0]}`" if details["loc"] else "The query"
    if details["type"] == "extra_forbidden":
        names = (field.alias or name for name, field in query_type.model_fields.items())
        return f"{subject} is unknown. The parameters are {', '.join(names)}."
    cause = details.get("ctx", {}).get("error") if details["type"] == "value_error" else None
    return f"{subject} is invalid: {cause or details['msg']}."
