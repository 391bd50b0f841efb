"""The condition of inverter-fed motors, from synthetic readings."""

from contextlib import closing
from copy import deepcopy

import numpy as np
import pytest

from edge.alarms.baseline import BASELINE_WINDOWS, Baseline
from edge.alarms.evaluator import AlarmEvaluator
from edge.alarms.persistence import evaluate_and_store_reading
from edge.alarms.record import ChannelState, decode_record, encode_record
from edge.alarms.state import EvaluatorState
from edge.config.alarms import AlarmSettings
from edge.formats.reading import Context, ContextValue
from edge.storage.history import History
from harness.drive_readings import make_drive_window
from harness.factories import LARGE_RETENTION
from harness.motor_trials import STATES

LOW_VOLTAGE = {"rated_voltage_v": 400}
HIGH_VOLTAGE = {"rated_voltage_v": 4160, "qm_act": 1000}


class DriveHarness:
    """Evaluates windows of one drive. Alarms latch, because nobody acknowledges them."""

    def __init__(self, settings, **baseline_window):
        self.evaluator = AlarmEvaluator(AlarmSettings(**settings), Baseline(), EvaluatorState())
        self.rng, self.time_s, self.alarms = np.random.default_rng(0), 0.0, {}
        self.evaluate_windows(BASELINE_WINDOWS + 1, **baseline_window)

    def evaluate_windows(self, window_count=5, every_s=10.0, pulses=(), **window):
        """Return the worst of the last window's state and the alarms' severities."""
        for _ in range(window_count):
            self.time_s += every_s
            reading, pattern = make_drive_window(self.rng, **window)
            summary = reading.pulses.model_copy(update=dict(pulses))
            self.reading = reading.model_copy(update={"pulses": summary, "seq": 1})
            self.last = self.evaluator.evaluate(self.reading, pattern, self.time_s)
            self.alarms |= self.last.confirmed
        severities = [cause.severity for cause in self.alarms.values()]
        return max([self.last.window_condition.state, *severities], key=STATES.index)


@pytest.mark.parametrize("supply_hz", [50.0, None])
@pytest.mark.parametrize("baseline_probability", [0, 0.06])
def test_low_voltage_discharge_on_edges_is_act(supply_hz, baseline_probability):
    motor = DriveHarness(LOW_VOLTAGE, supply_hz=supply_hz, probability=baseline_probability)
    assert motor.evaluate_windows(probability=0.06, supply_hz=supply_hz) == "act"
    assert "% of the switching edges" in motor.alarms["discharge"].message


@pytest.mark.parametrize(("carrier_hz", "probability"), [(4000, 7e-4), (250, 1e-3)])
def test_sparse_discharge_accumulates_to_alarm(carrier_hz, probability):
    motor = DriveHarness(LOW_VOLTAGE, carrier_hz=carrier_hz)
    assert motor.evaluate_windows(30, probability=probability, carrier_hz=carrier_hz) == "act"


@pytest.mark.parametrize("supply_hz", [50.0, None])
@pytest.mark.parametrize("settings", [LOW_VOLTAGE, HIGH_VOLTAGE])
@pytest.mark.parametrize(
    ("probability", "peak", "state", "alarms"),
    [
        (8e-4, 6, "ok", []),
        (2e-3, 6, "unknown", []),
        (0.02, 6, "unknown", ["unknown"]),
    ],
)
def test_errors_of_the_edge_model_raise_no_discharge_alarm(
    supply_hz, settings, probability, peak, state, alarms
):
    motor = DriveHarness(settings, supply_hz=supply_hz)
    window = {"probability": probability, "peak": peak, "supply_hz": supply_hz}
    result = motor.evaluate_windows(30, 3600, **window)
    assert list(motor.alarms) == alarms
    assert alarms or result == state


def test_rare_large_pulses_on_edges_are_unknown():
    motor = DriveHarness(LOW_VOLTAGE)
    assert (motor.evaluate_windows(30, 3600, probability=2e-4), motor.alarms) == ("unknown", {})


def test_frequent_discharge_under_the_sensitivity_is_act():
    assert DriveHarness(LOW_VOLTAGE).evaluate_windows(probability=0.06, peak=6) == "act"


