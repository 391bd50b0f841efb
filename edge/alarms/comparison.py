"""The checks that compare a window with a baseline.

The thresholds are specific to pdwatch, and were tested on simulated motors only
(`python -m benchmarks.alarms`).
"""

import statistics
from dataclasses import dataclass

from edge.alarms.baseline import (
    BASELINE_WINDOWS,
    MIN_RATE_HZ,
    Baseline,
    BaselineLevel,
)
from edge.alarms.normalization import MIN_VISIBLE_FRACTION
from edge.alarms.observation import (
    OVERALL_BAND,
    Observation,
    has_load_or_temperature,
)
from edge.alarms.phasors import MIN_CONCENTRATION, PhasorSum
from edge.alarms.results import PASSED, CheckResult, make_failure, make_not_evaluable, select_worst
from edge.diagnosis.magnitudes import format_magnitude
from edge.formats.faults import FAULT_MESSAGES
from edge.formats.quality import QualityFlag
from edge.formats.reading import Reading

LEVEL_FACTOR = 2.5
"""Qm at this multiple of the baseline raises a `level` alarm."""
RATE_FACTOR = 3.0
"""This multiple of the baseline's pulses per cycle raises a `rate` alarm."""
_CRITICAL_FACTOR = 2
"""A `level` or `rate` alarm is critical at this multiple of its threshold."""
AGING_RATE_FACTOR = 1.25
"""This smaller rate increase suffices if it outpaces Qm by `_AGING_RATE_TO_QM_FACTOR`."""
_AGING_RATE_TO_QM_FACTOR = 1.9
"""Load increases the pulse rate and Qm together, whereas aging enamel increases only the rate."""
_MAX_PROBABILITY_INCREASE = 0.3
"""This gain in discharges per edge also fails `rate`, as a high probability cannot triple."""
_OTHER_BAND_TOLERANCE = 1.6
"""The thresholds are this much wider against a baseline from another load or temperature."""
_MIN_CLIPPING_RATIO = 1.1
"""Qm that clips below this multiple of the baseline shows only that the baseline clipped too."""
_MAX_THRESHOLD_RATIO = 1.25
"""Beyond this ratio of thresholds, a pattern shows other pulses than the baseline did."""
_MAX_NOISE_INCREASE = 10
"""A threshold 20 dB above the baseline's shows a faulty installation, whatever stays visible."""
_MIN_DRIFT = 0.3
"""A `drift` alarm is raised when this fraction of the pulses has moved to other phases."""
_NEW_SOURCE_DRIFT = 0.08
"""This drift corroborates a new source label."""
ADDED_SOURCE_RATE_FACTOR = 1.3
"""This rate increase corroborates a label that appears in addition to the previous ones."""
_REPLACED_SOURCE_RATE_FACTOR = 2.0
"""This rate increase corroborates a label that replaces one of the baseline's."""
_MIN_UNCLASSIFIED_FRACTION = 0.25
"""Unclassified pulses can be a new source once they make up this fraction."""
_REJECTED_FACTOR = 4
"""Interference has increased if the rejected rate reaches this multiple of the baseline."""
_MIN_REJECTED_INCREASE_HZ = 20
"""An increase in interference must also exceed the baseline by this rate."""
_MIN_REJECTED_FRACTION = 0.2
"""An increase in interference must also reach this fraction of the accepted pulse rate."""
_MIN_TOTAL_FACTOR = 1.5
"""Rejection of sparse random pulses is erratic, so they must also raise the total this much."""
_MAX_RANDOM_CONCENTRATION = 0.4
"""Random rejected pulses reach this, because those within the lobes of a discharge are kept."""
_DILUTION_MARGIN = 1.5
"""The phase-correlated part of the pulses varies by up to this factor on a healthy motor."""

_MASKED = make_not_evaluable("noise", FAULT_MESSAGES["noise"])
NO_DRIVE_BASELINE = make_not_evaluable(
    "no_drive_baseline", "the baseline was learned without a drive: run `edge commission`"
)


