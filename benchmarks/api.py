"""Measure the CPU time of `/metrics` and the JSON API on a simulated fleet of 1,000 appliances.

python -m benchmarks.api
"""

import gc
import json
import os
import statistics
import time
from collections.abc import Iterator
from itertools import product
from tempfile import TemporaryDirectory

from flask.testing import FlaskClient

from benchmarks.fleet_load import make_status_message, make_window_messages
from edge.uplink.connection import MqttMessage
from harness.fleet import make_alarm_message
from host.collector.ingestion import ingest_messages
from host.store.collectors import Heartbeat
from host.store.database import Store, open_store
from host.web.app import create_app

DEVICES = [f"box-{number:04}" for number in range(1000)]
CHANNELS = "ABC"
PATHS = [
    "/",
    "/metrics",
    "/api/v1/assets",
    "/api/v1/assets?limit=500",
    "/api/v1/assets?state=watch",
    f"/api/v1/assets/{DEVICES[0]}",
    f"/api/v1/assets/{DEVICES[0]}/trend?channel=A",
    "/api/v1/alarms",
    "/api/v1/alarms/history",
]
REPEAT_COUNT = 5


def iter_messages() -> Iterator[MqttMessage]:
    """Yield a status and three readings for each device, and an alarm for every tenth."""
    yield from map(make_status_message, DEVICES)
    for device, (seq, channel) in product(DEVICES, enumerate(CHANNELS, 1)):
        (message,) = make_window_messages(device, seq, time.time() - 60, with_pattern=False)
        reading = json.loads(message.payload) | {"channel": channel}
        yield MqttMessage(message.topic, json.dumps(reading).encode())
    for device in DEVICES[::10]:
        yield make_alarm_message(device, stream="0a1b2c3d", asset=f"pump at {device}")


def measure_request(client: FlaskClient, store: Store, path: str) -> tuple[float, int]:
    """Return the CPU time in s of one request for `path`, and the size of its response."""
    Heartbeat().start_session(store)
    start_s = time.process_time()
    response = client.get(path)
    assert response.status_code == 200
    return time.process_time() - start_s, len(response.data)


def main() -> None:
    with TemporaryDirectory() as directory, open_store(f"{directory}/fleet.db") as store:
        # Isolate the run from the user's accounts.
        os.environ.update(XDG_CONFIG_HOME=directory)
        ingest_messages(store, iter_messages())
        client = create_app(store.name, lambda: None).test_client()
        # `host fleet` does the same.
        gc.freeze()
        print("| Request | CPU time, ms | Size, kB |\n|---|---|---|")
        for path in PATHS:
            results = [measure_request(client, store, path) for _ in range(REPEAT_COUNT)]
            duration_s, size_bytes = map(statistics.median, zip(*results, strict=True))
            print(f"| `{path}` | {1000 * duration_s:.0f} | {size_bytes / 1000:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
