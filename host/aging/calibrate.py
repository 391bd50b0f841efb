"""Calibration of a model's prediction interval and training domain from its campaign."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from edge.diagnosis.aging.domain import DOMAIN_FEATURES
from edge.diagnosis.aging.litert import Int8Network
from edge.diagnosis.aging.model import score_pattern
from edge.formats.aging_bundle import Calibration, Domain, FeatureRange, TrackingParameters
from host.aging.examples import MIN_PULSES, Examples
from host.aging.results import SearchResult

_INTERVAL_COVERAGE = 0.9
"""The nominal coverage of the prediction interval."""
_TYPICAL_WIDTH_RATIO = 3.4
"""The typical half-width over the scatter between consecutive scores, in simulated campaigns."""
_TYPICAL_WIDTH_WEIGHT = 6
"""The weight of that ratio as a prior, in specimens."""
_PRIOR_FACTOR_BOUNDS = (0.92, 1.2)
"""The prior changes the half-width by no more than its sampling error, as it may not apply."""
_SUFFICIENT_PULSES = 200
"""No model requires more pulses than this in a pattern."""
_SUBSAMPLED_PATTERNS = 100
"""The number of patterns from which the counting noise is estimated."""
_SUPPLY_TOLERANCE = 0.05
"""The relative margin around the campaign's supply frequencies."""
_DOMAIN_COVERAGE = 0.999
"""The one-sided coverage of each feature's margin, for a new specimen."""
_MAX_DOMAIN_SIGMAS = 5.0
"""The maximum margin, in standard deviations between specimens."""
_OUTLIER_FRACTION = 0.002
"""The fraction trimmed from each tail, so that a few corrupt patterns do not extend the domain."""
_TRACKING = TrackingParameters(
    decay_length=8, baseline_patterns=3, offset_persistence=0.9, taper_level=0.125
)
"""Tuned on simulated campaigns other than those of the benchmark."""
_MIN_MARGINS = np.array([feature.min_margin for feature in DOMAIN_FEATURES.values()])


def fit_domain(examples: Examples, censored: Examples | None = None) -> Domain:
    """Bound each feature by its range over all of life, plus a margin for specimen variation.

    A bound on the distance from the mean pattern would first reject the patterns near breakdown.
    The `censored` examples extend only the range of supply frequencies.
    """
    low, high, std = _compute_feature_statistics(examples)
    # A few specimens can be similar by chance, so the margin widens as their count decreases.
    count = examples.specimen_count
    sigmas = stats.t.ppf(_DOMAIN_COVERAGE, count - 1) * np.sqrt(1 + 1 / count)
    margin = np.maximum(min(sigmas, _MAX_DOMAIN_SIGMAS) * std, _MIN_MARGINS)
    bounds = zip((low - margin).tolist(), (high + margin).tolist(), strict=True)
    if supply_hz := examples.supply_hz:
        frequencies_hz = [*supply_hz, *((censored and censored.supply_hz) or ())]
        min_hz, max_hz = min(frequencies_hz), max(frequencies_hz)
        supply_hz = min_hz * (1 - _SUPPLY_TOLERANCE), max_hz * (1 + _SUPPLY_TOLERANCE)
    low_pulse_count = np.quantile(examples.pulse_counts, 0.01)
    return Domain(
        min_pulses=int(np.clip(low_pulse_count / 3, MIN_PULSES, _SUFFICIENT_PULSES)),
        supply_hz=supply_hz,
        feature_bounds=dict(zip(DOMAIN_FEATURES, bounds, strict=True)),
    )


