"""What a drive adds to a reading, and the model of its switching edges."""

# ruff: noqa: RUF012 (Pydantic copies mutable defaults.)

import base64
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from cext import edges
from edge.formats.message_base import FiniteModel

MAX_DELAY_POINTS = 48
"""This bounds the delay plot to about 1 kB of a reading's JSON."""
MIN_EVALUABLE_FRACTION = 0.7
"""If the model fails on more edges, it also takes some for discharge, so no quantity is given."""

DelayPoint = tuple[float, float, int]
"""A delay after the edge in seconds, a signed amplitude, and the discharge count near them."""


class Inverter(FiniteModel):
    """The switching edges of a drive, and the discharges on them, in the reading's unit."""

    carrier_hz: float | None
    edge_count: int
    discharge_count: int = 0
    """The evaluable edges that a counted discharge follows."""
    on_edge_fraction: float = 0.0
    """The fraction of the live time in which a pulse is attributed to the previous edge."""
    edge_rate_hz: float
    edge_magnitude: float
    """The median peak of the edges."""
    evaluable_fraction: float
    """The fraction of the edges that the model explains. The others say nothing about discharge."""
    sensitivity: float | None
    """The smallest discharge that would be seen on 80 % of all edges, at any delay."""
    probability: float | None
    """The fraction of the evaluable edges that a counted discharge follows."""
    probability_pos: float | None
    """The same for the edges of positive polarity. It is null behind an envelope detector."""
    probability_neg: float | None
    delay_s: float | None
    """The median delay from the start of an edge to the peak of its discharge."""
    delay_points: list[DelayPoint] = []
    """The discharges on edges, as at most 48 points of delay in seconds, amplitude and count."""
    edge_model: Literal["commissioned", "learned"] | None = None
    """The origin of the edge model. A learned one can miss discharge that is on most edges."""
    is_unipolar: bool = False
    """Whether all edges have one polarity, as behind an envelope detector."""


class EdgeStatistics(FiniteModel):
    """The edges of one window, from which its pulses give the rest of `Inverter`."""

    carrier_hz: float | None
    edge_count: int = Field(gt=0)
    evaluable_pos_count: int = Field(ge=0)
    evaluable_neg_count: int = Field(ge=0)
    edge_magnitude: float
    sensitivity: float | None
    on_edge_s: float
    sampled_s: float
    """The live time before any gate."""
    is_unipolar: bool
    edge_model: Literal["commissioned", "learned"] | None = None

    @property
    def evaluable_fraction(self) -> float:
        return (self.evaluable_pos_count + self.evaluable_neg_count) / self.edge_count

    def apply_gain(self, gain: float) -> Self:
        """Return the statistics for amplitudes that are multiplied by `gain`, which has a sign."""
        counts = (self.evaluable_pos_count, self.evaluable_neg_count)[:: 1 if gain > 0 else -1]
        update = {
            "evaluable_pos_count": counts[0],
            "evaluable_neg_count": counts[1],
            "edge_magnitude": self.edge_magnitude * abs(gain),
            "sensitivity": self.sensitivity and self.sensitivity * abs(gain),
        }
        return self.model_copy(update=update)


class EdgeClass(FiniteModel):
    """A low-rank model of edges with similar shapes."""

    rows: str = Field(max_length=2**18)
    """Base64 of float16 rows: the limit on the residual, the mean edge, and its variations."""
    head_length: int = Field(ge=edges.ONSET_INDEX + edges.BLOCK_SIZE)
    """The number of samples within which a second edge is coincident."""
    min_magnitude: float = Field(gt=0)
    """The peak of the smallest edges, in the unit of the input, before any calibration."""
    max_magnitude: float = Field(gt=0)

    @classmethod
    def from_shape(cls, shape: edges.EdgeShape, unit_per_code: float) -> Self:
        rows = np.vstack([shape.error, shape.components]).astype("<f2")
        return cls(
            rows=base64.b64encode(rows.tobytes()).decode(),
            head_length=shape.head_length,
            min_magnitude=float(f"{shape.min_magnitude * abs(unit_per_code):.4g}"),
            max_magnitude=float(f"{shape.max_magnitude * abs(unit_per_code):.4g}"),
        )

    def to_shape(self, length: int, unit_per_code: float) -> edges.EdgeShape:
        rows, step = self.decode_rows(length), abs(unit_per_code)
        magnitudes = self.min_magnitude / step, self.max_magnitude / step
        return edges.EdgeShape(rows[1:], rows[0], self.head_length, *magnitudes)

    def decode_rows(self, length: int) -> NDArray[np.float64]:
        """Return the rows, with shape (1 + rank, `length`)."""
        values = np.frombuffer(base64.b64decode(self.rows, validate=True), "<f2")
        return values.reshape(-1, length).astype(np.float64)


class EdgeModel(FiniteModel):
    """The model of one channel's switching edges. Only the meter interprets it."""

    sample_rate_hz: float = Field(gt=0)
    length: int = Field(le=edges.MAX_LENGTH, multiple_of=edges.BLOCK_SIZE)
    """The number of samples that an edge lasts."""
    classes: tuple[EdgeClass, ...] = Field(min_length=1, max_length=edges.MAX_CLASSES)
    """The classes of edges, with the most frequent first."""

    @model_validator(mode="after")
    def _validate_classes(self) -> Self:
        max_head_length = self.length - edges.BLOCK_SIZE
        for item in self.classes:
            if item.head_length > max_head_length:
                raise ValueError(f"{item.head_length = } must be at most {max_head_length}")
            rows = item.decode_rows(self.length)
            if not (1 < len(rows) <= 1 + edges.MAX_RANK and np.isfinite(rows).all()):
                raise ValueError(f"rows must be 2 to {1 + edges.MAX_RANK} rows of finite values")
            if not rows[1].any():
                raise ValueError("the mean edge in rows must not be zero")
        return self
