"""Recognize the edges of pulse-width modulation by their timing, and estimate the carrier.

Each leg of a drive switches twice in every carrier period. So its edges come at a steady rate,
unlike most discharges, in a pattern that recurs with the carrier, and at intervals that the
modulation changes, unlike those of a thyristor bridge or a power supply. A false drive would hide
discharge, so weak evidence counts only if the mains cannot explain it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge.measurement.inverter.carrier import (
    MIN_INTERVAL_CORRELATION,
    MIN_POLARITY_COHERENCE,
    MIN_PROMINENCE,
    PERIOD_RANGE,
    compute_delays,
    count_delays,
    estimate_carrier,
)

MIN_EDGE_RATE_HZ = 1000
"""A carrier of 250 Hz gives 1,500 edges per second, and a six-pulse thyristor bridge up to 720."""
CARRIER_RANGE_HZ = (190.0, 24_000.0)
"""The supported 250 Hz to 16 kHz, with a margin for a synchronous or a randomized carrier."""
MIN_EDGE_COUNT = 96
SAMPLE_EDGE_COUNT = 3072
"""Recognition examines this many consecutive pulses, which bounds its cost."""
ECHO_RANGE_S = (1e-6, 4e-6)
"""A pulse within such a time after another is a part of it, like the end of a slow ramp."""
_ECHO_INTERVALS = 0.05
"""That time in mean intervals, so that few edges of a fast carrier are merged."""

_LEVEL_FRACTIONS = (0.0, 0.25, 0.55)
"""The levels, relative to the large pulses, above which edges are sought among other pulses."""
_MAX_PAUSE_INTERVALS = 6.0
"""A gap of more mean intervals is a pause. At a low modulation index, gaps reach four."""
_MAX_PAUSE_FRACTION = 0.05
_COUNT_BIN_INTERVALS = 12
_MAX_ALLAN_FACTOR = 0.6
"""The Allan variance of the counts in such bins over their mean, which is 1 for random pulses."""
_MIN_INTERVAL_VARIANCE = 0.085
"""In squared mean intervals. The legs' edges cross, unlike the pulses of a clock with jitter."""
_MAX_CONSTANT_FRACTIONS = (0.55, 0.75, 0.9)
"""A train is unmodulated if one, two or three values account for so many of its intervals."""
_INTERVAL_TOLERANCE = 0.03
_FIXED_DELAY_RANGE_S = (10e-6, 2e-3)
"""The width of a commutation notch is in this range, and the echoes of a cable are below it."""
_MAX_FIXED_DELAY_INTERVALS = 2.6
"""A longer delay can be a carrier period, or half of one."""
_MAX_FIXED_DELAY_FRACTION = 0.3
_SUFFICIENT_COHERENCE, _SUFFICIENT_PROMINENCE = 0.43, 20.0
"""Either shows a carrier by itself, unless the mains explains it."""
_MIN_COMPLETE_PERIOD = 3.7
"""A shorter period lacks many edges, and is more likely a bridge's among discharges."""
_MIN_RUN_PERIOD = 5.0
"""In a longer period, runs of about three pulses have one polarity, as the three legs give."""
_CONCLUSIVE_COHERENCE, _CONCLUSIVE_CORRELATION = 0.65, 0.5
"""Thyristor bridges mixed with discharge on three phases stay below these."""
_MAX_THREE_PHASE_ALTERNATION, _MIN_SINGLE_LEG_ALTERNATION = 0.55, 0.85
"""The fraction of pulses that change polarity. One leg among discharges lies between these."""
_MAX_SINGLE_LEG_SAMPLE_S, _TIME_TOLERANCE_S = 90e-9, 1e-9
"""One leg looks like a nearby chopper. A slower digitizer cannot separate a discharge from its
edge, so then the pulses are better rejected as interference on a sinusoidal supply."""
_MAX_WIDTH_ROUGHNESS = 0.8
"""The variance of the steps in the pulse width over its own, which is 2 for jitter."""
_MAINS_HZ = np.array([50.0, 60.0])
_MAINS_TOLERANCE = 0.005
_MAX_MAINS_RIPPLE = 0.2
"""The coherence at twice the mains frequency. It is 0.33 or more for one phase's discharge."""
_RIPPLE_S = 0.4
"""The mains stays coherent with its nominal frequency for this time."""
_MAINS_HARMONICS = ((range(6, 73, 6), 1000.0), (range(2, 29, 2), 100.0))
"""The orders and the largest prominence of the lines of thyristor bridges, and of discharge."""

type _Times = NDArray[np.float64]


class Switching(NamedTuple):
    """The result of `recognize_switching`."""

    carrier_hz: float
    min_magnitude: float
    """The pulses from this magnitude on form the pattern."""
    is_carrier_certain: bool = True
    """Otherwise `carrier_hz` may be a sideband, and must not be reported."""


