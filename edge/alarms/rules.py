"""The checks that need no baseline: fixed limits, discharge, defect types and the aging score."""

from dataclasses import dataclass, replace

from edge.alarms.comparison import ADDED_SOURCE_RATE_FACTOR
from edge.alarms.drive import describe_residue
from edge.alarms.edge_activity import (
    PROVEN_LARGE_PROBABILITY,
    TOLERATED_LARGE_PROBABILITY,
    EdgeActivity,
)
from edge.alarms.observation import Observation
from edge.alarms.results import (
    NO_PATTERN,
    PASSED,
    CheckName,
    CheckResult,
    CheckResults,
    make_failure,
    make_not_evaluable,
    select_worst,
)
from edge.alarms.state import INITIAL_SCORE_COUNT, EvaluatorState
from edge.config.alarms import AlarmSettings
from edge.diagnosis.magnitudes import format_magnitude
from edge.formats.quality import QualityFlag
from edge.formats.reading import Reading
from edge.formats.reasons import ReasonCode

_MAX_UNCLASSIFIED_WINDOWS = 12
"""A known source misses its label in single windows, but not in so many in a row."""
_MAX_RESIDUAL_FRACTION = 0.02
"""Rejection lets up to this fraction of the interference through."""
_MIN_UNEXPLAINED_PULSES = 300
"""From this many pulses, at one or more per cycle, rejection would have recognized random ones."""
_MAX_SPURIOUS_RATE_HZ = 1.0
"""Gaussian noise alone triggers at less than this rate, at any supported sample rate."""
_MAX_CHANCE_CONCENTRATION = 0.55
"""Pulses are shown to be random once they are so many that a stronger correlation would show."""
_MIN_SCORE_INCREASE = 0.1
"""A replacement model's score must rise this far above its starting level to raise an alarm."""


