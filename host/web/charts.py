"""The geometry of trend charts, PRPD plots and 3PARD diagrams.

Coordinates are percentages of the plot area from its top left corner, so that one SVG drawing
scales to any screen.
"""

import base64
import io
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from itertools import pairwise
from typing import NamedTuple

from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.image import imsave
from matplotlib.ticker import MaxNLocator

from edge.formats.pattern import Pattern
from edge.measurement.three_pard import AXIS_DIRECTIONS, RADIUS
from edge.reporting.formatting import LOWER_BOUND_PREFIX, format_pulse_count
from edge.reporting.phases import DiagramSeries
from edge.reporting.plot_geometry import (
    DIAGRAM_OUTLINE,
    compute_marker_radii,
    compute_occupied_fraction,
    compute_pulse_rates,
    find_gaps,
)
from edge.reporting.time_ticks import compute_time_ticks
from host.store.database import to_time_ms
from host.store.trends import TrendPoint
from host.web.formatting import format_quantity, format_score

Ticks = Sequence[tuple[float, str]]
"""The coordinate and label of each tick."""
_Polyline = list[tuple[float, float]]

_SERIES_CLASSES = ("primary", "secondary", "tertiary", "quaternary")
_MIN_LINE_LENGTH = 0.5
"""A shorter line is about one pixel long on a phone, so its points are drawn as dots."""
_SPARKLINE_HEADROOM = 1.15
"""The ratio of the axis limit to the largest value."""
_PRPD_HEADROOM = 1.1
"""The ratio of the axis limit to the largest pulse amplitude."""
_MIN_PRPD_ROWS = 8
"""The number of amplitude bins per polarity that an empty pattern shows."""


class TimeAxis(NamedTuple):
    """A horizontal axis between two times in ms since the Unix epoch."""

    start_ms: int
    end_ms: int

    def to_x(self, time_ms: float) -> float:
        return round(100 * (time_ms - self.start_ms) / (self.end_ms - self.start_ms), 2)

    def contains(self, time_ms: int) -> bool:
        return self.start_ms <= time_ms <= self.end_ms

    def compute_ticks(self) -> Ticks:
        limits = (datetime.fromtimestamp(ms / 1000, UTC) for ms in (self.start_ms, self.end_ms))
        return [(self.to_x(to_time_ms(time)), label) for time, label in compute_time_ticks(*limits)]


class Trace(NamedTuple):
    """One quantity of a chart, as the SVG paths of a line and a shaded band."""

    css_class: str
    label: str
    line_path: str
    band_path: str
    dot_path: str
    """The parts of the line that are too short to be seen."""
    band_label: str = ""


class Chart(NamedTuple):
    """A trend chart."""

    title: str
    y_ticks: Ticks
    traces: list[Trace]
    readouts: list[tuple[float, int, str]]
    """The x, the time in ms and the values as text of each point, for charts.js."""
    markers: Ticks = ()
    lower_bounds: Sequence[tuple[float, float]] = ()
    """The position of each point that is a lower bound."""

    @property
    def has_values(self) -> bool:
        return any(trace.line_path for trace in self.traces)


class DiagramAxis(NamedTuple):
    """One conductor of the 3PARD diagram, in its own coordinates but with y downward."""

    css_class: str
    label: str
    tip: tuple[float, float]
    markers: list[tuple[int, int, float, int]]
    """The x, y, radius and pulse count of each point."""


class Diagram(NamedTuple):
    """A 3PARD diagram."""

    outline_path: str
    axes: list[DiagramAxis]


class PrpdPlot(NamedTuple):
    """A PRPD pattern as an image that is centred vertically."""

    image_url: str
    image_half_height: float
    """The image covers the full scale, and is cropped to the amplitudes that have pulses."""
    threshold_half_height: float
    """Pulses within this band are below the noise threshold and are not counted."""
    y_ticks: Ticks
    caption: str


