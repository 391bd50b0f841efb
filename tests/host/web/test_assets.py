"""The state of a motor across appliances that get no answer from the fleet, and retirement."""

import shutil
import time
from pathlib import Path

import pytest

from edge.config.broker import BrokerSettings
from edge.errors import InputError
from edge.formats.alarm import Alarm
from edge.formats.messages import build_topic
from edge.uplink.connection import BrokerConnection, MqttMessage
from harness.fleet import make_alarm_message, make_reading_message, make_status_message
from harness.mosquitto import wait_until
from harness.programs import run_program
from host import config
from host.collector.ingestion import ingest_messages
from host.fleet.loader import load_motor, load_ranked_motors
from host.fleet.signals import MotorSignals
from host.rollout.discovery import discover_fleet
from host.rollout.groups import load_groups
from host.rollout.publisher import RetainedPublisher
from host.store import devices
from host.store.collectors import CollectorState
from host.store.database import get_time_ms, open_store
from host.store.devices import add_acknowledgement
from host.store.readings import count_readings
from host.store.retirements import reactivate_device, retire_device


def wait_for_next_ms():
    start_ms = get_time_ms()
    wait_until(lambda: get_time_ms() > start_ms)


def send_reading(store, device, stream, seq, **changes):
    """Ingest an online status and a reading whose baseline is the stream's first reading."""
    wait_for_next_ms()
    changes = {"baseline_seq": 1, "origin": "measured", "time_s": time.time()} | changes
    status = make_status_message(device, stream=stream, connection=stream, revision=seq)
    ingest_messages(store, [status, make_reading_message(device, seq, stream=stream, **changes)])


def send_will(store, device, stream):
    ingest_messages(store, [make_status_message(device, False, stream=stream, connection=stream)])


def list_rows(store):
    motors = load_ranked_motors(store, get_time_ms())
    # The other interfaces must agree with the page in each of these situations.
    for motor in motors:
        expected = None if motor.is_silent else {"ok": 1, "watch": 2, "act": 3}.get(motor.state)
        assert MotorSignals(motor, CollectorState(None, 0)).condition.value == expected
    return [(motor.device, motor.name, motor.state, len(motor.alarms)) for motor in motors]


@pytest.fixture
def alarm(store):
    """Store an offline appliance with a baseline of 50 mV, and return its `act` alarm."""
    send_reading(store, "box", "old", 1)
    send_reading(store, "box", "old", 2, qm=440, state="act")
    message = make_alarm_message(stream="old", severity="act", origin="measured")
    ingest_messages(store, [message])
    send_will(store, "box", "old")
    return Alarm.model_validate_json(message.payload)


@pytest.mark.parametrize("device", ["box", "spare"])
def test_alarm_outlives_its_appliance_until_acknowledged_and_rebaselined(store, alarm, device):
    send_reading(store, device, "new", 1, qm=440)
    assert list_rows(store) == [(device, "pump", "act", 1)]
    send_reading(store, device, "new", 2, qm=440, setup=2)
    assert list_rows(store) == [(device, "pump", "act", 1)]
    add_acknowledgement(store, alarm, "operator", get_time_ms())
    assert list_rows(store) == [(device, "pump", "ok", 0)]


@pytest.mark.parametrize(
    ("changes", "expected_state"),
    [({"qm": 440}, "act"), ({"qm": 150}, "watch"), ({"qm": 60}, "ok"), ({"unit": "pC"}, "unknown")],
)
def test_new_baseline_is_compared_with_the_first_one(store, changes, expected_state):
    send_reading(store, "box", "old", 1)
    send_will(store, "box", "old")
    for stream in ("second", "third"):
        send_reading(store, "box", stream, 1, **changes)
        assert list_rows(store) == [("box", "pump", expected_state, 0)]
        send_will(store, "box", stream)


