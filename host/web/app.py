"""The Flask application and its routes."""

import math
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

from flask import Flask, abort, current_app, g, render_template, request, url_for
from flask.typing import ResponseReturnValue
from jinja2 import StrictUndefined
from werkzeug.exceptions import HTTPException
from werkzeug.utils import secure_filename

from edge.config.broker import BrokerSettings
from edge.errors import InputError, PdwatchError
from edge.formats.alarm_text import describe_alarm, recommend_action
from edge.formats.releases import MAX_NOTE_LENGTH
from edge.formats.settings import format_diff
from edge.reporting import formatting as shared_formatting
from edge.reporting import phases
from edge.reporting.checks import group_checks
from edge.reporting.inverter import list_inverter_quantities
from edge.storage.export import iter_reading_rows
from host.fleet.loader import load_ranked_motors
from host.fleet.motor import STATE_RANKS, Motor
from host.fleet.signals import MotorSignals
from host.store import devices, readings
from host.store.asset_history import list_asset_series
from host.store.changes import list_queued_changes
from host.store.collectors import CollectorState
from host.store.database import get_time_ms, to_time_ms
from host.store.destinations import list_destinations
from host.store.events import list_events
from host.store.retirements import load_retirements
from host.store.shelves import find_shelf, load_shelves
from host.store.trends import DAY_MS, load_daily_qm
from host.web import actions, charts, event_log, formatting, shelving, trend_export
from host.web.api.routes import install_api
from host.web.auth import install_access_control, is_api_request
from host.web.context import build_motor_url, get_store, get_view_arguments, load_requested_motor
from host.web.delay_plot import build_delay_plots
from host.web.downloads import create_csv_response
from host.web.metrics_route import export_metrics
from host.web.motor import (
    iter_motor_reading_json,
    load_alarm_details,
    load_baseline_values,
    load_channel_context,
    load_log_scope,
)
from host.web.selection import load_selection
from host.web.trends import RANGES_MS
from host.web.waveforms import load_waveform_panels

_MOTORS_PER_PAGE = 50
_SPARKLINE_DAYS = 60
_LATEST_EVENT_COUNT = 8


def create_app(
    store_url: str,
    get_collector_error: Callable[[], str | None],
    *,
    broker: BrokerSettings | None = None,
    require_login: bool = False,
    use_tls: bool = False,
) -> Flask:
    """Create the web UI for the store at `store_url`.

    `get_collector_error` returns the reason why collection is interrupted, or None. Without a
    `broker`, re-baselining is unavailable.
    """
    app = Flask(__package__ or __name__)
    app.config.update(STORE_URL=store_url, BROKER=broker, GET_COLLECTOR_ERROR=get_collector_error)
    app.jinja_options = {"trim_blocks": True, "lstrip_blocks": True, "undefined": StrictUndefined}
    app.jinja_env.globals.update(fmt=formatting, format_diff=format_diff, to_time_ms=to_time_ms)
    app.jinja_env.globals.update(shared=shared_formatting, phases=phases, group_checks=group_checks)
    app.jinja_env.globals.update(motor_url=build_motor_url, MAX_NOTE_LENGTH=MAX_NOTE_LENGTH)
    app.jinja_env.globals.update(RANGE_NAMES=RANGES_MS, SHELF_DURATIONS=shelving.DURATIONS_MS)
    app.jinja_env.globals.update(describe_alarm=describe_alarm, recommend_action=recommend_action)
    app.add_template_global(find_shelf)
    app.add_template_global(build_delay_plots)
    app.add_template_global(list_inverter_quantities)
    app.context_processor(lambda: {"collector_error": get_collector_error()})
    install_access_control(app, require_login=require_login, use_tls=use_tls)
    app.teardown_request(lambda _: g.store.close() if "store" in g else None)
    app.register_error_handler(HTTPException, lambda e: _render_error(e.description, e.code))
    app.register_error_handler(InputError, lambda error: _render_error(str(error), 409))
    app.register_error_handler(PdwatchError, lambda error: _render_error(str(error), 503))
    app.get("/")(show_overview)
    app.get("/api/devices")(list_devices)
    app.get("/metrics")(export_metrics)
    install_api(app)
    app.get("/motors/<device>")(show_motor)
    app.get("/motors/<device>/readings.csv")(export_readings)
    app.get("/motors/<device>/hours.csv")(trend_export.export_hours)
    app.get("/motors/<device>/events")(event_log.show_events)
    app.get("/motors/<device>/events.csv")(event_log.export_events)
    app.get("/api/devices/<device>/events")(event_log.list_events_as_json)
    app.post("/motors/<device>/alarms/<int:alarm_id>")(actions.acknowledge_alarm)
    app.post("/motors/<device>/alarms/<int:alarm_id>/shelve")(shelving.shelve_alarm)
    app.post("/motors/<device>/shelve")(shelving.shelve_faults)
    app.post("/motors/<device>/unshelve")(shelving.unshelve_alarm)
    app.route("/motors/<device>/rebaseline", methods=["GET", "POST"])(actions.confirm_rebaseline)
    app.route("/motors/<device>/retire", methods=["GET", "POST"])(actions.confirm_retirement)
    return app


