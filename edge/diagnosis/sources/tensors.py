"""The layout of a source network's input and output tensors, which is part of the bundle format."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from edge.diagnosis.sources.input_grid import COARSE_COLUMN_COUNT, COLUMN_COUNT, ROW_COUNT
from edge.diagnosis.sources.statistics import STATISTIC_COUNT

EMBEDDING_SIZE = 6
GRID_SHAPE = (ROW_COUNT, COLUMN_COUNT + COARSE_COLUMN_COUNT)
GRID_SIZE = GRID_SHAPE[0] * GRID_SHAPE[1]
INPUT_SIZE = GRID_SIZE + STATISTIC_COUNT
CELL_COUNT = ROW_COUNT // 2 * COARSE_COLUMN_COUNT

MIXTURE_CLASS = -2
UNKNOWN_CLASS = -1
"""The indices of the novelty detector's classes that follow those of the labels."""


class NetworkOutputs(NamedTuple):
    """The network's outputs for a batch of grids: NumPy arrays or, in training, tensors."""

    presence_logits: Any
    """The log-odds that each label is among the sources, indexed [grid, label]."""
    cell_logits: Any
    """The logits of the source of each cell's pulses, indexed [grid, cell, label].

    An additional last label is for pulses of no known source.
    """
    embeddings: Any = None
    """Indexed [grid, label, dimension]. An out-of-distribution source lies far from the others."""
    novelty_logits: Any = None
    """Indexed [grid, class]: each label alone, then `MIXTURE_CLASS` and `UNKNOWN_CLASS`."""
    unpooled_cell_logits: Any = None
    """The value of `cell_logits` before `pool_label_group` changed it, if it did."""

    @classmethod
    def from_tensor(cls, values: Any, label_count: int, ops: Any = np) -> Self:
        """Split output tensors indexed [grid, value]. `ops` is `numpy` or `keras.ops`."""
        label_size, novelty_size, _ = get_output_sizes(label_count)
        by_label, novelty, cells = ops.split(values, [label_size, label_size + novelty_size], 1)
        by_label = ops.reshape(by_label, (-1, label_count, 1 + EMBEDDING_SIZE))
        cells = ops.reshape(cells, (-1, CELL_COUNT, label_count + 1))
        return cls(by_label[..., 0], cells, by_label[..., 1:], novelty)


def get_output_sizes(label_count: int) -> tuple[int, int, int]:
    """Return the lengths of the output tensor's parts: for the labels, novelty and the cells."""
    return label_count * (1 + EMBEDDING_SIZE), label_count + 2, CELL_COUNT * (label_count + 1)


def pack_inputs(
    log_counts: NDArray[np.float32], statistics: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Return the input tensors of a batch of grids, indexed [grid, value]."""
    return np.hstack([log_counts.reshape(-1, GRID_SIZE), statistics], dtype=np.float32)


def compute_sigmoid(log_odds: NDArray[np.floating]) -> NDArray[np.float64]:
    """Convert log-odds to probabilities without overflow."""
    return np.asarray(np.exp(-np.logaddexp(0, -log_odds, dtype=float)))
