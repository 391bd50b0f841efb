"""Run a PNN bundle in place of the convolutional network. It gives each cluster one label."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from edge.diagnosis.sources.classifier import SourceClassifier
from edge.diagnosis.sources.gaussian_mixture import GaussianMixtures
from edge.diagnosis.sources.input_grid import InputGrid, PrpdPoints
from edge.diagnosis.sources.label_groups import find_cavity_indices, pool_label_group
from edge.diagnosis.sources.pnn import COMBINED_SET, CalibratedPnn, extract_features, stack_features
from edge.diagnosis.sources.tensors import CELL_COUNT, NetworkOutputs, compute_sigmoid
from edge.formats.pnn_bundle import PnnBundle

_MIN_PROBABILITY = 1e-9
"""A floor that keeps the logits finite."""


@dataclass(frozen=True)
class PnnClassifier(SourceClassifier):
    """A calibrated probabilistic neural network."""

    network: CalibratedPnn
    group_indices: Sequence[int]
    """The indices of the labels whose probabilities are pooled."""

    @classmethod
    def from_bundle(cls, bundle: PnnBundle) -> Self:
        """Load a bundle for which `matches_contract` is true."""
        manifest, kernels = bundle.manifest, bundle.kernels.astype(np.float64)
        kernel_offsets = np.cumsum([0, *manifest.kernel_counts[:-1]])
        network = CalibratedPnn(
            feature_set=manifest.feature_set,
            mixtures=GaussianMixtures(kernels[:, 2:], kernels[:, 1], kernels[:, 0], kernel_offsets),
            temperature=manifest.temperature,
            max_probability=manifest.max_probability,
            exemplars=bundle.exemplars.astype(np.float64),
            exemplar_offsets=np.cumsum([0, *manifest.exemplar_counts[:-1]]),
            novelty_radius=manifest.novelty_radius,
        )
        return cls(network, find_cavity_indices(manifest.labels))

    def predict_grids(
        self, grids: Sequence[InputGrid]
    ) -> tuple[NetworkOutputs, NDArray[np.float64]]:
        features = stack_features([grid.points for grid in grids])
        probabilities = np.maximum(self.network.predict_features(features), _MIN_PROBABILITY)
        presence_logits = np.log(probabilities / (1 - probabilities)).astype(np.float32)
        background = np.maximum(1 - probabilities.sum(axis=1), _MIN_PROBABILITY)
        logits = np.log(np.column_stack([probabilities, background])).astype(np.float32)
        outputs = NetworkOutputs(presence_logits, logits[:, None].repeat(CELL_COUNT, axis=1))
        outputs = pool_label_group(outputs, self.group_indices)
        pooled = compute_sigmoid(outputs.presence_logits)
        return outputs, np.minimum(pooled, self.network.max_probability, dtype=np.float64)


def matches_contract(bundle: PnnBundle) -> bool:
    """Return whether the bundle's shapes are those of its labels and of this release's features."""
    manifest = bundle.manifest
    features = extract_features(PrpdPoints(np.zeros(1), np.ones(1)))
    return (
        len(manifest.labels) == len(manifest.kernel_counts) == len(manifest.exemplar_counts)
        and manifest.feature_set in features
        and bundle.kernels.shape[1] == 2 + len(features[manifest.feature_set])
        and bundle.exemplars.shape[1] == len(features[COMBINED_SET])
    )