def select_edges(time_s: _Times, amplitude: NDArray[np.floating], level: float) -> NDArray[np.intp]:
    """Return the indices of the pulses that reach `level`, without their echoes."""
    indices = np.flatnonzero(np.abs(amplitude) >= level)
    intervals_s = np.diff(time_s[indices], prepend=-np.inf)
    mean_s = intervals_s[1:].sum() / max(len(indices) - 1, 1)
    return indices[intervals_s > np.clip(_ECHO_INTERVALS * mean_s, *ECHO_RANGE_S)]


def has_steady_rate(time_s: _Times) -> bool:
    """Return whether pulses come as fast and as steadily as edges. This needs only a few dozen."""
    if len(time_s) <= 3 * _COUNT_BIN_INTERVALS:
        return False
    intervals_s = np.diff(time_s)
    mean_s = (time_s[-1] - time_s[0]) / len(intervals_s)
    if not 1 / (PERIOD_RANGE[1] * CARRIER_RANGE_HZ[1]) < mean_s < 1 / MIN_EDGE_RATE_HZ:
        return False
    pause_s = intervals_s[intervals_s > _MAX_PAUSE_INTERVALS * mean_s].sum()
    if pause_s > _MAX_PAUSE_FRACTION * mean_s * len(intervals_s):
        return False
    totals = np.searchsorted(time_s, np.arange(time_s[0], time_s[-1], mean_s))
    step = _COUNT_BIN_INTERVALS
    changes = totals[2 * step :] - 2 * totals[step:-step] + totals[: -2 * step]
    return bool(np.mean(changes**2) < 2 * step * _MAX_ALLAN_FACTOR)


def _find_steady_levels(time_s: _Times, amplitude: NDArray[np.floating]) -> list[float]:
    """Return the magnitudes above which the pulses have a steady rate, in ascending order."""
    if not len(time_s):
        return []
    rank = len(amplitude) * 9 // 10
    large = float(np.partition(np.abs(amplitude), rank)[rank])
    levels = (fraction * large for fraction in _LEVEL_FRACTIONS)
    return [x for x in levels if has_steady_rate(time_s[select_edges(time_s, amplitude, x)])]


def count_likely_edges(time_s: _Times, amplitude: NDArray[np.floating]) -> int:
    """Return the number of edges if a short excerpt may be from a drive, or else 0."""
    sample = slice(SAMPLE_EDGE_COUNT)
    for level in _find_steady_levels(time_s[sample], amplitude[sample]):
        if _is_modulated(np.diff(time_s[select_edges(time_s[sample], amplitude[sample], level)])):
            return len(select_edges(time_s, amplitude, level))
    return 0


def recognize_switching(time_s: _Times, amplitude: NDArray[np.floating]) -> Switching | None:
    """Return the carrier if the last pulses are mostly a drive's edges, or else None."""
    time_s, amplitude = time_s[-SAMPLE_EDGE_COUNT:], amplitude[-SAMPLE_EDGE_COUNT:]
    for level in _find_steady_levels(time_s, amplitude) if len(time_s) >= MIN_EDGE_COUNT else ():
        indices = select_edges(time_s, amplitude, level)
        if len(indices) < MIN_EDGE_COUNT:
            continue
        switching = _recognize_level(time_s[indices], np.sign(amplitude[indices]), level)
        if switching and CARRIER_RANGE_HZ[0] <= switching.carrier_hz <= CARRIER_RANGE_HZ[1]:
            return switching
    return None


def _is_modulated(intervals_s: _Times) -> bool:
    remainder, tolerance_s = np.sort(intervals_s), _INTERVAL_TOLERANCE * intervals_s.mean()
    for max_fraction in _MAX_CONSTANT_FRACTIONS:
        stops = np.searchsorted(remainder, remainder + 2 * tolerance_s)
        start = np.argmax(stops - np.arange(len(stops)))
        remainder = np.delete(remainder, slice(start, stops[start]))
        if 1 - len(remainder) / len(intervals_s) > max_fraction:
            return False
    return True


