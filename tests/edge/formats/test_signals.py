"""The exported signals: no withheld value, fault or stale reading may look like a healthy one."""

from typing import get_args

import pytest

from edge.formats.checks import Check
from edge.formats.faults import Fault
from edge.formats.inverter import Inverter
from edge.formats.reading import Aging, Condition, Context, ContextValue
from edge.formats.signals import (
    SIGNALS,
    ConditionCode,
    MonitorHealth,
    Quality,
    QualityReason,
    SignalValue,
    assess_monitor_health,
    combine_conditions,
    evaluate_signals,
)
from harness.factories import make_reading
from tests.support.outputs import make_alarm

UNKNOWN = Condition(state="unknown", reason="there is no baseline")
INVERTER = Inverter(
    carrier_hz=4000,
    edge_count=1000,
    edge_rate_hz=24_000,
    edge_magnitude=300,
    evaluable_fraction=1,
    sensitivity=4.5,
    probability=0,
    probability_pos=0,
    probability_neg=0,
    delay_s=None,
)


def make_complete_reading(pulse_changes=None, **changes):
    values = {"qm_pos": 40.0, "nqn_pos": 80.0, "nqn_neg": 90.0, "threshold": 3.0}
    values |= {"repeating_magnitude": 55.0, **(pulse_changes or {})}
    defaults = {
        "condition": Condition(state="ok", reason="as in the baseline"),
        "pulses": make_reading().pulses.model_copy(update=values),
        "aging": Aging(score=0.3, tracked=0.25),
        "inverter": INVERTER,
        "voltage_v": 3810.0,
        "context": Context(**dict.fromkeys(Context.model_fields, ContextValue(value=0))),
    }
    return make_reading(**defaults | changes)


def evaluate_reading(reading, alarms=(), age_s=2, is_online=True):
    return evaluate_signals(reading, alarms, age_s=age_s, timeout_s=60, is_online=is_online)


def test_complete_reading_gives_every_signal_with_good_quality():
    signals = evaluate_reading(make_complete_reading())
    assert list(signals) == [signal.name for signal in SIGNALS]
    assert {item[1:] for item in signals.values()} == {(QualityReason.GOOD, "", 2)}
    values = [item.value for item in signals.values()]
    assert values == [1, 0, 0, 40, 61.5, 80, 90, 10, 55, 3, 0.25, 0, 4.5, 50, 3810, 0, 0, 0]


@pytest.mark.parametrize(
    ("has_reading", "options", "expected"),
    [
        (True, {"age_s": 60.1}, QualityReason.STALE),
        (True, {"is_online": False}, QualityReason.OFFLINE),
        (False, {"age_s": None}, QualityReason.NO_READING),
    ],
)
def test_every_signal_is_bad_without_a_current_reading(has_reading, options, expected):
    signals = evaluate_reading(make_complete_reading() if has_reading else None, **options)
    assert {(item.value, item.quality, item.reason) for item in signals.values()} == {
        (None, Quality.BAD, expected)
    }


@pytest.mark.parametrize("fault", get_args(Fault))
@pytest.mark.parametrize("severity", [None, "act"])
def test_value_is_none_exactly_if_quality_is_bad(fault, severity):
    reading = make_complete_reading(faults=[fault], condition=UNKNOWN)
    signals = evaluate_reading(reading, [make_alarm(severity)] if severity else [])
    for item in signals.values():
        assert (item.value is None) == (item.quality is Quality.BAD)
        assert bool(item.message) == (item.quality is not Quality.GOOD)
    assert signals["condition"].value == (severity and ConditionCode.ACT)
    assert signals["active_alarms"].value == (severity and 1)


def test_zero_rate_of_a_detached_sensor_is_bad():
    reading = make_complete_reading({"rate_hz": 0.0}, faults=["sensor_dead"], condition=UNKNOWN)
    signals = evaluate_reading(reading)
    for name in ("condition", "active_alarms", "pulse_rate", "nqn_pos", "edge_probability"):
        assert signals[name][:2] == (None, QualityReason.SENSOR_FAILURE)
    assert signals["supply_frequency"].quality is signals["load"].quality is Quality.GOOD
    alarmed = evaluate_reading(reading, [make_alarm("watch", acknowledged=True)])
    assert alarmed["condition"][:2] == (ConditionCode.WATCH, QualityReason.NOT_EVALUATED)
    assert alarmed["unacknowledged_alarms"].value == 0


def test_clipping_makes_only_the_affected_magnitudes_lower_bounds():
    reading = make_complete_reading({"lower_bounds": ["qm_neg"]}, faults=["clipping"])
    signals = evaluate_reading(reading)
    assert signals["qm_neg"][:2] == (61.5, QualityReason.LOWER_BOUND)
    assert signals["qm_neg"].quality is signals["nqn_neg"].quality is Quality.UNCERTAIN
    assert signals["qm_pos"].quality is signals["pulse_rate"].quality is Quality.GOOD


def test_zero_probability_behind_masking_edges_is_uncertain():
    checks = {"sensitivity": Check(status="not_evaluable", reason="poor_sensitivity")}
    signals = evaluate_reading(make_complete_reading(checks=checks, condition=UNKNOWN))
    assert signals["edge_probability"][:2] == (0, QualityReason.POOR_SENSITIVITY)
    assert signals["edge_sensitivity"][:2] == (4.5, QualityReason.GOOD)


def test_missing_values_have_distinct_reasons():
    signals = evaluate_reading(make_reading(context=Context(load={"value": 80, "stale": True})))
    assert signals["condition"][:3] == (None, QualityReason.CONDITION_UNKNOWN, UNKNOWN.reason)
    assert signals["aging_score"][:3] == (None, QualityReason.WITHHELD, "no model")
    assert signals["qm_pos"].reason is QualityReason.TOO_FEW_PULSES
    assert signals["edge_probability"].reason is QualityReason.NOT_APPLICABLE
    assert signals["load"][:2] == (None, QualityReason.STALE)


@pytest.mark.parametrize(
    ("values", "expected"),
    [([], None), ([1, 1], 1), ([1, None], None), ([None, 2], 2), ([3, 2, None], 3)],
)
def test_motor_is_ok_only_if_every_channel_is(values, expected):
    conditions = [SignalValue(v, QualityReason.GOOD if v else QualityReason.STALE) for v in values]
    assert combine_conditions(conditions).value == expected


@pytest.mark.parametrize(
    ("faults", "is_measuring", "expected"),
    [
        ([], False, MonitorHealth.FAILURE),
        (["motor_stopped"], True, MonitorHealth.NORMAL),
        (["clock_unset"], True, MonitorHealth.MAINTENANCE_REQUIRED),
        (["clock_unset", "noise"], True, MonitorHealth.OFF_SPEC),
        (["noise", "sensor_dead"], True, MonitorHealth.FAILURE),
    ],
)
def test_monitor_health_is_that_of_the_worst_fault(faults, is_measuring, expected):
    assert assess_monitor_health(faults, is_measuring=is_measuring) is expected


def test_every_fault_except_standstill_affects_monitor_health():
    normal = [f for f in get_args(Fault) if not assess_monitor_health([f], is_measuring=True)]
    assert normal == ["motor_stopped"]