def test_alarm_stays_listed_while_its_copy_is_being_stored(store, store_url, alarm, monkeypatch):
    send_reading(store, "box", "new", 1)
    list_active_alarms = devices.list_active_alarms

    def list_alarms_then_store_copy(*arguments):
        alarms = list_active_alarms(*arguments)
        with open_store(store_url) as other:
            ingest_messages(other, [make_alarm_message(**alarm.model_dump() | {"stream": "new"})])
        return alarms

    monkeypatch.setattr(devices, "list_active_alarms", list_alarms_then_store_copy)
    assert list_rows(store) == [("box", "pump", "act", 1)]


def test_unnamed_history_continues_the_asset_of_its_device(store, alarm):
    send_reading(store, "spare", "second", 1, qm=440)
    send_will(store, "spare", "second")
    send_reading(store, "spare", "third", 1, qm=440, asset=None)
    assert list_rows(store) == [("spare", "spare", "act", 1)]
    assert load_motor(store, get_time_ms(), "spare").predecessor_conditions
    # This device has been replaced, so it is on another motor now.
    send_reading(store, "box", "fourth", 1, qm=440, asset=None)
    assert list_rows(store) == [("spare", "spare", "act", 1), ("box", "box", "ok", 0)]


def test_board_with_an_outdated_clock_is_still_the_replacement(store, alarm):
    send_reading(store, "box", "new", 1, qm=440, time_s=1.75e9)
    send_reading(store, "box", "new", 2, qm=440)
    motor = load_motor(store, get_time_ms(), "box")
    assert "8.8 times the baseline of 50 mV" in motor.predecessor_conditions[0][1]


def test_simulation_does_not_replace_a_measuring_appliance(store, alarm):
    add_acknowledgement(store, alarm, "operator", get_time_ms())
    send_reading(store, "bench", "other", 1, origin="simulated")
    send_reading(store, "box", "new", 1, origin="simulated", asset=None)
    assert list_rows(store) == [("box", "box", "act", 1), ("bench", "pump", "ok", 0)]


def test_former_asset_keeps_its_row_until_another_appliance_takes_over(store, alarm):
    suspended = alarm.model_dump() | {"revision": 2, "suspended": True}
    send_reading(store, "box", "old", 3, asset="fan", qm=2000)
    ingest_messages(store, [make_alarm_message(**suspended)])
    assert list_rows(store) == [("box", "pump", "act", 1), ("box", "fan", "ok", 0)]
    assert load_motor(store, get_time_ms(), "box", "pump").readings[0].seq == 2
    send_reading(store, "spare", "new", 1, qm=440)
    assert list_rows(store) == [("spare", "pump", "act", 1), ("box", "fan", "ok", 0)]


def test_repaired_appliance_takes_over_from_its_spare_without_a_conflict(store):
    for device, seq in [("box", 1), ("box", 2), ("spare", 1), ("spare", 2), ("box", 3)]:
        send_reading(store, device, device, seq)
        ingest_messages(
            store, [make_status_message(device, False, stream=device, connection=str(seq))]
        )
    (motor,) = load_ranked_motors(store, get_time_ms())
    assert (motor.device, motor.problems) == ("box", [])


@pytest.mark.parametrize("is_cleared", [False, True])
def test_copy_on_another_motor_with_the_same_name_does_not_end_an_alarm(store, alarm, is_cleared):
    send_reading(store, "other", "s", 1)
    copy = {"device": "other", "stream": "s", "acknowledged": True, "cleared": is_cleared}
    ingest_messages(store, [make_alarm_message(**alarm.model_dump() | copy)])
    send_reading(store, "box", "old", 3, qm=440, state="act")
    send_reading(store, "other", "s", 2)
    send_reading(store, "other", "s", 3, asset="other pump")
    ingest_messages(store, [make_status_message("box", False, stream="old", connection="last")])
    send_reading(store, "box", "new", 1, qm=440)
    assert load_motor(store, get_time_ms(), "box").alarms == [alarm]


