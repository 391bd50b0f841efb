"""Cancellation of a drive's switching edges in a stream of digitizer codes."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cext import _edges

ONSET_INDEX = _edges.LIMITS["onset_index"]
"""The sample of a model at which its typical edge leaves the noise."""
BLOCK_SIZE = _edges.LIMITS["block_size"]
"""The length of a model is a multiple of this."""
MAX_CLASSES, MAX_RANK, MAX_LENGTH = (
    _edges.LIMITS[name] for name in ("max_classes", "max_rank", "max_length")
)
SNIPPET_MARGIN = _edges.LIMITS["margin"]
"""A snippet is this much longer than the model, and its trigger is at half of this index."""
NO_EDGES = np.zeros(0, _edges.EDGE_DTYPE)
NO_CANDIDATES = np.zeros(0, _edges.CANDIDATE_DTYPE)
VARIATION_SIGMA = 3.0
"""An edge deviates from the mean by up to this multiple of the priors."""
UNEXPLAINED_GAIN = 2.0
"""Coincident edges can cancel in the head, so their tail can be this much above its envelope."""
MAX_SLOW_ROUGHNESS = 0.1
"""That of a sine at 0.05 of the sample rate. Faster edges share their band with discharges."""
HIGH_PASS_FREQUENCY = 0.125
"""The corner of the filter that suppresses slow edges, as a fraction of the sample rate."""
_MIN_ROUGHNESS_RATIO = 5.0
"""A discharge on a slow edge is at least this much rougher than the edge."""
_MAX_UNIPOLAR_UNDERSHOOT = 0.06
_SEARCH_START = _edges.LIMITS["search_start"]

type _Floats = NDArray[np.float32]


class EdgeShape(NamedTuple):
    """The low-rank model of one class of edges."""

    components: NDArray[np.floating]
    """Shape (rank, length): the mean with a peak of 1, then variations at their prior deviation."""
    error: NDArray[np.floating]
    """Shape (length,): the limit on the residual, relative to the peak."""
    head_length: int
    """The samples that hold the main lobes. Another edge within them is coincident."""
    min_magnitude: float
    """The peak of the smallest edges, in codes."""
    max_magnitude: float


def _design_high_pass() -> _Floats:
    offsets = np.arange(_edges.LIMITS["filter_length"]) - BLOCK_SIZE
    low_pass = np.sinc(2 * HIGH_PASS_FREQUENCY * offsets) * np.hanning(len(offsets) + 1)[:-1] ** 2
    # Rounding gives identical taps on every processor.
    return np.asarray(np.round(((offsets == 0) - low_pass / low_pass.sum()) * 2**16) / 2**16, "f4")


_HIGH_PASS = _design_high_pass()


def _apply_high_pass(rows: NDArray[np.floating]) -> NDArray[np.float64]:
    """Return `rows` without the band of slow edges."""
    padded = np.pad(rows, [(0, 0), (BLOCK_SIZE, BLOCK_SIZE - 1)], "edge")
    return np.asarray(sliding_window_view(padded, len(_HIGH_PASS), axis=1) @ _HIGH_PASS)


def compute_roughness(mean: NDArray[np.floating]) -> float:
    """Return the energy of the differences of the `mean` edge over its own: (2πf / rate)².

    It is infinite behind an envelope detector, which gives all pulses one spectrum.
    """
    if mean.min() > -_MAX_UNIPOLAR_UNDERSHOOT * mean.max():
        return math.inf
    return round(float(np.sum(np.diff(mean) ** 2) / np.sum(mean**2)), 4)


def is_slow_edge(mean: NDArray[np.floating]) -> bool:
    """Return whether the spectrum of the `mean` edge separates it from discharges."""
    return compute_roughness(mean) <= MAX_SLOW_ROUGHNESS


def delay_rows(rows: NDArray[np.floating], delays: NDArray[np.floating]) -> NDArray[np.float64]:
    """Delay the last axis of `rows` by fractions of a sample. `delays` has the other axes."""
    length = rows.shape[-1]
    # The mirror image avoids a step at the ends of a row that has not decayed.
    spectra = np.fft.rfft(np.concatenate([rows, rows[..., ::-1]], axis=-1))
    ramp = np.exp(-2j * np.pi * np.fft.rfftfreq(2 * length) * delays[..., None])
    return np.fft.irfft(spectra * ramp)[..., :length]


def compute_running_max(values: NDArray[Any], before: int, after: int) -> NDArray[Any]:
    """Return the maximum of each value, the `before` previous ones and the `after` next ones."""
    padded = np.pad(values, (before, after))
    return np.asarray(sliding_window_view(padded, before + after + 1).max(1))


def _compute_bias(mean: NDArray[np.floating], search_length: int) -> float:
    """Return the lag in samples at which the search finds the `mean` edge itself."""
    samples = slice(_SEARCH_START, _SEARCH_START + search_length)
    slope = np.gradient(mean)
    curvature = -mean[samples] @ np.gradient(slope)[samples]
    return round(float(np.clip(mean[samples] @ slope[samples] / max(curvature, 1e-9), -3, 3)), 3)


def _build_tables(shape: EdgeShape, search_length: int) -> tuple[object, ...]:
    """Return the fields of `Model` in `_edge_fit.pxd`."""
    components, phase_count = shape.components, _edges.LIMITS["phase_count"]
    delays = np.arange(phase_count)[:, None] / phase_count
    basis, triangles = np.linalg.qr(delay_rows(components, delays).transpose(0, 2, 1))
    norms = np.diagonal(triangles, axis1=1, axis2=2)
    # Rounding gives identical tables on every processor.
    basis = np.round(basis * np.copysign(1, norms)[:, None] * 2**20) / 2**20
    variation = np.linalg.norm(components[1:], axis=0)
    tail = np.maximum.accumulate((np.abs(components[0]) + variation)[::-1])[::-1]
    tables = (
        basis.transpose(0, 2, 1),
        np.maximum(np.abs(norms[0] / norms[0, 0]), 1e-6),
        shape.error,
        VARIATION_SIGMA * compute_running_max(variation, 2, 2) + shape.error,
        UNEXPLAINED_GAIN * compute_running_max(tail, shape.head_length - ONSET_INDEX, 0),
    )
    arrays = (np.ascontiguousarray(table, np.float32) for table in tables)
    bias = _compute_bias(components[0], search_length)
    return *arrays, shape.head_length, 1 / abs(norms[0, 0]), bias, *shape[-2:]


def _compute_leakage(classes: Sequence[EdgeShape]) -> float:
    """Return the part of the largest edge that the high-pass leaves."""
    peak = max(
        item.max_magnitude * np.linalg.norm(_apply_high_pass(item.components), axis=0).max()
        for item in classes
    )
    return round(float(peak) / max(item.max_magnitude for item in classes), 4) or 1e-4


class EdgeCanceller(_edges.Canceller):
    """Subtracts a low-rank model from each edge, with a result that the chunking does not affect.

    Call `start_run`, then `cancel_edges` with each chunk, and `end_run`. The output is the input
    without its edges, some thousand samples late. `take_records` returns:

    - The edges: the fractional stream `index` of the onset, the signed `amplitude` and the `limit`
      on the residual in codes, and the `class_index`, which is -1 if no class explains the edge.
      If a pulse or another edge follows, `misfit` is the mean square of the remaining residual,
      which is 1 for noise.
    - The candidates, which are the only samples from `start` to `stop` that can exceed the noise:
      their `amplitude` in codes, with the sign that they have as an edge, its `ratio` to the limit,
      their `roughness` as in `compute_roughness`, their `added_fraction`, which is the projection
      of the input on them, and whether they were found `is_on_edge`, in the head of one.

    `classes` must be of one length, with the most frequent first.
    """

    def __init__(self, classes: Sequence[EdgeShape]) -> None:
        length = len(classes[0].error)
        for components, error, head_length, *_ in classes:
            if not (
                0 < len(components) <= MAX_RANK
                and components.shape[1:] == error.shape == (length,)
                and ONSET_INDEX + BLOCK_SIZE <= head_length <= length - BLOCK_SIZE
                and length <= MAX_LENGTH
                and length % BLOCK_SIZE == 0
            ):
                raise ValueError(f"{components.shape = } is unsupported with {head_length = }")
        head_length = max(item.head_length for item in classes)
        search_length = BLOCK_SIZE * math.ceil((head_length - _SEARCH_START) / BLOCK_SIZE)
        tables = [_build_tables(item, search_length) for item in classes]
        roughness = compute_roughness(classes[0].components[0])
        leakage = _compute_leakage(classes) if roughness <= MAX_SLOW_ROUGHNESS else 0
        min_roughness = min(_MIN_ROUGHNESS_RATIO * roughness, 3 * MAX_SLOW_ROUGHNESS)
        super().__init__(tables, search_length, _HIGH_PASS, leakage, min_roughness)

    def cancel_edges(self, codes: NDArray[np.integer]) -> Iterator[NDArray[Any]]:
        """Yield the output that `codes` completes. Each array is valid until the next one."""
        while len(codes):
            count, output = self.append_codes(codes)
            codes = codes[count:]
            yield output
