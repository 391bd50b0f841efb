"""`host opcua` with a real appliance, broker, collector and PostgreSQL."""

import pytest

from edge.storage.alarms import AlarmCause
from harness.factories import append_readings
from harness.fleet import make_appliance, run_collector
from harness.mosquitto import wait_until
from harness.opcua import run_server
from host.opcua.trust import trust_client
from host.web.users import save_user


@pytest.mark.soak
def test_acknowledgement_reaches_the_appliance_after_outages(client, broker, postgres, tmp_path):
    def wait_for_event(fields):
        def find_event():
            events = client("takeNotifications", session)
            return next((event for event in events if fields.items() <= event.items()), None)

        return wait_until(find_event)

    store_url, appliance = postgres.create_database(), make_appliance(broker, tmp_path)
    with (history := appliance.history).transaction():
        history.alarms.update(
            append_readings(history), {"level": AlarmCause("act", "Qm rose.")}, [], None
        )
    trust_client(client("createCertificate"))
    save_user("ann", "correct horse")
    with run_server(store_url) as (_, url):
        session = client("connect", url, {"userName": "ann", "password": "correct horse"})
        client("monitorEvents", session, "i=2253")
        with run_collector(broker, store_url), appliance:
            event = wait_for_event({"AckedState.Id": False})
            arguments = "acknowledge", session, event["ConditionId"], event["EventId"], "Seen"
            postgres.stop()
            try:
                wait_for_event({"ConditionName": "collector", "ActiveState.Id": True})
                assert client(*arguments) == "BadResourceUnavailable"
            finally:
                postgres.start()
            wait_for_event({"ConditionName": "collector", "Retain": False})
            assert client(*arguments) == "Good"
            wait_until(lambda: history.alarms.list_active()[0].acknowledged)
        wait_for_event({"ConditionName": "collector", "ActiveState.Id": True})