@pytest.mark.parametrize(
    "inverter",
    [{"edge_magnitude": 8000, "sensitivity": 1200}, {"probability": None, "sensitivity": None}],
)
def test_remainder_of_unfiltered_edges_is_unknown(inverter):
    motor = DriveHarness(LOW_VOLTAGE, inverter=inverter)
    assert motor.evaluate_windows(30, 3600, inverter=inverter, probability=0.2) == "unknown"
    assert "high-pass" in motor.last.window_condition.reason
    assert motor.alarms == {}


def test_discharge_without_rated_voltage_is_watch():
    motor = DriveHarness({})
    assert motor.evaluate_windows() == "ok"
    assert DriveHarness({}, probability=0.06).evaluate_windows(probability=0.06) == "watch"


@pytest.mark.parametrize("has_phase", [True, False])
@pytest.mark.parametrize(("settings", "probability"), [(LOW_VOLTAGE, 0), (HIGH_VOLTAGE, 0.01)])
def test_healthy_week_of_speed_and_carrier_changes_stays_ok(settings, probability, has_phase):
    motor = DriveHarness(settings, probability=probability, supply_hz=50.0 if has_phase else None)
    for _ in range(7 * 24):
        window = {
            "carrier_hz": float(motor.rng.choice([500, 2000, 4000, 16_000])),
            "supply_hz": motor.rng.uniform(10, 90) if has_phase else None,
            "probability": probability * motor.rng.uniform(0.65, 1.35),
            "peak": 24 * motor.rng.uniform(0.8, 1.2),
        }
        assert motor.evaluate_windows(1, 3600, **window) == "ok", motor.last


@pytest.mark.parametrize("supply_hz", [50.0, None])
@pytest.mark.parametrize(
    ("before", "after", "kind", "severity"),
    [
        (0.01, {"probability": 0.04}, "rate", "watch"),
        (0.01, {"probability": 0.08, "carrier_hz": 500}, "rate", "act"),
        (0.01, {"probability": 0.01, "peak": 70}, "level", "watch"),
        (0, {"probability": 0.01}, "rate", "act"),
        (0.4, {"probability": 0.9}, "rate", "watch"),
    ],
)
def test_high_voltage_is_compared_per_edge(supply_hz, before, after, kind, severity):
    drive = {"supply_hz": supply_hz, "carrier_hz": 500 if before > 0.1 else 4000}
    motor = DriveHarness(HIGH_VOLTAGE, probability=before, **drive)
    motor.evaluate_windows(**drive | after)
    assert motor.alarms[kind].severity == severity
    assert kind != "rate" or "per 1,000 edges" in motor.alarms[kind].message


def test_high_voltage_discharge_needs_a_limit_for_ok():
    motor = DriveHarness({"rated_voltage_v": 4160}, probability=0.01)
    assert (motor.evaluate_windows(probability=0.01), motor.alarms) == ("unknown", {})
    assert motor.last.checks["defect"].reason == "unclassified_source"


@pytest.mark.parametrize(
    ("settings", "unit", "edge_magnitude", "sensitivity", "state"),
    [
        (LOW_VOLTAGE, None, 80, 12, "ok"),
        (LOW_VOLTAGE, None, 8000, 1200, "unknown"),
        (LOW_VOLTAGE, None, 400, 70, "unknown"),
        (LOW_VOLTAGE, None, 80, None, "unknown"),
        (LOW_VOLTAGE, "mV", 10, 12, "ok"),
        (LOW_VOLTAGE, "mV", 2000, 50, "unknown"),
        (LOW_VOLTAGE, "pC", 2000, 90, "ok"),
        (LOW_VOLTAGE, "pC", 2000, 300, "unknown"),
        ({"rated_voltage_v": 4160}, "pC", 2000, 300, "ok"),
        ({"rated_voltage_v": 4160}, "pC", 200_000, 18_000, "unknown"),
        ({"rated_voltage_v": 4160, "qm_watch": 20_000}, "pC", 200_000, 18_000, "ok"),
        ({"rated_voltage_v": 4160, "qm_watch": 200}, "pC", 2000, 300, "unknown"),
    ],
)
def test_poor_sensitivity_names_front_end(settings, unit, edge_magnitude, sensitivity, state):
    inverter = {"edge_magnitude": edge_magnitude, "sensitivity": sensitivity}
    motor = DriveHarness(settings, unit=unit, inverter=inverter)
    assert motor.evaluate_windows(5, 86_400, unit=unit, inverter=inverter) == state
    assert ("high-pass" in motor.last.window_condition.reason) == (state == "unknown")
    assert (motor.last.checks["level"].status == "passed") == (state == "ok")
    assert motor.alarms == {}


