"""The result of a model search, and its error metrics (equations 3 and 4 of Gianoglio et al.)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel

from edge.formats.aging_bundle import CountImageInput, InitialState, QuantileMapInput

WHOLE_LIFE = 100
_SEGMENTS = (25, 50, WHOLE_LIFE)
"""Errors are reported over these final segments of life, in percent."""


@dataclass(frozen=True)
class HeldOutFold:
    """The scores of whole specimens that were used neither to fit nor to select their network."""

    indices: NDArray[np.intp]
    """The indices of the examples. The other arrays have one row for each."""
    scores: NDArray[np.float64]
    float_scores: NDArray[np.float64]
    """The scores before quantization."""
    inputs: NDArray[np.floating]
    initial_state: InitialState | None
    """The initial-state regression, fitted without these specimens."""


@dataclass(frozen=True)
class SearchResult:
    """The selected network, with the held-out scores that calibrate and evaluate it."""

    description: str
    protocol: str
    flatbuffer: bytes
    """The int8 network, fitted to all specimens."""
    contract: QuantileMapInput | CountImageInput
    initial_state: InitialState | None
    held_out: list[HeldOutFold]
    candidate_errors: dict[str, float]
    """The validation MAE of each candidate. Selection biases the lowest one downwards."""
    uses_censored: bool = False
    """Whether the network was also fitted to the censored examples."""


class ErrorStatistics(BaseModel):
    """The mean and the standard deviation of the absolute error.

    Equation 4 of the paper omits the absolute value, but the paper's text specifies it.
    """

    mae: float
    std: float


def compute_segment_errors(scores: ArrayLike, labels: ArrayLike) -> dict[int, ErrorStatistics]:
    """Return the errors over the last 25, 50 and 100 % of life, keyed by that percentage.

    `labels` contains life fractions, and must broadcast against `scores`. NaN values in either are
    ignored, and a segment without values is omitted.
    """
    labels = np.asarray(labels, float)
    errors = np.abs(np.asarray(scores, float) - labels)
    return {
        percent: ErrorStatistics(mae=selected.mean(), std=selected.std())
        for percent in _SEGMENTS
        if len(selected := errors[(labels >= 1 - percent / 100 - 1e-9) & ~np.isnan(errors)])
    }
