"""The states, ages and signals that are derived from the fleet store."""

import time
from datetime import UTC, datetime

import pytest

from edge.formats.signals import ConditionCode, MonitorHealth, QualityReason
from harness.fleet import (
    make_alarm_message,
    make_reading_message,
    make_status_message,
    run_collector,
)
from harness.mosquitto import wait_until
from harness.sample_fleet import populate_sample_fleet
from host.collector.ingestion import ingest_messages
from host.fleet.loader import load_motor, load_ranked_motors
from host.fleet.signals import load_fleet_signals
from host.store.collectors import HEARTBEAT_TIMEOUT_MS, Heartbeat, load_collector_state
from host.store.database import get_time_ms, open_store
from host.web.app import create_app

WINDOW_S = 10
TIMEOUT_S = 60
"""Three windows and the grace period."""


@pytest.fixture
def sqlite_store(tmp_path):
    with open_store(str(tmp_path / "fleet.db")) as store:
        yield store


@pytest.fixture
def advance_clock(monkeypatch):
    """Stop the store's clock, and return a function that advances it and returns its time in s."""
    now_ns = time.time_ns() // 10**9 * 10**9
    monkeypatch.setattr("time.time_ns", lambda: now_ns)

    def advance(duration_s=0):
        nonlocal now_ns
        now_ns += duration_s * 10**9
        return now_ns // 10**9

    return advance


def make_window(seq, end_s, **changes):
    return make_reading_message(seq=seq, time_s=end_s - WINDOW_S, **changes)


def make_status_at(time_s, **changes):
    return make_status_message(time=datetime.fromtimestamp(time_s, UTC), **changes)


def load_signals(store):
    (signals,) = load_fleet_signals(store, get_time_ms()).motors
    return signals


def test_each_appliance_has_the_quality_of_its_state(store):
    populate_sample_fleet(store)
    actual = {
        item.motor.device: (item.state, *item.condition[:2], item.health)
        for item in load_fleet_signals(store, get_time_ms()).motors
    }
    assert actual == {
        "healthy": ("ok", ConditionCode.OK, QualityReason.GOOD, MonitorHealth.NORMAL),
        "alarming": ("act", ConditionCode.ACT, QualityReason.GOOD, MonitorHealth.NORMAL),
        "dead-sensor": ("unknown", None, QualityReason.SENSOR_FAILURE, MonitorHealth.FAILURE),
        "offline": ("silent", None, QualityReason.OFFLINE, MonitorHealth.FAILURE),
    }


@pytest.mark.parametrize("offset_ms", [HEARTBEAT_TIMEOUT_MS + 1, -HEARTBEAT_TIMEOUT_MS - 1])
def test_every_signal_is_bad_without_a_recent_heartbeat(sqlite_store, advance_clock, offset_ms):
    populate_sample_fleet(sqlite_store)
    fleet = load_fleet_signals(sqlite_store, get_time_ms() + offset_ms)
    assert fleet.collector.error == "no collector is running."
    assert sorted(item.state for item in fleet.motors) == ["act", "silent", "silent", "silent"]
    for item in fleet.motors:
        assert (item.condition.value, item.health) == (None, MonitorHealth.FAILURE)
        assert {state.value for state in item.channels[0].values.values()} == {None}


def test_one_working_collector_suffices(sqlite_store):
    Heartbeat().start_session(sqlite_store)
    Heartbeat().write(sqlite_store, "cannot connect.")
    assert load_collector_state(sqlite_store, get_time_ms()).error is None


def test_store_shows_a_lost_broker_and_a_stopped_collector(broker, sqlite_store):
    def load_error():
        return load_collector_state(sqlite_store, get_time_ms()).error

    with run_collector(broker, sqlite_store.name):
        assert load_error() is None
        broker.stop()
        wait_until(lambda: str(broker.port) in (load_error() or ""))
        broker.start()
        wait_until(lambda: load_error() is None)
    assert load_error() == "the collector has stopped."