def _recognize_level(time_s: _Times, signs: NDArray[np.floating], level: float) -> Switching | None:
    """Return the carrier of the pulses from `level` on, unless another source can explain them."""
    if not _is_modulated(np.diff(time_s)) or _has_mains_ripple(time_s):
        return None
    rate_hz = float((len(time_s) - 1) / (time_s[-1] - time_s[0]))
    times = (time_s - time_s[0]) * rate_hz
    alternation = np.mean(signs[1:] != signs[:-1])
    if alternation > _MAX_THREE_PHASE_ALTERNATION and not _has_fine_times(time_s):
        return None
    if alternation >= _MIN_SINGLE_LEG_ALTERNATION:
        is_leg = _has_smooth_widths(times, signs) and not _has_fixed_delay(time_s, max_lag=1)
        return Switching(rate_hz / 2, level) if is_leg else None
    carrier = estimate_carrier(times, signs)
    switching = Switching(rate_hz / carrier.period, level, carrier.is_certain)
    coherence, prominence = carrier.polarity_coherence, carrier.prominence
    if coherence >= _CONCLUSIVE_COHERENCE:
        return switching
    if _has_fixed_delay(time_s, max_lag=3):
        return None
    has_polarity_runs = coherence >= _SUFFICIENT_COHERENCE and carrier.period > _MIN_RUN_PERIOD
    if has_polarity_runs or carrier.interval_correlation >= _CONCLUSIVE_CORRELATION:
        return switching
    has_line = prominence >= MIN_PROMINENCE
    has_evidence = carrier.period >= _MIN_COMPLETE_PERIOD and (
        coherence >= (MIN_POLARITY_COHERENCE if has_line else _SUFFICIENT_COHERENCE)
        or prominence >= _SUFFICIENT_PROMINENCE
        or carrier.interval_correlation >= MIN_INTERVAL_CORRELATION
    )
    is_explained = np.diff(times).var() < _MIN_INTERVAL_VARIANCE or (
        has_line and _is_mains_harmonic(2 * switching.carrier_hz, prominence)
    )
    return switching if has_evidence and not is_explained else None


def _has_smooth_widths(times: _Times, signs: NDArray[np.floating]) -> bool:
    """Return whether pulses of alternating `signs` have a smoothly modulated width."""
    widths = np.diff(times)[signs[:-1] > signs[1:]]
    is_smooth = np.diff(widths).var() < _MAX_WIDTH_ROUGHNESS * widths.var()
    return bool(is_smooth and widths.std() > _INTERVAL_TOLERANCE)


def _has_fine_times(time_s: _Times) -> bool:
    """Return whether the sample interval, which quantizes `time_s`, resolves an edge."""
    steps_s = np.diff(np.sort(np.diff(time_s)))
    return bool(np.any((steps_s > _TIME_TOLERANCE_S) & (steps_s < _MAX_SINGLE_LEG_SAMPLE_S)))


def _has_mains_ripple(time_s: _Times) -> bool:
    """Return whether the pulse rate follows the half cycles of the mains."""
    if (time_s[-1] - time_s[0]) * _MAINS_HZ.min() < 1:
        return False
    phasors = np.exp(4j * np.pi * np.outer(_MAINS_HZ, time_s[time_s < time_s[0] + _RIPPLE_S]))
    return bool(np.abs(phasors.mean(axis=1)).max() > _MAX_MAINS_RIPPLE)


def _is_mains_harmonic(frequency_hz: float, prominence: float) -> bool:
    return any(
        prominence < max_prominence
        and np.abs(frequency_hz / np.outer(_MAINS_HZ, orders) - 1).min() < _MAINS_TOLERANCE
        for orders, max_prominence in _MAINS_HARMONICS
    )


def _has_fixed_delay(time_s: _Times, max_lag: int) -> bool:
    """Return whether many pulses follow another by one delay, as the ends of a notch do."""
    delays_s = np.sort(compute_delays(time_s, max_lag)[0])
    mean_s = (time_s[-1] - time_s[0]) / (len(time_s) - 1)
    centers_s = np.geomspace(*_FIXED_DELAY_RANGE_S, 400)
    centers_s = centers_s[centers_s < _MAX_FIXED_DELAY_INTERVALS * mean_s]
    radii_s = 0.01 * centers_s + 0.004 * mean_s
    inner, outer = (count_delays(delays_s, centers_s, factor * radii_s) for factor in (1, 4))
    excess_counts = inner - (outer - inner) / 3
    return bool(excess_counts.max(initial=0) > _MAX_FIXED_DELAY_FRACTION * len(time_s))


def count_neighbors(time_s: _Times, query_s: _Times, radius_s: float) -> _Times:
    """Return the sum over `time_s` of a triangle of height 1 and `radius_s` around each query.

    If the radius is a multiple of the carrier period, the sum is constant. It is 1 higher at a
    pulse that is not an edge, and 1 lower at two edges that count as one.
    """
    times, queries = (time_s - time_s[0]) / radius_s, (query_s - time_s[0]) / radius_s
    totals = np.cumulative_sum(times, include_initial=True)
    result = np.zeros(len(queries))
    for offset, weight in ((-1, 1), (0, -2), (1, 1)):
        counts = np.searchsorted(times, queries + offset)
        result += weight * (counts * (queries + offset) - totals[counts])
    return result
