"""Alarm conditions, as node-opcua sees and acknowledges them."""

import pytest

from harness.fleet import make_alarm_message, make_reading_message, make_status_message
from host.store.database import get_time_ms
from host.store.events import LogScope, list_events
from host.store.shelves import MAX_SHELF_DURATION_MS, load_shelves
from host.web.users import save_user

REFRESH_START, REFRESH_END = "ns=0;i=2787", "ns=0;i=2788"


class EventMonitor:
    """An operator's session that subscribes to the events of one node."""

    def __init__(self, plant, node_id):
        self.plant, self.session, self.events = plant, plant.log_in("ann"), []
        self.subscription_id = plant.client("monitorEvents", self.session, node_id)

    def wait_for_event(self, fields):
        """Return the next event that has `fields`, and skip those before it."""

        def find_event():
            self.events += self.plant.client("takeNotifications", self.session)
            while self.events:
                if fields.items() <= (event := self.events.pop(0)).items():
                    return event
            return None

        return self.plant.wait_until(find_event)

    def acknowledge_event(self, event, comment="", session=None):
        session = self.session if session is None else session
        arguments = event["ConditionId"], event["EventId"], comment
        return self.plant.client("acknowledge", session, *arguments)

    def call_shelving_method(self, event, name, *arguments):
        method = f"ShelvedStateMachineType_{name}"
        return self.plant.client("call", self.session, event["ConditionId"], method, arguments)


@pytest.fixture
def monitor(plant):
    monitor = EventMonitor(plant, "i=2253")
    yield monitor
    plant.client("disconnect", monitor.session)


def make_alarm(device, **changes):
    return make_alarm_message(
        device, asset=device, uid=device.encode().hex()[:16].zfill(16), **changes
    )


def list_log_entries(plant, device, kind):
    events = list_events(plant.store, LogScope([device], [device]), 10, kinds=[kind])
    return [(event.person, event.note) for event in events]


def test_only_an_operator_acknowledges_the_severity_that_was_shown(plant, monitor):
    plant.add_appliance("pump", make_alarm("pump"), state="watch")
    watch = monitor.wait_for_event({"SourceName": "pump/A", "Severity": 500})
    assert (watch["ActiveState.Id"], watch["AckedState.Id"], watch["Retain"]) == (True, False, True)
    assert watch["Message"].startswith("[Simulated] High Qm.")
    save_user("vic", "correct horse", "viewer")
    for session in (plant.session, plant.log_in("vic")):
        assert monitor.acknowledge_event(watch, session=session) == "BadUserAccessDenied"

    plant.ingest(make_alarm("pump", revision=2, severity="act"))
    act = monitor.wait_for_event({"ConditionId": watch["ConditionId"], "Severity": 900})
    assert monitor.acknowledge_event(watch) == "BadEventIdUnknown"
    assert monitor.acknowledge_event(act, "x" * 10_000) == "BadInvalidArgument"
    assert not plant.store.execute("SELECT 1 FROM acknowledgements WHERE device = 'pump'")

    assert monitor.acknowledge_event(act, "Geprüft") == "Good"
    fields = {"SourceName": "pump/A", "AckedState.Id": True, "ActiveState.Id": True}
    acknowledged = monitor.wait_for_event(fields)
    assert (acknowledged["ClientUserId"], acknowledged["Comment"]) == ("ann", "Geprüft")
    assert monitor.acknowledge_event(acknowledged) == "BadConditionBranchAlreadyAcked"
    assert list_log_entries(plant, "pump", "alarm_acknowledged") == [("ann", "Geprüft")]
    query = "SELECT severity, person FROM acknowledgements WHERE device = 'pump'"
    assert plant.store.execute(query) == [("act", "ann")]

    plant.ingest(make_alarm("pump", revision=3, severity="act", acknowledged=True, cleared=True))
    monitor.wait_for_event({"SourceName": "pump/A", "ActiveState.Id": False, "Retain": False})


def test_refresh_repeats_the_conditions_of_the_monitored_asset(plant, monitor):
    plant.add_appliance("blower", make_alarm("blower"))
    original = monitor.wait_for_event({"SourceName": "blower/A"})
    plant.add_appliance("mixer", make_alarm("mixer"))
    monitor.wait_for_event({"SourceName": "mixer/A"})
    late = EventMonitor(plant, "ns=2;s=Assets/blower")
    assert plant.client("refresh", plant.session, late.subscription_id) == "BadUserAccessDenied"
    assert plant.client("refresh", late.session, late.subscription_id) == "Good"
    assert late.wait_for_event({})["EventType"] == REFRESH_START
    assert late.wait_for_event({}) == original
    assert late.wait_for_event({})["EventType"] == REFRESH_END

    # This is node-opcua's own alarm list, which selects every field of AlarmConditionType.
    expected = {"blower/A", "mixer/A"}
    plant.wait_until(lambda: expected <= set(plant.client("listAlarms", late.session)))
    plant.client("disconnect", late.session)


def test_condition_keeps_its_identifier_when_the_asset_gets_its_name(plant, monitor):
    plant.ingest(make_status_message("press-box", period_s=3600), make_alarm("press-box"))
    first = monitor.wait_for_event({"SourceNode": "ns=2;s=Appliances/press-box"})
    plant.add_appliance("press-box")
    monitor.wait_for_event({"SourceNode": "ns=2;s=Assets/press-box", "Retain": True})
    assert monitor.acknowledge_event(first) == "Good"


def test_shelving_is_timed_bounded_and_logged(plant, monitor):
    plant.add_appliance("crane", make_alarm("crane"))
    event = monitor.wait_for_event({"SourceName": "crane/A", "SuppressedOrShelved": False})
    for duration_ms in (0, MAX_SHELF_DURATION_MS + 1):
        status = monitor.call_shelving_method(event, "TimedShelve", ["Double", duration_ms])
        assert status == "BadShelvingTimeOutOfRange"
    assert (
        monitor.call_shelving_method(event, "TimedShelve", ["String", "1"]) == "BadInvalidArgument"
    )
    assert monitor.call_shelving_method(event, "Unshelve") == "BadConditionNotShelved"

    arguments = ["Double", 3_600_000], ["LocalizedText", {"text": "Overhaul"}]
    assert monitor.call_shelving_method(event, "TimedShelve2", *arguments) == "Good"
    shelved = monitor.wait_for_event({"SourceName": "crane/A", "SuppressedOrShelved": True})
    assert 3_000_000 < shelved["ShelvingState.UnshelveTime"] <= 3_600_000
    assert list_log_entries(plant, "crane", "alarm_shelved") == [("ann", "Overhaul")]

    assert monitor.call_shelving_method(event, "Unshelve") == "Good"
    monitor.wait_for_event({"SourceName": "crane/A", "ShelvingState.CurrentState": "Unshelved"})
    assert not load_shelves(plant.store, get_time_ms())


def test_offline_appliance_raises_a_failure_and_degrades_its_alarms(plant, monitor):
    plant.add_appliance("hoist", make_status_message("hoist", online=False))
    failure = {"SourceName": "hoist", "ConditionName": "monitor"}
    monitor.wait_for_event(failure | {"ActiveState.Id": True})
    plant.ingest(make_alarm("hoist"))
    monitor.wait_for_event({"SourceName": "hoist/A", "Quality": "BadNoCommunication"})
    status = make_status_message("hoist", connection="d", period_s=3600)
    plant.ingest(status, make_reading_message("hoist", 2, asset="hoist"))
    monitor.wait_for_event(failure | {"Retain": False})
