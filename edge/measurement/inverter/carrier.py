"""Estimate the carrier of a train of edges, and measure the evidence for one.

Times are in mean intervals between the pulses, so a period is also a number of pulses.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

EDGES_PER_PERIOD = 6
"""Each of three legs switches twice."""
PERIOD_RANGE = (3.3, 9.5)
"""From discontinuous modulation with coincident edges, to many levels at a low pulse ratio."""
MIN_POLARITY_COHERENCE = 0.33
"""Random polarities give 0.23, and those of a two-level drive 0.55 or more."""
MIN_PROMINENCE = 7.0
"""Pulses without a carrier give about 2, and a fixed carrier 10 to 1,000."""
MIN_INTERVAL_CORRELATION = 0.35
"""Discharge stays below 0.25, and a two-level drive reaches this from a pulse ratio of 20."""

_EDGE_COUNTS = (4, EDGES_PER_PERIOD)
"""Discontinuous modulation switches only two legs at a time."""
_PERIODS = np.geomspace(*PERIOD_RANGE, 2048)
_BINS_PER_INTERVAL, _PADDING_FACTOR = 4, 3
_SHORT_SEGMENT_INTERVALS = 32
"""A randomized carrier stays coherent for about the five periods of such a segment."""
_LONG_SEGMENT_INTERVALS = 384
_DELAY_BIN_COUNT = 12
_MIN_LINE_RATIO = 3.0
"""A carrier has this multiple of the power of any sideband. Otherwise it is suppressed."""
_MAX_SIDEBAND_RATIO = 1.5
_BAND_RATIO = 1.45
"""The sidebands or the spread of a carrier are within this ratio of it."""
_RECURRENCE_TOLERANCE = 0.02
"""The modulation moves an edge by up to this part of a period, at a pulse ratio of 70."""
_MIN_RECURRENCE = 0.5
_MAX_RECURRENCE_PERIOD = 7.7
"""At a pulse ratio of 9, the whole pattern recurs after eight or nine pulses."""
_PERIOD_UNCERTAINTY = 0.07
"""The relative error of a period that was not taken from a spectral line."""
_MAX_DISAGREEMENT = 0.03
_MAX_RESOLUTION = 0.15
"""A longer minimum interval belongs to the pattern, and not to the pulse finder."""
_MIN_TRACKED_COHERENCE = 0.42
"""A weaker alternation loses cycles."""

type _Floats = NDArray[np.float64]


class Carrier(NamedTuple):
    """The most likely carrier of a pulse train, and three independent measures of evidence."""

    period: float
    is_certain: bool
    """Otherwise `period` may be that of a sideband."""
    polarity_coherence: float
    """The amplitude with which the polarity alternates at about `period`, from 0 to 1."""
    prominence: float
    """The power with which the spacing repeats twice per `period`, relative to other periods."""
    interval_correlation: float
    """The correlation of intervals that are a period apart, which a smooth modulation causes."""


def estimate_carrier(times: _Floats, signs: NDArray[np.floating]) -> Carrier:
    """Return the carrier of pulses at `times`, which start at 0."""
    coherence, period, is_line = _analyze_polarity(times, signs - signs.mean())
    correlation, edge_count = max((_correlate_intervals(times, n), n) for n in _EDGE_COUNTS)
    is_smooth = correlation >= MIN_INTERVAL_CORRELATION
    period = period or _find_recurrence_period(times)
    is_measured = period is not None or is_smooth
    rate_period = _subtract_coincidences(times, edge_count if is_smooth else EDGES_PER_PERIOD)
    period = period or rate_period

    power = _compute_spacing_power(times) * _is_in_band(_PERIODS, period)
    index = np.argmax(power * np.exp(-0.5 * (np.log(_PERIODS / period) / _PERIOD_UNCERTAINTY) ** 2))
    prominence = float(power[index] / np.median(power[power > 0])) if power.any() else 0.0
    if is_line or prominence < MIN_PROMINENCE:
        return Carrier(period, is_measured, coherence, prominence, correlation)
    # A line may be a sideband, so it must agree with another estimate.
    line_period = _refine_peak(power, index)
    for candidate in filter(None, (_find_center_line(power), line_period)):
        if min(abs(candidate / other - 1) for other in (period, rate_period)) < _MAX_DISAGREEMENT:
            return Carrier(candidate, True, coherence, prominence, correlation)
    return Carrier(line_period, False, coherence, prominence, correlation)


def _analyze_polarity(
    times: _Floats, signs: NDArray[np.floating]
) -> tuple[float, float | None, bool]:
    """Return the coherence of the polarity, its period if any, and whether that is a line."""
    broad_power = _compute_power(times, 1 / _PERIODS, _SHORT_SEGMENT_INTERVALS, weights=signs)
    index = np.argmax(broad_power * _PERIODS)
    # A maximum at a limit of the range is the flank of a line outside it.
    coherence = float(np.sqrt(broad_power[index])) if 0 < index < len(_PERIODS) - 1 else 0.0
    if not coherence:
        return coherence, None, False
    power = _compute_power(times, 1 / _PERIODS, _LONG_SEGMENT_INTERVALS, weights=signs)
    if period := _find_center_line(power * _is_in_band(_PERIODS, _PERIODS[index])):
        return coherence, period, True
    if coherence < _MIN_TRACKED_COHERENCE:
        return coherence, None, False
    return coherence, _count_polarity_period(times, signs, _PERIODS[index]), False


def compute_delays(times: _Floats, max_lag: int) -> tuple[_Floats, _Floats]:
    """Return the delay and the midpoint of each pair of pulses up to `max_lag` apart."""
    lags = range(1, max_lag + 1)
    delays = np.concatenate([times[lag:] - times[:-lag] for lag in lags])
    return delays, np.concatenate([times[:-lag] for lag in lags]) + delays / 2


def count_delays(delays: _Floats, centers: _Floats, radii: _Floats) -> NDArray[np.intp]:
    """Return how many of the sorted `delays` are within `radii` of each of `centers`."""
    return np.searchsorted(delays, centers + radii) - np.searchsorted(delays, centers - radii)


def _compute_power(
    times: _Floats,
    frequencies: _Floats,
    segment_length: int,
    weights: NDArray[np.floating] | None = None,
    groups: NDArray[np.intp] | int = 0,
) -> _Floats:
    """Return the squared coherence of pulses, averaged over segments and summed over `groups`."""
    segment_count = max(round(times.max() / segment_length), 1)
    size = int(times.max() * _BINS_PER_INTERVAL) // segment_count + 1
    bins = (times * _BINS_PER_INTERVAL).astype(np.intp) + groups * segment_count * size
    trains = np.bincount(bins, weights, (np.max(groups) + 1) * segment_count * size)
    segments, window = trains.reshape(-1, size), np.hanning(size)
    segments = (segments - segments.mean(axis=1, keepdims=True)) * window
    fft_size = 2 ** int(_PADDING_FACTOR * size).bit_length()
    power = np.sum(np.abs(np.fft.rfft(segments.astype(np.float32), fft_size)) ** 2, axis=0)
    power /= segment_count * (window.sum() / _BINS_PER_INTERVAL) ** 2
    axis = np.fft.rfftfreq(fft_size, 1 / _BINS_PER_INTERVAL)
    return np.asarray(np.interp(frequencies, axis, power))


def _compute_spacing_power(times: _Floats) -> _Floats:
    """Return the power of the cyclic autocorrelation at twice the frequency of each period.

    A leg's two edges are symmetric about a vertex of the carrier. So the midpoints of pairs have
    this line for any number of levels, even if the carrier itself is suppressed.
    """
    delays, midpoints = compute_delays(times, int(PERIOD_RANGE[1]))
    groups = (delays * _DELAY_BIN_COUNT / EDGES_PER_PERIOD).astype(np.intp)
    is_near = groups < _DELAY_BIN_COUNT
    return _compute_power(
        midpoints[is_near], 2 / _PERIODS, _LONG_SEGMENT_INTERVALS, groups=groups[is_near]
    )


def _is_in_band(periods: _Floats, period: float) -> NDArray[np.bool_]:
    return (periods > period / _BAND_RATIO) & (periods < period * _BAND_RATIO)


def _count_polarity_period(times: _Floats, signs: NDArray[np.floating], period: float) -> float:
    """Return the mean period of the polarity's cycles, which are about `period` long."""
    train = np.bincount((times * _BINS_PER_INTERVAL).astype(np.intp), signs)
    size = 2 ** len(train).bit_length()
    is_passed = _is_in_band(np.fft.fftfreq(size, 1 / _BINS_PER_INTERVAL), 1 / period)
    analytic = np.fft.ifft(np.fft.fft(train, size) * is_passed)[: len(train)]
    step = np.mean(np.angle(analytic[1:] * analytic[:-1].conj()))
    return float(np.clip(2 * np.pi / step / _BINS_PER_INTERVAL, *PERIOD_RANGE))


