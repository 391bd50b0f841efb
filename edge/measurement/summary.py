"""Summarize the pulses of a window: interference rejection, PD quantities and quality flags."""

import math
from dataclasses import fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cext.binning import compress_array
from cext.pattern import BINS, count_pattern
from cext.quantities import compute_magnitude_sums
from edge.formats.pattern import Pattern
from edge.formats.pulses import Pulses
from edge.formats.quality import QualityFlag
from edge.formats.reading import PulseSummary
from edge.formats.reasons import Reason, ReasonCode
from edge.formats.units import derive_units
from edge.formats.window import Window
from edge.measurement import quantities
from edge.measurement.interference import rejection
from edge.measurement.measurement import Measurement
from edge.measurement.phase_structure import compute_concentration, has_unlocked_period

MIN_LOCKED_FRACTION = 0.9
"""The fraction of the live time, or else of the pulses, that must have a phase for a pattern."""
PILE_UP_DEAD_FRACTION = 0.1
"""The fraction of dead time above which merged pulses are reported with the flag `pile_up`."""
_MIN_QM_PERIODS = 0.999
"""The live time in periods of the Qm rate below which Qm is a lower bound: 1, less rounding."""
_MIN_SPIKE_RATIO = 1.5
"""A spike exceeds the largest recurring pulse by more than this factor."""
_MAX_SPIKE_RATE_HZ = quantities.QM_RATE_HZ / 2
"""Spikes are rarer than the pulses that define Qm, so the default full scale covers Qm."""
_MAX_SPIKE_FRACTION = 0.02
"""A larger fraction of the pulses is a source, however low its rate."""
_MIN_SPIKE_COUNT = 2
"""The spikes that even a short window may have: one that rings can be detected as two."""
_MIN_PULSES_FOR_SPIKES = 10
"""Among fewer pulses, none can be called an outlier."""

_NO_SAMPLES = Reason(ReasonCode.NO_SIGNAL, "no samples were acquired in this window")
_FLAT_SIGNAL = Reason(
    ReasonCode.NO_SIGNAL, "the signal is flat: check the sensor, its cable and the input range"
)
_NO_PHASE = Reason(
    ReasonCode.NO_PHASE, "no phase: there is no lock on a reference, and no fixed supply frequency"
)
_NO_LIVE_TIME = Reason(ReasonCode.NO_LIVE_TIME, "the live time is unknown")
_NO_VOLTAGE = Reason(ReasonCode.NOT_CALIBRATED, "the voltage is not calibrated")
_NO_TIMESTAMPS = Reason(ReasonCode.NOT_STATED, "the pulse list has no timestamps")
_NOT_STATED = Reason(ReasonCode.NOT_STATED, "the pulse list does not state it")
_TOO_FEW_PULSES = Reason(
    ReasonCode.TOO_FEW_PULSES, f"the rate is under {quantities.QM_RATE_HZ} such pulses per second"
)
_UNRESOLVED_REASONS: dict[str, Reason] = {
    QualityFlag.DENSE_BURSTS: Reason(
        ReasonCode.NOISE_ABOVE_FLOOR,
        "the signal has strong, dense bursts that pulse detection cannot resolve: it is not quiet",
    ),
    QualityFlag.LOW_SAMPLE_RATE: Reason(
        ReasonCode.NO_SIGNAL, "the sample rate is too low to represent discharge pulses"
    ),
}
_SUM_NAMES = ("discharge_current", "quadratic_rate", "discharge_power", "repeating_magnitude")


