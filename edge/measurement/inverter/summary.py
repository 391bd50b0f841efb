"""Summarize a window that may have switching edges."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from edge.formats.inverter import (
    MAX_DELAY_POINTS,
    MIN_EVALUABLE_FRACTION,
    DelayPoint,
    EdgeStatistics,
    Inverter,
)
from edge.formats.pulses import Pulses
from edge.formats.reasons import Reason, ReasonCode
from edge.formats.window import Window
from edge.measurement.measurement import Measurement
from edge.measurement.summary import summarize_window

_SAME_EDGE_S = 20e-9
"""The tolerance within which the edge times of two pulses are equal."""

_NOT_EVALUABLE = Reason(
    ReasonCode.EDGES_NOT_EVALUABLE,
    "too many switching edges are clipped, coincident or of an unknown shape",
)
_NO_CARRIER = Reason(ReasonCode.EDGES_NOT_EVALUABLE, "the edges show no carrier period")
_NO_POLARITY = Reason(ReasonCode.NOT_STATED, "the edges have only one polarity")
_NO_DISCHARGE = Reason(ReasonCode.TOO_FEW_PULSES, "no discharge followed an edge")
_UNTRUSTED_QUANTITIES = (
    *("rate_hz", "qm_unfiltered", "qm_pos", "qm_neg", "nqn_pos", "nqn_neg"),
    *("discharge_current", "quadratic_rate", "discharge_power", "repeating_magnitude"),
)


def summarize_channel(window: Window, pulses: Pulses) -> Measurement:
    """Return the result of `summarize_window`, with that for the edges if there are any."""
    statistics, delay_s, polarity = window.edges, pulses.edge_delay_s, pulses.edge_polarity
    if statistics is None or delay_s is None or polarity is None:
        return summarize_window(window, pulses)
    # Discharges on edges are as periodic as interference, so its detectors must not see them.
    is_between, rejected = polarity == 0, pulses.rejected.copy()
    rejected[is_between] = summarize_window(window, pulses[is_between]).pulses.rejected
    pulses = replace(pulses, rejected=rejected)
    measurement = summarize_window(window, pulses, reject_interference=False)

    is_counted = ~is_between & ~measurement.pulses.rejected
    is_counted &= np.abs(pulses.amplitude) >= (window.floor or 0)
    delay_s, amplitude = delay_s[is_counted], pulses.amplitude[is_counted]
    is_first = np.diff(pulses.time_s[is_counted] - delay_s, prepend=-np.inf) > _SAME_EDGE_S
    results = _compute_results(statistics, polarity[is_counted][is_first], delay_s, window.floor)
    withheld = {f"inverter.{k}": v for k, v in results.items() if isinstance(v, Reason)}
    sampled_s = statistics.sampled_s or np.inf
    values = results | {
        "edge_rate_hz": statistics.edge_count / sampled_s,
        "edge_magnitude": statistics.edge_magnitude,
        "evaluable_fraction": statistics.evaluable_fraction,
        "on_edge_fraction": statistics.on_edge_s / sampled_s,
    }
    inverter = Inverter.model_validate(
        {name: None if isinstance(x, Reason) else _round_value(x) for name, x in values.items()}
        | statistics.model_dump(include={"edge_count", "edge_model", "is_unipolar"})
        | {"discharge_count": int(is_first.sum())}
        | {"delay_points": _compute_delay_points(delay_s, amplitude)}
    )
    if statistics.evaluable_fraction < MIN_EVALUABLE_FRACTION:
        withheld |= {f"pulses.{name}": _NOT_EVALUABLE for name in _UNTRUSTED_QUANTITIES}
        withheld["pattern"] = _NOT_EVALUABLE
        update: dict[str, object] = {**dict.fromkeys(_UNTRUSTED_QUANTITIES), "lower_bounds": []}
        summary = measurement.summary.model_copy(update=update)
        measurement = replace(measurement, summary=summary, pattern=None)
    return replace(measurement, inverter=inverter, withheld=measurement.withheld | withheld)


def _compute_results(
    statistics: EdgeStatistics,
    polarity: NDArray[np.int8],
    delay_s: NDArray[np.float32],
    floor: float | None,
) -> dict[str, float | Reason]:
    """Return the fields that can be withheld. `polarity` is that of each edge with a discharge."""
    too_few = _NOT_EVALUABLE if statistics.evaluable_fraction < MIN_EVALUABLE_FRACTION else None
    no_polarity = too_few or (_NO_POLARITY if statistics.is_unipolar else None)

    def compute_probability(signs: list[int], edge_count: int) -> float | Reason:
        count = np.count_nonzero(np.isin(polarity, signs))
        return min(count / edge_count, 1) if edge_count else _NOT_EVALUABLE

    positive_count, negative_count = statistics.evaluable_pos_count, statistics.evaluable_neg_count
    sensitivity = statistics.sensitivity
    return {
        "carrier_hz": statistics.carrier_hz or _NO_CARRIER,
        "sensitivity": max(sensitivity, floor or 0) if sensitivity else _NOT_EVALUABLE,
        "probability": too_few or compute_probability([1, -1], positive_count + negative_count),
        "probability_pos": no_polarity or compute_probability([1], positive_count),
        "probability_neg": no_polarity or compute_probability([-1], negative_count),
        "delay_s": float(np.median(delay_s)) if len(delay_s) else _NO_DISCHARGE,
    }


def _compute_delay_points(
    delay_s: NDArray[np.float32], amplitude: NDArray[np.float32]
) -> list[DelayPoint]:
    """Return the centroids of the cells of a grid that is as fine as MAX_DELAY_POINTS allows."""
    if not len(delay_s):
        return []
    delay_position = np.sqrt(delay_s / (delay_s.max() or 1))
    amplitude_position = amplitude / np.abs(amplitude).max()
    fine_cells = [
        np.rint(32 * x).astype(np.intp) + 32 for x in (delay_position, amplitude_position)
    ]
    for divisor in range(1, 66):
        cells = fine_cells[0] // divisor * 65 + fine_cells[1] // divisor
        counts = np.bincount(cells)
        if len(occupied := np.flatnonzero(counts)) <= MAX_DELAY_POINTS:
            break
    counts = counts[occupied]
    delays_s, amplitudes = (np.bincount(cells, x)[occupied] / counts for x in (delay_s, amplitude))
    return [
        (_round_value(delay, 3), _round_value(value, 3), int(count))
        for delay, value, count in zip(delays_s, amplitudes, counts, strict=True)
    ]


def _round_value(value: float, digit_count: int = 5) -> float:
    return float(f"{value:.{digit_count}g}")
