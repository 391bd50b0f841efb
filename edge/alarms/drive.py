"""The faults and the `sensitivity` check of an inverter-fed motor."""

import statistics

from edge.alarms.baseline import MIN_RATE_HZ, Baseline
from edge.alarms.comparison import LEVEL_FACTOR
from edge.alarms.edge_activity import EdgeActivity
from edge.alarms.results import PASSED, CheckResult, make_not_evaluable
from edge.config.alarms import AlarmSettings
from edge.diagnosis.magnitudes import format_magnitude
from edge.diagnosis.sensitivity import describe_masking, explain_poor_sensitivity, get_sensitivity
from edge.formats.reading import Reading

_EDGE_LOSS_FACTOR = 0.45
"""Edges below this fraction of the baseline's are a sensor fault. Load changes them by less."""
_MAX_OFF_EDGE_FRACTION = 0.2
"""Pulses between the edges cannot change a comparison below this fraction of those on them."""

_EDGE_MODEL_LOST = make_not_evaluable(
    "edge_model_lost",
    "the stored edge model is missing or no longer fits, and a new one may include discharge: "
    "inspect the sensor and the motor, and run `edge commission`",
)


def has_shrunken_edges(reading: Reading, baseline: Baseline) -> bool:
    """Return whether the edges, which test the sensor's gain in every window, have shrunk."""
    if not (reading.inverter and baseline.drive and baseline.overall.is_complete):
        return False
    baseline_magnitude = statistics.median(baseline.drive.edge_magnitudes or [0])
    return reading.inverter.edge_magnitude < _EDGE_LOSS_FACTOR * baseline_magnitude


def needs_phase(reading: Reading) -> bool:
    """Return False if a drive's pulses follow its edges, so that they need no phase."""
    if (edges := EdgeActivity.from_reading(reading)) is None:
        return True
    return not edges.is_quiet and edges.off_edge_count > max(
        MIN_RATE_HZ * (reading.live_s or 0), _MAX_OFF_EDGE_FRACTION * edges.on_edge_count
    )


def describe_residue(edges: EdgeActivity) -> CheckResult:
    """Return the result for pulses that are too many for a pass, but may be parts of edges."""
    message = "some pulses may be either discharge or the remainder of switching edges"
    if edges.is_sparse:
        return make_not_evaluable("poor_sensitivity", f"{message}, and are too few to tell")
    return make_not_evaluable("sensitivity_lost", f"{message}: inspect the sensor and the motor")


def check_sensitivity(
    settings: AlarmSettings, reading: Reading, baseline: Baseline
) -> CheckResult | None:
    """Check that a discharge which matters would be seen on an edge. This raises no alarm."""
    if (inverter := reading.inverter) is None:
        return None
    reason = explain_poor_sensitivity(reading, is_high_voltage=settings.is_high_voltage)
    drive = baseline.drive if baseline.overall.is_complete else None
    baseline_sensitivity = statistics.median(drive.sensitivities or [0]) if drive else 0
    sensitivity = get_sensitivity(reading)
    if baseline_sensitivity and sensitivity is None:
        return make_not_evaluable("sensitivity_lost", reason or "")
    if sensitivity is None:
        return make_not_evaluable("poor_sensitivity", reason or "")
    if sensitivity > LEVEL_FACTOR * baseline_sensitivity > 0:
        now, before = (format_magnitude(v, reading) for v in (sensitivity, baseline_sensitivity))
        message = f"switching edges mask discharges under {now}, against {before} in the baseline"
        return make_not_evaluable("sensitivity_lost", f"{message}: check the sensor and its filter")
    qm_limit = min(filter(None, (settings.qm_watch, settings.qm_act)), default=None)
    if qm_limit and sensitivity > qm_limit:
        comparison = f"and the Qm limit is {format_magnitude(qm_limit, reading)}"
        return make_not_evaluable("poor_sensitivity", describe_masking(reading, comparison))
    # At a high voltage, only discharge that reaches a limit or the `level` threshold matters.
    has_reference_level = qm_limit or (
        drive and drive.has_discharge and sensitivity <= LEVEL_FACTOR * baseline.overall.qm
    )
    if reason and not (settings.is_high_voltage and has_reference_level):
        return make_not_evaluable("poor_sensitivity", reason)
    if baseline.drive and baseline.drive.has_stored_model and inverter.edge_model != "commissioned":
        return _EDGE_MODEL_LOST
    return PASSED