def test_replacement_under_a_shared_name_is_not_ok_and_inherits_after_a_renaming(store, alarm):
    send_reading(store, "other", "s", 1)
    send_reading(store, "box", "old", 3, qm=440, state="act")
    send_reading(store, "other", "s", 2)
    ingest_messages(store, [make_status_message("box", False, stream="old", connection="last")])
    for seq in (3, 4):
        send_reading(store, "spare", "new", seq - 2, qm=440)
        send_reading(store, "other", "s", seq)
    assert ("spare", "pump", "unknown", 0) in list_rows(store)
    send_reading(store, "other", "s", 5, asset="fan")
    assert list_rows(store) == [("spare", "pump", "act", 1), ("other", "fan", "ok", 0)]


def test_duplicate_name_shows_the_worse_motor_and_the_conflict(store):
    for seq in (1, 2, 3):
        for stream, state in (("a", "act"), ("b", "ok")):
            send_reading(store, "box", stream, seq, state=state, asset=None)
    (motor,) = load_ranked_motors(store, get_time_ms())
    assert (motor.state, motor.conflicts[0].kind) == ("act", "duplicate_name")


def test_retired_appliance_leaves_once_its_alarms_are_acknowledged(store, alarm):
    assert [retire_device(store, "box", "operator") for _ in range(2)] == [True, False]
    assert list_rows(store) == [("box", "pump", "act", 1)]
    add_acknowledgement(store, alarm, "operator", get_time_ms())
    assert (list_rows(store), count_readings(store, "box")) == ([], 2)
    assert load_motor(store, get_time_ms(), "box").retirement.person == "operator"
    assert reactivate_device(store, "box", "operator")
    assert len(list_rows(store)) == 1


def test_retirement_ends_with_a_new_message_but_not_a_redelivered_one(store):
    send_reading(store, "box", "s", 1)
    retire_device(store, "box", None)
    wait_for_next_ms()
    ingest_messages(store, [make_status_message(connection="s")])
    assert list_rows(store) == []
    send_reading(store, "box", "s", 2)
    assert list_rows(store) == [("box", "pump", "ok", 0)]
    with pytest.raises(InputError, match="no appliance 'bxo'"):
        retire_device(store, "bxo", None)


@pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)
def test_host_retire_removes_an_appliance_from_deployments(broker, store, store_url):
    settings = BrokerSettings(url=broker.url)
    config.save_broker(settings)
    config.save_database_url(store_url)
    for device in ("box", "other"):
        config.add_to_groups(device, ["north"])
    statuses = [make_status_message("box", online=False), make_status_message("other")]
    ingest_messages(store, statuses)
    publisher = RetainedPublisher(settings, BrokerConnection(settings))
    publisher.publish_messages({status.topic: status.payload.decode() for status in statuses})
    for options, expected in ([], {"other"}), (["--undo"], {"box", "other"}):
        result = run_program("host", "retire", "box", *options)
        assert result.returncode == 0, result.stderr
        assert {row[0] for row in list_rows(store)} == expected
        assert discover_fleet(BrokerConnection(settings)).statuses.keys() == expected
        assert set(load_groups(["north"])["north"]) == expected


def test_released_store_has_the_baseline_for_a_replacement(tmp_path):
    url = str(shutil.copy(Path(__file__).parents[2] / "fixtures/a8d3736/fleet.sqlite", tmp_path))
    with open_store(url) as store:
        (old,) = load_ranked_motors(store, get_time_ms())
        (reading,) = old.readings
        send_will(store, old.device, old.stream)
        subject = reading.model_dump(include={"asset", "origin", "supply_hz"})
        send_reading(store, "spare", "new", 1, qm=5000, **subject)
        (motor,) = load_ranked_motors(store, get_time_ms())
    assert (motor.device, motor.alarms) == ("spare", old.alarms)
    assert [state for state, _ in motor.predecessor_conditions] == ["act"]


def test_malformed_record_is_skipped(store):
    ingest_messages(store, [MqttMessage(build_topic("box", "record"), b'{"device": "box"}')])
    assert store.fetch_value("SELECT kind FROM skipped") == "record"
