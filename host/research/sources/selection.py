"""Select and calibrate one of the paper's networks by cross-validation over specimens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from edge.diagnosis.sources.gaussian_mixture import GaussianMixtures
from edge.diagnosis.sources.input_grid import PrpdPoints
from edge.diagnosis.sources.pnn import (
    COMBINED_SET,
    FEATURE_SET_NAMES,
    Array,
    CalibratedPnn,
    compute_posteriors,
    compute_rms_distances,
    stack_features,
)
from host.sources.pnn import HeteroscedasticPNN, HomoscedasticPNN, OriginalPNN
from host.sources.train import assign_folds

type Mask = NDArray[np.bool_]

_FOLD_COUNT = 5
_MAX_COPIES = 32
_TARGET_POINT_COUNT = 400
"""Augmented copies fill the training set up to about this size."""
_PHASE_ERROR_STD_DEG = 6
_MIN_COPY_FRACTION = 0.3
_DEFAULT_SIGMA = 0.12
"""As an RMS feature difference. It is well calibrated on simulated sources, without tempering."""
_LOG_TEMPERATURES = np.linspace(-2, 6, 33)
_LOG_TEMPERATURE_STD = 0.7
"""The prior's width. A few held-out specimens alone would yield an extreme temperature."""
_SIGNIFICANCE_SIGMAS = 2
_MIN_LOSS_REDUCTION = 0.05
"""A smaller one, per specimen, only distinguishes candidates that make no errors."""
_MIN_PROBABILITY = 1e-3
"""A floor in the log loss, so that one mislabelled acquisition cannot dominate it."""
_RADIUS_QUANTILE = 0.95
_RADIUS_PRIOR_SPECIMENS = 5
_MIN_RADIUS, _MAX_RADIUS = 0.3, 0.6
"""About the 95th percentile of simulated sources, with many and with two specimens per label."""


class Candidate(NamedTuple):
    """A feature set and a network."""

    feature_set: str
    network: str
    parameter: float
    """The original network's σ as an RMS feature difference, or else the kernels per label."""

    def __str__(self) -> str:
        size = "σ =" if self.network == "original" else "kernels per label:"
        return f"{self.network} PNN ({size} {self.parameter:g}); features: {self.feature_set}"

    def fit_mixtures(self, points: Array, label_index: NDArray[np.intp]) -> GaussianMixtures:
        if self.network == "original":
            sigma = self.parameter * points.shape[1] ** 0.5
            return OriginalPNN(sigma).fit(points, label_index).mixtures_
        network = HomoscedasticPNN if self.network == "homoscedastic" else HeteroscedasticPNN
        return network(int(self.parameter), "set2", tol=0.01).fit(points, label_index).mixtures_


_NETWORKS = [
    *product(["original"], (_DEFAULT_SIGMA, _DEFAULT_SIGMA / 3)),
    *product(["homoscedastic", "heteroscedastic"], (1, 4)),
]
CANDIDATES = [Candidate(name, *network) for name, network in product(FEATURE_SET_NAMES, _NETWORKS)]
"""The first is the default, which another replaces only if it is significantly better."""


