"""Run the checks against a complete baseline, and weigh them against interference."""

from edge.alarms.comparison import NO_DRIVE_BASELINE, BaselineComparison
from edge.alarms.results import NO_PATTERN, PASSED, CheckResults, make_not_evaluable
from edge.alarms.sensor import detect_sensor_fault
from edge.alarms.state import EvaluatorState
from edge.formats.faults import Fault

_OBSCURED = make_not_evaluable("interference", "interference obscures the PRPD pattern")


def run_baseline_checks(
    comparison: BaselineComparison, state: EvaluatorState, step_s: float, is_discharge_free: bool
) -> tuple[CheckResults, Fault | None]:
    """Return the results, and any sensor fault that they reveal. `state` advances by `step_s`.

    `is_discharge_free` is whether the accepted pulses have been shown not to be discharge.
    """
    edges = comparison.observation.edges
    if edges and not comparison.baseline.drive:
        # The edges may have leaked into such a baseline, so only a higher Qm means anything.
        level = comparison.check_level()
        level = level if level.severity else NO_DRIVE_BASELINE
        return {"level": level, "rate": NO_DRIVE_BASELINE}, None
    if not comparison.observation.is_comparable:
        # The speed is unknown, but no speed explains pulses over a baseline without discharge.
        rate = comparison.check_rate()
        if comparison.baseline.has_discharge or rate.status != "failed":
            rate = NO_PATTERN
        return {"level": comparison.check_level(), "rate": rate, "source": NO_PATTERN}, None

    # Random pulses that escape rejection come and go, which says nothing about the motor.
    is_quiet = is_discharge_free and not comparison.baseline.has_discharge
    has_interference, is_diluted = (
        comparison.has_more_interference,
        comparison.is_diluted and not is_quiet,
    )
    state.advance_burst(step_s if has_interference or is_diluted else None)
    results: CheckResults = {"level": comparison.check_level(), "rate": comparison.check_rate()}
    # A drive's PRPD pattern changes with its modulation, and has no source labels.
    if not edges and (source := comparison.check_source()):
        results["source"] = source
    if not edges and (drift := comparison.check_drift()):
        results["drift"] = drift
    pulses = comparison.reading.pulses
    is_leakage = state.is_in_burst and (is_diluted or pulses.rejected > pulses.count)
    if is_quiet:
        results |= {name: PASSED for name, result in results.items() if result.severity}
    elif is_leakage and not (edges and edges.is_dominant):
        # Weak phases that rise above the threshold dilute a pattern too, but not its peaks.
        exempt = {"level"} if comparison.has_correlated_qm else set()
        results |= {
            name: _OBSCURED
            for name, result in results.items()
            if result.severity and name not in exempt
        }
    if growth := comparison.check_growth():
        results["growth"] = growth

    # The edges test the sensor directly, so less discharge on a drive is no fault.
    sensor_fault = None if edges else detect_sensor_fault(comparison, state)
    if not has_interference:
        return results | {"rejected": PASSED}, sensor_fault
    if not state.is_in_burst:
        return results | {"rejected": comparison.report_interference()}, None
    # The rejected pulses may be discharge if they follow the phase, or if others are missing.
    is_harmless = comparison.has_random_rejections and not sensor_fault
    return results | {"rejected": PASSED if is_harmless else _OBSCURED}, None