def fit_calibration(examples: Examples, result: SearchResult, seed: int) -> Calibration:
    """Estimate the parameters of the prediction interval and the tracker from held-out errors."""
    indices = np.concatenate([fold.indices for fold in result.held_out])
    scores = np.concatenate([fold.scores for fold in result.held_out])
    errors, specimen_ids = scores - examples.life_fractions[indices], examples.specimen_ids[indices]
    differences = np.diff(errors)[np.diff(specimen_ids) == 0]
    scatter = max(float(np.sqrt(np.mean(differences**2) / 2)), 1e-3)
    low, high, std = _compute_feature_statistics(examples)
    # As in a regression, n specimens determine a slope to within 1 / √n of their own spread.
    scale = np.maximum(std, _MIN_MARGINS / _MAX_DOMAIN_SIGMAS) * np.sqrt(examples.specimen_count)
    return Calibration(
        half_width=_estimate_half_width(errors, specimen_ids, scatter),
        median_pulse_count=float(np.median(examples.pulse_counts)),
        counting_noise=_estimate_counting_noise(examples, result, seed),
        scatter=scatter,
        initial_state=result.initial_state,
        tracking=_TRACKING,
        feature_ranges={
            name: FeatureRange(low=low[index], high=high[index], length_scale=scale[index])
            for index, name in enumerate(DOMAIN_FEATURES)
        },
    )


def _compute_feature_statistics(examples: Examples) -> tuple[NDArray[np.float64], ...]:
    """Return each feature's trimmed minimum and maximum, and its deviation between specimens."""
    features, specimen_ids = examples.domain_features, examples.specimen_ids
    means = [features[specimen_ids == i].mean(axis=0) for i in range(examples.specimen_count)]
    low, high = np.quantile(features, [_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION], axis=0)
    return low, high, np.std(means, axis=0, ddof=1)


def _estimate_half_width(
    errors: NDArray[np.float64], specimen_ids: NDArray[np.intp], scatter: float
) -> float:
    """Return the coverage quantile of the absolute errors, corrected for the small sample.

    The errors of a specimen are correlated, so the effective sample size is about the specimen
    count. Student's t corrects for that, with two degrees of freedom per specimen: its offset and
    its aging rate. A few specimens can also be similar or dissimilar by chance, so the result is
    shrunk towards a multiple of `scatter`, which every pattern helps to estimate.
    """
    sizes = np.bincount(specimen_ids)
    quantile = np.quantile(
        np.abs(errors), _INTERVAL_COVERAGE, weights=1 / sizes[specimen_ids], method="inverted_cdf"
    )
    tail = (1 + _INTERVAL_COVERAGE) / 2
    count = np.count_nonzero(sizes)
    half_width = quantile * stats.t.ppf(tail, 2 * count) / stats.norm.ppf(tail)
    weight = _TYPICAL_WIDTH_WEIGHT / (_TYPICAL_WIDTH_WEIGHT + count)
    factor = (_TYPICAL_WIDTH_RATIO * scatter / max(half_width, 1e-9)) ** weight
    return float(half_width * np.clip(factor, *_PRIOR_FACTOR_BOUNDS))


def _estimate_counting_noise(examples: Examples, result: SearchResult, seed: int) -> float:
    """Estimate c in std(score) = c / √(pulse count), by subsampling to simulate shorter windows."""
    network, rng = Int8Network(result.flatbuffer), np.random.default_rng(seed)
    variances = []
    for index in rng.permutation(len(examples.rows))[:_SUBSAMPLED_PATTERNS]:
        pattern, pulse_count = examples.load_pattern(index), examples.pulse_counts[index]
        retained_count = min(pulse_count * 0.6, 2 * _SUFFICIENT_PULSES)
        fraction = retained_count / pulse_count
        counts = pattern.counts.copy()
        counts[counts > 0] = rng.binomial(counts[counts > 0], fraction)
        subsampled = replace(pattern, counts=counts, live_s=(pattern.live_s or 0) * fraction)
        score, _ = score_pattern(network, result.contract, examples.setup, pattern)
        subsampled_score, _ = score_pattern(network, result.contract, examples.setup, subsampled)
        variances.append((subsampled_score - score) ** 2 / (1 / retained_count - 1 / pulse_count))
    return float(np.sqrt(np.mean(variances)))