@dataclass(frozen=True)
class AbsoluteRules:
    """The checks of one window. A `check_<kind>` method returns None if it does not apply."""

    settings: AlarmSettings
    state: EvaluatorState
    reading: Reading
    observation: Observation
    """The features as measured, without conversion to a baseline."""

    @property
    def is_residual(self) -> bool:
        """Whether the accepted pulses are no more than leakage, of rejected pulses or of edges."""
        pulses, edges = self.reading.pulses, self.observation.edges
        if edges is None or edges.has_discharge:
            return pulses.count <= _MAX_RESIDUAL_FRACTION * pulses.rejected
        # Interference that coincides with an edge is never rejected.
        return edges.is_quiet or edges.off_edge_count <= _MAX_RESIDUAL_FRACTION * pulses.rejected

    @property
    def is_discharge_free(self) -> bool:
        """Whether the accepted pulses are shown not to be discharge, at any rated voltage."""
        phasors = self.observation.phasors
        is_random = phasors.concentration < phasors.chance_concentration
        return is_random and self._find_discharge() == PASSED

    def run_checks(self) -> CheckResults:
        """Return the result of each check that applies."""
        results: dict[CheckName, CheckResult | None] = {
            "limits": self.check_limits(),
            "discharge": self.check_discharge(),
            "defect": self.check_defect(),
            "aging": self.check_aging(),
            "domain": self.check_domain(),
        }
        return {name: result for name, result in results.items() if result}

    def check_limits(self) -> CheckResult | None:
        """Compare Qm with `qm_act` and `qm_watch`. This needs neither a phase nor a baseline."""
        observation, settings = self.observation, self.settings
        if not (limits := list(filter(None, (settings.qm_act, settings.qm_watch)))):
            return None
        is_lower_bound = not {"qm_pos", "qm_neg"}.isdisjoint(self.reading.pulses.lower_bounds)
        for limit in limits:
            if observation.has_qm and observation.qm >= limit:
                qm = ("≥ " if is_lower_bound else "") + format_magnitude(
                    observation.qm, self.reading
                )
                message = f"Qm is {qm}, over the limit of {format_magnitude(limit, self.reading)}."
                return make_failure("over_limit", message, is_critical=limit == settings.qm_act)
        if observation.min_magnitude > min(limits):
            return make_not_evaluable("noise", "the noise threshold is above the Qm limit")
        if is_lower_bound:
            return make_not_evaluable("too_few_pulses", "Qm is only a lower bound in this window")
        return PASSED

    def check_discharge(self) -> CheckResult | None:
        """Check that insulation which is not known to be high-voltage is free of discharge."""
        if self.settings.is_high_voltage:
            return None
        result = self._find_discharge()
        if result.status != "failed":
            return result
        if (rated_v := self.settings.rated_voltage_v) is None:
            message = "there is discharge, and whether that is normal depends on `rated_voltage_v`"
            return CheckResult("failed", "rated_voltage_unset", message)
        insulation = f"{rated_v:g} V insulation"
        message = f"{result.message} was detected in {insulation}, which should be discharge-free."
        return replace(result, message=message)

    def check_defect(self) -> CheckResult | None:
        """Check for a source that is a defect even if it is stable. This raises no alarm."""
        if defects := self.state.persistent_defects:
            message = f"the source is {', '.join(defects)}, which is a defect even if it is stable"
            return CheckResult("failed", "defect_found", message)
        if self.state.unclassified_windows < _MAX_UNCLASSIFIED_WINDOWS:
            return PASSED
        # The baseline may hold a defect, so only the user's limits can vouch for such a source.
        if self.settings.qm_watch or self.settings.qm_act:
            return None
        message = "the source is unclassified and may be a defect: assess it, and set `qm_watch`"
        return make_not_evaluable("unclassified_source", message)

    def check_aging(self) -> CheckResult | None:
        """Compare the tracked aging score with the configured limits.

        A replacement model that starts above a limit gives no new information about the motor, so
        the alarm's limits are raised above its initial scores.
        """
        if (score := self.reading.aging.tracked) is None:
            return None
        act_limit, watch_limit = self.settings.aging_act, self.settings.aging_watch
        if score < min(act_limit, watch_limit):
            return PASSED
        if (initial_scores := self.state.initial_scores) is not None:
            start = max(initial_scores, default=score)
            min_limit = start + min(_MIN_SCORE_INCREASE, (1 - start) / 2)
            act_limit, watch_limit = max(act_limit, min_limit), max(watch_limit, min_limit)
            if len(initial_scores) < INITIAL_SCORE_COUNT or score <= min(act_limit, watch_limit):
                message = f"the new model gives an aging score of {score:.2f}, where 1 is breakdown"
                return CheckResult("failed", "new_model", message)
        message = f"The aging score has reached {score:.2f}, where 1 is breakdown."
        return make_failure("over_limit", message, is_critical=score >= act_limit)

    def check_domain(self) -> CheckResult | None:
        """Check whether the pattern has left the domain of a model that used to score it."""
        aging = self.reading.aging
        if aging.score is not None:
            return PASSED
        is_outside = aging.reason is not None and aging.reason.code is ReasonCode.OUTSIDE_DOMAIN
        if not is_outside or self.state.scored_by != aging.model:
            return None
        return make_failure(
            "changed", f"The aging score is now withheld: {aging.withheld}.", is_conclusive=False
        )

    def _find_discharge(self) -> CheckResult:
        """Look for discharge on a drive's edges, and then among all pulses."""
        if (edges := self.observation.edges) is None:
            return self._find_unexplained_pulses()
        result = self._find_edge_discharge(edges)
        if result.status == "failed" or self.is_residual:
            return result
        other = self._find_unexplained_pulses()
        if other.status == "failed" and edges.may_be_residue:
            other = describe_residue(edges)
        return select_worst([result, other])

    def _find_edge_discharge(self, edges: EdgeActivity) -> CheckResult:
        """Compare the pulses on edges with those that false detections and chance would give."""
        expected_count = PROVEN_LARGE_PROBABILITY * edges.edge_count + edges.chance_count
        is_accumulated = self.state.exceeds_edge_probability(PROVEN_LARGE_PROBABILITY)
        if edges.has_discharge or (is_accumulated and edges.large_count > expected_count):
            percent = 100 * min(edges.on_edge_count / max(edges.edge_count, 1), 1)
            subject = f"Discharge on {float(f'{percent:.2g}'):g} % of the switching edges"
            return make_failure("discharge_found", subject, is_critical=True)
        is_recent = self.state.exceeds_edge_probability(TOLERATED_LARGE_PROBABILITY)
        return describe_residue(edges) if is_recent or not edges.has_quiet_edges else PASSED

    def _find_unexplained_pulses(self) -> CheckResult:
        """Treat the accepted pulses as discharge, unless they are shown to be random or leakage."""
        state, observation, pulses = self.state, self.observation, self.reading.pulses
        labels, change_rate_hz = observation.discharge_labels, state.model_change_rate_hz
        subject = f"Discharge ({', '.join(labels)})" if labels else "Phase-correlated discharge"
        if state.phasors.is_correlated and observation.pattern and not self.is_residual:
            return make_failure("discharge_found", subject, is_critical=True)
        if labels:
            # A label that only a new model gives counts once the pulse rate has increased.
            if (
                change_rate_hz is None
                or observation.rate_lower_bound_hz > ADDED_SOURCE_RATE_FACTOR * change_rate_hz
            ):
                return make_failure(
                    "discharge_found", subject, is_critical=True, is_conclusive=False
                )
            return CheckResult("failed", "new_model", subject)
        if pulses.has_unlocked_period and observation.edges is None:
            return make_failure("discharge_found", "Periodic activity")
        if observation.pattern is None:
            return NO_PATTERN
        if state.phasors.is_correlated and not pulses.rejected:
            return make_not_evaluable("too_few_pulses", "recent windows had sparse discharge")
        is_dense = pulses.count >= _MIN_UNEXPLAINED_PULSES and observation.rate_hz >= (
            self.reading.supply_hz or 0
        )
        # Without a reference, rejection keeps even random pulses.
        has_reference = QualityFlag.FIXED_FREQUENCY not in self.reading.quality
        if is_dense and has_reference and pulses.count > pulses.rejected:
            return make_failure("discharge_found", "Unclassified activity", is_conclusive=False)
        is_random = state.phasors.chance_concentration <= _MAX_CHANCE_CONCENTRATION
        if is_random or self.is_residual or observation.rate_lower_bound_hz < _MAX_SPURIOUS_RATE_HZ:
            return PASSED
        return make_not_evaluable(
            "too_few_pulses", "there are too few pulses to show that they are random"
        )