def build_trend_chart(
    title: str,
    labels: dict[str, str],
    points: Sequence[TrendPoint],
    axis: TimeAxis,
    *,
    is_qm: bool = False,
) -> Chart:
    """Plot the mean of up to four quantities, shaded up to the maximum. `labels` is by column."""
    y_min = min((point.means[name] or 0 for point in points for name in labels), default=0)
    y_max = max((point.maxima[name] or 0 for point in points for name in labels), default=0)
    # A temperature can be negative. Every axis includes zero.
    tick_values = _compute_tick_values(min(y_min, 0), max(y_max, 0) if y_min or y_max else 1)
    limits, traces = (tick_values[0], tick_values[-1]), []
    for css_class, (name, label) in zip(_SERIES_CLASSES, labels.items(), strict=False):
        means = _split_at_gaps(points, [point.means[name] for point in points], axis, limits)
        maxima = _split_at_gaps(points, [point.maxima[name] for point in points], axis, limits)
        band_path = "" if means == maxima else _format_band(means, maxima)
        traces.append(Trace(css_class, label, _format_path(means), band_path, _format_dots(means)))
    readouts, lower_bounds = [], []
    for point in points:
        values = []
        for name, label in labels.items():
            text = _format_statistics(mean := point.means[name], point.maxima[name])
            if is_qm and point.is_qm_bound and mean is not None:
                lower_bounds.append((max(axis.to_x(point.time_ms), 0), _to_y(mean, *limits)))
                text = LOWER_BOUND_PREFIX + text
            values.append(f"{label} {text}")
        readouts.append(_build_readout(point, axis, ", ".join(values)))
    y_ticks = [(_to_y(value, *limits), format_quantity(value)) for value in tick_values]
    return Chart(title, y_ticks, traces, readouts, lower_bounds=lower_bounds)


def build_aging_chart(points: Sequence[TrendPoint], axis: TimeAxis) -> Chart | None:
    """Plot the tracked aging score with its interval, or return None if there is no score."""
    if all(point.means["aging_tracked"] is None for point in points):
        return None
    columns = "aging_tracked", "aging_low", "aging_high"
    tracked, lows, highs = (
        _split_at_gaps(points, [point.means[name] for point in points], axis, (0, 1))
        for name in columns
    )
    paths = _format_path(tracked), _format_band(lows, highs), _format_dots(tracked)
    trace = Trace("tertiary", "Tracked", *paths, "90 % interval")
    readouts = []
    for point in points:
        score, low, high = (format_score(point.means[name]) for name in columns)
        text = f"{score} ({low} to {high}) by {point.aging_model}"
        is_withheld = point.means["aging_tracked"] is None
        readouts.append(_build_readout(point, axis, "withheld" if is_withheld else text))
    markers = [
        (axis.to_x(point.time_ms), f"The model changed to {point.aging_model}")
        for previous, point in pairwise(points)
        if point.aging_model != previous.aging_model
    ]
    y_ticks = [(_to_y(value, 0, 1), f"{value:g}") for value in (0, 0.25, 0.5, 0.75, 1)]
    return Chart("Aging score", y_ticks, [trace], readouts, markers)


def build_sparkline(samples: Sequence[tuple[int, float]], axis: TimeAxis) -> str:
    """Return the SVG path through `samples`, which are pairs of a time in ms and a value."""
    y_max = _SPARKLINE_HEADROOM * max((value for _, value in samples), default=1)
    polyline = [(axis.to_x(time_ms), _to_y(value, 0, y_max)) for time_ms, value in samples]
    return _format_path([polyline])