def test_poor_sensitivity_does_not_hide_visible_discharge():
    inverter = {"edge_magnitude": 8000, "sensitivity": 1200}
    motor = DriveHarness(LOW_VOLTAGE, inverter=inverter)
    assert motor.evaluate_windows(inverter=inverter, probability=0.01, peak=2000) == "act"


RUNNING = Context(load=ContextValue(value=80))


@pytest.mark.parametrize(
    ("window", "reason", "raises_alarm"),
    [
        ({"inverter": {"edge_magnitude": 20}}, "edges_shrunk", True),
        ({"inverter": None}, "edges_lost", True),
        ({"inverter": None, "supply_hz": None, "context": RUNNING}, "edges_lost", True),
        ({"inverter": None, "supply_hz": None}, "motor_stopped", False),
        ({"inverter": None, "quality": ["fixed_frequency"]}, "motor_stopped", False),
        ({"inverter": {"sensitivity": None}}, "sensitivity_lost", True),
        ({"inverter": {"edge_model": "learned"}}, "edge_model_lost", True),
    ],
)
def test_fault_is_unknown_and_times_out(window, reason, raises_alarm):
    motor = DriveHarness(LOW_VOLTAGE, inverter={"edge_model": "commissioned"})
    assert motor.evaluate_windows(**window) == "unknown"
    assert motor.last.checks["discharge"].reason == reason
    motor.evaluate_windows(28, 3600, **window)
    assert list(motor.alarms) == (["unknown"] if raises_alarm else [])


def test_random_interference_on_edges_is_no_discharge():
    motor = DriveHarness(LOW_VOLTAGE, pulses={"rejected": 5000})
    window = {"probability": 1e-3, "pulses": {"rejected": 5000, "rejected_concentration": 0.0}}
    motor.evaluate_windows(**window)
    assert "discharge" not in motor.alarms


def test_baseline_without_drive_is_not_compared_per_edge():
    motor = DriveHarness(HIGH_VOLTAGE, inverter=None, probability=0.5, peak=80)
    assert motor.evaluate_windows(probability=0.01) == "unknown"
    assert motor.last.checks["rate"].reason == "no_drive_baseline"
    assert motor.evaluate_windows(probability=0.01, peak=240) == "watch"


def test_rebaselining_compares_per_edge_and_the_record_keeps_the_drive(tmp_path):
    rng, settings = np.random.default_rng(0), AlarmSettings(**HIGH_VOLTAGE)
    with closing(History(tmp_path, "box", create=True)) as history, history.transaction():

        def store_windows(**window):
            for _ in range(BASELINE_WINDOWS + 1):
                time_s = 10 + (history.get_last_timestamps() or [0])[0]
                reading = evaluate_and_store_reading(
                    history, settings, *make_drive_window(rng, **window), time_s, LARGE_RETENTION
                )
            return reading

        assert store_windows(probability=0.01, carrier_hz=1000).condition.state == "ok"
        assert store_windows(probability=0.01, carrier_hz=8000, setup=2).condition.state == "ok"
        reading = store_windows(probability=0.05, carrier_hz=1000, setup=3)
        assert [alarm.kind for alarm in history.alarms.list_active()] == ["baseline"]
    baseline = DriveHarness(HIGH_VOLTAGE, probability=0.01).evaluator.baseline
    record = encode_record(reading, ChannelState(baseline=baseline))
    assert decode_record(record).baseline.drive == baseline.drive


@pytest.mark.parametrize("seed", range(12))
def test_worse_motor_never_has_better_condition(seed):
    rng = np.random.default_rng(seed)
    probability = rng.choice([0, 1e-3, 0.01])
    motor = DriveHarness(rng.choice([LOW_VOLTAGE, HIGH_VOLTAGE, {}]), probability=probability)
    drive = {
        "carrier_hz": float(rng.choice([250, 1000, 4000])),
        "supply_hz": rng.choice([None, 20.0, 50.0]),
        "inverter": rng.choice([{}, {"sensitivity": None}, {"edge_magnitude": 20}]),
    }
    states = [
        deepcopy(motor).evaluate_windows(
            probability=max(probability, 1e-4) * factor, peak=24 * factor**0.5, **drive
        )
        for factor in (1, 2, 5, 20, 90)
    ]
    assert states == sorted(states, key=STATES.index)
    assert states[-1] != "ok"