def summarize_window(
    window: Window, pulses: Pulses, *, reject_interference: bool = True
) -> Measurement:
    """Compute the PRPD pattern and the PD quantities of one window, live or replayed.

    Parameters
    ----------
    window : Window
        The conditions under which the pulses were measured.
    pulses : Pulses
        All detected pulses in time order, with amplitudes in ``window.unit``. Pulses that are
        already flagged as rejected or gated remain rejected.
    reject_interference : bool
        If False, skip the interference detectors and return the pulses as one cluster.

    Returns
    -------
    Measurement
        A value that cannot be trusted is None, and `withheld` holds the reason.
    """
    no_phase = None if _has_phase(window, pulses) else _NO_PHASE
    floor = window.floor or 0
    above_floor = (pulses.amplitude >= floor) | (pulses.amplitude <= -floor)
    result = _reject_pulses(window, pulses, above_floor, not no_phase, reject_interference)
    pulses = replace(pulses, rejected=result.rejected)
    unfiltered = _select_pulses(pulses, above_floor)
    retained = _select_pulses(unfiltered, ~unfiltered.rejected)

    pattern = _build_pattern(window, retained)
    summary, withheld = _compute_quantities(window, unfiltered, retained, pattern, no_phase)
    no_signal = _check_signal(window) or _check_resolution(window)
    if no_pattern := no_signal or no_phase or _check_noise(window):
        withheld["pattern"] = no_pattern
    if window.supply_hz is None:
        withheld["supply_hz"] = no_phase or _NOT_STATED
    if window.live_s is None:
        withheld["live_s"] = _NOT_STATED

    window_fields = {field.name: getattr(window, field.name) for field in fields(Window)}
    window_fields["quality"] = _collect_quality_flags(
        window, summary, result.edge_magnitude, has_phase=not no_phase
    )
    rejected_sample = rejection.sample_pulses_with_phase(
        unfiltered, np.flatnonzero(unfiltered.rejected)
    )
    structure = {
        "rejected_concentration": round(compute_concentration(rejected_sample), 3),
        "has_unlocked_period": has_unlocked_period(retained),
    }
    return Measurement(
        **window_fields,
        pulses=pulses,
        clusters=result.clusters,
        rejected_sample=rejected_sample,
        summary=summary.model_copy(update=structure),
        pattern=None if no_pattern else pattern,
        withheld=withheld,
    )


def _reject_pulses(
    window: Window, pulses: Pulses, above_floor: NDArray[np.bool_], has_phase: bool, detect: bool
) -> rejection.RejectionResult:
    """Return the rejection result, with a mask that covers all `pulses` and includes gated ones."""

    def run_detectors(is_candidate: NDArray[np.bool_]) -> rejection.RejectionResult:
        candidates = _select_pulses(pulses, is_candidate)
        if detect:
            return rejection.find_interference(window, candidates, has_phase)
        return rejection.retain_all_pulses(candidates)

    # The detectors see marked pulses too, so that an exported list reproduces its readings.
    result = run_detectors(is_candidate := above_floor & ~pulses.gated)
    if pulses.rejected.any() and (pulses.rejected[is_candidate] & ~result.rejected).any():
        is_candidate &= ~pulses.rejected
        result = replace(run_detectors(is_candidate), edge_magnitude=result.edge_magnitude)
    rejected = pulses.rejected | pulses.gated
    rejected[slice(None) if is_candidate.all() else is_candidate] |= result.rejected
    return replace(result, rejected=rejected)


