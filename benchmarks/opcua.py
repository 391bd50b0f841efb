"""Benchmark `host opcua` with three-phase appliances, each of which has one alarm.

python -m benchmarks.opcua [APPLIANCE_COUNT]
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.fleet_load import make_status_message, make_window_messages
from edge.uplink.connection import MqttMessage
from harness.fleet import make_alarm_message
from harness.mosquitto import wait_until
from harness.opcua import run_client, run_server
from host.collector.ingestion import ingest_messages
from host.opcua.trust import trust_client
from host.store.collectors import Heartbeat
from host.store.database import Store, open_store

CHANNELS = "ABC"
PERIOD_S = 10
STEADY_DURATION_S = 30
ALARM_COUNT = 5


def make_readings(device: str, window_index: int) -> Iterator[MqttMessage]:
    for seq, channel in enumerate(CHANNELS, 1 + window_index * len(CHANNELS)):
        (message,) = make_window_messages(device, seq, time.time() - 1, with_pattern=False)
        reading = json.loads(message.payload) | {"channel": channel}
        yield MqttMessage(message.topic, json.dumps(reading).encode())


def make_alarm(device: str, alarm_id: int) -> MqttMessage:
    return make_alarm_message(device, stream="0a1b2c3d", id=alarm_id, asset=f"pump at {device}")


def get_cpu_time_s(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def run_benchmark(store: Store, devices: list[str], directory: Path) -> None:
    heartbeat = Heartbeat()
    heartbeat.start_session(store)
    for device in devices:
        messages = [make_status_message(device), *make_readings(device, 0), make_alarm(device, 1)]
        ingest_messages(store, messages)
    heartbeat.write(store)
    start_s = time.monotonic()
    with run_server(store.name) as (child, url), run_client(directory / "pki") as client:
        server = psutil.Process(child.pid)
        print(
            f"Start-up: {time.monotonic() - start_s:.1f} s, {get_cpu_time_s(server):.1f} s of CPU"
        )
        trust_client(client("createCertificate"))
        session, events = client("connect", url, {}), []

        def count_events() -> int:
            heartbeat.write_if_due(store)
            events.extend(client("takeNotifications", session))
            return len(events)

        start_cpu_s, start_s, read_times_s = get_cpu_time_s(server), time.monotonic(), []
        for second in range(STEADY_DURATION_S):
            index, due = 1 + second // PERIOD_S, devices[second % PERIOD_S :: PERIOD_S]
            ingest_messages(store, [m for device in due for m in make_readings(device, index)])
            heartbeat.write(store)
            read_start_s = time.monotonic()
            node_id = f"ns=2;s=Assets/pump at {devices[0]}/channels/A/pulse_rate"
            client("read", session, [node_id])
            read_times_s.append(time.monotonic() - read_start_s)
            time.sleep(max(start_s + second + 1 - time.monotonic(), 0))
        load = (get_cpu_time_s(server) - start_cpu_s) / (time.monotonic() - start_s)
        print(f"With a reading every {PERIOD_S} s per channel: {load:.0%} of a core")
        print(f"Memory: {server.memory_info().rss / 1e6:.0f} MB")
        print(f"Slowest of {len(read_times_s)} reads: {max(read_times_s):.2f} s")

        subscription_id, start_s = client("monitorEvents", session, "i=2253"), time.monotonic()
        client("refresh", session, subscription_id)
        wait_until(lambda: count_events() >= len(devices) + 2)
        print(f"Refresh of {len(devices)} conditions: {time.monotonic() - start_s:.1f} s")
        delays_s = []
        for alarm_id in range(2, 2 + ALARM_COUNT):
            events.clear()
            ingest_messages(store, [make_alarm(devices[-1], alarm_id)])
            start_s = time.monotonic()
            wait_until(count_events)
            delays_s.append(time.monotonic() - start_s)
        print(f"From a stored alarm to its event: {min(delays_s):.1f} to {max(delays_s):.1f} s")


def main() -> None:
    devices = [f"box-{number:04}" for number in range(int((sys.argv[1:] or [1000])[0]))]
    with TemporaryDirectory(prefix="pdwatch-bench-") as directory:
        os.environ["XDG_CONFIG_HOME"] = directory
        with open_store(f"{directory}/fleet.db") as store:
            run_benchmark(store, devices, Path(directory))


if __name__ == "__main__":
    main()
