"""The ticks of a time axis, alike for the report and the web UI."""

from datetime import UTC, datetime

from edge.common.time_units import DAY_S, HOUR_S

_FORMATS_BY_STEP_S = {
    **dict.fromkeys((1, 2, 5, 10, 15, 30), "%H:%M:%S\n%-d %b"),
    **dict.fromkeys((60 * minutes for minutes in (1, 2, 5, 10, 15, 30)), "%H:%M\n%-d %b"),
    **dict.fromkeys((HOUR_S * hours for hours in (1, 2, 3, 6, 12)), "%H:%M\n%-d %b"),
    **dict.fromkeys((DAY_S * days for days in (1, 2, 4, 7, 14)), "%-d %b\n%Y"),
}
_MONTH_STEPS = (1, 2, 3, 6, 12, 24, 60, 120)
_MONTH_S = 30.44 * DAY_S
_MARGIN = 0.03
"""The label of a tick closer than this fraction to either end of the axis would overhang it."""
_MIN_DISTANCE = 0.15
"""Labels closer than this fraction of the axis would overlap on a phone."""


def compute_time_ticks(start: datetime, end: datetime) -> list[tuple[datetime, str]]:
    """Return the time and the label of each tick. No two labels are equal."""
    margin, min_step_s = _MARGIN * (end - start), _MIN_DISTANCE * (end - start).total_seconds()
    if step_s := next((int(s) for s in _FORMATS_BY_STEP_S if s >= min_step_s), None):
        seconds = range(int(start.timestamp()) // step_s * step_s, int(end.timestamp()) + 1, step_s)
        times, spec = [datetime.fromtimestamp(s, UTC) for s in seconds], _FORMATS_BY_STEP_S[step_s]
    else:
        step = next((n for n in _MONTH_STEPS if n * _MONTH_S >= min_step_s), _MONTH_STEPS[-1])
        months = range(12 * start.year, 12 * (end.year + 1), step)
        times = [datetime(month // 12, month % 12 + 1, 1, tzinfo=UTC) for month in months]
        spec = "%b\n%Y" if step % 12 else "%Y"
    return [(time, format(time, spec)) for time in times if start + margin <= time <= end - margin]
