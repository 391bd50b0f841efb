"""The channel and the reading that the query parameters of a motor's page select."""

from datetime import UTC, datetime
from typing import NamedTuple

from flask import abort, request

from edge.formats.dead_sensor import withhold_dead_sensor_values
from edge.formats.reading import Reading
from edge.reporting.formatting import format_duration
from edge.reporting.plot_geometry import select_complete_window
from host.fleet.motor import Motor
from host.store.asset_history import list_asset_series
from host.store.database import MAX_INTEGER, Store, to_time_ms
from host.store.readings import find_reading, get_series, list_adjacent_readings

_MAX_UNREMARKED_DISTANCE_S = 60
"""The page says so if the nearest reading is further than this from the requested time."""


class Selection(NamedTuple):
    """The reading whose PRPD pattern and sources are shown."""

    latest: Reading
    """The latest reading of the selected channel."""
    reading: Reading
    title: str
    is_requested: bool = False
    """Whether the query selects `reading`. Otherwise the selection follows the latest one."""
    notice: str | None = None
    """Why `reading` is not the one that was requested."""


def find_latest_reading(motor: Motor, channel: str | None) -> Reading | None:
    """Return the latest reading of `channel`, or else of the worst channel."""
    return next((r for r in motor.readings if r.channel == channel), motor.worst_reading)


def load_selection(store: Store, motor: Motor, device_names: list[str]) -> Selection | None:
    """Apply the parameters `channel`, and `seq` with `stream` or the time `at`."""
    if (latest := find_latest_reading(motor, request.args.get("channel"))) is None:
        return None
    reading = notice = None
    if request.args.get("seq"):
        reading = _find_reading_by_seq(store, latest, device_names)
        notice = None if reading else "The requested reading is not stored. This is the latest one."
    elif text := request.args.get("at"):
        reading, notice = _find_nearest_reading(store, motor, latest, _parse_time_ms(text))
    if reading:
        latest = find_latest_reading(motor, reading.channel) or latest
        return Selection(latest, withhold_dead_sensor_values(reading), "Selected", True, notice)
    reading = select_complete_window(latest, _find_previous_reading(store, latest))
    title = "Latest" if reading is latest else "Last complete window"
    return Selection(latest, reading, title, False, notice)


def _find_reading_by_seq(store: Store, latest: Reading, device_names: list[str]) -> Reading | None:
    if not 0 < (seq := request.args.get("seq", 0, int)) < MAX_INTEGER:
        return None
    stream = request.args.get("stream", latest.stream or "").replace("\0", "")
    matches = (find_reading(store, name, stream, seq) for name in device_names)
    return next(filter(None, matches), None)


def _find_nearest_reading(
    store: Store, motor: Motor, latest: Reading, time_ms: int
) -> tuple[Reading | None, str | None]:
    """Return the motor's reading on the channel of `latest` nearest to `time_ms`, and a notice."""
    offsets_s = [
        ((to_time_ms(reading.time) - time_ms) / 1000, reading)
        for series in list_asset_series(store, get_series(latest), motor.asset_map)
        for reading in list_adjacent_readings(store, series, time_ms)
        if reading.time
    ]
    if not offsets_s:
        return None, "No reading has a time. This is the latest one."
    offset_s, reading = min(offsets_s, key=lambda pair: abs(pair[0]))
    if abs(offset_s) <= _MAX_UNREMARKED_DISTANCE_S:
        return reading, None
    distance = f"{format_duration(abs(offset_s))} {'later' if offset_s > 0 else 'earlier'}"
    return reading, f"There is no reading at the requested time. The nearest is {distance}."


def _find_previous_reading(store: Store, reading: Reading) -> Reading | None:
    if reading.time is None:
        return None
    previous = list_adjacent_readings(store, get_series(reading), to_time_ms(reading.time) - 1)
    return withhold_dead_sensor_values(previous[0]) if previous else None


def _parse_time_ms(text: str) -> int:
    """Parse ms since the Unix epoch, or an ISO 8601 time whose default zone is UTC."""
    try:
        if text.isdecimal():
            return min(int(text), MAX_INTEGER)
        time = datetime.fromisoformat(text)
    except ValueError:
        abort(400, f"The parameter at={text!r} is not a valid time.")
    # The input field has a resolution of one second, so it stands for the middle of that second.
    return int(time.replace(tzinfo=time.tzinfo or UTC).timestamp()) * 1000 + 500
