"""Load the trend charts of a motor's page."""

from typing import NamedTuple

from edge.formats.reading import Reading
from edge.reporting.formatting import format_channel
from host.fleet.motor import Motor
from host.store.archive import find_archive_end_ms
from host.store.asset_history import list_asset_series
from host.store.database import Store, to_time_ms
from host.store.readings import SERIES_FILTER, Series, find_first_time_ms, get_series
from host.store.trends import DAY_MS, HOUR_MS, TrendPoint, load_trend, sample_auxiliary_quantities
from host.web.charts import Chart, TimeAxis, build_aging_chart, build_trend_chart

RANGES_MS = {
    "hour": HOUR_MS,
    "day": DAY_MS,
    "week": 7 * DAY_MS,
    "month": 31 * DAY_MS,
    "quarter": 92 * DAY_MS,
    "year": 366 * DAY_MS,
    "5 years": 1827 * DAY_MS,
}
"""The selectable lengths of a trend, by the value of the `range` query parameter."""

_MIN_RANGE_MS = 300_000
"""The length of a new channel's trend."""
_QM_LABELS = {"qm_pos": "Positive", "qm_neg": "Negative"}
_NQN_LABELS = {"nqn_pos": "Positive", "nqn_neg": "Negative"}
_CONDITION_LABELS = {"load": "Load", "temperature": "Temperature", "humidity": "Humidity"}


class Trends(NamedTuple):
    """The charts of one channel, on one time axis."""

    range_name: str
    axis: TimeAxis
    step_s: float
    charts: dict[str, Chart]
    """The charts by the suffix of their element's ID."""
    archive_end_ms: int | None
    """The time up to which the range has only hourly aggregates."""
    is_sampled: bool
    """Whether NQN and the conditions of some points come from a single reading."""
    other_devices: list[str]


def load_trends(store: Store, motor: Motor, latest: Reading, range_name: str | None) -> Trends:
    """Return the trends of the channel of `latest`.

    Unless `range_name` is a key of `RANGES_MS`, they cover the motor's history, up to one year.
    """
    all_series = list_asset_series(store, get_series(latest), motor.asset_map)
    end_ms = max(motor.now_ms, to_time_ms(latest.time) if latest.time else 0) + 1
    if range_name in RANGES_MS:
        length_ms = RANGES_MS[range_name]
    else:
        first_ms = min(_find_start_ms(store, series) or end_ms for series in all_series)
        length_ms = min(max(end_ms - first_ms, _MIN_RANGE_MS), RANGES_MS["year"])
        range_name = next(name for name, range_ms in RANGES_MS.items() if length_ms <= range_ms)
    axis, unit = TimeAxis(end_ms - length_ms, end_ms), latest.unit or "no unit"
    points, step_ms = load_trend(store, all_series, *axis)
    is_sampled = sample_auxiliary_quantities(store, all_series, points)
    optional_charts = {
        "phases": _load_phase_chart(store, motor, latest, points, axis, step_ms),
        "nqn": build_trend_chart(f"NQN ({unit})", _NQN_LABELS, points, axis),
        "aging": build_aging_chart(points, axis),
        **{
            name: build_trend_chart(label, {name: label}, points, axis)
            for name, label in _CONDITION_LABELS.items()
        },
    }
    charts = {
        "qm": build_trend_chart(f"Qm ({unit})", _QM_LABELS, points, axis, is_qm=True),
        "rate": build_trend_chart("Pulse rate (pulses/s)", {"rate_hz": "Rate"}, points, axis),
        **{name: chart for name, chart in optional_charts.items() if chart and chart.has_values},
    }
    archive_end_ms = max(find_archive_end_ms(store, *series[:2]) or 0 for series in all_series)
    return Trends(
        range_name,
        axis,
        step_ms / 1000,
        charts,
        archive_end_ms if archive_end_ms > axis.start_ms else None,
        is_sampled,
        sorted({series.device for series in all_series} - {latest.device}),
    )


def _load_phase_chart(
    store: Store,
    motor: Motor,
    latest: Reading,
    latest_points: list[TrendPoint],
    axis: TimeAxis,
    step_ms: int,
) -> Chart | None:
    """Plot the larger Qm of each channel that has the unit of `latest`, if there are several."""
    readings = [reading for reading in motor.readings if reading.unit == latest.unit]
    if len(readings) < 2:
        return None
    labels = {r.channel: format_channel(r.channel, r.conductor) for r in readings}
    steps: dict[int, TrendPoint] = {}
    for reading in readings:
        points = latest_points
        if reading is not latest:
            all_series = list_asset_series(store, get_series(reading), motor.asset_map)
            points, _ = load_trend(store, all_series, *axis)
        for point in points:
            values: dict[str, float | None] = dict.fromkeys(labels)
            index = point.time_ms // step_ms
            step = steps.setdefault(index, TrendPoint(point.time_ms, "", values, values))
            qm_values = filter(None, map(point.means.get, _QM_LABELS))
            step.means[reading.channel] = max(qm_values, default=None)
            if point.is_qm_bound:
                steps[index] = step._replace(is_qm_bound=True)
    title = f"Qm by phase ({latest.unit or 'no unit'})"
    return build_trend_chart(title, labels, [steps[i] for i in sorted(steps)], axis, is_qm=True)


def _find_start_ms(store: Store, series: Series) -> int | None:
    """Return the time of the channel's oldest data. Retention may have left only an aggregate."""
    query = f"SELECT min(time_ms) FROM trends WHERE period_ms = {DAY_MS} AND {SERIES_FILTER}"
    times_ms = store.fetch_value(query, *series), find_first_time_ms(store, *series[:2])
    return min(filter(None, times_ms), default=None)