def _subtract_coincidences(times: _Floats, edge_count: int) -> float:
    """Return the number of pulses in a period that has `edge_count` edges."""
    # As many edges are too close to be resolved as are up to twice that far apart.
    intervals = np.diff(times)
    resolution = min(intervals.min(), _MAX_RESOLUTION)
    return float(edge_count / (1 + np.mean(intervals < 2 * resolution)))


def _refine_peak(power: _Floats, index: np.intp) -> float:
    """Return the period at the centroid of the peak at `index`."""
    is_near = np.abs(1 / _PERIODS - 1 / _PERIODS[index]) < 1 / _LONG_SEGMENT_INTERVALS
    weights = np.maximum(power - power[index] / 2, 0) * is_near
    return float(np.average(_PERIODS, weights=weights))


def _find_center_line(power: _Floats) -> float | None:
    """Return the period of a dominant line, or that between two sidebands which dominate."""
    background = np.median(power[power > 0])
    # The sidebands are symmetric in the common-mode voltage, whose derivative the polarity is.
    power, lines = power * (_PERIODS / _PERIODS[np.argmax(power)]) ** 2, []
    for _ in range(3):
        period = _refine_peak(power, np.argmax(power))
        lines.append((power.max(), period))
        power = power * (np.abs(1 / _PERIODS - 1 / period) > 2.5 / _LONG_SEGMENT_INTERVALS)
    (first, period), (second, other_period), (third, _) = lines
    if first < MIN_PROMINENCE * background:
        return None
    if first > _MIN_LINE_RATIO * second:
        return period
    is_pair = first < _MAX_SIDEBAND_RATIO * second and second > _MAX_SIDEBAND_RATIO * third
    return 2 / (1 / period + 1 / other_period) if is_pair else None


