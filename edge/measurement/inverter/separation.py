"""Separate the discharges of a window from its edges, and decide which edges are evaluable."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cext.edges import MAX_SLOW_ROUGHNESS, ONSET_INDEX, compute_roughness
from edge.formats.inverter import MIN_EVALUABLE_FRACTION, EdgeModel, EdgeStatistics
from edge.formats.pulses import Pulses
from edge.formats.window import Window
from edge.measurement.inverter import recognition, vetting
from edge.measurement.inverter.edge_classes import CLEAR_RATIO
from edge.measurement.inverter.suppression import CandidateRecords, EdgeRecords
from edge.measurement.inverter.vetting import MAX_DELAY_S, ModelTraits

SENSITIVITY_QUANTILE = 0.8
_DETECTION_SIGMA = 1.65
"""A pulse must be this much above a limit to exceed it 95 % of the time."""
_MIN_DISTINCT_ROUGHNESS = 1.0
"""The roughness of a sine at a sixth of the sample rate. Coincident slow edges leave less."""
_LEAD_SAMPLES = 8
"""A pulse can precede the onset of its edge by this many samples."""

type _Mask = NDArray[np.bool_]


class Separation(NamedTuple):
    """The result for one window of one channel."""

    statistics: EdgeStatistics
    pulses: Pulses
    """The pulses that are not edges."""
    edge_times_s: NDArray[np.float64]
    carrier_hz: float | None
    """Unlike that of `statistics`, this may be a sideband."""


@lru_cache(maxsize=8)
def _compute_traits(model: EdgeModel) -> ModelTraits:
    components = model.classes[0].decode_rows(model.length)[1:]
    basis, roughness = np.linalg.qr(components.T).Q, compute_roughness(components[0])
    # The test pulses are damped sines, or decays behind an envelope detector.
    delays = np.arange(ONSET_INDEX, model.classes[0].head_length, 0.7)[:, None]
    times = np.maximum(np.arange(model.length) - delays, 0)
    is_unipolar = math.isinf(roughness)

    def compute_pulse(times: NDArray[np.float64]) -> NDArray[np.float64]:
        carrier = 1 - np.exp(-times) if is_unipolar else np.sin(2 * np.pi * 0.2 * times)
        return np.asarray(np.exp(-times / 4) * carrier)

    pulses = compute_pulse(times) / compute_pulse(np.linspace(0, 8, 200)).max()
    peaks = np.abs(pulses - pulses @ basis @ basis.T).max(axis=1)
    return ModelTraits(
        len(model.classes),
        (model.classes[0].head_length - ONSET_INDEX) / model.sample_rate_hz,
        (model.length - ONSET_INDEX) / model.sample_rate_hz,
        min(item.min_magnitude for item in model.classes),
        max(item.max_magnitude for item in model.classes),
        _MIN_DISTINCT_ROUGHNESS if roughness <= MAX_SLOW_ROUGHNESS else math.inf,
        round(float(np.quantile(peaks, 0.1)), 3),
        is_unipolar,
    )


def remove_gaps(time_s: NDArray[np.float64], window: Window) -> NDArray[np.float64]:
    """Return `time_s` on an axis without the gaps of `window`."""
    if not window.gaps_s:
        return time_s
    starts_s, stops_s = np.array(window.gaps_s).T
    skipped_s = np.cumulative_sum(stops_s - starts_s, include_initial=True)
    return np.asarray(time_s - skipped_s[np.searchsorted(stops_s, time_s, "right")])


def _merge_edges(
    edges: EdgeRecords, time_s: NDArray[np.float64], amplitude: NDArray[np.float32]
) -> EdgeRecords:
    """Insert pulses as edges that are not explained."""
    indices = recognition.select_edges(time_s, amplitude, 0)
    if not len(indices):
        return edges
    positions = np.searchsorted(edges.time_s, time_s[indices])
    columns: tuple[Any, ...] = time_s[indices], amplitude[indices], np.inf, np.inf, -1
    return EdgeRecords._make(
        np.insert(edges[index], positions, new) for index, new in enumerate(columns)
    )


def _describe_pulses(
    time_s: NDArray[np.float64], amplitude: NDArray[np.float32], candidates: CandidateRecords
) -> tuple[CandidateRecords, _Mask]:
    """Return the candidate that holds each pulse, and whether there is one.

    The radio filter reveals pulses that the canceller has not seen. They get neutral values.
    """
    indices = np.searchsorted(candidates.start_s, time_s, "right") - 1
    is_candidate = np.append(candidates.stop_s, -np.inf)[indices] >= time_s
    defaults: tuple[Any, ...] = time_s, time_s, amplitude, CLEAR_RATIO, 0, 1, False
    columns = (
        np.where(is_candidate, np.pad(candidates[index], (0, 1))[indices], default)
        for index, default in enumerate(defaults)
    )
    return CandidateRecords._make(columns), is_candidate


def _find_discharges(
    pulses: Pulses,
    edges: EdgeRecords,
    candidates: CandidateRecords,
    model: EdgeModel,
    carrier_hz: float | None,
    gain: float,
) -> tuple[Pulses, EdgeRecords]:
    """Return the discharges, and all edges, with an infinite limit unless they are evaluable."""
    traits, lead_s = _compute_traits(model), _LEAD_SAMPLES / model.sample_rate_hz
    amplitude = pulses.amplitude / np.float32(gain)
    records, is_candidate = _describe_pulses(pulses.time_s, amplitude, candidates)
    parents = np.searchsorted(edges.time_s, pulses.time_s + lead_s).clip(min=1) - 1
    delay_s = pulses.time_s - edges.time_s[parents]
    is_residue = ~is_candidate & (np.abs(delay_s) <= traits.duration_s)
    is_on_edge = (delay_s >= -lead_s) & (delay_s <= MAX_DELAY_S)
    if traits.is_unipolar:
        is_residue |= is_on_edge & (amplitude * edges.amplitude[parents] < 0)
    pulses = replace(
        pulses,
        edge_delay_s=np.where(is_on_edge, delay_s.clip(min=0), np.nan).astype(np.float32),
        edge_polarity=(np.sign(edges.amplitude[parents] * gain) * is_on_edge).astype(np.int8),
    )[~is_residue]
    records = CandidateRecords._make(column[~is_residue] for column in records)
    parents, is_on_edge = parents[~is_residue], is_on_edge[~is_residue]
    is_discharge, is_edge = vetting.vet_pulses(edges, records, parents, traits, carrier_hz)

    is_evaluable = edges.class_index >= 0
    is_evaluable[parents[is_on_edge]] = False
    is_evaluable[parents[is_on_edge & is_discharge]] = True
    edges = edges._replace(limit=np.where(is_evaluable, edges.limit, np.float32(np.inf)))
    edges = _merge_edges(edges, records.start_s[is_edge] + lead_s, records.amplitude[is_edge])
    return pulses[is_discharge], edges


def separate_edges(
    window: Window,
    pulses: Pulses,
    edges: EdgeRecords,
    candidates: CandidateRecords,
    model: EdgeModel | None,
    model_start_s: float,
    gain: float,
) -> Separation | None:
    """Remove the edges from `pulses`, or return None if there is no drive.

    `edges` and `candidates` come from the canceller, which has used `model` since
    `model_start_s`. `gain` converts their amplitudes to those of `pulses`.
    """
    if len(edges.time_s) < recognition.MIN_EDGE_COUNT:
        switching = recognition.recognize_switching(
            remove_gaps(pulses.time_s[-recognition.SAMPLE_EDGE_COUNT :], window),
            pulses.amplitude[-recognition.SAMPLE_EDGE_COUNT :],
        )
        # A window may be too short for recognition, or the drive may have stopped in it.
        if switching is None and len(edges.time_s) < recognition.MIN_EDGE_RATE_HZ * min(
            window.live_s or 1, recognition.MIN_EDGE_COUNT / recognition.MIN_EDGE_RATE_HZ
        ):
            return None
    else:
        switching = _recognize_edges(window, edges)
    carrier_hz = switching and switching.carrier_hz

    is_raw = np.ones(len(pulses), np.bool_)
    discharges = replace(
        pulses[:0], edge_delay_s=np.zeros(0, np.float32), edge_polarity=np.zeros(0, np.int8)
    )
    if model and len(edges.time_s):
        is_raw = pulses.time_s < model_start_s
        discharges, edges = _find_discharges(
            pulses[~is_raw], edges, candidates, model, carrier_hz, gain
        )
    elif switching:
        is_raw = np.abs(pulses.amplitude) >= switching.min_magnitude
    edges = _merge_edges(edges, pulses.time_s[is_raw], pulses.amplitude[is_raw] / np.float32(gain))
    certain_hz = carrier_hz if switching and switching.is_carrier_certain else None
    statistics = _summarize_edges(window, edges, certain_hz, model, gain)
    if statistics.evaluable_fraction < MIN_EVALUABLE_FRACTION:
        discharges = discharges[:0]
    return Separation(statistics, discharges, edges.time_s, carrier_hz)


def _recognize_edges(window: Window, edges: EdgeRecords) -> recognition.Switching | None:
    """Recognize the last edges of the window, or else its first, as the speed may have changed."""
    count = recognition.SAMPLE_EDGE_COUNT
    for part in (slice(-count, None), slice(count)):
        time_s = remove_gaps(edges.time_s[part], window)
        if switching := recognition.recognize_switching(time_s, edges.amplitude[part]):
            return switching
    return None


def _summarize_edges(
    window: Window,
    edges: EdgeRecords,
    carrier_hz: float | None,
    model: EdgeModel | None,
    gain: float,
) -> EdgeStatistics:
    sample, is_evaluable = vetting.select_sample(len(edges.time_s)), np.isfinite(edges.limit)
    sensitivity = math.inf
    magnitude = abs(gain) * float(np.median(np.abs(edges.amplitude[sample])))
    if model:
        limits, traits = edges.limit[sample], _compute_traits(model)
        limit = abs(gain) * float(np.quantile(limits, SENSITIVITY_QUANTILE, method="higher"))
        limit = max(limit, window.threshold or 0) + _DETECTION_SIGMA * (window.noise or 0)
        sensitivity = limit / traits.retention
        if traits.is_unipolar:
            # A discharge adds to an edge's power, so under the edge it raises the envelope less.
            sensitivity = math.sqrt((magnitude + limit) ** 2 - magnitude**2)
    positive_count = int(np.count_nonzero(is_evaluable & ((edges.amplitude > 0) == (gain > 0))))
    gaps_s = np.diff(edges.time_s, append=np.inf)
    return EdgeStatistics(
        carrier_hz=carrier_hz,
        edge_count=len(edges.time_s),
        evaluable_pos_count=positive_count,
        evaluable_neg_count=int(np.count_nonzero(is_evaluable)) - positive_count,
        edge_magnitude=magnitude,
        sensitivity=sensitivity if math.isfinite(sensitivity) else None,
        on_edge_s=float(np.minimum(gaps_s, MAX_DELAY_S).sum()),
        sampled_s=window.live_s or 0,
        is_unipolar=vetting.is_unipolar(edges.amplitude),
    )
