"""Evaluate one channel's successive windows: checks, baseline learning and the condition."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from edge.alarms.baseline import BASELINE_WINDOWS, Baseline, DailyTotals
from edge.alarms.baseline_checks import run_baseline_checks
from edge.alarms.comparison import BaselineComparison
from edge.alarms.debounce import Debouncer
from edge.alarms.drive import check_sensitivity, describe_residue
from edge.alarms.faults import detect_faults
from edge.alarms.normalization import normalize_observation
from edge.alarms.observation import Observation, build_observation, get_current_value
from edge.alarms.rebaseline import RebaselineGuard
from edge.alarms.results import (
    PASSED,
    CheckResult,
    CheckResults,
    make_failure,
    make_not_evaluable,
    select_worst,
)
from edge.alarms.rules import AbsoluteRules
from edge.alarms.state import EvaluatorState
from edge.common.time_units import DAY_S, HOUR_S
from edge.config.alarms import AlarmSettings
from edge.diagnosis.magnitudes import format_magnitude
from edge.diagnosis.sensitivity import get_sensitivity
from edge.formats.alarm import Alarm, AlarmKind
from edge.formats.checks import Check
from edge.formats.faults import FAULT_MESSAGES, Fault
from edge.formats.pattern import Pattern
from edge.formats.quality import QualityFlag
from edge.formats.reading import Condition, Reading
from edge.storage.alarms import AlarmCause

_MAX_STANDSTILL_S = 30 * DAY_S
"""A standstill that no load value confirms may be a broken reference, so it is limited."""
_UNTIMED_REASONS = (
    "no_baseline",
    "unacknowledged_alarm",
    "unclassified_source",
    "poor_sensitivity",
)
"""The motor is measured as well as its installation allows, so these raise no `unknown` alarm."""
_UNLOCKED_RATE_FACTOR = 3
"""Without lock nothing is rejected, so activity must be this multiple of the known interference."""


@dataclass(frozen=True)
class Evaluation:
    """The result of evaluating one window."""

    confirmed: dict[AlarmKind, AlarmCause]
    cleared: list[AlarmKind]
    faults: list[Fault]
    checks: dict[str, Check]
    window_condition: Condition
    """The condition that applies if no alarm is active."""

    def get_condition(self, active_alarms: list[Alarm]) -> Condition:
        """Return the reading's condition. `active_alarms` is ordered by descending severity."""
        if not active_alarms:
            return self.window_condition
        alarm = active_alarms[0]
        reason = alarm.message
        lacks_evidence = any(check.status == "not_evaluable" for check in self.checks.values())
        if alarm.kind == "unknown" and (cause := self.confirmed.get("unknown")):
            # This message already contains the window's reason.
            reason = cause.message
        elif lacks_evidence and self.window_condition.state == "unknown":
            reason += f" This window cannot be evaluated: {self.window_condition.reason}."
        return Condition(state=alarm.severity, reason=reason)


