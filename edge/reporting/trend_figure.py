"""The trend charts of `edge report`."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from edge.common.time_units import DAY_S
from edge.formats.dead_sensor import withhold_dead_sensor_values
from edge.formats.hourly_aggregate import HourlyAggregate
from edge.formats.reading import Reading
from edge.reporting.alarm_marks import AlarmMark
from edge.reporting.plot_geometry import find_gaps
from edge.reporting.plots import GRID_COLOR, SERIES_COLORS
from edge.reporting.time_ticks import compute_time_ticks
from edge.storage.history import History
from edge.storage.hourly_aggregates import get_quantity_value

_MIN_AXIS_DAYS = 10 / DAY_S
"""Matplotlib would widen the axis of a single reading to years."""
_BLIND_COLOR = "#d5d9de"
_MARK_COLORS = {"watch": "#a86400", "act": "#c02626"}
# These limits bound the report's size and the time to render it.
_MAX_PLOTTED_READINGS = 2000
_MAX_PLOTTED_HOURS = 1500
_TREND_CHARTS = {
    "Qm ({unit})": {"pulses.qm_pos": "Positive", "pulses.qm_neg": "Negative"},
    "Pulses per second": {"pulses.rate_hz": "Accepted"},
    "NQN ({unit})": {"pulses.nqn_pos": "Positive", "pulses.nqn_neg": "Negative"},
    "Discharge probability per edge": {"inverter.probability": "Probability"},
    "Edge peak and sensitivity ({unit})": {
        "inverter.edge_magnitude": "Edge peak",
        "inverter.sensitivity": "Sensitivity",
    },
    "Rejected pulses per window": {"pulses.rejected": "Rejected"},
    "Aging score": {"aging.tracked": "Tracked"},
    "Load": {"context.load.value": "Load"},
    "Temperature": {"context.temperature.value": "Temperature"},
    "Humidity": {"context.humidity.value": "Humidity"},
}
"""Each chart's title, and the label of each of its series by the quantity's path."""


@dataclass(frozen=True)
class Trend:
    """The history of one channel."""

    resolution: Literal["reading", "hour", "day"]
    monotonic_s: NDArray[np.float64]
    values: dict[str, NDArray[np.float64]]
    """By path, the rows minimum, median and maximum, with a column for each time. NaN is null."""
    lower_bounds: list[list[str]]
    """For each time, the fields of `pulses` that are lower bounds in any of its readings."""


def load_trend(history: History, hours: list[HourlyAggregate]) -> Trend:
    """Use single readings while they are few and all stored, then hours, and then days."""
    paths = [path for series in _TREND_CHARTS.values() for path in series]
    reading_count = sum(sum(hour.states.values()) for hour in hours)
    if reading_count <= _MAX_PLOTTED_READINGS:
        rows = [row for hour in hours for row in history.hours.list_readings(hour)]
        if len(rows) == reading_count:
            readings = [_withhold_stored_values(row.reading) for row in rows]
            series = {p: [get_quantity_value(reading, p) for reading in readings] for p in paths}
            values = {path: np.array([series[path]] * 3, float) for path in paths}
            bounds = [row.reading["pulses"].get("lower_bounds", []) for row in rows]
            return Trend("reading", np.array([row.monotonic_s for row in rows]), values, bounds)
    monotonic_s = np.array([hour.steady_s for hour in hours])
    values = {p: np.array([hour.values.get(p, [np.nan] * 3) for hour in hours]).T for p in paths}
    if len(hours) <= _MAX_PLOTTED_HOURS:
        return Trend("hour", monotonic_s, values, [hour.lower_bounds for hour in hours])
    starts = np.flatnonzero(np.diff(monotonic_s // DAY_S, prepend=-1))
    for path, (low, median, high) in values.items():
        days = (day[~np.isnan(day)] for day in np.split(median, starts[1:]))
        daily_median = [np.median(day) if len(day) else np.nan for day in days]
        daily_low, daily_high = np.fmin.reduceat(low, starts), np.fmax.reduceat(high, starts)
        values[path] = np.array([daily_low, daily_median, daily_high])
    bounds = [
        [name for hour in hours[start:stop] for name in hour.lower_bounds]
        for start, stop in pairwise([*starts, len(hours)])
    ]
    return Trend("day", monotonic_s[starts], values, bounds)


def plot_trend(
    trend: Trend, reading: Reading, now_s: float, marks: Sequence[AlarmMark]
) -> Figure | None:
    """Plot the quantities that have values, up to `reading`, whose monotonic time is `now_s`."""
    charts = {
        title: series
        for title, series in _TREND_CHARTS.items()
        if any(np.nan_to_num(trend.values[path]).any() for path in series)
    }
    if not charts:
        return None
    figure = Figure((10, 1.5 * len(charts) + 0.5), dpi=110, layout="constrained")
    # Time counts back from the last reading, so that a clock jump cannot fold the axis.
    end_day = reading.time.timestamp() / DAY_S if reading.time else 0
    days = (trend.monotonic_s - now_s) / DAY_S + end_day
    gap_indices = find_gaps(days)
    is_blind = np.isnan(trend.values["pulses.rate_hz"][1])
    all_axes = figure.subplots(len(charts), sharex=True, squeeze=False)[:, 0]
    for axes, (title, series) in zip(all_axes, charts.items(), strict=True):
        for color, (path, label) in zip(SERIES_COLORS, series.items(), strict=False):
            x = np.insert(days, gap_indices, np.nan)
            low, median, high = np.insert(trend.values[path], gap_indices, np.nan, axis=1)
            axes.fill_between(x, low, high, color=color, alpha=0.18, linewidth=0)
            axes.plot(x, median, ".-", color=color, label=label, linewidth=1, markersize=2)
            is_bound = [path.removeprefix("pulses.") in names for names in trend.lower_bounds]
            if any(is_bound):
                bounds = days[is_bound], trend.values[path][2, is_bound]
                axes.plot(*bounds, "^", c=color, label=f"{label}, lower bound (≥)", ms=4)
        axes.set_title(title.format(unit=reading.unit), loc="left", fontsize=10, parse_math=False)
        # The axis also spans the times at which every value is withheld.
        axes.update_datalim([(min(days[0], end_day - _MIN_AXIS_DAYS), 0), (end_day, 0)])
        axes.autoscale_view()
        axes.set_ylim(bottom=min(axes.dataLim.y0, 0))
        axes.grid(color=GRID_COLOR, linewidth=0.6)
        is_first = axes is all_axes[0]
        _shade_blind_periods(axes, days, is_blind, "Values withheld" if is_first else None)
        if is_first:
            _draw_marks(axes, marks)
        if len(axes.get_legend_handles_labels()[1]) > 1:
            axes.legend(
                frameon=False, fontsize=8, ncols=7, loc="lower right", bbox_to_anchor=(1, 0.97)
            )
    if reading.time:
        limits = (datetime.fromtimestamp(day * DAY_S, UTC) for day in all_axes[-1].get_xlim())
        ticks = compute_time_ticks(*limits)
        tick_days = [time.timestamp() / DAY_S for time, _ in ticks]
        all_axes[-1].set_xticks(tick_days, [label for _, label in ticks])
    all_axes[-1].set_xlabel("UTC" if reading.time else "Days before the last reading")
    return figure


def _withhold_stored_values(stored: dict[str, Any]) -> dict[str, Any]:
    """Apply `withhold_dead_sensor_values` to a reading's parsed JSON."""
    if not stored.get("faults"):
        return stored
    return withhold_dead_sensor_values(Reading.model_validate(stored)).model_dump()


def _shade_blind_periods(
    axes: Axes, days: NDArray[np.float64], is_blind: NDArray[np.bool_], label: str | None
) -> None:
    if is_blind.any():
        style: dict[str, Any] = {"color": _BLIND_COLOR, "alpha": 0.6, "label": label}
        axes.fill_between(days, 0, 1, is_blind, transform=axes.get_xaxis_transform(), **style)


def _draw_marks(axes: Axes, marks: Sequence[AlarmMark]) -> None:
    start_day, end_day = axes.get_xlim()
    for (severity, color), y in zip(_MARK_COLORS.items(), (0.88, 0.96), strict=True):
        days = (mark.time.timestamp() / DAY_S for mark in marks if mark.severity == severity)
        if x := [day for day in days if start_day <= day <= end_day]:
            style: dict[str, Any] = {"color": color, "label": f"{severity.capitalize()} alarm"}
            axes.plot(x, [y] * len(x), "o", ms=5, transform=axes.get_xaxis_transform(), **style)