@dataclass(frozen=True)
class BaselineComparison:
    """One window against one complete baseline. Each `check_<kind>` method is an alarm kind's."""

    baseline: Baseline
    reading: Reading
    observation: Observation
    """The result of `normalize_observation`."""

    @property
    def baseline_rejected_hz(self) -> float:
        return statistics.median(self.baseline.rejected_hz)

    @property
    def has_random_rejections(self) -> bool:
        """Whether the rejected pulses are shown not to follow the phase, as discharge would."""
        concentration = self.reading.pulses.rejected_concentration
        return concentration is not None and concentration < _MAX_RANDOM_CONCENTRATION

    @property
    def has_more_interference(self) -> bool:
        """Whether many more pulses are rejected than in the baseline."""
        rejected_hz, baseline_hz = self.observation.rejected_hz, self.baseline_rejected_hz
        total_hz = max(self.baseline.rejected_hz) + self.baseline.overall.rate_hz
        total_limit_hz = _MIN_TOTAL_FACTOR * total_hz
        if self.has_random_rejections and rejected_hz + self.observation.rate_hz < total_limit_hz:
            return False
        return rejected_hz >= max(
            _REJECTED_FACTOR * baseline_hz,
            baseline_hz + _MIN_REJECTED_INCREASE_HZ,
            _MIN_REJECTED_FRACTION * (self.reading.pulses.rate_hz or 0),
        )

    @property
    def is_diluted(self) -> bool:
        """Whether there are more accepted pulses, and the additional ones are at random times."""
        observation, baseline = self.observation, self.baseline
        ratio = observation.rate_lower_bound_hz / max(baseline.overall.rate_hz, MIN_RATE_HZ)
        if (
            ratio < AGING_RATE_FACTOR
            or self.reading.pulses.has_unlocked_period
            or (observation.edges and observation.edges.has_discharge)
            or observation.is_ambiguous
        ):
            return False
        if baseline.has_discharge and not baseline.phasors.is_correlated:
            return False
        expected = baseline.phasors.concentration / ratio if baseline.has_discharge else 0
        limit = max(
            _DILUTION_MARGIN * expected, MIN_CONCENTRATION, observation.phasors.chance_concentration
        )
        if baseline.has_discharge:
            limit = min(limit, baseline.phasors.concentration / _DILUTION_MARGIN)
        return observation.phasors.concentration < limit

    @property
    def has_correlated_qm(self) -> bool:
        """Whether the pulses of at least half of Qm follow the phase, as those of discharge do."""
        pattern, pulses = self.observation.pattern, self.reading.pulses
        # Rejection keeps the interference within a discharge's lobes, which then follows the phase.
        if pattern is None or pulses.rejected > _MIN_REJECTED_FRACTION * pulses.count:
            return False
        phasors = PhasorSum.from_pattern(pattern, max(pulses.qm_pos or 0, pulses.qm_neg or 0) / 2)
        min_concentration = self.baseline.phasors.concentration / _DILUTION_MARGIN
        return phasors.is_correlated and phasors.concentration >= min_concentration

    def check_level(self) -> CheckResult:
        """Compare Qm with the baseline. A lower bound beyond a threshold is beyond it."""
        observation, results = self.observation, []
        for level, tolerance in self.select_levels():
            ratio, limit = observation.qm / level.qm, LEVEL_FACTOR * tolerance
            has_started_clipping = observation.is_clipped and ratio >= _MIN_CLIPPING_RATIO
            if ratio < limit and not has_started_clipping:
                continue
            if observation.qm <= observation.min_magnitude and not observation.is_ambiguous:
                results.append(_MASKED)
                continue
            baseline_qm = format_magnitude(level.qm, self.reading)
            message = f"{self.format_qm()}, {ratio:.1f} times the baseline of {baseline_qm}."
            is_critical = ratio >= _CRITICAL_FACTOR * limit
            if has_started_clipping:
                # The true level is unknown, so a critical one cannot be excluded.
                message += " The pulses now exceed the input range."
                is_critical = max(ratio, self._estimate_clipped_gain()) >= limit
            results.append(make_failure("over_limit", message, is_critical=is_critical))
        return select_worst(results)

    def check_rate(self) -> CheckResult:
        """Compare the pulses per cycle or per edge with the baseline, alone and relative to Qm."""
        observation, results = self.observation, []
        drive = self.baseline.drive if observation.edges else None
        if observation.edges and not drive:
            return NO_DRIVE_BASELINE
        for level, tolerance in self.select_levels():
            ratio = observation.rate_lower_bound_hz / max(level.rate_hz, MIN_RATE_HZ) / tolerance
            message = f"The pulse rate is {self._format_rates(level)}."
            qm_threshold = _AGING_RATE_TO_QM_FACTOR * observation.qm / level.qm
            if ratio >= RATE_FACTOR:
                is_critical = ratio >= _CRITICAL_FACTOR * RATE_FACTOR
                results.append(make_failure("over_limit", message, is_critical=is_critical))
            elif drive:
                increase_hz = observation.rate_lower_bound_hz / tolerance - level.rate_hz
                if increase_hz >= _MAX_PROBABILITY_INCREASE * drive.edge_rate_hz:
                    results.append(make_failure("over_limit", message))
            elif ratio >= max(AGING_RATE_FACTOR, qm_threshold):
                message += " Qm has not increased in proportion, which is typical of aging."
                results.append(make_failure("changed", message, is_conclusive=False))
        is_active = self.baseline.overall.rate_hz > MIN_RATE_HZ
        lacks_heights = self.baseline.heights is None and self._has_other_threshold()
        if is_active and (lacks_heights or observation.visible_fraction < MIN_VISIBLE_FRACTION):
            results.append(_MASKED)
        if observation.min_magnitude > _MAX_NOISE_INCREASE * self.baseline.min_magnitude > 0:
            results.append(_MASKED)
        return select_worst(results)

    def check_growth(self) -> CheckResult | None:
        """Check whether Qm has doubled within six months. It applies after the first whole day."""
        if (growth := self.baseline.growth) is None:
            return PASSED if self.baseline.day_count else None
        previous = format_magnitude(growth.previous_qm, self.reading)
        current = format_magnitude(growth.current_qm, self.reading)
        period = "1 week" if growth.weeks == 1 else f"{growth.weeks} weeks"
        message = f"Qm has grown from {previous} to {current} within {period}."
        message += " Doubling in six months indicates rapid deterioration."
        return make_failure("over_limit", message, is_critical=True)

    def check_drift(self) -> CheckResult | None:
        """Compare the phase distributions. It applies if both have enough pulses."""
        drift = self.baseline.compute_drift(self.observation)
        # With a fixed supply frequency, the phase drifts by itself.
        has_reference = QualityFlag.FIXED_FREQUENCY not in self.reading.quality
        if drift is None or not has_reference or self._may_have_moved():
            return None
        if drift < _MIN_DRIFT:
            return PASSED
        message = f"The PRPD pattern has drifted: {drift:.0%} of the pulses are at other phases."
        return (
            _MASKED
            if self._has_other_threshold()
            else make_failure("changed", message, is_conclusive=False)
        )

    def check_source(self) -> CheckResult | None:
        """Check for a new source. A new label for an unchanged pattern is classifier noise."""
        baseline, observation = self.baseline, self.observation
        if self._may_have_moved():
            return None
        labels = set(observation.confident_labels)
        is_added = labels.issuperset(baseline.labels)
        factor = ADDED_SOURCE_RATE_FACTOR if is_added else _REPLACED_SOURCE_RATE_FACTOR
        has_increased = observation.rate_hz >= factor * max(baseline.overall.rate_hz, MIN_RATE_HZ)
        has_drifted = (baseline.compute_drift(observation) or 0) >= _NEW_SOURCE_DRIFT
        has_drifted &= not self._has_other_threshold()
        has_changed = has_increased and has_drifted
        # While the labels of a new model are being learned, no label can be called new.
        has_labels = baseline.labelled_windows >= BASELINE_WINDOWS
        if (new_labels := sorted(labels.difference(baseline.labels))) and (
            has_increased or has_drifted
        ):
            message = f"A new source has appeared: {', '.join(new_labels)}."
            return make_failure("changed", message, is_conclusive=has_changed)
        is_unclassified = observation.unclassified_fraction >= _MIN_UNCLASSIFIED_FRACTION
        if has_changed and (is_unclassified or not has_labels):
            return make_failure(
                "changed", "A new, unclassified source has appeared.", is_conclusive=False
            )
        return PASSED

    def report_interference(self) -> CheckResult:
        """Return the failure of the `rejected` check."""
        message = (
            "Interference has persisted for hours: the rejected pulse rate is "
            f"{self.observation.rejected_hz:,.0f} per second, "
            f"against {self.baseline_rejected_hz:,.0f} in the baseline."
        )
        return make_failure("changed", message, is_conclusive=False)

    def format_qm(self) -> str:
        """Return a phrase that states the observed Qm."""
        bound = "≥ " if self.observation.is_clipped else ""
        return f"Qm is {bound}{format_magnitude(self.observation.qm, self.reading)}"

    def select_levels(self) -> list[tuple[BaselineLevel, float]]:
        """Return the levels that apply with their tolerances, the most specific first.

        The overall level always applies. It detects deterioration that a band's own level has
        absorbed, because that band was first encountered later.
        """
        levels, band = self.baseline.levels, self.observation.band
        # A drive's speed sets its voltage, which changes the discharges per edge.
        if has_load_or_temperature(band) or (self.observation.edges and band != OVERALL_BAND):
            tolerance = _OTHER_BAND_TOLERANCE
        else:
            tolerance = (
                _OTHER_BAND_TOLERANCE**0.5 if any(map(has_load_or_temperature, levels)) else 1
            )
        overall = (self.baseline.overall, tolerance)
        level = levels.get(band)
        has_level = band != OVERALL_BAND and level is not None and level.is_complete
        return [(level, 1.0), overall] if level and has_level else [overall]

    def _may_have_moved(self) -> bool:
        """Return whether a source that moved between channels explains any change of pattern."""
        limit_hz = ADDED_SOURCE_RATE_FACTOR * max(self.baseline.overall.rate_hz, MIN_RATE_HZ)
        return self.observation.is_ambiguous and self.observation.rate_lower_bound_hz < limit_hz

    def _has_other_threshold(self) -> bool:
        low, high = sorted((self.baseline.min_magnitude, self.observation.min_magnitude))
        return high > _MAX_THRESHOLD_RATIO * low

    def _estimate_clipped_gain(self) -> float:
        """Return the gain that would lift as many of the baseline's pulses to the input range."""
        pulses, overall = self.reading.pulses, self.baseline.overall
        if (heights := self.baseline.heights) is None:
            return 0
        clipped_hz = self.observation.rate_hz * min((pulses.clipped or 0) / max(pulses.count, 1), 1)
        fraction = min(clipped_hz / max(overall.rate_hz, MIN_RATE_HZ), 1)
        return self.observation.qm / heights.find_magnitude(fraction * heights.total)

    def _format_rates(self, level: BaselineLevel) -> str:
        unit, divisor = ("cycle", hz) if (hz := self.baseline.supply_hz) else ("second", 1)
        if self.baseline.drive and self.observation.edges:
            unit, divisor = "1,000 edges", self.baseline.drive.edge_rate_hz / 1000
        rates = (
            f"{float(f'{hz / divisor:.3g}'):g}" for hz in (self.observation.rate_hz, level.rate_hz)
        )
        return "{} per {unit}, against {} in the baseline".format(*rates, unit=unit)
