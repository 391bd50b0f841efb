"""Measure simulated inverter-fed motors, and compare the results with the ground truth."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from edge.alarms.baseline import Baseline
from edge.alarms.evaluator import AlarmEvaluator
from edge.alarms.state import EvaluatorState
from edge.analysis import measure_chunks
from edge.common.time_units import DAY_S
from edge.config.alarms import AlarmSettings
from edge.config.meter import MeterSettings, SensorSettings
from edge.diagnosis.reading import FixedModel, diagnose_measurement
from edge.diagnosis.sources.model import load_starter_source_model
from edge.measurement.measurement import Measurement
from edge.simulation.inverter.recording import Discharges, Recording, Scenario

_MATCH_TOLERANCE_S = 120e-9
"""A discharge's largest lobes are within this time of its peak."""
_COMMISSIONING_EDGE_COUNT = 6000
_COMMISSIONING_SEED_OFFSET = 500_000
_MIN_WINDOW_S = 0.2


@dataclass(frozen=True)
class Trial:
    """A recording, and its measurement as one window on each channel."""

    recording: Recording
    measurements: list[Measurement]

    @property
    def inverter(self):
        return self.measurements[0].inverter

    @cached_property
    def pulse_times_s(self) -> np.ndarray:
        """The sorted times of the pulses that count as discharge, on any channel."""
        times_s = [
            item.pulses.time_s[
                ~item.pulses.rejected & (np.abs(item.pulses.amplitude) >= (item.floor or 0))
            ]
            for item in self.measurements
        ]
        return np.sort(np.concatenate(times_s))

    @property
    def is_detected(self) -> np.ndarray:
        """Whether a pulse matches each true discharge."""
        return _has_match(self.recording.discharges["time_s"], self.pulse_times_s)

    @property
    def false_count(self) -> int:
        """The number of pulses that match no true discharge."""
        is_true = _has_match(self.pulse_times_s, self.recording.discharges["time_s"])
        return int(np.count_nonzero(~is_true))

    @property
    def probability_error(self) -> float:
        """The reported minus the true probability per edge, or NaN if none is reported."""
        if self.inverter is None or self.inverter.probability is None:
            return math.nan
        expected = len(self.recording.discharges) / len(self.recording.edges)
        return self.inverter.probability - expected

    @property
    def qm_error(self) -> float:
        """The relative error of the larger Qm, or NaN if none is reported."""
        peaks_mv, summary = self.recording.discharges["peak_mv"], self.measurements[0].summary
        rank = math.ceil(10 * self.recording.duration_s)
        expected = max(np.sort(sign * peaks_mv)[-rank] for sign in (1, -1))
        return (max(summary.qm_pos or 0, summary.qm_neg or 0) or math.nan) / expected - 1

    @property
    def phase_error_deg(self) -> float:
        """The RMS error of the pulses' phases around their mean error, or NaN without phases."""
        pulses = self.measurements[0].pulses
        pulses = pulses[np.isfinite(pulses.phase_deg)]
        if not len(pulses):
            return math.nan
        cycles = self.recording.scenario.drive.compute_cycles(pulses.time_s)
        errors = np.exp(2j * np.pi * (pulses.phase_deg / 360 - cycles))
        return float(np.sqrt(np.mean(np.angle(errors / errors.mean(), deg=True) ** 2)))


def _has_match(times_s: np.ndarray, candidates_s: np.ndarray) -> np.ndarray:
    first = np.searchsorted(candidates_s, times_s - _MATCH_TOLERANCE_S)
    return np.searchsorted(candidates_s, times_s + _MATCH_TOLERANCE_S) > first


def compute_duration_s(scenario: Scenario, edge_count: int) -> float:
    """Return a window length that has about `edge_count` edges, and is long enough for a Qm."""
    return round(max(edge_count / (6 * scenario.drive.actual_carrier_hz), _MIN_WINDOW_S), 1)


def run_trial(
    scenario: Scenario,
    duration_s: float,
    seed: int,
    sensors: dict[str, SensorSettings] | None = None,
) -> Trial:
    """Simulate and measure one window. Without `sensors`, all settings are the defaults."""
    recording = Recording(scenario, duration_s, seed)
    settings = MeterSettings(window_s=duration_s, sensors=sensors or {})
    return Trial(recording, list(measure_chunks(recording.generate_chunks(), settings)))


def commission_sensors(scenario: Scenario, seed: int) -> dict[str, SensorSettings]:
    """Return settings with the edge models of a separate, discharge-free recording."""
    healthy = replace(scenario, discharges=Discharges())
    duration_s = compute_duration_s(healthy, _COMMISSIONING_EDGE_COUNT)
    trial = run_trial(healthy, duration_s, seed + _COMMISSIONING_SEED_OFFSET)
    return {item.channel: SensorSettings(edge_model=item.edge_model) for item in trial.measurements}


@dataclass(frozen=True)
class Week:
    """The condition of each window of a week, and the kinds of alarm that were confirmed."""

    states: list[str]
    alarms: set[str]


def run_week(
    scenario: Scenario,
    seed: int,
    window_count: int,
    window_s: float,
    onset_day: float = math.inf,
    *,
    is_commissioned: bool = True,
) -> Week:
    """Evaluate `window_count` windows of a 400 V motor that are spread over a week.

    Speed and load change on average every fourth window, and a tenth of the windows are on a speed
    ramp. The discharges of `scenario` start on `onset_day`. Unless `is_commissioned`, each
    window learns its own edge model.
    """
    rng = np.random.default_rng(seed)
    sensors = commission_sensors(scenario, seed) if is_commissioned else None
    evaluator = AlarmEvaluator(AlarmSettings(rated_voltage_v=400), Baseline(), EvaluatorState())
    source_runner, drive = FixedModel(load_starter_source_model()), scenario.drive
    week = Week([], set())
    for day in np.linspace(0, 7, window_count):
        if rng.random() < 0.25:
            drive = replace(drive, supply_hz=rng.uniform(15, 60), load=rng.uniform(0.1, 1.1))
        ramp_hz_per_s = rng.uniform(-5, 5) if rng.random() < 0.1 else 0.0
        current = replace(
            scenario,
            drive=replace(drive, supply_ramp_hz_per_s=ramp_hz_per_s),
            discharges=scenario.discharges if day >= onset_day else Discharges(),
        )
        measurement = run_trial(current, window_s, rng.integers(2**32), sensors).measurements[0]
        reading = diagnose_measurement(measurement, source_runner).reading
        evaluation = evaluator.evaluate(reading, measurement.pattern, day * DAY_S)
        week.states.append(evaluation.window_condition.state)
        week.alarms.update(evaluation.confirmed)
    return week