def _compute_quantities(
    window: Window, unfiltered: Pulses, retained: Pulses, pattern: Pattern, no_phase: Reason | None
) -> tuple[PulseSummary, dict[str, Reason]]:
    """Return the PD quantities, and the reason for each one that is withheld.

    `unfiltered` holds the pulses that reach `floor`, and `retained` those of them not rejected.
    """
    no_signal, too_noisy = _check_signal(window), _check_noise(window)
    no_pulses = no_signal or _check_resolution(window)
    no_live_time = no_pulses or (_NO_LIVE_TIME if window.live_s is None else None)
    no_rate = no_live_time or too_noisy
    live_s = window.live_s or math.nan
    lower_bounds = []

    def evaluate_qm(name: str, pulses: Pulses, polarities: list[int]) -> float | Reason:
        magnitude, polarity = max(
            (quantities.compute_qm(pulses.amplitude, polarity, live_s) or 0, polarity)
            for polarity in polarities
        )
        if not magnitude:
            return _TOO_FEW_PULSES
        if too_noisy and magnitude < (window.threshold or 0):
            return too_noisy
        # A pulse that is clipped above Qm would exceed it in any case. In a window under 0.1 s,
        # even the largest pulse represents more than ten pulses per second.
        clipped = polarity * pulses.amplitude[np.flatnonzero(pulses.clipped)]
        is_short = quantities.QM_RATE_HZ * live_s < _MIN_QM_PERIODS
        if is_short or ((clipped > 0) & (clipped <= magnitude)).any():
            lower_bounds.append(name)
        return magnitude

    results: dict[str, float | Reason] = {
        "rate_hz": no_rate or len(retained) / live_s,
        "threshold": no_signal or (_NOT_STATED if window.threshold is None else window.threshold),
        "noise": no_signal or (_NOT_STATED if window.noise is None else window.noise),
        "qm_unfiltered": no_live_time or evaluate_qm("qm_unfiltered", unfiltered, [1, -1]),
    }
    amplitude_counts = _count_amplitudes(retained, pattern)
    for suffix, polarity in (("pos", 1), ("neg", -1)):
        results[f"qm_{suffix}"] = no_live_time or evaluate_qm(f"qm_{suffix}", retained, [polarity])
        nqn = quantities.compute_nqn(
            amplitude_counts[::polarity][BINS // 2 :], pattern.full_scale, live_s
        )
        results[f"nqn_{suffix}"] = no_rate or nqn
    magnitude_sum, square_sum = compute_magnitude_sums(retained.amplitude)
    results["discharge_current"] = no_rate or magnitude_sum / live_s
    results["quadratic_rate"] = no_rate or square_sum / live_s
    no_power = no_rate or no_phase or (None if window.voltage_v else _NO_VOLTAGE)
    results["discharge_power"] = no_power or quantities.compute_discharge_power(
        retained, window.voltage_v or math.nan, window.locked_s or live_s
    )
    no_sequence = no_rate or (_NO_TIMESTAMPS if np.isnan(retained.time_s[:1]).any() else None)
    results["repeating_magnitude"] = no_sequence or quantities.compute_repeating_magnitude(
        retained, window, live_s
    )
    if retained.clipped.any():
        lower_bounds += [name for name in _SUM_NAMES if not isinstance(results[name], Reason)]

    values: dict[str, Any] = dict.fromkeys(results)
    withheld = {}
    for name, result in results.items():
        if isinstance(result, Reason):
            withheld[f"pulses.{name}"] = result
        else:
            values[name] = _round_significant(result)
    values |= {f"{name}_unit": unit for name, unit in derive_units(window.unit).items()}
    clipped_count = int(np.count_nonzero(unfiltered.clipped))
    summary = PulseSummary(
        **values,
        count=len(retained),
        rejected=len(unfiltered) - len(retained),
        floor=window.floor,
        full_scale=pattern.full_scale,
        dead_s=window.dead_s and _round_significant(window.dead_s),
        # A pulse list that has no measured threshold and flags no pulse leaves clipping unknown.
        clipped=clipped_count or (None if window.threshold is None else 0),
        lower_bounds=lower_bounds,
    )
    return summary, withheld


def _collect_quality_flags(
    window: Window, summary: PulseSummary, edge_magnitude: float, has_phase: bool
) -> tuple[str, ...]:
    """Return the sorted union of the window's flags and those that follow from its pulses."""
    dead_limit_s = PILE_UP_DEAD_FRACTION * (window.live_s or math.inf)
    conditions = {
        QualityFlag.CLIPPED: bool(summary.clipped),
        QualityFlag.EDGES: edge_magnitude > max(summary.qm_pos or 0, summary.qm_neg or 0),
        QualityFlag.GAPS: bool(window.gaps_s),
        QualityFlag.NO_LOCK: not has_phase,
        QualityFlag.NOISE_ABOVE_FLOOR: _check_noise(window) is not None,
        QualityFlag.PILE_UP: (window.dead_s or 0) > dead_limit_s,
    }
    return tuple(sorted({*window.quality, *(flag for flag in conditions if conditions[flag])}))


def _build_pattern(window: Window, pulses: Pulses) -> Pattern:
    full_scale = window.full_scale or _choose_full_scale(window, pulses.amplitude)
    return Pattern(
        counts=count_pattern(pulses.phase_deg, pulses.amplitude, full_scale),
        live_s=window.locked_s or window.live_s,
        full_scale=full_scale,
        threshold=window.floor or window.threshold,
        supply_hz=window.supply_hz,
        unit=window.unit,
        origin=window.origin,
    )


def _count_amplitudes(pulses: Pulses, pattern: Pattern) -> NDArray[np.uint32]:
    """Return the count in each amplitude row of `pattern`, including pulses without a phase."""
    counts: NDArray[np.uint32] = pattern.counts.sum(axis=1, dtype=np.uint32)
    if counts.sum() >= len(pulses):
        return counts
    zero_deg = np.zeros(len(pulses), np.float32)
    return count_pattern(zero_deg, pulses.amplitude, pattern.full_scale)[:, 0]


def _select_pulses(pulses: Pulses, mask: NDArray[np.bool_]) -> Pulses:
    """Return ``pulses[mask]``, without a copy if `mask` selects all pulses."""
    if mask.all():
        return pulses
    columns = {name: column for name, column in vars(pulses).items() if column is not None}
    return Pulses(**{name: compress_array(column, mask) for name, column in columns.items()})


def _check_signal(window: Window) -> Reason | None:
    if window.live_s == 0:
        return _NO_SAMPLES
    return _FLAT_SIGNAL if QualityFlag.FLAT in window.quality else None


def _check_resolution(window: Window) -> Reason | None:
    return next(filter(None, map(_UNRESOLVED_REASONS.get, window.quality)), None)


def _check_noise(window: Window) -> Reason | None:
    if window.floor and window.threshold and window.threshold > window.floor:
        return Reason(
            ReasonCode.NOISE_ABOVE_FLOOR,
            f"noise masks pulses up to {window.threshold:.3g}, "
            f"above the noise threshold (floor = {window.floor:g})",
            summary="noise masks pulses above the noise threshold (floor)",
        )
    return None


def _has_phase(window: Window, pulses: Pulses) -> bool:
    if window.locked_s is None or window.live_s is None:
        phase_count = np.count_nonzero(~np.isnan(pulses.phase_deg))
        return bool(phase_count >= MIN_LOCKED_FRACTION * len(pulses))
    return window.locked_s > 0 and window.locked_s >= MIN_LOCKED_FRACTION * window.live_s


def _choose_full_scale(window: Window, amplitude: NDArray[np.float32]) -> float:
    """Return the smallest value of the 1-2-5 series that covers the threshold and the pulses.

    Isolated spikes are left out. They count in the pattern's outermost rows.
    """
    if len(amplitude) < _MIN_PULSES_FOR_SPIKES:
        magnitude = np.abs(amplitude)
    else:
        max_count = max(math.ceil(_MAX_SPIKE_RATE_HZ * (window.live_s or 1)), _MIN_SPIKE_COUNT)
        count = min(math.ceil(_MAX_SPIKE_FRACTION * len(amplitude)), max_count) + 1
        extremes = [quantities.select_largest(amplitude, sign, count) for sign in (1, -1)]
        magnitude = np.sort(np.concatenate(extremes))[-count:]
        magnitude = magnitude[magnitude <= _MIN_SPIKE_RATIO * magnitude[0]]
    largest = max(float(magnitude.max(initial=0)), window.threshold or 0)
    exponent = math.floor(math.log10(largest or 1))
    scales = (float(f"{mantissa}e{exponent}") for mantissa in (1, 2, 5, 10))
    return next(scale for scale in scales if scale >= largest)


def _round_significant(value: float) -> float:
    return float(f"{value:.7g}")
