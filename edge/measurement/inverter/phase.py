"""Derive the phase of the fundamental from the switching pattern.

The spacing of the legs' edges follows the line voltages, so its distribution repeats six times per
cycle, for any modulation. The legs cannot be told apart, and so the origin of the phase is known
only to a multiple of 60°, or of 30° with more than two levels.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cext import reference
from edge.measurement.inverter.carrier import PERIOD_RANGE
from edge.measurement.inverter.recognition import MIN_EDGE_COUNT

_REPEATS_PER_CYCLE, _SINGLE_LEG_REPEATS_PER_CYCLE = 6, 2
_MAX_RATE_HZ = 6000.0
_QUANTILE_COUNT, _FEATURE_COUNT = 24, 8
_BLOCK_S = 0.25
"""A ramp of 10 Hz/s broadens the pattern's line to about twice the resolution of such a block."""
_MIN_BLOCK_REPEATS = 5
_MAX_REPEAT_HZ = 1200.0
_MIN_PERIODS_PER_REPEAT = 1.4
"""A pulse ratio of 9 has 1.5. At a lower one, the carrier's sidebands hide the pattern."""
_HARMONIC_WEIGHTS = 0.9 ** np.arange(6)
"""With many levels, a harmonic of the pattern can be its strongest line."""
_MIN_PROMINENCE = 5.0
"""The power of the pattern's line over the median. Random intervals stay below 3."""
_MIN_SCORE_RATIO = 1.15
_RIVAL_RANGE_FACTOR = 1.25
_MAX_STRAY_POWER = 0.8
_MAX_FREQUENCY_STEP = 0.15
"""A frequency that changes by more between blocks has moved to another line."""
_SMOOTHING_REPEATS = 12
_MIN_SYMMETRY, _MIN_SYNCHRONOUS_SYMMETRY = 0.5, 0.2
"""The agreement of the features' phases, which a synchronous carrier's sidebands disturb."""
_MAX_SYNCHRONOUS_ERROR = 0.05
"""The deviation of the carrier's half periods per repeat from a whole number."""
_MAX_PHASE_STEP = 1.0
"""In radians of the doubled phase per repeat. A larger one may be a slip."""
_MIN_RELATIVE_POWER = 0.05
"""A line with less of the usual power is a side effect, or is lost in a gap of the samples."""
_MIN_VALID_FRACTION = 0.5
_MIN_LOCKED_FRACTION = 0.6

type _Floats = NDArray[np.float64]


def track_switching_phase(time_s: _Floats, carrier_hz: float) -> _Floats:
    """Return the spans of `cext.reference` for edges at `time_s`, or none without a lock."""
    if len(time_s) < MIN_EDGE_COUNT:
        return reference.NO_CYCLES.spans
    # With a rational ratio, the carrier's harmonics have no aliases among the pattern's lines.
    rate_hz = 4 * carrier_hz / np.ceil(4 * carrier_hz / _MAX_RATE_HZ)
    features = _compute_features(time_s, rate_hz)
    frequency = _track_frequency(features, rate_hz, carrier_hz)
    if frequency is None:
        return reference.NO_CYCLES.spans
    half_period_count = 2 * carrier_hz / rate_hz / frequency[-1]
    is_synchronous = abs(half_period_count - round(half_period_count)) < _MAX_SYNCHRONOUS_ERROR
    min_symmetry = _MIN_SYNCHRONOUS_SYMMETRY if is_synchronous else _MIN_SYMMETRY
    if (lock := _demodulate_phase(features, frequency, min_symmetry)) is None:
        return reference.NO_CYCLES.spans
    indices, repeats = lock
    is_single_leg = len(time_s) < 0.8 * PERIOD_RANGE[0] * carrier_hz * _measure_live_s(time_s)
    cycles = repeats / (_SINGLE_LEG_REPEATS_PER_CYCLE if is_single_leg else _REPEATS_PER_CYCLE)
    bounds_s = time_s[0] + (indices + 0.5) / rate_hz
    return reference.make_spans(
        start=bounds_s[:-1],
        stop=bounds_s[1:],
        phase=cycles[:-1] % 1,
        frequency=np.diff(cycles) / np.diff(bounds_s),
    )


