"""The bundle of an aging model. A field's alias is its key in `manifest.json`."""

# ruff: noqa: RUF012 (Pydantic copies mutable defaults.)

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from cext.pattern import BINS
from edge.formats.bundle import BaseManifest, CorruptBundleError, pack_bundle, unpack_bundle
from edge.formats.message_base import FiniteModel

_NETWORK_MEMBER = "network.tflite"
_PATTERNS_MEMBER = "known-patterns.u32"
_COUNT_DTYPE = np.dtype("<u4")
_UNINFORMATIVE_ERROR_RATIO = 0.95
"""Below 1, because a model of specimens that do not age can outperform a constant by chance."""

OptionalFrequency = Annotated[PositiveFloat | None, Field(exclude_if=lambda hz: hz is None)]


class MeasurementSetup(FiniteModel):
    """The setup that measured the training patterns. Magnitudes are in `unit`."""

    unit: str | None
    floor: PositiveFloat
    """The noise threshold. Smaller pulses are excluded from training and from inference."""
    max_threshold: Annotated[PositiveFloat, Field(alias="highest_threshold")]
    """The maximum detection threshold. A higher one omits pulses that training included."""
    full_scale: PositiveFloat
    centre_deg: float
    """The typical phase of the pulse clusters, modulo 180°."""
    reference_hz: OptionalFrequency = None
    """Pulse rates are per cycle, times this frequency. If it is None, they are per second."""


class QuantileMapInput(FiniteModel):
    """The network input is (quantile map − `mean`) / `scale`, element-wise."""

    kind: Literal["quantile_map"] = "quantile_map"
    mean: list[float]
    scale: list[PositiveFloat]


class CountImageInput(FiniteModel):
    """The network input is the full 256 × 256 pattern, as in the paper."""

    kind: Literal["count_image"] = "count_image"


class Domain(FiniteModel):
    """The range of inputs for which the model is valid."""

    min_pulses: PositiveInt
    supply_hz: tuple[PositiveFloat, PositiveFloat] | None
    feature_bounds: Annotated[dict[str, tuple[float, float]], Field(alias="traits")]
    """The minimum and maximum of each pattern feature, by name."""


class InitialState(FiniteModel):
    """A linear index of the network input that estimates age relative to a new specimen."""

    weights: list[float]
    offset: float
    std: Annotated[PositiveFloat, Field(alias="spread")]
    """The standard deviation of the index among new specimens."""


class FeatureRange(FiniteModel):
    """The range of one pattern feature in the training data."""

    low: float
    high: float
    length_scale: Annotated[PositiveFloat, Field(alias="reach")]
    """The distance outside the range at which the error variance doubles."""


class TrackingParameters(FiniteModel):
    """The parameters of the tracker. The defaults apply to a bundle that does not state them."""

    decay_length: PositiveFloat = 12
    """The weight of a score in the line fit decreases by a factor of e over this many scores."""
    baseline_patterns: Annotated[int, Field(ge=1, le=16)] = 4
    """The initial-state index is averaged over this many patterns at the start of a track."""
    offset_persistence: Annotated[float, Field(ge=0, le=1)] = 0.7
    """The fraction of a specimen's initial offset that is assumed to persist through its life."""
    taper_level: PositiveFloat = 0.25
    """Below this score, the correction of the offset is reduced in proportion."""


class Calibration(FiniteModel):
    """Error statistics in units of the score, estimated on held-out specimens."""

    half_width: NonNegativeFloat
    """The half-width of the 90 % interval, for `median_pulse_count` pulses or more."""
    median_pulse_count: Annotated[PositiveFloat, Field(alias="usual_pulses")]
    counting_noise: NonNegativeFloat
    """The sampling error of the score of a pattern with n pulses is this value over √n."""
    scatter: PositiveFloat
    """The standard deviation of the score between consecutive patterns of one specimen."""
    initial_state: Annotated[InitialState | None, Field(alias="newborn")] = None
    feature_ranges: Annotated[dict[str, FeatureRange], Field(alias="spans")] = {}
    tracking: Annotated[
        TrackingParameters, Field(exclude_if=lambda value: value == TrackingParameters())
    ] = TrackingParameters()


class KnownAnswer(FiniteModel):
    """A known-answer test: the metadata of a stored pattern, and its expected score."""

    live_s: PositiveFloat
    full_scale: PositiveFloat
    threshold: NonNegativeFloat | None
    supply_hz: OptionalFrequency = None
    score: float


class AgingManifest(BaseManifest):
    """The manifest of an aging bundle."""

    task: Literal["aging"]
    measurement_setup: Annotated[MeasurementSetup, Field(alias="rig")]
    input: Annotated[QuantileMapInput | CountImageInput, Field(discriminator="kind")]
    domain: Domain
    calibration: Calibration
    known_answers: list[KnownAnswer] = Field(min_length=1, max_length=16)

    @property
    def error_ratio(self) -> float | None:
        """The held-out MAE over that of a constant prediction, or None if `metrics` lacks one."""
        match self.metrics:
            case {"mae": float(mae), "mae_of_guessing": float(constant_mae)}:
                return mae / max(constant_mae, 1e-9)
        return None

    @property
    def is_uninformative(self) -> bool:
        """Whether the model's scores say no more about life than a constant does."""
        return (self.error_ratio or 0) > _UNINFORMATIVE_ERROR_RATIO


@dataclass(frozen=True)
class AgingBundle:
    """An aging network with its manifest and the inputs of its known-answer tests."""

    manifest: AgingManifest
    network: bytes
    """A fully int8-quantized TensorFlow Lite model."""
    known_answer_patterns: NDArray[np.uint32]
    """The pattern counts, with shape (len(manifest.known_answers), 256, 256)."""

    def to_bytes(self) -> bytes:
        counts = self.known_answer_patterns.astype(_COUNT_DTYPE).tobytes()
        return pack_bundle(self.manifest, {_NETWORK_MEMBER: self.network, _PATTERNS_MEMBER: counts})


def parse_aging_bundle(data: bytes) -> AgingBundle:
    """Parse the bytes of an aging bundle, or raise `InputError`."""
    member_names = [_NETWORK_MEMBER, _PATTERNS_MEMBER]
    manifest, (network, counts) = unpack_bundle(data, AgingManifest, member_names)
    if len(counts) != len(manifest.known_answers) * BINS * BINS * _COUNT_DTYPE.itemsize:
        raise CorruptBundleError(f"the bundle's known answers do not match {_PATTERNS_MEMBER}")
    patterns = np.frombuffer(counts, _COUNT_DTYPE).astype(np.uint32).reshape(-1, BINS, BINS)
    return AgingBundle(manifest, network, patterns)