@dataclass(frozen=True)
class FeatureTable:
    """The features of labelled acquisitions, and of augmented copies of them."""

    features: dict[str, Array]
    """Each set is indexed [acquisition, copy, feature]. Copy 0 is the acquisition itself."""
    label_index: NDArray[np.intp]
    specimen_index: NDArray[np.intp]

    @classmethod
    def from_patterns(
        cls,
        patterns: Sequence[PrpdPoints],
        label_index: NDArray[np.intp],
        specimen_index: NDArray[np.intp],
        seed: int,
    ) -> Self:
        rng = np.random.default_rng(seed)
        copy_count = int(np.clip(_TARGET_POINT_COUNT // len(patterns), 1, _MAX_COPIES))
        copies = [
            _augment_pattern(points, rng) if copy_index else points
            for points in patterns
            for copy_index in range(copy_count)
        ]
        stacked = stack_features(copies).items()
        features = {name: rows.reshape(len(patterns), copy_count, -1) for name, rows in stacked}
        return cls(features, label_index, specimen_index)

    def __getitem__(self, mask: Mask) -> Self:
        features = {name: values[mask] for name, values in self.features.items()}
        return type(self)(features, self.label_index[mask], self.specimen_index[mask])

    def get_training_set(self, feature_set: str) -> tuple[Array, NDArray[np.intp]]:
        """Return all copies, indexed [point, feature] and sorted by label, and their labels."""
        order = np.argsort(self.label_index, kind="stable")
        values = self.features[feature_set][order]
        return np.concatenate(values), np.repeat(self.label_index[order], values.shape[1])


def _augment_pattern(points: PrpdPoints, rng: np.random.Generator) -> PrpdPoints:
    """Return a shorter acquisition with another phase error."""
    count = len(points.magnitude)
    indices = rng.permutation(count)[: round(count * rng.uniform(_MIN_COPY_FRACTION, 1))]
    phase_deg = points.phase_deg[indices] + rng.normal(0, _PHASE_ERROR_STD_DEG)
    return PrpdPoints(phase_deg % 360, points.magnitude[indices])


def select_network(table: FeatureTable) -> tuple[Candidate, CalibratedPnn]:
    """Return the best candidate, fitted to all of `table`.

    If no specimen can be held out, the result is the default candidate with default calibration.
    """
    candidate, temperature, radius = CANDIDATES[0], 1.0, _MAX_RADIUS
    specimen_count = len(np.unique(table.specimen_index))
    if splits := list(_split_by_specimen(table)):
        candidate, temperature = _select_candidate(splits)
        distances = np.concatenate([_compute_label_distances(*split) for split in splits])
        radius = float(np.clip(np.quantile(distances, _RADIUS_QUANTILE), _MIN_RADIUS, _MAX_RADIUS))
        # A few specimens underestimate a high quantile.
        prior_weight = _RADIUS_PRIOR_SPECIMENS / (_RADIUS_PRIOR_SPECIMENS + specimen_count)
        radius += prior_weight * (_MAX_RADIUS - radius)
    exemplars, exemplar_labels = table.get_training_set(COMBINED_SET)
    mixtures = candidate.fit_mixtures(*table.get_training_set(candidate.feature_set))
    return candidate, CalibratedPnn(
        feature_set=candidate.feature_set,
        mixtures=mixtures,
        temperature=temperature * _compute_base_temperature(mixtures),
        # By the rule of succession, this is all that an unbroken run of right answers supports.
        max_probability=(specimen_count + 1) / (specimen_count + 2),
        exemplars=exemplars,
        exemplar_offsets=np.unique(exemplar_labels, return_index=True)[1],
        novelty_radius=radius,
    )


def _split_by_specimen(table: FeatureTable) -> Iterator[tuple[FeatureTable, FeatureTable]]:
    """Yield pairs of training set and test set. Every training set contains every label."""
    folds = assign_folds(table.label_index, table.specimen_index, _FOLD_COUNT)
    for fold in np.unique(folds):
        # A label that has no specimen outside this fold stays in the training set.
        is_sole = ~np.isin(table.label_index, table.label_index[folds != fold])
        is_test = (folds == fold) & ~np.isin(table.specimen_index, table.specimen_index[is_sole])
        if is_test.any():
            yield table[~is_test], table[is_test]


def _select_candidate(splits: list[tuple[FeatureTable, FeatureTable]]) -> tuple[Candidate, float]:
    """Return the candidate with the lowest calibrated log loss, and its relative temperature."""
    label_index = np.concatenate([test.label_index for _, test in splits])
    specimens = np.concatenate([test.specimen_index for _, test in splits])
    _, specimen_index, acquisition_counts = np.unique(
        specimens, return_inverse=True, return_counts=True
    )
    weights, rows = 1 / acquisition_counts[specimen_index], np.arange(len(label_index))
    temperatures, specimen_losses = [], []
    for candidate in CANDIDATES:
        log_densities = np.concatenate([_predict_split(candidate, *split) for split in splits])
        posteriors = [
            compute_posteriors(log_densities, temperature)[rows, label_index]
            for temperature in np.exp(_LOG_TEMPERATURES)
        ]
        losses = -np.log(np.maximum(posteriors, _MIN_PROBABILITY)) * weights
        penalties = (_LOG_TEMPERATURES / _LOG_TEMPERATURE_STD) ** 2 / 2
        index = int((losses.sum(axis=1) + penalties).argmin())
        temperatures.append(float(np.exp(_LOG_TEMPERATURES[index])))
        specimen_losses.append(np.bincount(specimen_index, losses[index]))
    # With few specimens, the best of many candidates is mostly the luckiest one.
    differences = np.array(specimen_losses) - specimen_losses[0]
    standard_errors = differences.std(axis=1) / len(acquisition_counts) ** 0.5
    upper_bounds = differences.mean(axis=1) + _SIGNIFICANCE_SIGMAS * standard_errors
    index = int(upper_bounds.argmin()) if upper_bounds.min() < -_MIN_LOSS_REDUCTION else 0
    return CANDIDATES[index], temperatures[index]


def _predict_split(candidate: Candidate, train: FeatureTable, test: FeatureTable) -> Array:
    mixtures = candidate.fit_mixtures(*train.get_training_set(candidate.feature_set))
    log_densities = mixtures.compute_log_densities(test.features[candidate.feature_set][:, 0])
    return log_densities / _compute_base_temperature(mixtures)


def _compute_base_temperature(mixtures: GaussianMixtures) -> float:
    """Return the temperature that makes the kernels as wide as those of the default network."""
    return float(_DEFAULT_SIGMA**2 * mixtures.centres.shape[1] / mixtures.variances.mean())


def _compute_label_distances(train: FeatureTable, test: FeatureTable) -> Array:
    """Return each test acquisition's distance from the nearest training point of its label."""
    exemplars, label_index = train.get_training_set(COMBINED_SET)
    distances = compute_rms_distances(test.features[COMBINED_SET][:, 0], exemplars)
    is_same_label = test.label_index[:, None] == label_index
    return np.asarray(distances.min(axis=1, where=is_same_label, initial=np.inf))
