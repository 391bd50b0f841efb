"""The features of Venkatesh et al.: statistics of q in phase windows, and statistical operators.

Where the paper is unspecific, q is the magnitude, the central tendency is the mean, and the result
is 0 for an empty window or for an operator that an empty half-cycle leaves undefined.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from edge.diagnosis.sources.input_grid import PrpdPoints

type Vector = NDArray[np.float64]

_OPERATOR_WINDOW_DEG = 5
_SMOOTHING_KERNEL = np.array([1, 2, 3, 2, 1]) / 9
_MIN_PROMINENCE = 0.1
"""A peak is counted if its prominence is at least this fraction of the maximum."""


def compute_window_statistic(points: PrpdPoints, statistic: str, window_deg: int) -> Vector:
    """Return the `count`, `mean`, `max` or `min` of the magnitudes in each phase window."""
    window_count = 360 // window_deg
    windows = (points.phase_deg / window_deg).astype(np.intp) % window_count
    counts = np.bincount(windows, minlength=window_count).astype(np.float64)
    if statistic == "count":
        return counts
    if statistic == "mean":
        return np.bincount(windows, points.magnitude, window_count) / np.maximum(counts, 1)
    extremes = np.full(window_count, np.nan)
    {"max": np.fmax, "min": np.fmin}[statistic].at(extremes, windows, points.magnitude)
    return np.where(counts, extremes, 0)


def compute_operators(points: PrpdPoints) -> Vector:
    """Return the 24 statistical operators of Gulski and Kreuger.

    For each of Hn, Hqn and Hqmax, they are the skewness, kurtosis and peak count of the positive
    half-cycle, the same of the negative one, and the cross-correlation of the two. The discharge
    asymmetry, the phase asymmetry and the modified cross-correlation follow.
    """
    counts, means, maxima = (
        compute_window_statistic(points, statistic, _OPERATOR_WINDOW_DEG).reshape(2, -1)
        for statistic in ("count", "mean", "max")
    )
    values: list[float] = []
    for halves in (counts, means, maxima):
        values += [*_describe_shape(halves[0]), *_describe_shape(halves[1])]
        values.append(_correlate_halves(halves))
    if not counts.any(axis=1).all():
        return np.array([*values, 0, 0, 0], float)
    positive_mean, negative_mean = (counts * means).sum(axis=1) / counts.sum(axis=1)
    positive_start, negative_start = (counts > 0).argmax(axis=1) + 0.5
    asymmetry, phase_asymmetry = negative_mean / positive_mean, negative_start / positive_start
    return np.array([*values, asymmetry, phase_asymmetry, asymmetry * _correlate_halves(means)])


def _describe_shape(values: Vector) -> tuple[float, float, int]:
    """Return the skewness and kurtosis of the phase, weighted by `values`, and the peak count."""
    if (nonzero_count := int(np.count_nonzero(values))) < 2:
        return 0, 0, nonzero_count
    weights, phase = values / values.sum(), np.arange(len(values))
    second, third, fourth = ((phase - weights @ phase) ** np.array([[2], [3], [4]])) @ weights
    smoothed = np.convolve(np.pad(values, 1), _SMOOTHING_KERNEL)
    return third / second**1.5, fourth / second**2 - 3, _count_peaks(smoothed)


def _count_peaks(values: Vector) -> int:
    """Count each rise and following fall of at least the minimum prominence."""
    prominence = _MIN_PROMINENCE * float(values.max())
    peak_count, direction, extreme = 0, -1, 0.0
    for value in values.tolist():
        if (change := direction * (value - extreme)) > 0:
            extreme = value
        elif -change >= prominence:
            peak_count += direction > 0
            direction, extreme = -direction, value
    return peak_count


def _correlate_halves(halves: Vector) -> float:
    return float(np.corrcoef(halves).flat[1]) if np.ptp(halves, axis=1).all() else 0.0


FEATURE_SETS: dict[str, Callable[[PrpdPoints], Vector]] = {
    f"{name}, {width}°": partial(compute_window_statistic, statistic=statistic, window_deg=width)
    for name, statistic in (("maximum", "max"), ("minimum", "min"), ("mean", "mean"))
    for width in (10, 30)
} | {"operators": compute_operators}
