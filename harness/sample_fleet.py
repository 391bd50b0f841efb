"""A fleet store with one appliance in each state that an interface must tell apart."""

from edge.formats.reading import Condition
from harness.factories import make_reading
from harness.fleet import make_alarm_message, make_reading_message, make_status_message
from host.collector.ingestion import ingest_messages
from host.store.collectors import Heartbeat

ASSETS = {
    "alarming": "Fan 2",
    "dead-sensor": "Mill 3",
    "healthy": 'Kühler "1"\\\n<b>',
    "offline": "Pump 4",
}
"""The asset of each device. One name has every character that a format must escape."""


def populate_sample_fleet(store):
    """Store `ASSETS`, and return the `Heartbeat` of a collector that has just connected."""
    (heartbeat := Heartbeat()).start_session(store)
    # This is what earlier releases publish for a sensor that has come off.
    no_pulses = make_reading().pulses.model_copy(update={"rate_hz": 0.0, "qm_neg": None})
    changes = {
        "alarming": {"state": "act", "qm": 12_500.0, "unit": "pC"},
        "dead-sensor": {
            "condition": Condition(state="unknown", reason="the sensor signal is lost"),
            "faults": ["sensor_dead"],
            "pulses": no_pulses,
        },
    }
    messages = [make_alarm_message("alarming", severity="act", asset=ASSETS["alarming"])]
    for device, asset in ASSETS.items():
        messages.append(make_status_message(device, period_s=3600))
        messages.append(make_reading_message(device, asset=asset, **changes.get(device, {})))
    ingest_messages(store, [*messages, make_status_message("offline", online=False)])
    return heartbeat