def show_overview() -> str:
    """Render one page of the ranking, filtered by the `state` and `q` query parameters."""
    store, now_ms = get_store(), get_time_ms()
    motors = load_ranked_motors(store, now_ms)
    state, search_text = request.args.get("state"), request.args.get("q", "").strip()
    state = state if state in STATE_RANKS else None
    matches = [
        motor
        for motor in motors
        if (state is None or motor.has_state(state))
        and _to_search_key(search_text) in _to_search_key(f"{motor.name} {motor.device}")
    ]
    page_count = max(math.ceil(len(matches) / _MOTORS_PER_PAGE), 1)
    page = min(max(request.args.get("page", 1, int), 1), page_count)
    page_motors = matches[(page - 1) * _MOTORS_PER_PAGE : page * _MOTORS_PER_PAGE]
    all_shelves, broker = load_shelves(store, now_ms), current_app.config["BROKER"]
    axis = charts.TimeAxis(now_ms - _SPARKLINE_DAYS * DAY_MS, now_ms)
    sparklines = [
        charts.build_sparkline(_load_daily_qm(motor, axis.start_ms), axis) for motor in page_motors
    ]
    all_devices = {*devices.list_device_names(store), *load_retirements(store)}
    return render_template(
        "overview.html",
        now_ms=now_ms,
        all_motors=motors,
        state_counts={name: sum(m.has_state(name) for m in motors) for name in STATE_RANKS},
        page_motors=page_motors,
        match_count=len(matches),
        shelves=list(all_shelves.values()),
        shelf_counts=[len(shelving.list_motor_shelves(all_shelves, m)) for m in page_motors],
        broker_url=broker and broker.url,
        failing_destinations=[item for item in list_destinations(store) if item.last_error],
        sparklines=sparklines,
        queued_counts=[
            sum(bool(devices.find_acknowledgement(store, a)) for a in motor.unacknowledged_alarms)
            for motor in page_motors
        ],
        sparkline_days=_SPARKLINE_DAYS,
        selected_state=state,
        search_text=search_text,
        page=page,
        page_count=page_count,
        withdrawn_devices=sorted(all_devices - {motor.device for motor in motors}),
        skipped_messages=devices.list_skipped_messages(store),
    )


def list_devices() -> ResponseReturnValue:
    """Return the ranking as JSON. It has no banner, so an outage makes every motor silent."""
    collector = CollectorState(current_app.config["GET_COLLECTOR_ERROR"](), None)
    items = (MotorSignals(m, collector) for m in load_ranked_motors(get_store(), get_time_ms()))
    return [
        item.motor.to_json()
        | {"state": item.state, "reason": item.reason, "silent": item.has_state("silent")}
        for item in items
    ]


def show_motor(device: str) -> str:
    """Render the page of one motor."""
    store, motor = get_store(), load_requested_motor(device)
    scope = load_log_scope(store, motor)
    alarm_details = load_alarm_details(store, motor, scope.devices)
    channel, waveform_panels, view_args = None, [], get_view_arguments()
    if selection := load_selection(store, motor, scope.devices):
        channel = load_channel_context(store, motor, selection, alarm_details, view_args["range"])
        alarms = (details.original for details in alarm_details if details.is_active)
        waveform_panels = load_waveform_panels(
            store, selection.reading, channel["selected_baseline"], alarms
        )
        if len(motor.readings) > 1:
            # The default is the worst channel, which an acknowledgement can change.
            view_args["channel"] = selection.latest.channel
    all_shelves = load_shelves(store, motor.now_ms)
    return render_template(
        "motor.html",
        motor=motor,
        now_ms=motor.now_ms,
        channel=channel,
        baselines={r.channel: load_baseline_values(store, r) for r in motor.readings},
        diagram=charts.build_diagram(phases.build_diagram_series(motor.readings)),
        alarm_details=alarm_details,
        all_shelves=all_shelves,
        motor_shelves=shelving.list_motor_shelves(all_shelves, motor),
        waveform_panels=waveform_panels,
        queued_changes=[] if motor.is_former_asset else list_queued_changes(store, device),
        events=list_events(store, scope, _LATEST_EVENT_COUNT),
        view_args=view_args,
        deleted_count=devices.count_deleted_readings(store, device, motor.stream),
    )


def export_readings(device: str) -> ResponseReturnValue:
    """Stream the motor's readings as CSV, limited by the query parameters `channel` and `range`."""
    motor = load_requested_motor(device)
    channel = request.args.get("channel")
    if not any(channel in (None, reading.channel) for reading in motor.readings):
        abort(404, f"{device} has no readings{f' on channel {channel!r}' if channel else ''}.")
    range_ms = RANGES_MS.get(range_name := request.args.get("range", ""))
    since_ms = motor.now_ms - range_ms if range_ms else None
    name = "-".join(filter(None, (device, channel, range_name if range_ms else None)))
    return create_csv_response(
        secure_filename(f"{name}.csv"),
        lambda store: iter_reading_rows(iter_motor_reading_json(store, motor, channel, since_ms)),
    )


def _to_search_key(text: str) -> str:
    """Return `text` without case, accents, spaces and punctuation."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text.casefold())))


def _load_daily_qm(motor: Motor, since_ms: int) -> list[tuple[int, float]]:
    store, reading = get_store(), motor.worst_reading
    all_series = (
        list_asset_series(store, readings.get_series(reading), motor.asset_map) if reading else []
    )
    return sorted(day for series in all_series for day in load_daily_qm(store, series, since_ms))


def _render_error(message: str | None, status_code: int | None) -> ResponseReturnValue:
    if is_api_request():
        return {"error": message}, status_code or 500
    note = back_url = None
    if request.method == "POST" and (device := (request.view_args or {}).get("device")):
        back_url = url_for("show_motor", device=device, asset=request.args.get("asset"))
        with suppress(HTTPException):
            note = request.form.get("note")
    html = render_template(
        "error.html",
        message=message,
        unsaved_note=note,
        back_url=back_url,
        is_retried=status_code == HTTPStatus.SERVICE_UNAVAILABLE and request.method == "GET",
    )
    return html, status_code or 500
