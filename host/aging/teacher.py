"""The teacher of the compact CNN: a random-effects model of the features, inverted by Bayes' rule.

    features = curve(life) + offset of the specimen + noise of the pattern

A regression of life on the features treats patterns as independent, and so learns to identify the
few specimens. This model instead estimates the covariance of the offsets from one sample per
specimen, and regularizes it accordingly. The score is the posterior mean of life.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import BSpline
from scipy.special import softmax

LIFE_GRID = np.linspace(0, 1, 51)
"""The life fractions at which the curve and the posterior are evaluated."""

_KNOTS = np.array([0, 0, 0, 0, 0.5, 1, 1, 1, 1])
"""The knots of the curve, a cubic spline."""
_CURVATURE_PENALTY = 1e-5
"""Keeps the curve straight over a part of life that has no patterns."""
_MIN_FEATURE_STD = 0.0005
"""About the rounding noise of the int8 input. Features are logarithms or angles in radians."""
_NOISE_SHRINKAGE = 0.1
"""The minimum fraction of each noise variance that is added to the diagonal."""
_OFFSET_WEIGHT = 0.8
"""The weight of the offset covariance relative to the noise covariance, which is better known."""
_TEMPERATURE = 1.2
"""Widens the posterior, because the curve and the covariances are estimates."""
_REFERENCE_SPECIMENS = 9


class _Prior(NamedTuple):
    independence: float
    """The weight, in specimens, of the hypothesis that the offsets are uncorrelated."""
    sparsity: float
    """With `_REFERENCE_SPECIMENS`, a feature's weight is halved at this signal-to-noise ratio."""


_PRIORS = _Prior(1.5, 0.02), _Prior(8, 0.02), _Prior(70, 0.02), _Prior(5, 0.1)
"""The scores of these priors are averaged. A selection on a few specimens would be random."""


class Samples(NamedTuple):
    """Patterns with their labels. Each array has one row per pattern."""

    features: NDArray[np.float64]
    labels: NDArray[np.float64]
    specimen_ids: NDArray[np.intp]

    def select_rows(self, mask: NDArray[np.bool_]) -> Self:
        return type(self)(self.features[mask], self.labels[mask], self.specimen_ids[mask])


@dataclass(frozen=True)
class Teacher:
    """A fitted random-effects model."""

    curve: NDArray[np.float64]
    """The features of the mean specimen, indexed [point of `LIFE_GRID`, feature]."""
    noise_covariance: NDArray[np.float64]
    covariances: NDArray[np.float64]
    """The covariance of offset plus noise, indexed [prior, feature, feature]."""

    def compute_logit_weights(self) -> NDArray[np.float64]:
        """Return the gradients of the log likelihoods, indexed [prior, feature, grid point]."""
        deviations = self.curve - self.curve.mean(axis=0)
        return np.asarray(np.linalg.solve(self.covariances, deviations.T) / _TEMPERATURE)

    def predict_scores(self, features: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the posterior mean of life for each row of `features`, under a uniform prior."""
        weights, centre = self.compute_logit_weights(), self.curve.mean(axis=0)
        biases = -0.5 * ((self.curve - centre).T * weights).sum(axis=1, keepdims=True)
        biases[..., [0, -1]] += np.log(0.5)  # The trapezoidal rule.
        posteriors = softmax((features - centre) @ weights + biases, axis=-1)
        return np.asarray(posteriors.mean(axis=0) @ LIFE_GRID)

    def interpolate_curve(self, life: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the mean features at each of `life`, along a new last axis."""
        return np.stack([np.interp(life, LIFE_GRID, values) for values in self.curve.T], axis=-1)


def fit_teacher(samples: Samples) -> Teacher:
    """Fit the model to at least two specimens. All specimens have equal weight."""
    _, specimen_ids, sizes = np.unique(
        samples.specimen_ids, return_inverse=True, return_counts=True
    )
    specimen_count, feature_count = len(sizes), samples.features.shape[1]

    def split_means(values: NDArray[np.float64]) -> tuple[NDArray[np.float64], ...]:
        """Return the mean of each specimen, and the weighted deviations from those means."""
        means = np.stack([np.bincount(specimen_ids, column) / sizes for column in values.T], axis=1)
        return means, (values - means[specimen_ids]) / np.sqrt(sizes * len(sizes))[
            specimen_ids, None
        ]

    # The shape of the curve is fitted within specimens, so that their offsets cannot affect it.
    basis_means, basis = split_means(_evaluate_basis(samples.labels))
    feature_means, features = split_means(samples.features)
    identity = np.eye(basis.shape[1])
    curvature = np.diff(identity, 2, axis=0)
    gram = basis.T @ basis + _CURVATURE_PENALTY * curvature.T @ curvature + 1e-9 * identity
    coefficients = np.linalg.solve(gram, basis.T @ features)
    offsets = feature_means - basis_means @ coefficients
    curve = _evaluate_basis(LIFE_GRID) @ coefficients + offsets.mean(axis=0)

    residuals = features - basis @ coefficients
    degrees_of_freedom = max(len(residuals) - specimen_count - basis.shape[1], 1)
    noise = residuals.T @ residuals
    shrinkage = max(_NOISE_SHRINKAGE, feature_count / degrees_of_freedom)
    noise += np.diag(shrinkage * np.diag(noise) + _MIN_FEATURE_STD**2)
    offset = _OFFSET_WEIGHT * np.cov(offsets.T)
    variances = np.diag(noise + offset)
    signal_to_noise = curve.var(axis=0) / variances + 1e-6
    covariances = []
    for prior in _PRIORS:
        weight = prior.independence / (prior.independence + specimen_count - 1)
        penalties = prior.sparsity * _REFERENCE_SPECIMENS / specimen_count / signal_to_noise
        diagonal = weight * np.diag(offset) + penalties * variances
        covariances.append(noise + (1 - weight) * offset + np.diag(diagonal))
    return Teacher(curve, noise, np.array(covariances))


def _evaluate_basis(life: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(BSpline.design_matrix(life, _KNOTS, 3).toarray())
