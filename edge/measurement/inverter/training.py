"""Fit an edge model to the raw samples of a drive."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from cext import edges
from cext.edges import BLOCK_SIZE, ONSET_INDEX, SNIPPET_MARGIN, EdgeCanceller
from edge.formats.chunk import Codes
from edge.formats.inverter import EdgeClass, EdgeModel
from edge.measurement.inverter.edge_classes import Snippets, fit_edge_classes
from edge.measurement.inverter.recognition import count_neighbors

_SNIPPET_RANGE = (48, 6144)
_MAX_SNIPPET_SAMPLES = 2**22
"""This bounds the time and the memory for long edges."""
_LENGTH_SNIPPETS = 512
"""The length of the edges is measured on this many."""
_TRIGGER_SIGMA = 5.0
_MAX_RISE_S = 2e-6
_MAX_RISE_SAMPLES = 256
_MIN_HEAD_S = 0.6e-6
"""Most discharges are within this time of the start of their edge."""
_TAIL_SIGMA = 1.3
"""An edge ends where the RMS of the samples falls to this level."""
_TAIL_MARGIN = 1.3
"""The model is longer by this factor, for edges that become larger."""


class Excerpt(NamedTuple):
    """Contiguous raw samples with the edges that were recognized in them."""

    codes: Codes
    sample_rate_hz: float
    unit_per_code: float
    sigma: float
    """The noise, in codes."""
    peak_indices: NDArray[np.intp]
    """The pulses that form the switching pattern."""
    small_peak_indices: NDArray[np.intp]
    """The smaller ones, which may be slow edges."""
    carrier_hz: float


def build_canceller(model: EdgeModel, unit_per_code: float) -> EdgeCanceller:
    return EdgeCanceller([item.to_shape(model.length, unit_per_code) for item in model.classes])


def fit_edge_model(excerpt: Excerpt) -> EdgeModel | None:
    """Return the model of the edges, or None if too few of them stand alone and decay in time."""
    baseline = float(np.mean(np.sort(excerpt.codes[::251])[_get_middle_half(excerpt.codes[::251])]))
    triggers = _find_triggers(excerpt, excerpt.peak_indices, baseline)
    min_count, max_count = _SNIPPET_RANGE
    head_length = ONSET_INDEX + max(round(_MIN_HEAD_S * excerpt.sample_rate_hz), 2 * BLOCK_SIZE)
    if len(triggers) < min_count:
        return None
    if (length := _measure_length(excerpt, baseline, triggers, head_length)) is None:
        return None
    events = np.union1d(triggers, _find_triggers(excerpt, excerpt.small_peak_indices, baseline))
    # A small pulse near an edge may be its ringing.
    isolated = np.union1d(_select_isolated(triggers, length), _select_isolated(events, length))
    if len(isolated) < min_count:
        return None
    isolated = isolated[: min(max_count, _MAX_SNIPPET_SAMPLES // length)]
    rows = _extract_snippets(excerpt.codes, isolated - SNIPPET_MARGIN // 2, length + SNIPPET_MARGIN)
    radius = 2 * excerpt.sample_rate_hz / excerpt.carrier_hz
    neighbor_counts = count_neighbors(triggers.astype(float), isolated.astype(float), radius)
    neighbor_counts += ~np.isin(isolated, triggers)
    shapes = fit_edge_classes(
        Snippets(rows - baseline, neighbor_counts, excerpt.sigma, head_length)
    )
    if not shapes:
        return None
    classes = tuple(EdgeClass.from_shape(shape, excerpt.unit_per_code) for shape in shapes)
    return EdgeModel(sample_rate_hz=excerpt.sample_rate_hz, length=length, classes=classes)


def _select_isolated(indices: NDArray[np.intp], min_gap: int) -> NDArray[np.intp]:
    gaps = np.diff(indices, prepend=-np.inf, append=np.inf)
    return indices[np.minimum(gaps[:-1], gaps[1:]) > min_gap]


def _get_middle_half(values: Codes) -> slice:
    return slice(len(values) // 4, len(values) - len(values) // 4)


def _extract_snippets(codes: Codes, starts: NDArray[np.intp], length: int) -> NDArray[np.float32]:
    return sliding_window_view(codes, length)[starts].astype(np.float32)


def _find_triggers(excerpt: Excerpt, peaks: NDArray[np.intp], baseline: float) -> NDArray[np.intp]:
    """Return the sample at which each edge first leaves the noise."""
    reach = int(np.clip(_MAX_RISE_S * excerpt.sample_rate_hz, BLOCK_SIZE, _MAX_RISE_SAMPLES))
    stop = len(excerpt.codes) - edges.MAX_LENGTH - SNIPPET_MARGIN
    peaks = peaks[(peaks > reach + SNIPPET_MARGIN) & (peaks < stop)]
    if not len(peaks):
        return peaks
    before = _extract_snippets(excerpt.codes, peaks - reach, reach + 1)
    is_signal = np.abs(before - baseline) > _TRIGGER_SIGMA * excerpt.sigma
    is_signal[:, -1] = True
    return np.unique(peaks - reach + is_signal.argmax(axis=1))


def _measure_length(
    excerpt: Excerpt, baseline: float, triggers: NDArray[np.intp], head_length: int
) -> int | None:
    """Return the length of the model, or None if the edges last too long."""
    starts = triggers[:: len(triggers) // _LENGTH_SNIPPETS + 1]
    snippets = _extract_snippets(excerpt.codes, starts, edges.MAX_LENGTH) - baseline
    # A low quantile ignores the following edges.
    power = np.mean(snippets.reshape(len(snippets), -1, BLOCK_SIZE) ** 2, axis=2)
    is_signal = np.quantile(power, 0.2, axis=0) > (_TAIL_SIGMA * excerpt.sigma) ** 2
    # A cable's echoes are separated by quiet blocks, and the next edge by more.
    is_ongoing = edges.compute_running_max(is_signal, 0, 8)
    if is_ongoing.all():
        return None
    duration = BLOCK_SIZE * int(np.argmin(is_ongoing))
    length = max(ONSET_INDEX + _TAIL_MARGIN * duration, head_length + BLOCK_SIZE) + BLOCK_SIZE
    length = BLOCK_SIZE * int(np.ceil(length / BLOCK_SIZE))
    return length if length <= edges.MAX_LENGTH else None
