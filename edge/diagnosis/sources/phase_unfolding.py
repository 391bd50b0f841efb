"""Detect several phases in one sensor's pulses, and unfold them onto one phase.

Source models know the pattern of a single phase. Unfolding attributes each pulse to a phase, and
removes that phase's shift of 0°, 120° or 240° and its gain. The thresholds were set on simulated
scenes, with other seeds than those of the published results.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from edge.diagnosis.sources.input_grid import PrpdPoints
from edge.diagnosis.sources.lobe_mixture import (
    MIN_MAGNITUDE_VARIANCE,
    PHASE_SHIFTS_DEG,
    LobeMixture,
    Lobes,
    Observations,
    has_polarity,
)
from edge.formats.pulses import Pulses
from edge.measurement.interference.histograms import GOLDEN_RATIO_CONJUGATE, compute_phase_moments
from edge.measurement.interference.rejection import Cluster

_MIN_PULSES = 40
"""Fewer pulses do not determine six lobes."""
_MAX_PULSES = 600
"""The fit uses a subsample of this size, which bounds its cost."""
_MAX_HARMONIC = 6
"""Three phases have up to six lobes per cycle."""
_MIN_RAYLEIGH_STATISTIC = 8
"""Random pulses exceed this at one of the tested harmonics in under 1 % of the windows."""
_SINGLE_PHASE_MOMENT = 0.9
"""A larger second phase moment leaves under 7 % of the pulses to other phases."""
_MAX_FULL_CYCLE_MOMENT = 0.35
"""Pulses with a smaller moment fill the cycle, which a single phase seldom does."""
_INITIAL_ANGLES_DEG = np.arange(0, 60, 15, dtype=np.float32)
"""The lobes of three phases recur every 60°, so these angles cover every position."""
_SEARCH_ITERATIONS = 8
"""The iterations of the single-phase fit, of the search for the angle, and of the untied fit."""
_REFINEMENT_ITERATIONS = 12
_MIN_IMPROVEMENT = 0.04
"""The log-likelihood per pulse by which three phases must fit better than one phase."""
_CHANCE_IMPROVEMENT = 8
"""The total log-likelihood that the additional parameters may gain by chance."""
_MIN_MINOR_FRACTION = 0.08
"""Fewer pulses outside the most active phase are crosstalk, which the models are trained on."""
_MIN_CONCLUSIVE_FRACTION = 0.25
"""Fewer pulses outside that phase can fit its pattern although they have another source."""
_MIN_PHASE_FRACTION = 0.12
"""The polarity of a phase with fewer pulses is not evidence: they may be the tail of a lobe."""
_MIN_POLARITY_BIAS = 0.2
"""A lobe has a polarity if the probability of a positive pulse is this far from 0.5."""
_MAX_COMMON_MISMATCH = 0.05
"""The mismatch is the log-likelihood per pulse that is gained if each phase has its own pattern.

