"""The event log of an asset, as a page, as JSON and as CSV."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple, get_args

from flask import abort, render_template, request
from flask.typing import ResponseReturnValue

from edge.storage.export import escape_formula
from host.fleet.motor import Motor
from host.store.database import Store
from host.store.events import Event, EventCursor, EventKind, iter_events, list_events
from host.web.context import build_motor_url, get_store, load_requested_motor
from host.web.downloads import create_csv_response
from host.web.motor import load_log_scope

_EVENTS_PER_PAGE = 50
_EXPORTED_FIELDS = ("time", "asset", "device", "kind", "text", "person", "note")
_ALARM_KINDS: list[EventKind] = [
    "alarm_raised",
    "alarm_escalated",
    "alarm_acknowledged",
    "alarm_cleared",
    "alarm_shelved",
    "alarm_unshelved",
]
_HEALTH_KINDS: list[EventKind] = ["online", "offline", "problem", "conflict"]
_CATEGORIES: dict[str, list[EventKind]] = {
    "all": [],
    "alarms": _ALARM_KINDS,
    "changes": [kind for kind in get_args(EventKind) if kind not in _ALARM_KINDS + _HEALTH_KINDS],
    "health": _HEALTH_KINDS,
}
"""The event kinds that each value of the `category` query parameter selects."""


class _Page(NamedTuple):
    category: str
    events: list[Event]
    older_url: str | None


def show_events(device: str) -> str:
    """Render one page of the log."""
    motor = load_requested_motor(device)
    page = _load_page(motor)
    return render_template(
        "events.html", motor=motor, now_ms=motor.now_ms, page=page, categories=_CATEGORIES
    )


def list_events_as_json(device: str) -> ResponseReturnValue:
    """Return one page of the log, and the URL of the next one."""
    page = _load_page(load_requested_motor(device))
    return {"events": list(map(_export_event, page.events)), "next": page.older_url}


def export_events(device: str) -> ResponseReturnValue:
    """Stream the whole log as CSV."""
    scope = load_log_scope(get_store(), load_requested_motor(device))

    def iter_rows(store: Store) -> Iterator[list[str]]:
        yield list(_EXPORTED_FIELDS)
        for event in iter_events(store, scope):
            yield [escape_formula(value or "") for value in _export_event(event).values()]

    return create_csv_response(f"{device}-events.csv", iter_rows)


def _load_page(motor: Motor) -> _Page:
    """Return the page that the query parameters `category` and `before` select."""
    if (category := request.args.get("category", "all")) not in _CATEGORIES:
        abort(400, f"The parameter category={category!r} is not one of {', '.join(_CATEGORIES)}.")
    before = _parse_cursor(text) if (text := request.args.get("before")) else None
    scope = load_log_scope(store := get_store(), motor)
    events = list_events(store, scope, _EVENTS_PER_PAGE + 1, before, _CATEGORIES[category])
    older_url = None
    if len(events) > _EVENTS_PER_PAGE:
        events.pop()
        cursor = "/".join(map(str, events[-1].cursor))
        older_url = build_motor_url(request.endpoint or "", motor, category=category, before=cursor)
    return _Page(category, events, older_url)


def _parse_cursor(text: str) -> EventCursor:
    if not (match := re.fullmatch(r"(-?[0-9]{1,18})/([^/\0]*)/([^\0]*)", text)):
        abort(400, f"The parameter before={text!r} is not a position in the event log.")
    return EventCursor(int(match[1]), match[2], match[3])


def _export_event(event: Event) -> dict[str, str | None]:
    time = datetime.fromtimestamp(event.time_ms / 1000, UTC).isoformat(timespec="milliseconds")
    fields = event._asdict() | {"time": time}
    return {name: fields[name] or None for name in _EXPORTED_FIELDS}
