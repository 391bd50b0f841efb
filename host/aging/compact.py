"""The compact CNN, which is distilled from a teacher.

Its first convolution is the fixed one of `host.aging.features`. The second is the product of the
other fixed convolution, a projection on the directions that the teacher uses, and the first layer
of a perceptron. The perceptron is fitted to the teacher's scores of synthetic specimens.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPRegressor

from edge.diagnosis.aging.model import standardize_maps
from edge.diagnosis.aging.quantile_map import CENTRE_CHANNEL, LEVEL_CHANNEL, RATE_CHANNEL, SHAPE
from edge.formats.aging_bundle import QuantileMapInput
from host.aging.features import CLUSTER_KERNEL, SLICE_KERNEL, compute_features
from host.aging.teacher import Teacher
from host.tensorflow_loader import tf

_MIN_CHANNEL_STDS = np.full(SHAPE[-1], 0.04)
"""A few specimens can be similar by chance, and the int8 input must not saturate for others."""
_MIN_CHANNEL_STDS[[LEVEL_CHANNEL, RATE_CHANNEL, CENTRE_CHANNEL]] = 0.15, 0.2, 0.08
_MIN_DESCRIPTOR_STD = 0.01
"""The same, for the outputs of the first convolution."""
_SAMPLE_COUNT = 3000
_MAX_SAMPLE_SIGMAS = 2.5
"""The offsets of synthetic specimens are scaled by up to this factor, to cover the domain."""
_DIRECTION_COUNT = 8
_HIDDEN_UNITS = (32, 16)
_ITERATION_COUNT = 150
_WEIGHT_DECAY = 0.03
"""Large weights of opposite signs would amplify the rounding errors of int8 activations."""


@dataclass(frozen=True)
class CompactNetwork:
    """Three convolutions without padding, of which the first is linear, and a dense layer."""

    kernels: list[NDArray[np.float32]]
    biases: list[NDArray[np.float32]]

    def __call__(self, maps: Any) -> Any:
        """Return scores of shape (n, 1) for standardized `maps` of shape (n, 2, 8, 10)."""
        for layer, (kernel, bias) in enumerate(zip(self.kernels[:-1], self.biases, strict=False)):
            maps = tf.nn.conv2d(maps, kernel, 1, "VALID") + bias
            maps = tf.nn.relu(maps) if layer else maps
        return tf.reshape(maps, (-1, len(self.kernels[-1]))) @ self.kernels[-1] + self.biases[-1]


def fit_input_contract(maps: NDArray[np.float32]) -> QuantileMapInput:
    """Return a standardization with one mean per element of `maps` and one scale per channel."""
    scale = np.maximum(np.sqrt(maps.var(axis=0).mean(axis=(0, 1))), _MIN_CHANNEL_STDS)
    return QuantileMapInput(
        mean=maps.mean(axis=0).ravel().tolist(),
        scale=np.broadcast_to(scale, SHAPE).ravel().tolist(),
    )


def distill_network(
    teacher: Teacher, maps: NDArray[np.float32], contract: QuantileMapInput, seed: int
) -> CompactNetwork:
    """Fit a network to the scores of `teacher`, in the neighbourhood of the training `maps`."""
    rng = np.random.default_rng(seed)
    features = compute_features(maps)[rng.integers(len(maps), size=_SAMPLE_COUNT)]
    covariance = teacher.covariances[:-1].mean(axis=0)
    offsets = rng.standard_normal(features.shape) @ np.linalg.cholesky(covariance).T
    features += offsets * _MAX_SAMPLE_SIGMAS * rng.random((_SAMPLE_COUNT, 1)) ** 2
    targets = teacher.predict_scores(features)
    features -= compute_features(np.array([contract.mean]))

    # The teacher depends on the features only through its logits, which have a low rank.
    logit_weights = np.hstack(list(teacher.compute_logit_weights()))
    logit_covariance = logit_weights.T @ (features.T @ features) @ logit_weights
    variances, directions = np.linalg.eigh(logit_covariance / _SAMPLE_COUNT)
    variances, directions = variances[-_DIRECTION_COUNT:], directions[:, -_DIRECTION_COUNT:]
    # Partial whitening speeds up the fit, and keeps the minor directions minor.
    projection = logit_weights @ directions / (variances * variances[-1]) ** 0.25
    perceptron = MLPRegressor(
        hidden_layer_sizes=_HIDDEN_UNITS,
        solver="lbfgs",
        alpha=_WEIGHT_DECAY,
        max_iter=_ITERATION_COUNT,
        tol=0,
        random_state=seed,
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        perceptron.fit(features @ projection, targets)

    # The outputs of the first convolution share one int8 scale, so they are standardized.
    slice_kernel = SLICE_KERNEL * np.reshape(contract.scale, SHAPE)[0, :, :, None]
    outputs = np.tensordot(standardize_maps(maps, contract), slice_kernel)
    output_scale = np.maximum(outputs.std(axis=(0, 1)), _MIN_DESCRIPTOR_STD)
    first, second, last = perceptron.coefs_
    kernels = [
        (slice_kernel / output_scale)[None],
        (CLUSTER_KERNEL * output_scale[:, None] @ projection @ first)[:, None],
        second[None, None],
        last,
    ]
    biases = [np.zeros(len(output_scale)), *perceptron.intercepts_]
    return CompactNetwork(*([a.astype(np.float32) for a in group] for group in (kernels, biases)))