def _measure_live_s(time_s: _Floats) -> float:
    """Return the duration of the edges without gaps in the samples."""
    intervals_s = np.diff(time_s)
    return float(intervals_s[intervals_s < 10 * intervals_s.mean()].sum())


def _compute_features(time_s: _Floats, rate_hz: float) -> NDArray[np.float32]:
    """Return cosine coefficients of the distribution of the intervals' ranks, for each sample.

    Ranks make the result independent of the modulation index, and a missing edge costs little.
    """
    intervals_s = np.diff(time_s)
    sample = np.sort(intervals_s[:: 1 + 6 * (len(intervals_s) // 50_000)])
    limits_s = sample[len(sample) * np.arange(1, _QUANTILE_COUNT) // _QUANTILE_COUNT]
    rows = ((time_s[:-1] + intervals_s / 2 - time_s[0]) * rate_hz).astype(np.intp)
    cells = rows * _QUANTILE_COUNT + np.searchsorted(limits_s, intervals_s)
    counts = np.bincount(cells, minlength=(rows[-1] + 1) * _QUANTILE_COUNT)
    ranks = (np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT
    basis = np.cos(np.pi * np.outer(np.arange(1, _FEATURE_COUNT + 1), ranks)).astype(np.float32)
    return basis @ counts.reshape(-1, _QUANTILE_COUNT).T.astype(np.float32)


def _track_frequency(
    features: NDArray[np.float32], rate_hz: float, carrier_hz: float
) -> _Floats | None:
    """Return the pattern's repeats per sample at each sample, or None if that is ambiguous."""
    sample_count = features.shape[1]
    block_size = min(int(_BLOCK_S * rate_hz), sample_count)
    block_count = 1 + int(np.ceil(1.5 * (sample_count / block_size - 1)))
    starts = np.linspace(0, sample_count - block_size, block_count).astype(np.intp)
    estimates = np.array(
        [_estimate_frequency(features[:, i : i + block_size], rate_hz, carrier_hz) for i in starts]
    )
    is_valid = np.isfinite(estimates)
    if is_valid.mean() < _MIN_VALID_FRACTION:
        return None
    starts, estimates = starts[is_valid], estimates[is_valid]
    medians = np.median(sliding_window_view(np.pad(estimates, 2, "symmetric"), 5), axis=1)
    if np.abs(np.diff(np.log(medians))).max(initial=0) > _MAX_FREQUENCY_STEP:
        return None
    is_valid = np.abs(np.log(estimates / medians)) < _MAX_FREQUENCY_STEP
    if is_valid.mean() < _MIN_LOCKED_FRACTION:
        return None
    starts, estimates = starts[is_valid], estimates[is_valid]
    return np.asarray(np.interp(np.arange(sample_count), starts + block_size / 2, estimates))


def _estimate_frequency(block: NDArray[np.float32], rate_hz: float, carrier_hz: float) -> float:
    """Return the repeats per sample whose harmonics are strongest, or NaN if none stand out."""
    size = block.shape[1]
    fft_size = 2 ** (3 * size).bit_length()
    block = (block - block.mean(axis=1, keepdims=True)) * np.hanning(size).astype(np.float32)
    power = np.sum(np.abs(np.fft.rfft(block, fft_size)) ** 2, axis=0)
    carrier_index = carrier_hz / rate_hz * fft_size
    first = _MIN_BLOCK_REPEATS * fft_size // size
    stop = int(min(_MAX_REPEAT_HZ / rate_hz * fft_size, carrier_index / _MIN_PERIODS_PER_REPEAT))
    if stop <= first or not (background := np.median(power[:stop])):
        return np.nan
    # A line just above the range must win too, or else one of its aliases would.
    candidates = np.arange(first, int(_RIVAL_RANGE_FACTOR * stop))
    amplitudes = np.append(np.sqrt(np.maximum(power[: 2 * stop] - background, 0)), 0)
    harmonics = np.outer(np.arange(1, len(_HARMONIC_WEIGHTS) + 1), candidates)
    min_power = max(_MIN_PROMINENCE * background, _MIN_RELATIVE_POWER * power[first:stop].max())
    scores = _HARMONIC_WEIGHTS @ np.take(amplitudes, harmonics, mode="clip")
    scores *= power[candidates] > min_power
    best = candidates[np.argmax(scores)]
    rivals = scores[np.abs(np.log(candidates / best)) > _MAX_FREQUENCY_STEP]
    if best >= stop or scores.max() <= _MIN_SCORE_RATIO * rivals.max(initial=0):
        return np.nan
    # If the strongest line is far above and near the carrier, this one may be its alias.
    if candidates[np.argmax(power[candidates])] > max(4.5 * best, carrier_index / 2):
        return np.nan
    # Strong lines between the harmonics show that the carrier undersamples the pattern.
    orders = np.arange(first, min(candidates[-1], 8 * best)) / best
    is_between = np.abs(orders - np.rint(orders).clip(min=1)) > _MAX_FREQUENCY_STEP
    stray_power = power[first : first + len(orders)][is_between].max(initial=0)
    return float(best / fft_size) if stray_power < _MAX_STRAY_POWER * power[best] else np.nan


def _demodulate_phase(
    features: NDArray[np.float32], frequency: _Floats, min_symmetry: float
) -> tuple[_Floats, _Floats] | None:
    """Return sample indices and the pattern's phase at them in repeats, for the longest lock."""
    coarse = np.cumulative_sum(frequency, include_initial=True)
    starts = np.searchsorted(coarse, np.arange(int(coarse[-1]) + 1))
    mixed = features - features.mean(axis=1, keepdims=True)
    mixed = mixed * np.exp(-2j * np.pi * coarse[:-1]).astype(np.complex64)
    totals = np.cumulative_sum(mixed, axis=1, include_initial=True)
    window = np.hanning(_SMOOTHING_REPEATS + 3)[1:-1]
    if len(starts) <= len(window):
        return None
    phasors = np.array([np.convolve(row, window, "same") for row in np.diff(totals[:, starts])])
    # The pattern is symmetric in time, so all features have one phase, or its opposite.
    squares, power = np.sum(phasors**2, axis=0), np.sum(np.abs(phasors) ** 2, axis=0)
    is_locked = np.abs(squares) > np.maximum(
        min_symmetry * power, _MIN_RELATIVE_POWER * np.median(power)
    )
    is_locked[1:] &= np.abs(np.angle(squares[1:] * squares[:-1].conj())) < _MAX_PHASE_STEP
    runs = np.flatnonzero(np.diff(is_locked, prepend=False, append=False)).reshape(-1, 2)
    if np.diff(runs).max(initial=0) < _MIN_LOCKED_FRACTION * len(is_locked):
        return None
    first, stop = runs[np.argmax(np.diff(runs))]
    angles = np.unwrap(np.angle(squares[first:stop])) / 2
    # Short intervals are rarest where a leg's voltage crosses zero.
    if np.sum(phasors[1, first:stop] * np.exp(-1j * angles)).real > 0:
        angles += np.pi
    # Near the ends, the smoothed phasors represent a time further inside.
    centers = (starts[:-1] + starts[1:] - 1) / 2
    centers = np.convolve(centers, window, "same") / np.convolve(centers * 0 + 1, window, "same")
    limits = (
        starts[first] if first else -1,
        starts[stop] if stop < len(is_locked) else len(frequency) + 1,
    )
    indices = np.array([limits[0], *centers[first:stop], limits[1]])
    offsets = np.pad(angles, 1, "edge") / (2 * np.pi)
    coarse = np.r_[coarse[0] - frequency[0], coarse, coarse[-1] + frequency[-1]]
    return indices, np.interp(indices, np.arange(-1, len(frequency) + 2), coarse) + offsets
