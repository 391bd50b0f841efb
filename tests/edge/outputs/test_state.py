"""Which relays each state of the pipeline energizes."""

import pytest

from edge.config.meter import MeterSettings
from edge.formats.checks import Check
from edge.formats.signals import QualityReason
from tests.support.outputs import ScriptedOutputs, make_alarm

ALL_RELAYS = ["health", "watch", "act"]
NO_BASELINE = {"level": Check(status="not_evaluable", reason="no_baseline")}


@pytest.mark.parametrize(
    ("state", "changes", "expected"),
    [
        ("ok", {}, ALL_RELAYS),
        ("ok", {"health_faults": ["broker_refusing"]}, ALL_RELAYS),
        ("watch", {}, ["health", "act"]),
        ("watch", {"checks": NO_BASELINE}, ["act"]),
        ("act", {"checks": NO_BASELINE}, ["health"]),
        ("act", {"faults": ["sensor_dead"]}, []),
        ("unknown", {"faults": ["sensor_dead"]}, ["watch", "act"]),
        ("unknown", {"faults": ["noise"]}, ["watch", "act"]),
        ("unknown", {"checks": NO_BASELINE}, ["watch", "act"]),
        ("unknown", {"faults": ["motor_stopped"], "checks": NO_BASELINE}, ALL_RELAYS),
        ("unknown", {"checks": {"level": Check(status="failed", reason="changed")}}, ALL_RELAYS),
        ("ok", {"alarms": [make_alarm("act", channel="C")]}, ["health"]),
        ("ok", {"alarms": [make_alarm("act", suspended=True)]}, ALL_RELAYS),
        ("ok", {"alarms": [make_alarm("act", origin="simulated")]}, ALL_RELAYS),
    ],
)
def test_relays_follow_the_reading(state, changes, expected):
    outputs = ScriptedOutputs()
    assert outputs.list_energized() == []
    outputs.store_reading(state, **changes)
    assert outputs.list_energized() == expected


def test_health_needs_every_channel_except_an_antenna():
    outputs = ScriptedOutputs("ABC", sensors={"B": {"antenna": True}})
    outputs.store_reading()
    assert outputs.list_energized() == ["watch", "act"]
    assert outputs.state.take_snapshot().condition.value is None
    outputs.store_reading(channel="C")
    assert outputs.list_energized() == ALL_RELAYS


def test_simulated_data_energizes_no_relay_by_default():
    outputs = ScriptedOutputs(origin="simulated")
    outputs.store_reading()
    assert outputs.list_energized() == []
    assert outputs.list_energized(follow_simulation=True) == ALL_RELAYS


def test_readings_that_stop_release_the_relays_although_the_loop_runs():
    outputs = ScriptedOutputs(window_s=10, every_s=100)
    outputs.store_reading()
    outputs.advance_loop(330)
    assert outputs.list_energized() == ALL_RELAYS
    outputs.advance_loop(1)
    assert outputs.list_energized() == []
    snapshot = outputs.state.take_snapshot()
    assert (snapshot.heartbeat, snapshot.condition.reason) == (3, QualityReason.STALE)


def test_restart_holds_the_relays_only_until_its_timeout():
    outputs = ScriptedOutputs()
    outputs.store_reading()
    outputs.state.announce_restart()
    outputs.store_reading("unknown", faults=["no_scope"])
    outputs.now_s += 19
    assert outputs.list_energized() == ALL_RELAYS
    outputs.now_s += 2
    assert outputs.list_energized() == []
    outputs.advance_loop(0)
    outputs.store_reading("unknown", faults=["no_scope"])
    assert outputs.list_energized() == ["watch", "act"]


def test_restart_does_not_delay_an_alarm():
    outputs = ScriptedOutputs()
    outputs.store_reading()
    outputs.state.announce_restart()
    outputs.store_reading("act", [make_alarm("act")], faults=["clipping"])
    assert "act" not in outputs.list_energized()


def test_longer_window_does_not_make_the_previous_reading_stale():
    outputs = ScriptedOutputs(window_s=10)
    outputs.store_reading()
    outputs.state.start_pipeline(MeterSettings(window_s=600))
    outputs.advance_loop(610)
    assert outputs.list_energized() == ALL_RELAYS
