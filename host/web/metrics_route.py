"""Serve `/metrics`, whose library is optional."""

import gzip
from importlib.util import find_spec

from flask import Response, abort, request

from host.store.database import get_time_ms
from host.web.context import get_store


def export_metrics() -> Response:
    """Return the fleet's metrics, or status 501 if the extra `prometheus` is not installed."""
    if find_spec("prometheus_client") is None:
        abort(501, "/metrics needs prometheus_client. Run pip install '.[prometheus]'.")
    from host.web.metrics import CONTENT_TYPE, render_metrics

    response = Response(render_metrics(get_store(), get_time_ms()), content_type=CONTENT_TYPE)
    if request.accept_encodings["gzip"]:
        response.data = gzip.compress(response.data, compresslevel=1)
        response.content_encoding = "gzip"
    return response
