"""The store connection and the motor of the current request."""

from typing import Any

from flask import abort, current_app, g, request, url_for

from edge.formats.messages import validate_device_name
from host.fleet.loader import load_motor
from host.fleet.motor import Motor
from host.store.database import Store, get_time_ms

_VIEW_PARAMETERS = ("channel", "range", "at", "stream", "seq")


def get_store() -> Store:
    """Return the connection of the current request, opening it on first use."""
    if "store" not in g:
        g.store = Store(current_app.config["STORE_URL"])
    store: Store = g.store
    return store


def load_requested_motor(device: str) -> Motor:
    """Return the motor of `device`, or the former one that the query parameter `asset` names."""
    try:
        validate_device_name(device)
    except ValueError:
        abort(404, f"{device!r} is not the name of an appliance.")
    asset = request.args.get("asset")
    if (motor := load_motor(get_store(), get_time_ms(), device, asset)) is None:
        detail = "" if asset is None else f", or has never monitored {asset!r}"
        abort(404, f"Appliance {device!r} does not exist{detail}.")
    return motor


def build_motor_url(endpoint: str, motor: Motor, **arguments: Any) -> str:
    """Return the URL of `endpoint` for `motor`."""
    return url_for(endpoint, device=motor.device, asset=motor.former_asset, **arguments)


def get_view_arguments() -> dict[str, str | None]:
    """Return the query parameters that select what the page of a motor shows."""
    return {name: request.args.get(name) for name in _VIEW_PARAMETERS}
