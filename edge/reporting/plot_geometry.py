"""The geometry of PRPD plots and 3PARD diagrams, shared by Matplotlib and the web UI."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cext.pattern import BINS
from edge.formats.inverter import DelayPoint
from edge.formats.pattern import Pattern
from edge.formats.reading import Reading
from edge.measurement.three_pard import RADIUS

_MAX_GAP_FACTOR = 5
"""A line is interrupted where the spacing of points exceeds this multiple of its median."""
_SPACING_TOLERANCE = 0.05
"""Spacings within this relative difference count as equal."""
_MIN_WINDOW_FRACTION = 0.9
"""A window that is shorter than this fraction of the previous one is partial."""
SPARSE_PULSE_COUNT = 20_000
"""A pattern with fewer pulses is drawn in larger cells, or single pulses would be invisible."""
DIAGRAM_OUTLINE = RADIUS * np.exp(1j * np.radians(np.arange(30, 391, 60)))
"""The closed hexagon that holds every point of a 3PARD diagram, as x + iy."""
_MARKER_RADII = (1.2, 7.0)
"""The radius of a single pulse's marker, which keeps it visible, and that of the largest marker."""
_MIN_DELAY_AXIS_S = 500e-9
"""Most discharges follow their edge within this time, so the delay axis always covers it."""
_DELAY_HEADROOM = 1.15
_AXIS_LIMIT_RANGE = (1e-30, 1e30)
"""Any client of the broker can publish a reading, and ticks overflow beyond these values."""


def rebin_counts(counts: NDArray[np.integer], factor: int) -> NDArray[np.integer]:
    """Sum a (256, 256) pattern over square cells of `factor` × `factor` bins."""
    return np.asarray(counts.reshape(BINS // factor, factor, -1, factor).sum(axis=(1, 3)))


def compute_occupied_fraction(counts: NDArray[np.integer], min_rows: int = 0) -> float:
    """Return the fraction of full scale that holds every pulse, and at least `min_rows` rows."""
    offsets = np.abs(np.flatnonzero(counts.any(axis=1)) - (BINS - 1) / 2)
    return float(offsets.max(initial=min_rows) + 0.5) / (BINS / 2)


def compute_delay_limits(
    series: Sequence[Sequence[DelayPoint]], sensitivity: float
) -> tuple[float, float]:
    """Return the delay in seconds and the magnitude at which the axes of a delay plot end."""
    points = [point for points in series for point in points]
    max_delay_s = max((delay_s for delay_s, _, _ in points), default=0)
    magnitude = max([2 * sensitivity, *(abs(amplitude) for _, amplitude, _ in points)])
    limits = np.clip([max(max_delay_s, _MIN_DELAY_AXIS_S), magnitude or 1], *_AXIS_LIMIT_RANGE)
    return _DELAY_HEADROOM * float(limits[0]), _DELAY_HEADROOM * float(limits[1])


def compute_pulse_rates(
    patterns: Sequence[Pattern],
) -> tuple[list[NDArray[np.float64]], tuple[float, float]]:
    """Return each pattern's pulses per second and cell, and the limits of one colour scale."""
    factor = 2 if max(pattern.counts.sum() for pattern in patterns) < SPARSE_PULSE_COUNT else 1
    rates_hz = [rebin_counts(p.counts, factor) / (p.live_s or 1) for p in patterns]
    min_rate_hz = min(1 / (pattern.live_s or 1) for pattern in patterns)
    return rates_hz, (min_rate_hz, max(10 * min_rate_hz, *(rates.max() for rates in rates_hz)))


def find_gaps(times: ArrayLike) -> NDArray[np.intp]:
    """Return the index of each point of a trend that follows a period without readings."""
    spacings = np.diff(np.asarray(times, float))
    limit = _MAX_GAP_FACTOR * np.median(spacings) if len(spacings) else 0
    # Equal spacings in a row are a longer reading interval, as after a change of `every_s`.
    padded = np.pad(spacings, 1)
    is_regular = np.isclose([padded[:-2], padded[2:]], spacings, _SPACING_TOLERANCE, 0).any(axis=0)
    return np.flatnonzero((spacings > limit) & ~is_regular) + 1


def select_complete_window(latest: Reading, previous: Reading | None) -> Reading:
    """Return the reading whose pattern stands for the latest one.

    That is `previous` if stopping the appliance cut `latest` short, which leaves a sparse pattern.
    """
    if previous is None or "pattern" in previous.withheld or "pattern" in latest.withheld:
        return latest
    is_comparable = (previous.asset, previous.setup) == (latest.asset, latest.setup)
    is_partial = (latest.window_s or 0) < _MIN_WINDOW_FRACTION * (previous.window_s or 0)
    return previous if is_comparable and is_partial else latest


def compute_marker_radii(series: Sequence[Sequence[tuple[float, float, int]]]) -> list[list[float]]:
    """Return the radius of each point's marker, whose area follows its pulse count."""
    low, high = _MARKER_RADII
    max_count = max((count for points in series for _, _, count in points), default=0) or 1
    return [
        [max(high * (max(count, 0) / max_count) ** 0.5, low) for _, _, count in points]
        for points in series
    ]
