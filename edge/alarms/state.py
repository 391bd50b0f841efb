"""The alarm state that a channel carries from one window to the next, apart from its baseline."""

import math
from typing import Any

from pydantic import Field, model_validator

from edge.alarms.baseline import DailyTotals, StoredState
from edge.alarms.debounce import Occurrence
from edge.alarms.edge_activity import PROVEN_LARGE_PROBABILITY, EdgeActivity, compute_count_bound
from edge.alarms.observation import Observation
from edge.alarms.phasors import PhasorSum
from edge.common.time_units import DAY_S, HOUR_S
from edge.formats.alarm import AlarmKind
from edge.formats.coincidence import PHASE_TO_PHASE
from edge.formats.faults import Fault
from edge.formats.reading import Reading

INITIAL_SCORE_COUNT = 6
"""This many scores establish the starting level of a replacement aging model."""
_MAX_BURST_S = 6 * HOUR_S
"""Interference can excuse a failed comparison for this long at most."""
_DEFECT_LABELS = ("floating", PHASE_TO_PHASE, "slot", "surface")
"""These sources are defects at any level."""
_MIN_DEFECT_LEAD = 3
"""A defect must be labelled in this many more windows than not, as single labels can be wrong."""
_MIN_CLASSIFIABLE_PULSES = 100
"""Fewer pulses often get no label, whatever their source."""
_ACCUMULATED_PULSES = 300
"""Phasors accumulate over windows up to this many pulses, which reveals a sparse discharge."""
_ACCUMULATED_EDGES = 2e6
"""Counts accumulate over this many edges, which reveals discharge on 1 in 10,000 of them."""
_ACCUMULATION_TIME_S = DAY_S
"""The accumulated phasors decay with this time constant."""


