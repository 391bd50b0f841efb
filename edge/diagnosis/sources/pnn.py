"""One of the source paper's probabilistic neural networks (PNN), calibrated for deployment."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edge.diagnosis.sources.gaussian_mixture import GaussianMixtures
from edge.diagnosis.sources.input_grid import PrpdPoints
from edge.diagnosis.sources.pnn_features import FEATURE_SETS

type Array = NDArray[np.float64]

COMBINED_SET = "combined"
"""All 30° windows and the operators. It is also the space in which novelty is measured."""
FEATURE_SET_NAMES = (COMBINED_SET, *FEATURE_SETS)

_COMBINED_PARTS = ("maximum, 30°", "minimum, 30°", "mean, 30°", "operators")
_MAX_PULSES = 1000
"""Larger samples are reduced to the size of the training samples, as extremes grow with size."""
_MIN_MEDIAN = 1e-30
_NOVELTY_EXPONENT = 8
"""A probability keeps 99 % of its value at 0.56 of the novelty radius, and half at the radius."""


def extract_features(points: PrpdPoints) -> dict[str, Array]:
    """Return a pattern's feature vector for each of `FEATURE_SET_NAMES`, independent of gain.

    The features are compressed by asinh and not standardized, because a few specimens cannot
    estimate their variances.
    """
    phase_deg, magnitude = (np.asarray(values, np.float64) for values in points)
    if len(magnitude) > _MAX_PULSES:
        indices = np.random.default_rng(0).choice(len(magnitude), _MAX_PULSES, replace=False)
        phase_deg, magnitude = phase_deg[indices], magnitude[indices]
    points = PrpdPoints(phase_deg, magnitude / max(np.median(magnitude), _MIN_MEDIAN))
    features = {name: np.arcsinh(compute(points)) for name, compute in FEATURE_SETS.items()}
    return features | {COMBINED_SET: np.concatenate([features[n] for n in _COMBINED_PARTS])}


def compute_posteriors(log_densities: Array, temperature: float) -> Array:
    """Return the tempered posteriors for equal priors. Both arrays are indexed [pattern, label]."""
    logits = log_densities / temperature
    return np.asarray(np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)))


def compute_rms_distances(points: Array, exemplars: Array) -> Array:
    """Return the root-mean-square feature differences, indexed [point, exemplar]."""
    squared = (points**2).sum(axis=1)[:, None] - 2 * points @ exemplars.T
    squared += (exemplars**2).sum(axis=1)
    return np.asarray(np.sqrt(np.maximum(squared, 0) / points.shape[1]))


@dataclass(frozen=True)
class CalibratedPnn:
    """A fitted network, with the parameters that turn its densities into probabilities."""

    feature_set: str
    mixtures: GaussianMixtures
    temperature: float
    max_probability: float
    exemplars: Array
    """The combined features of the training patterns, sorted by label."""
    exemplar_offsets: NDArray[np.intp]
    """The index of each label's first exemplar."""
    novelty_radius: float
    """A label is improbable if its nearest exemplar is more distant than this."""

    def predict_features(self, features: dict[str, Array]) -> Array:
        """Return probabilities indexed [pattern, label], for features indexed [pattern, feature].

        The probabilities of a pattern sum to less than 1. The rest is that of an unknown source.
        """
        log_densities = self.mixtures.compute_log_densities(features[self.feature_set])
        posteriors = compute_posteriors(log_densities, self.temperature)
        distances = compute_rms_distances(features[COMBINED_SET], self.exemplars)
        nearest = np.minimum.reduceat(distances, self.exemplar_offsets, axis=1)
        typicality = 1 / (1 + (nearest / self.novelty_radius) ** _NOVELTY_EXPONENT)
        return np.asarray(np.minimum(posteriors * typicality, self.max_probability))


def stack_features(patterns: list[PrpdPoints]) -> dict[str, Array]:
    """Return each feature set of `patterns`, indexed [pattern, feature]."""
    rows = [extract_features(points) for points in patterns]
    return {name: np.array([row[name] for row in rows]) for name in FEATURE_SET_NAMES}