@dataclass
class AlarmEvaluator:
    """Evaluates the windows of one channel, and updates `baseline` and `state` in place."""

    settings: AlarmSettings
    baseline: Baseline
    state: EvaluatorState
    previous_baseline: Baseline | None = None
    """The channel's last complete baseline, while an incomplete `baseline` is replacing it."""
    active_alarms: Sequence[Alarm] = ()
    """The channel's active alarms, which matter only while `baseline` is incomplete."""

    def evaluate(self, reading: Reading, pattern: Pattern | None, monotonic_s: float) -> Evaluation:
        """Evaluate the window that starts at `monotonic_s` on the history's monotonic clock."""
        state = self.state
        step_s = state.advance_clock(monotonic_s)
        faults = detect_faults(reading, self.baseline)
        observation = build_observation(reading, pattern)
        guard = RebaselineGuard(self.previous_baseline, self.active_alarms, reading)
        is_blocked = not self.baseline.overall.is_complete and guard.is_blocked

        rules = AbsoluteRules(self.settings, state, reading, observation)
        if observation.edges and observation.edges.is_representative:
            state.accumulate_edges(observation.edges)
        if observation.is_comparable:
            state.record_models(reading, observation)
            state.count_labels(observation)
            if pattern and not rules.is_residual:
                state.accumulate_phases(observation, step_s)
        comparisons, faults = self._compare_and_learn(rules, guard, faults, step_s)
        results = rules.run_checks() | _discard_residue(comparisons, observation)
        if sensitivity := check_sensitivity(self.settings, reading, self.baseline):
            # Edges that mask discharge leave the failures, but no evidence for a pass.
            masked = {
                name: sensitivity
                for name, result in results.items()
                if sensitivity != PASSED and result.reason in ("within_limits", "sensitivity_lost")
            }
            results = {"sensitivity": sensitivity, **results, **masked}
        results = self._discard_unreliable(reading, observation, results, faults)

        alarm_results = _group_by_alarm(results)
        debouncer = Debouncer(
            self.settings.confirm_windows, state.debounce_counts, state.occurrences
        )
        timeout = self._check_unknown_duration(reading, faults, results, step_s)
        confirmed, cleared = debouncer.update_counts(
            {**alarm_results, "unknown": timeout}, state.window_index, monotonic_s
        )
        if "baseline" not in results and {"level", "rate"} <= set(cleared):
            # A replacement has the previous baseline itself, so these checks decide the alarm.
            cleared.append("baseline")
        condition = self._determine_condition(reading, observation, results)
        if condition.state == "ok" and alarm_results.keys() - set(cleared):
            condition = Condition(state="unknown", reason="recent windows have failed a check")
        checks = {str(name): Check(status=r.status, reason=r.reason) for name, r in results.items()}
        return Evaluation(confirmed, [] if is_blocked else cleared, faults, checks, condition)

    def _compare_and_learn(
        self, rules: AbsoluteRules, guard: RebaselineGuard, faults: list[Fault], step_s: float
    ) -> tuple[CheckResults, list[Fault]]:
        """Return the results that need a baseline, and `faults` with any that they reveal."""
        state, baseline = self.state, self.baseline
        reading, observation = rules.reading, rules.observation
        # Inverter edges may mask pulses, but those that are measured are measured correctly.
        is_valid = observation.is_comparable and set(faults) <= {"edges"}
        if is_valid:
            baseline.learn_supply(reading)
            is_valid = (observation.edges is None) == (baseline.drive is None)
        results: CheckResults = {}
        if not baseline.overall.is_complete:
            state.is_baseline_accepted |= guard.is_accepted
            results = guard.run_checks(observation, state.is_baseline_accepted)
            is_worse = results.get("baseline", PASSED).status == "failed"
            if is_valid and not (is_worse or guard.is_blocked):
                self._learn_window(
                    reading, normalize_observation(observation, baseline), is_normal=True
                )
            if not baseline.overall.is_complete:
                return results, faults
            # The window that completes the baseline is compared with it, but learned only once.
            is_valid = False
            results = {name: result for name, result in results.items() if name == "baseline"}
        comparison = BaselineComparison(
            baseline, reading, normalize_observation(observation, baseline)
        )
        comparisons, sensor_fault = run_baseline_checks(
            comparison, state, step_s, rules.is_discharge_free
        )
        if is_valid and not (sensor_fault or state.is_in_burst):
            is_normal = comparisons["level"] == comparisons["rate"] == PASSED
            self._learn_window(reading, comparison.observation, is_normal)
        return results | comparisons, faults or ([sensor_fault] if sensor_fault else [])

    def _learn_window(self, reading: Reading, observation: Observation, is_normal: bool) -> None:
        state, baseline, now_s = self.state, self.baseline, self.state.monotonic_s or 0
        if state.day and abs(now_s - state.day.since_s) >= DAY_S:
            baseline.add_day(state.day)
            state.day = None
        state.day = state.day or DailyTotals(since_s=now_s)
        state.day.add_observation(observation)
        baseline.learn_labels(reading, observation)
        if is_normal:
            baseline.learn_levels(reading, observation)
        else:
            state.day.is_normal = False

    def _discard_unreliable(
        self, reading: Reading, observation: Observation, results: CheckResults, faults: list[Fault]
    ) -> CheckResults:
        """Return `results` after the `signal` check. A fault leaves only trustworthy failures."""
        if not faults:
            return {"signal": PASSED, **results}
        message = FAULT_MESSAGES[faults[0]]
        # A window with a fault can show that a cause is present, but not that it is absent.
        failures = {name: result for name, result in results.items() if result.status == "failed"}
        if "motor_stopped" in faults and get_current_value(reading.context.load) == 0:
            failures = {}
        elif observation.edges:
            if "no_reference" in faults and not observation.edges.has_discharge:
                failures = {name: result for name, result in failures.items() if name == "limits"}
        elif QualityFlag.NO_LOCK in reading.quality:
            # Nothing is rejected without lock, so only periodic pulses are surely the motor's.
            limit_hz = _UNLOCKED_RATE_FACTOR * max(self.baseline.rejected_hz, default=0)
            if not (reading.pulses.has_unlocked_period and observation.rate_hz > limit_hz):
                failures = {name: result for name, result in failures.items() if name == "limits"}
        if "edges_lost" in faults:
            # The edges of a drive that starts or stops within the window may count as pulses.
            failures = {name: replace(r, is_conclusive=False) for name, r in failures.items()}
        discarded = dict.fromkeys(results, make_not_evaluable(faults[0], message))
        return {"signal": CheckResult("failed", faults[0], message), **discarded, **failures}

    def _check_unknown_duration(
        self, reading: Reading, faults: list[Fault], results: CheckResults, step_s: float
    ) -> CheckResult:
        """Time the windows in which a check lacks the measurements that it needs."""
        gaps = [
            result
            for result in results.values()
            if result.status == "not_evaluable" and result.reason not in _UNTIMED_REASONS
        ]
        if not gaps:
            self.state.unknown_fraction = 0
            return PASSED
        timeout_s, flags = self.settings.unknown_hours * HOUR_S, reading.quality
        # Without a reference, a standstill looks like a detached sensor.
        is_ambiguous = QualityFlag.FIXED_FREQUENCY in flags and QualityFlag.FLAT not in flags
        if faults == ["motor_stopped"] or (faults == ["sensor_dead"] and is_ambiguous):
            if get_current_value(reading.context.load) == 0:
                return gaps[0]
            timeout_s = max(timeout_s, _MAX_STANDSTILL_S)
        self.state.unknown_fraction += step_s / timeout_s
        if self.state.unknown_fraction < 1:
            return gaps[0]
        message = (
            f"The condition has been unknown for {timeout_s / HOUR_S:g} hours: {gaps[0].message}."
        )
        return make_failure(gaps[0].reason, message, is_conclusive=False)

    def _determine_condition(
        self, reading: Reading, observation: Observation, results: CheckResults
    ) -> Condition:
        """Return the condition without alarms. It is `ok` only if every check has passed."""
        for kind, result in _group_by_alarm(results).items():
            if result.severity and self.state.debounce_counts[kind] > 1:
                return Condition(state="watch", reason=f"Not yet confirmed: {result.message}")
        for name, result in results.items():
            if result.status == "failed" and result.severity is None and name != "signal":
                return Condition(state="watch", reason=result.message)
        level, worst = self.baseline.overall, select_worst(list(results.values()))
        if worst == PASSED:
            qm, baseline_qm = (format_magnitude(v, reading) for v in (observation.qm, level.qm))
            reason = f"Qm is {qm}, against {baseline_qm} in the baseline"
            reason = reason if observation.has_qm else "there are too few pulses for a Qm"
            if sensitivity := get_sensitivity(reading):
                limit = format_magnitude(sensitivity, reading)
                reason += f", and a discharge on an edge would be seen from {limit}"
            return Condition(state="ok", reason=reason)
        if results["signal"] != PASSED:
            reason = results["signal"].message
        elif worst.status == "failed":
            reason = "a single window has failed a check"
        elif worst.reason == "no_baseline":
            reason = f"the baseline has {len(level.qm_values)} of its {BASELINE_WINDOWS} windows"
        else:
            reason = worst.message
        return Condition(state="unknown", reason=reason)


def _discard_residue(comparisons: CheckResults, observation: Observation) -> CheckResults:
    """Return `comparisons` without the failures that the edge model's errors can cause."""
    if (edges := observation.edges) is None or not edges.may_be_residue:
        return comparisons
    replacement = PASSED if edges.is_quiet else describe_residue(edges)
    return {
        name: replacement if result.severity and name != "rejected" else result
        for name, result in comparisons.items()
    }


def _group_by_alarm(results: CheckResults) -> dict[AlarmKind, CheckResult]:
    """Return the results by the alarm that they count toward. `limits` shares that of `level`."""
    grouped: dict[AlarmKind, CheckResult] = {}
    for name, result in results.items():
        if name != "signal" and name != "defect" and name != "sensitivity":
            kind: AlarmKind = "level" if name == "limits" else name
            grouped[kind] = select_worst([grouped.get(kind, PASSED), result])
    return grouped