class EvaluatorState(StoredState):
    """The part of a channel's alarm state that changes with every window."""

    monotonic_s: float | None = Field(default=None, alias="steady_s")
    """The start of the latest window."""
    elapsed_s: float = 0
    """The interval between the latest two windows."""
    window_index: int = 0
    debounce_counts: dict[AlarmKind, int] = Field(default={}, alias="votes")
    occurrences: dict[AlarmKind, list[Occurrence]] = Field(default={})
    day: DailyTotals | None = None
    unknown_fraction: float = Field(default=0, alias="blindness")
    """The duration of the unknown condition, as a fraction of its timeout."""
    interference_s: float = Field(default=0, alias="disturbed_s")
    """The duration of the current interference burst."""
    phasors: PhasorSum = PhasorSum()
    """The last `_ACCUMULATED_PULSES` pulses, or the last window if it has more."""
    observed_count: float = 0
    expected_count: float = 0
    """The pulses of the last few windows, and the number that the baseline predicts for them."""
    edge_count: float = 0
    large_count: float = 0
    chance_count: float = 0
    """The sums of these `EdgeActivity` fields over about the last `_ACCUMULATED_EDGES` edges."""
    sensor_fault: Fault | None = None
    """The fault that a fall in activity indicated in the previous window."""
    defect_counts: dict[str, int] = Field(default={})
    """For each defect, an up/down counter that saturates at twice `_MIN_DEFECT_LEAD`."""
    unclassified_windows: int = 0
    """The number of consecutive windows in which the dominant discharge had no label."""
    scored_by: str | None = None
    """The last aging model that gave a score."""
    aging_model: str | None = None
    initial_scores: list[float] | None = Field(default=None, alias="first_scores")
    """The first tracked scores of an aging model that replaced another."""
    source_model: str | None = None
    model_change_rate_hz: float | None = Field(default=None, alias="renamed_at_hz")
    """The pulse rate when one source model replaced another."""
    is_baseline_accepted: bool = False
    """Whether a person has accepted that the new baseline differs from the previous one."""
    is_baseline_provisional: bool = False
    """Whether the baseline was learned before the fleet had returned the asset's record."""

    @model_validator(mode="before")
    @classmethod
    def _migrate_phase_histogram(cls, stored: dict[str, Any]) -> dict[str, Any]:
        # Its 16 sectors had no polarity. The next few hundred pulses replace it.
        return (
            {key: value for key, value in stored.items() if key != "pooled"}
            if isinstance(stored, dict)
            else stored
        )

    @property
    def is_in_burst(self) -> bool:
        """Whether recent interference makes the accepted pulses unreliable too."""
        return 0 < self.interference_s < _MAX_BURST_S

    @property
    def persistent_defects(self) -> list[str]:
        """The defects that most of the recent windows were labelled with."""
        return [label for label, count in self.defect_counts.items() if count >= _MIN_DEFECT_LEAD]

    def exceeds_edge_probability(self, probability: float) -> bool:
        """Return whether recent windows together have more large pulses per edge than this."""
        expected_count = probability * self.edge_count + self.chance_count
        return self.large_count > compute_count_bound(expected_count)

    def advance_clock(self, monotonic_s: float) -> float:
        """Count a window that starts at `monotonic_s`, and return the time that it represents."""
        elapsed_s = 0 if self.monotonic_s is None else max(monotonic_s - self.monotonic_s, 0)
        # Downtime counts as an hour at most, whereas a regularly long interval counts in full.
        step_s = min(elapsed_s, max(self.elapsed_s, HOUR_S))
        self.monotonic_s, self.elapsed_s = monotonic_s, elapsed_s
        self.window_index += 1
        return step_s

    def advance_burst(self, step_s: float | None) -> None:
        """Extend the interference burst by `step_s`, or end it if that is None."""
        self.interference_s = 0 if step_s is None else self.interference_s + max(step_s, 1e-3)

    def accumulate_phases(self, observation: Observation, step_s: float) -> None:
        """Add a window's pulses to `phasors`, in place of the oldest ones."""
        free_capacity = max(_ACCUMULATED_PULSES - observation.phasors.pulse_count, 0)
        weight = min(
            math.exp(-step_s / _ACCUMULATION_TIME_S),
            free_capacity / max(self.phasors.pulse_count, 1),
        )
        self.phasors = self.phasors.add_weighted(observation.phasors, weight)

    def accumulate_edges(self, edges: EdgeActivity) -> None:
        """Add a window's counts. One that fails by itself is capped, so that it fades quickly."""
        weight = max(1 - edges.edge_count / _ACCUMULATED_EDGES, 0)
        count = min(edges.large_count, edges.compute_bound(PROVEN_LARGE_PROBABILITY))
        self.edge_count = round(weight * self.edge_count + edges.edge_count, 3)
        self.large_count = round(weight * self.large_count + count, 3)
        self.chance_count = round(weight * self.chance_count + edges.chance_count, 3)

    def count_labels(self, observation: Observation) -> None:
        """Count the window's defect labels, or that its discharge has no label."""
        for label in _DEFECT_LABELS:
            step = 1 if label in observation.confident_labels else -1
            if (count := self.defect_counts.pop(label, 0) + step) > 0:
                self.defect_counts[label] = min(count, 2 * _MIN_DEFECT_LEAD)
        has_source = observation.pulse_count >= _MIN_CLASSIFIABLE_PULSES and (
            observation.phasors.is_correlated
            or bool(observation.edges and observation.edges.has_discharge)
        )
        is_unclassified = has_source and not observation.discharge_labels
        self.unclassified_windows = self.unclassified_windows + 1 if is_unclassified else 0

    def record_models(self, reading: Reading, observation: Observation) -> None:
        """Record a change of model, so that it raises no alarm by itself."""
        aging = reading.aging
        if self.aging_model not in (None, aging.model):
            self.initial_scores = []
        if self.source_model not in (None, reading.source_model):
            self.model_change_rate_hz = observation.rate_hz
        self.aging_model, self.source_model = aging.model, reading.source_model
        if aging.score is not None:
            self.scored_by = aging.model
        if aging.tracked is not None and self.initial_scores is not None:
            self.initial_scores = [*self.initial_scores, aging.tracked][:INITIAL_SCORE_COUNT]