def _find_recurrence_period(times: _Floats) -> float | None:
    """Return the shortest delay after which most edges recur."""
    delays = np.sort(compute_delays(times, int(PERIOD_RANGE[1]) + 2)[0])
    radii = _RECURRENCE_TOLERANCE * _PERIODS
    # Random pulses recur by chance in proportion to the tolerance.
    recurrence = count_delays(delays, _PERIODS, radii) / len(times) - 2 * radii
    recurrence *= _PERIODS < _MAX_RECURRENCE_PERIOD
    if recurrence.max() < _MIN_RECURRENCE:
        return None
    return float(_PERIODS[np.argmax(recurrence >= 0.85 * recurrence.max())])


def _correlate_intervals(times: _Floats, lag: int) -> float:
    """Return the rank correlation of intervals `lag` apart, less a trend or a constant pattern."""
    count = (len(times) - 1) // lag * lag
    ranks = np.argsort(np.argsort(np.diff(times)[:count])).reshape(-1, lag)
    deviations = (ranks - ranks.mean(axis=0)).ravel()
    products = np.array([deviations[shift:] @ deviations[:-shift] for shift in range(1, lag + 1)])
    # Pairs of pulses, as from a power supply, correlate at every even lag.
    if products[1::2].min() == products[-1]:
        return 0.0
    return float((products[-1] - max(products[0], 0)) / (deviations @ deviations))
