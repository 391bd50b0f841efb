"""Values and status codes, as node-opcua reads them from `host opcua`."""

import time
from types import SimpleNamespace

import pytest

from edge.formats.signals import Quality, QualityReason
from harness.factories import make_reading
from harness.fleet import make_alarm_message, make_reading_message, make_status_message
from host.opcua import snapshot
from host.opcua.status_codes import get_status_code
from host.store.retirements import reactivate_device, retire_device

NORMAL, FAILURE, OFF_SPEC = 0, 1, 3
OK, WATCH, ACT = 1, 2, 3


@pytest.mark.parametrize("reason", QualityReason)
def test_status_code_has_the_severity_of_the_quality(reason):
    code = get_status_code(reason)
    assert code.is_good() == (reason.quality is Quality.GOOD)
    assert code.is_bad() == (reason.quality is Quality.BAD)


def test_healthy_alarming_dead_sensor_and_offline_appliances(plant):
    alarm = make_alarm_message("alarming", asset="alarming", severity="act")
    plant.add_appliance("healthy", qm=61.5)
    plant.add_appliance("alarming", alarm, state="act", qm=400.0)
    plant.add_appliance("dead", state="unknown", qm=0.0, faults=["sensor_dead"])
    plant.add_appliance("offline", make_status_message("offline", online=False))
    names = "condition", "device_health", "channels/A/qm_neg", "channels/A/active_alarms"
    dead, offline = (None, "BadSensorFailure"), (None, "BadNoCommunication")
    expected = {
        "healthy": [(OK, "Good"), (NORMAL, "Good"), (61.5, "Good"), (0, "Good")],
        "alarming": [(ACT, "Good"), (NORMAL, "Good"), (400, "Good"), (1, "Good")],
        "dead": [dead, (FAILURE, "Good"), dead, dead],
        "offline": [offline, (FAILURE, "Good"), offline, offline],
    }
    assert {a: [plant.read(f"Assets/{a}/{name}") for name in names] for a in expected} == expected
    assert plant.read("Assets/healthy/is_simulated") == (True, "Good")
    assert plant.read("Assets/healthy/channels/A/aging_score") == (None, "BadDataUnavailable")


def test_browsed_unit_and_range_follow_the_calibration(plant):
    def read_properties(name):
        return plant.client("readAnalogItem", plant.session, f"ns=2;s=Assets/fan/channels/A/{name}")

    plant.add_appliance("fan")
    node_id = "i=85"
    for name in ("Assets", "fan", "channels", "A", "qm_neg", "EURange"):
        node_id = plant.client("browse", plant.session, node_id, "HierarchicalReferences")[name]
    assert node_id == "ns=2;s=Assets/fan/channels/A/qm_neg/EURange"
    assert read_properties("qm_neg") == [["mV", 12890], [0, 1000]]
    assert read_properties("pulse_rate") == [["Hz", 4740186], [0, 10_000]]
    pulses = make_reading().pulses.model_copy(update={"full_scale": 250.0})
    plant.ingest(make_reading_message("fan", 2, asset="fan", unit="pC", pulses=pulses))
    plant.wait_until(lambda: read_properties("qm_neg") == [["pC", 4405041], [0, 250]])


def test_subscription_follows_status_retirement_and_replacement(plant):
    def wait_for_notification(*expected):
        plant.wait_until(lambda: [*expected] in plant.client("takeNotifications", session))

    path, session = "Assets/mill 1%2F2", plant.client("connect", plant.url, {})
    plant.add_appliance("old", asset="Mill 1/2")
    plant.client("monitorValue", session, f"ns=2;s={path}/channels/A/qm_neg", 100)
    wait_for_notification(50, "Good")
    # The value stays within the deadband.
    plant.ingest(make_reading_message("old", 2, asset="Mill 1/2", faults=["samples_lost"]))
    wait_for_notification(50, "UncertainSensorNotAccurate")
    plant.wait_for_value(f"{path}/device_health", OFF_SPEC, "Good")

    retire_device(plant.store, "old", None)
    wait_for_notification(None, "BadOutOfService")
    assert path not in plant.list_assets()
    plant.add_appliance("new", asset="MILL 1/2", qm=70.0)
    wait_for_notification(70, "Good")
    assert path in plant.list_assets()

    # Two appliances that claim one name may be on different motors.
    reactivate_device(plant.store, "old", None)
    plant.ingest(make_reading_message("old", 3, asset="Mill 1/2", qm=20.0))
    wait_for_notification(None, "BadConfigurationError")
    plant.wait_for_value("Appliances/old/channels/A/qm_neg", 20, "Good")
    plant.wait_for_value("Appliances/new/channels/A/qm_neg", 70, "Good")

    plant.ingest(make_reading_message("old", 4, asset="crusher", qm=30.0))
    wait_for_notification(70, "Good")
    plant.wait_for_value("Assets/crusher/channels/A/qm_neg", 30, "Good")
    names = plant.client("browse", session, "ns=2;s=Assets", "Organizes")
    assert names["MILL 1/2"] == f"ns=2;s={path}"


def test_failed_collector_and_unusable_store_give_bad_quality(plant):
    def wait_for_outage(cause):
        plant.wait_for_value("Assets/press/condition", None, "BadNoCommunication")
        assert plant.read("Assets/press/channels/A/qm_neg") == (None, "BadNoCommunication")
        assert plant.read("Assets/press/device_health") == (FAILURE, "Good")
        assert cause in plant.read("Assets/press/reason")[0]

    plant.add_appliance("press")
    plant.store.execute("ALTER TABLE channels RENAME TO hidden")
    try:
        wait_for_outage("the fleet store is unreachable")
    finally:
        plant.store.execute("ALTER TABLE hidden RENAME TO channels")
    plant.wait_for_value("Assets/press/condition", OK, "Good")

    heartbeat, plant.heartbeat = plant.heartbeat, SimpleNamespace(write_if_due=lambda store: None)
    try:
        plant.store.execute("UPDATE collector_sessions SET heard_ms = 0")
        wait_for_outage("no collector is running")
    finally:
        plant.heartbeat = heartbeat
    heartbeat.write(plant.store)
    plant.wait_for_value("Assets/press/condition", OK, "Good")


def test_query_that_never_returns_invalidates_the_snapshot(plant, monkeypatch):
    plant.add_appliance("kiln")
    poller = snapshot.SnapshotPoller(plant.store.name)
    assert any(row.condition.value == OK for row in poller.get_snapshot().rows)
    later_s = time.monotonic() + 21
    monkeypatch.setattr(snapshot, "time", SimpleNamespace(monotonic=lambda: later_s))
    assert {row.condition.quality for row in poller.get_snapshot().rows} == {Quality.BAD}
