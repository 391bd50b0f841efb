"""The bundles of source classification models. A field's alias is its key in `manifest.json`."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, PositiveInt

from edge.formats.bundle import (
    NETWORK_MEMBER,
    BaseManifest,
    CorruptBundleError,
    pack_bundle,
    unpack_bundle,
)
from edge.formats.message_base import FiniteModel

MAX_LABEL_COUNT = 32
MAX_LABEL_LENGTH = 60

_WEIGHTS_MEMBER = "weights.f16"
_WEIGHTS_DTYPE = np.dtype("<f2")

_Label = Annotated[str, Field(min_length=1, max_length=MAX_LABEL_LENGTH)]


class SourceKnownAnswer(FiniteModel):
    """A known-answer test: input pulses, and the expected probability of each label."""

    phase_deg: list[Annotated[float, Field(ge=0, le=360)]] = Field(min_length=1, max_length=1000)
    magnitude: list[PositiveFloat] = Field(min_length=1, max_length=1000)
    probabilities: list[float]


class BaseSourceManifest(BaseManifest):
    """The manifest fields that are common to all source classifiers."""

    task: Literal["source"]
    input: str
    """The name of the input contract."""
    labels: list[_Label] = Field(min_length=2, max_length=MAX_LABEL_COUNT)
    oriented: bool
    """Whether the model distinguishes the positive half-cycle from the negative one."""
    known_answers: list[SourceKnownAnswer] = Field(min_length=1, max_length=16)


@dataclass(frozen=True)
class SourceBundle(ABC):
    """The parameters of a source classification model, with its manifest."""

    manifest: BaseSourceManifest

    @abstractmethod
    def to_bytes(self) -> bytes:
        """Return the contents of the bundle file."""


class Kernel(FiniteModel):
    """A spherical Gaussian kernel in the space of the network's embeddings."""

    centre: list[float]
    variance: PositiveFloat
    log_weight: float


class NetworkManifest(BaseSourceManifest):
    """The manifest of an int8 convolutional network."""

    format: Literal[2] = 2
    input: Literal["log_pattern"]
    kernels: list[Annotated[list[Kernel], Field(min_length=1)]]
    """The Gaussian mixture of each label."""
    min_log_densities: list[float]
    """The log density of each label below which a source is out of distribution."""
    temperature: PositiveFloat
    """The divisor of the excess of a probability's log-odds over 1."""


@dataclass(frozen=True)
class NetworkBundle(SourceBundle):
    """A convolutional network with its manifest."""

    manifest: NetworkManifest
    network: bytes
    """A fully int8-quantized TensorFlow Lite model."""

    def to_bytes(self) -> bytes:
        return pack_bundle(self.manifest, {NETWORK_MEMBER: self.network})


class Format1Manifest(BaseSourceManifest):
    """The manifest of a bundle that stores float16 arrays instead of a TensorFlow Lite model."""

    format: Literal[1] = 1
    input: Literal["log_pattern"]
    layers: list[tuple[PositiveInt, PositiveInt]] = Field(min_length=1, max_length=64)
    """The input size and output size of each layer."""
    embedding_size: Annotated[PositiveInt, Field(alias="traits")]
    kernel_counts: Annotated[list[PositiveInt], Field(alias="kernels")]
    """The number of Gaussian kernels of each label."""
    min_log_densities: Annotated[list[float], Field(alias="least_log_densities")]

    @property
    def array_shapes(self) -> list[tuple[int, ...]]:
        """The shapes of the stored arrays, in storage order.

        Each layer's weights and bias come first, followed by the centres, standard deviations
        and log weights of the kernels.
        """
        layer_shapes = [shape for size in self.layers for shape in (size, size[1:])]
        count = sum(self.kernel_counts)
        return [*layer_shapes, (count, self.embedding_size), (count,), (count,)]


@dataclass(frozen=True)
class Format1Bundle(SourceBundle):
    """A bundle of format 1, which `SourceModel` converts when it loads it."""

    manifest: Format1Manifest
    arrays: list[NDArray[np.float32]]
    """The parameter arrays, with the shapes in `manifest.array_shapes`."""

    def to_bytes(self) -> bytes:
        weights = b"".join(array.astype(_WEIGHTS_DTYPE).tobytes() for array in self.arrays)
        return pack_bundle(self.manifest, {_WEIGHTS_MEMBER: weights})


def parse_source_bundle(data: bytes) -> SourceBundle:
    """Parse the bytes of a source classification bundle, or raise `InputError`."""
    header, _ = unpack_bundle(data, BaseSourceManifest)
    if header.format == 1:
        return _parse_format_1(data)
    manifest, (network,) = unpack_bundle(data, NetworkManifest, [NETWORK_MEMBER])
    return NetworkBundle(manifest, network)


def _parse_format_1(data: bytes) -> Format1Bundle:
    manifest, (weights,) = unpack_bundle(data, Format1Manifest, [_WEIGHTS_MEMBER])
    sizes = [math.prod(shape) for shape in manifest.array_shapes]
    if len(weights) != _WEIGHTS_DTYPE.itemsize * sum(sizes):
        raise CorruptBundleError("the bundle's weights do not match the shapes in its manifest")
    values = np.frombuffer(weights, _WEIGHTS_DTYPE).astype(np.float32)
    arrays = np.split(values, np.cumsum(sizes)[:-1])
    shaped = map(np.reshape, arrays, manifest.array_shapes, strict=True)
    return Format1Bundle(manifest, list(shaped))
