"""Format numbers, times and labels for the web UI."""

from datetime import UTC, datetime

from edge.formats.source_names import describe_source as describe_source
from edge.reporting.formatting import format_age as format_age
from edge.reporting.formatting import format_count as format_count
from edge.reporting.formatting import format_duration as format_duration
from edge.reporting.formatting import format_number

STATE_LABELS = {
    "act": "Act",
    "silent": "Silent",
    "watch": "Watch",
    "unknown": "Condition unknown",
    "ok": "OK",
}
"""The states of a motor, most urgent first. An unmonitored motor outranks a `watch` alarm."""

_MISSING_VALUE = "–"


def format_quantity(value: float | None) -> str:
    """Format `value` to three significant digits, or as a whole number if it is larger."""
    return _MISSING_VALUE if value is None else format_number(value, digits=3)


def format_score(value: float | None) -> str:
    """Format a value between 0 and 1 to two decimals."""
    return _MISSING_VALUE if value is None else f"{value:.2f}"


def format_time(time: datetime | int | None) -> str:
    """Format a datetime, or ms since the Unix epoch, in UTC."""
    if time is None:
        return "time unknown"
    timestamp = time if isinstance(time, datetime) else datetime.fromtimestamp(time / 1000, UTC)
    return f"{timestamp.astimezone(UTC):%Y-%m-%d %H:%M:%S}"