def build_prpd_plots(patterns: Sequence[Pattern | None]) -> list[PrpdPlot | None]:
    """Render `patterns` with one amplitude axis and one pulse-rate colour scale, for comparison."""
    if not (available := [pattern for pattern in patterns if pattern]):
        return [None] * len(patterns)
    y_max = _PRPD_HEADROOM * max(
        compute_occupied_fraction(pattern.counts, _MIN_PRPD_ROWS) * pattern.full_scale
        for pattern in available
    )
    tick_values = (value for value in _compute_tick_values(-y_max, y_max) if abs(value) < y_max)
    y_ticks = [(_to_y(value, -y_max, y_max), format_quantity(value)) for value in tick_values]
    rates_hz, limits_hz = compute_pulse_rates(available)
    norm = LogNorm(*limits_hz)
    plots = []
    for pattern, rates in zip(available, rates_hz, strict=True):
        imsave(png := io.BytesIO(), colormaps["plasma"](norm(rates[::-1]), bytes=True))
        url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        half_height = 50 * pattern.full_scale / y_max
        threshold = min(max(50 * (pattern.threshold or 0) / y_max, 0), 50)
        plots.append(PrpdPlot(url, half_height, threshold, y_ticks, format_pulse_count(pattern)))
    return [plots.pop(0) if pattern else None for pattern in patterns]


def build_diagram(series: Sequence[DiagramSeries]) -> Diagram | None:
    """Return the 3PARD diagram of three `series`, or None if there are none."""
    if not series:
        return None
    axes, all_radii = [], compute_marker_radii([points for _, points in series])
    for css_class, (label, points), radii, tip in zip(
        _SERIES_CLASSES, series, all_radii, RADIUS * AXIS_DIRECTIONS, strict=False
    ):
        markers = [(x, -y, round(r, 1), n) for (x, y, n), r in zip(points, radii, strict=True)]
        axes.append(DiagramAxis(css_class, label, (round(tip.real), -round(tip.imag)), markers))
    outline = [(round(corner.real, 1), round(corner.imag, 1)) for corner in DIAGRAM_OUTLINE]
    return Diagram(_format_path([outline]), axes)


def _compute_tick_values(low: float, high: float) -> list[float]:
    return [float(value) for value in MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(low, high)]


def _to_y(value: float, y_min: float, y_max: float) -> float:
    return round(100 * (y_max - value) / (y_max - y_min), 2)


def _split_at_gaps(
    points: Sequence[TrendPoint],
    values: list[float | None],
    axis: TimeAxis,
    y_limits: tuple[float, float],
) -> list[_Polyline]:
    """Return polylines that cross neither a period without readings nor a withheld value."""
    gap_indices = set(find_gaps([point.time_ms for point in points]).tolist())
    polylines: list[_Polyline] = [[]]
    for index, (point, value) in enumerate(zip(points, values, strict=True)):
        if polylines[-1] and (value is None or index in gap_indices):
            polylines.append([])
        if value is not None:
            polylines[-1].append((max(axis.to_x(point.time_ms), 0), _to_y(value, *y_limits)))
    return polylines


def _format_path(polylines: Iterable[_Polyline]) -> str:
    # The zero-length segment `h0` renders an isolated point as a dot.
    return "".join(f"M{' '.join(f'{x:g},{y:g}' for x, y in line)}h0" for line in polylines if line)


def _format_dots(polylines: list[_Polyline]) -> str:
    short = (line for line in polylines if line and line[-1][0] - line[0][0] < _MIN_LINE_LENGTH)
    return _format_path([point] for line in short for point in line)


def _format_band(lower: list[_Polyline], upper: list[_Polyline]) -> str:
    return _format_path(low + high[::-1] for low, high in zip(lower, upper, strict=False))


def _format_statistics(mean: float | None, maximum: float | None) -> str:
    if mean is None:
        return "withheld"
    mean_text, max_text = format_quantity(mean), format_quantity(maximum)
    return mean_text if mean_text == max_text else f"{mean_text} (max {max_text})"


def _build_readout(point: TrendPoint, axis: TimeAxis, text: str) -> tuple[float, int, str]:
    return max(axis.to_x(point.time_ms), 0), point.time_ms, text