@pytest.mark.parametrize("is_online", [False, True], ids=["last will", "no last will"])
def test_queued_reading_has_its_true_age(store, advance_clock, is_online):
    now_s = advance_clock()
    ingest_messages(store, [make_status_at(now_s), make_window(1, now_s)])
    death_s = advance_clock(30)
    queued = [make_window(2, death_s), make_status_at(death_s)]
    advance_clock(150)
    Heartbeat().start_session(store)
    ingest_messages(store, queued + ([] if is_online else [make_status_message(online=False)]))
    for _ in range(2):
        signals = load_signals(store)
        assert (signals.age_s, signals.state, signals.condition.value) == (150, "silent", None)
        assert signals.reason.endswith("Its last reading came 2 minutes ago.")
        Heartbeat().start_session(store)


@pytest.mark.parametrize("clock_error_s", [0, -86_400, 86_400])
def test_age_is_independent_of_the_clock_of_the_appliance(
    sqlite_store, advance_clock, clock_error_s
):
    Heartbeat().start_session(sqlite_store)
    clock_s = advance_clock() + clock_error_s
    ingest_messages(sqlite_store, [make_status_at(clock_s), make_window(1, clock_s - 3600)])
    backlog = load_signals(sqlite_store)
    assert (backlog.age_s, backlog.condition.reason) == (3600, QualityReason.STALE)
    ingest_messages(sqlite_store, [make_window(2, clock_s)])
    advance_clock(5)
    live = load_signals(sqlite_store)
    assert (live.age_s, live.condition.value) == (5, ConditionCode.OK)


def test_appliance_without_readings_becomes_silent_even_if_it_reconnects(store, advance_clock):
    ingest_messages(store, [make_status_message()])
    advance_clock(TIMEOUT_S)
    ingest_messages(store, [make_status_message(connection="d")])
    assert load_motor(store, get_time_ms(), "box").state == "unknown"
    advance_clock(1)
    motor = load_motor(store, get_time_ms(), "box")
    assert (motor.state, motor.needs_attention) == ("silent", True)
    assert motor.reason == "The appliance came online 61 seconds ago, and has sent no reading."


def test_stale_channel_rules_out_ok(sqlite_store, advance_clock):
    ingest_messages(sqlite_store, [make_window(1, advance_clock(), channel="B")])
    ingest_messages(sqlite_store, [make_window(2, advance_clock(TIMEOUT_S + 1))])
    Heartbeat().start_session(sqlite_store)
    signals = load_signals(sqlite_store)
    assert (signals.state, signals.reason) == ("unknown", "Channel B has no current reading.")
    assert [channel.values["qm_neg"].value for channel in signals.channels] == [50, None]
    assert signals.condition.value is None


def test_lost_scope_is_bad_before_the_reading_is_stale(sqlite_store):
    Heartbeat().start_session(sqlite_store)
    messages = [make_reading_message(), make_status_message(period_s=600, faults=["no_scope"])]
    ingest_messages(sqlite_store, messages)
    signals = load_signals(sqlite_store)
    assert (signals.state, signals.health) == ("unknown", MonitorHealth.FAILURE)
    assert signals.condition[:2] == (None, QualityReason.DEVICE_FAILURE)


def test_alarm_of_a_channel_without_readings_sets_the_condition(sqlite_store):
    Heartbeat().start_session(sqlite_store)
    ingest_messages(sqlite_store, [make_reading_message(), make_alarm_message(channel="B")])
    signals = load_signals(sqlite_store)
    assert signals.state == "watch"
    assert signals.condition[:2] == (ConditionCode.WATCH, QualityReason.NOT_EVALUATED)


def test_silent_filter_and_count_include_a_motor_at_act(sqlite_store):
    populate_sample_fleet(sqlite_store)
    ingest_messages(sqlite_store, [make_status_message("alarming", online=False)])
    client = create_app(sqlite_store.name, lambda: None).test_client()
    page = client.get("/?state=silent").text
    assert [name in page for name in ("Fan 2", "Pump 4", "Mill 3")] == [True, True, False]
    assert "<b>2</b>Silent" in page
    assert "2 need attention (1 both Act and Silent)" in page


def test_names_are_in_natural_order(sqlite_store):
    names = ["7", "Pump 13", "pump 14", "Pump 103", "Pump ²"]
    messages = (make_reading_message(f"box{-i}", asset=name) for i, name in enumerate(names))
    ingest_messages(sqlite_store, messages)
    assert [motor.name for motor in load_ranked_motors(sqlite_store, get_time_ms())] == names