Below this value, the phases have a common pattern.
"""


@dataclass(frozen=True)
class Unfolding:
    """The fitted lobes of a pattern that has several phases."""

    lobes: Lobes
    reference_magnitude: float
    is_signed: bool
    has_common_pattern: bool
    """Whether the phases differ only in rate, gain and polarity."""
    is_conclusive: bool
    """False if a broad source, or different sources of one phase, could explain the pattern."""

    def unfold_pulses(self, pulses: Pulses) -> PrpdPoints:
        """Return the coordinates of `pulses` on one phase, up to a common multiple of 120°.

        Overlapping lobes divide their pulses in proportion to their densities, which restores the
        tails of each lobe.
        """
        observations = Observations.from_pulses(pulses, self.reference_magnitude, self.is_signed)
        densities, _ = self.lobes.compute_densities(observations)
        cumulative = densities[0].sum(axis=1).cumsum(axis=0)
        draws = _draw_by_phase_rank(pulses) * cumulative[-1]
        phase_indices = np.count_nonzero(cumulative[:-1] < draws, axis=0)
        weights = self.lobes.weights[0]
        gains = np.exp2(np.average(self.lobes.mean_octaves[0], axis=1, weights=weights))
        phase_deg = (pulses.phase_deg - PHASE_SHIFTS_DEG[phase_indices]) % 360
        return PrpdPoints(phase_deg, np.abs(pulses.amplitude) / gains[phase_indices])


def fit_unfolding(clusters: Sequence[Cluster]) -> Unfolding | None:
    """Fit three phases to the pooled `clusters`, or return None if one phase explains them."""
    pulses = _pool_samples(clusters)
    moment = compute_phase_moments(pulses.phase_deg)[1]
    if len(pulses) < _MIN_PULSES or abs(moment) > _SINGLE_PHASE_MOMENT:
        return None
    if not any(map(depends_on_phase, [pulses, *(cluster.sample for cluster in clusters)])):
        return None
    if not (reference_magnitude := float(np.median(np.abs(pulses.amplitude)))):
        return None
    is_signed = has_polarity(pulses)
    observations = Observations.from_pulses(pulses, reference_magnitude, is_signed)
    axis_deg = np.array([np.degrees(np.angle(moment)) / 2], np.float32)
    single_phase = LobeMixture.from_angles(observations, axis_deg, phase_count=1)
    _, baseline = single_phase.run_iterations(_SEARCH_ITERATIONS)
    baseline = max(baseline, _compute_uniform_log_likelihood(observations))
    mixture = LobeMixture.from_angles(observations, _INITIAL_ANGLES_DEG, phase_count=3)
    chance_improvement = _CHANCE_IMPROVEMENT / len(pulses)
    fills_cycle = abs(moment) < _MAX_FULL_CYCLE_MOMENT
    _, log_likelihood = mixture.run_iterations(_SEARCH_ITERATIONS)
    if not fills_cycle and log_likelihood - baseline < _MIN_IMPROVEMENT / 2:
        return None
    lobes, log_likelihood = mixture.run_iterations(_REFINEMENT_ITERATIONS)
    improvement, fractions = log_likelihood - baseline, lobes.weights[0].sum(axis=1)
    is_improved = improvement > chance_improvement + _MIN_IMPROVEMENT
    minor_fraction = fractions.sum() - fractions.max()
    if minor_fraction < _MIN_MINOR_FRACTION or not (
        is_improved or (fills_cycle and improvement > chance_improvement)
    ):
        return None
    _, untied_log_likelihood = mixture.run_iterations(_SEARCH_ITERATIONS, tied=False)
    mismatch = untied_log_likelihood - log_likelihood - chance_improvement
    has_equal_polarity = _has_phases_of_equal_polarity(lobes)
    has_common_pattern = mismatch < _MAX_COMMON_MISMATCH
    # Two sources of one phase can lie 60° apart, but seldom have lobes of one polarity 120° apart.
    is_conclusive = is_improved and (
        (has_equal_polarity and mismatch < improvement)
        or (has_common_pattern and minor_fraction > _MIN_CONCLUSIVE_FRACTION)
    )
    if not (is_conclusive or has_equal_polarity or fills_cycle):
        return None
    return Unfolding(lobes, reference_magnitude, is_signed, has_common_pattern, is_conclusive)


def depends_on_phase(pulses: Pulses) -> bool:
    """Return whether the rate, polarity or magnitude of `pulses` may vary with the phase.

    Random pulses must not be unfolded: the fit would gather them into lobes that get a label.
    """
    signs, magnitude = np.sign(pulses.amplitude), np.abs(pulses.amplitude)
    sides = np.sign(magnitude - np.median(magnitude))
    degrees = pulses.phase_deg.astype(np.intp) % 360
    sums = [np.bincount(degrees, weights, 360) for weights in (None, signs, sides, signs * sides)]
    harmonics = np.fft.rfft(sums)[:, 1 : _MAX_HARMONIC + 1]
    return bool(np.abs(harmonics).max() ** 2 > _MIN_RAYLEIGH_STATISTIC * len(pulses))


def _compute_uniform_log_likelihood(observations: Observations) -> float:
    """Return the mean log-likelihood of uniform phases whose polarity may follow the half-cycle.

    Six lobes fit such noise better than two, although it has no lobes.
    """
    phase_deg, octaves, is_positive = observations
    variance = float(octaves.var()) + MIN_MAGNITUDE_VARIANCE
    log_likelihood = -np.log(360 * np.sqrt(2 * np.pi * variance)) - octaves.var() / variance / 2
    if is_positive is not None:
        signs = np.bincount(phase_deg.astype(np.intp) % 360, 2 * is_positive - 1, 360)
        differences = signs[:180] - signs[180:]
        # The excess of agreeing pulses, for the best of 360 starts of the positive half-cycle.
        excess = np.abs(differences.sum() - 2 * differences.cumsum()).max()
        fractions = (len(octaves) + np.array([excess, -excess])) / (2 * len(octaves))
        log_likelihood += fractions @ np.log(np.maximum(fractions, 1 / len(octaves)))
    return float(log_likelihood)


def _has_phases_of_equal_polarity(lobes: Lobes) -> bool:
    """Return whether two phases with enough pulses are coupled with the same sign."""
    biases = lobes.positive_probabilities[0, :, 0] - 0.5
    is_present = lobes.weights[0].sum(axis=1) >= _MIN_PHASE_FRACTION
    signs = np.sign(biases[is_present & (np.abs(biases) > _MIN_POLARITY_BIAS)])
    return any(first == second for first, second in combinations(signs, 2))


def _pool_samples(clusters: Sequence[Cluster]) -> Pulses:
    """Return up to `_MAX_PULSES` pulses, drawn from the clusters in proportion to their counts."""
    fraction = _MAX_PULSES / sum(cluster.count for cluster in clusters)
    phase_deg, amplitude = [], []
    for cluster in clusters:
        sample = cluster.sample
        is_drawn = _draw_by_phase_rank(sample) < fraction * cluster.count / len(sample)
        phase_deg.append(sample.phase_deg[is_drawn])
        amplitude.append(sample.amplitude[is_drawn])
    return Pulses.from_phase_and_amplitude(np.concatenate(phase_deg), np.concatenate(amplitude))


def _draw_by_phase_rank(pulses: Pulses) -> NDArray[np.float64]:
    """Return a quasi-random number in [0, 1) per pulse, which is independent of their order."""
    draws = np.empty(len(pulses))
    draws[pulses.phase_deg.argsort()] = np.arange(1, len(pulses) + 1) * GOLDEN_RATIO_CONJUGATE % 1
    return draws
