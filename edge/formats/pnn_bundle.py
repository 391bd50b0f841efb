"""The source bundle of a probabilistic neural network on the source paper's features."""

from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, PositiveInt

from edge.formats.bundle import CorruptBundleError, pack_bundle, unpack_bundle
from edge.formats.source_bundle import BaseSourceManifest, SourceBundle

_MEMBERS = ("kernels.f32", "exemplars.f32")
STORAGE_DTYPE = np.dtype("<f4")


class PnnManifest(BaseSourceManifest):
    """The manifest of a probabilistic neural network."""

    format: Literal[2] = 2
    input: Literal["pnn_features"]
    feature_set: str = Field(max_length=60)
    kernel_counts: list[PositiveInt] = Field(min_length=2)
    """The number of Gaussian kernels of each label."""
    exemplar_counts: list[PositiveInt] = Field(min_length=2)
    """The number of training patterns of each label, including augmented copies."""
    temperature: PositiveFloat
    """The divisor of the log densities."""
    max_probability: Annotated[float, Field(gt=0.5, lt=1)]
    novelty_radius: PositiveFloat
    """The RMS feature difference from a label's nearest exemplar that halves its probability."""


@dataclass(frozen=True)
class PnnBundle(SourceBundle):
    """The parameters of a probabilistic neural network. Rows are sorted by label."""

    manifest: PnnManifest
    kernels: NDArray[np.float32]
    """Each row holds a kernel's log weight, variance and centre."""
    exemplars: NDArray[np.float32]
    """Each row holds the combined features of a training pattern."""

    def to_bytes(self) -> bytes:
        contents = [each.astype(STORAGE_DTYPE).tobytes() for each in (self.kernels, self.exemplars)]
        return pack_bundle(self.manifest, dict(zip(_MEMBERS, contents, strict=True)))


def parse_pnn_bundle(data: bytes) -> PnnBundle:
    """Parse the bytes of a bundle, or raise `InputError`."""
    manifest, (kernels, exemplars) = unpack_bundle(data, PnnManifest, _MEMBERS)
    return PnnBundle(
        manifest,
        _parse_rows(kernels, sum(manifest.kernel_counts)),
        _parse_rows(exemplars, sum(manifest.exemplar_counts)),
    )


def _parse_rows(content: bytes, row_count: int) -> NDArray[np.float32]:
    if not content or len(content) % (row_count * STORAGE_DTYPE.itemsize):
        raise CorruptBundleError("the bundle's arrays do not match the counts in its manifest")
    rows = np.frombuffer(content, STORAGE_DTYPE).reshape(row_count, -1)
    if not np.isfinite(rows).all():
        raise CorruptBundleError("the bundle's arrays contain NaN or infinity")
    return rows
