"""Source classifiers, which map input grids to the probability of each label."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from threading import Lock

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edge.diagnosis.aging.litert import LiteRtNetwork
from edge.diagnosis.sources import input_grid, tensors
from edge.diagnosis.sources.gaussian_mixture import GaussianMixtures
from edge.diagnosis.sources.input_grid import COARSE_COLUMN_COUNT, InputGrid, PrpdPoints
from edge.diagnosis.sources.label_groups import find_cavity_indices, pool_label_group
from edge.diagnosis.sources.statistics import SWAPPED_LOBE_ORDER, compute_statistics
from edge.diagnosis.sources.tensors import EMBEDDING_SIZE, GRID_SIZE, UNKNOWN_CLASS, NetworkOutputs

_GRID_INDICES = np.arange(GRID_SIZE).reshape(tensors.GRID_SHAPE)
REVERSED_INPUT_ORDER = np.append(
    _GRID_INDICES[:, input_grid.REVERSED_COLUMN_ORDER], GRID_SIZE + SWAPPED_LOBE_ORDER
)
REVERSED_CELL_ORDER = (
    np.arange(tensors.CELL_COUNT)
    .reshape(-1, COARSE_COLUMN_COUNT)[:, input_grid.get_half_cycle_permutation(COARSE_COLUMN_COUNT)]
    .ravel()
)
"""These orders of the input values and the output cells correspond to a reversed reference."""
_TEMPERED_LOG_ODDS = 1.0
"""The temperature divides the excess over this value, so it changes no label and no alarm."""


class SourceClassifier(ABC):
    """The interface of the classifier in a source bundle. It is thread-safe."""

    @abstractmethod
    def predict_grids(
        self, grids: Sequence[InputGrid]
    ) -> tuple[NetworkOutputs, NDArray[np.float64]]:
        """Return the logits, and the presence probabilities indexed [grid, label]."""

    def predict_pulses(self, phase_deg: ArrayLike, magnitude: ArrayLike) -> NDArray[np.float64]:
        """Return each label's probability for a window that contains only these pulses."""
        grid = input_grid.build_input_grid(PrpdPoints(np.asarray(phase_deg), np.asarray(magnitude)))
        _, probabilities = self.predict_grids([grid])
        return np.asarray(probabilities[0])


@dataclass(frozen=True)
class SymmetrizedNetwork:
    """A LiteRT network that is averaged over both polarities of the reference unless `oriented`."""

    network: LiteRtNetwork
    label_count: int
    oriented: bool
    _lock: Lock = field(default_factory=Lock)

    def predict_inputs(self, inputs: NDArray[np.floating]) -> NetworkOutputs:
        """Return the outputs for input tensors indexed [grid, value]."""
        outputs = self._run_network(inputs)
        if self.oriented:
            return outputs
        reversed_outputs = self._run_network(inputs.take(REVERSED_INPUT_ORDER, axis=1))
        return NetworkOutputs(
            (outputs.presence_logits + reversed_outputs.presence_logits) / 2,
            (outputs.cell_logits + reversed_outputs.cell_logits.take(REVERSED_CELL_ORDER, 1)) / 2,
            (outputs.embeddings + reversed_outputs.embeddings) / 2,
            (outputs.novelty_logits + reversed_outputs.novelty_logits) / 2,
        )

    def _run_network(self, inputs: NDArray[np.floating]) -> NetworkOutputs:
        with self._lock:
            values = np.array([self.network.predict_values(row) for row in inputs])
        return NetworkOutputs.from_tensor(values, self.label_count)


@dataclass(frozen=True)
class NetworkClassifier(SourceClassifier):
    """A convolutional network, and two tests of its result.

    The network detects the sources in a cluster and computes an embedding of each. A
    heteroscedastic probabilistic neural network tests whether the embedding is typical of its
    label. The network's novelty detector tests whether known sources explain the whole cluster.
    """

    network: SymmetrizedNetwork
    labels: Sequence[str]
    mixtures: GaussianMixtures
    min_log_densities: NDArray[np.float64]
    """For each label, the log density below which an embedding is out of distribution."""
    temperature: float = 1.0

    def predict_grids(
        self, grids: Sequence[InputGrid]
    ) -> tuple[NetworkOutputs, NDArray[np.float64]]:
        log_counts = np.array([grid.log_counts for grid in grids])
        statistics = compute_statistics(log_counts, np.array([g.global_features for g in grids]))
        outputs = self.network.predict_inputs(tensors.pack_inputs(log_counts, statistics))
        outputs = pool_label_group(outputs, find_cavity_indices(self.labels))
        known_logits = np.logaddexp.reduce(outputs.novelty_logits[:, :UNKNOWN_CLASS], axis=1)
        known_log_odds = known_logits - outputs.novelty_logits[:, UNKNOWN_CLASS]
        log_densities = compute_label_log_densities(self.mixtures, outputs.embeddings)
        # The three scores are correlated, so a product would count one uncertainty three times.
        log_odds = np.minimum(outputs.presence_logits, log_densities - self.min_log_densities)
        log_odds = np.minimum(log_odds, known_log_odds[:, None])
        excess = np.maximum(log_odds - _TEMPERED_LOG_ODDS, 0)
        return outputs, tensors.compute_sigmoid(log_odds - excess * (1 - 1 / self.temperature))


def compute_label_log_densities(
    mixtures: GaussianMixtures, embeddings: NDArray[np.float32]
) -> NDArray[np.float64]:
    """Return each embedding's log density under its own label's mixture, indexed [grid, label]."""
    densities = mixtures.compute_log_densities(embeddings.reshape(-1, EMBEDDING_SIZE))
    return np.asarray(densities.reshape(*embeddings.shape[:2], -1).diagonal(axis1=1, axis2=2))
