"""Benchmark the notifications of `host fleet`, with a connection for each simulated appliance.

python -m benchmarks.notifications [APPLIANCE_COUNT]
"""

import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count

import psutil

from benchmarks.fleet import PERIOD_S, create_temporary_directory, publish_messages
from benchmarks.fleet_load import make_window_messages
from edge.config.broker import BrokerSettings
from edge.errors import BrokerError
from edge.uplink.connection import BrokerConnection
from harness.fleet import make_alarm_message, make_status_message
from harness.notification_receivers import run_webhook
from harness.programs import run_program, start_program
from host.demo.broker import LocalBroker
from host.notifications import watcher
from host.store.database import Store, open_store

STREAM = "0a1b2c3d"
ALARM_COUNT = 8
"""More would count as a flood."""
MAX_LATENCY_S = 2.0
OUTAGE_S = 90
"""Exceeds the time after which every appliance is silent."""
OBSERVATION_S = (watcher.RECOVERY_DELAY_MS + watcher.QUIET_ON_DELAY_MS) / 1000 + 15


class Fleet:
    """Appliances that publish in turn, each once in `PERIOD_S`, and reconnect when they must."""

    def __init__(self, broker_url: str, appliance_count: int) -> None:
        self.devices = [f"box-{number:04}" for number in range(appliance_count)]
        self._settings, self._connection_ids = BrokerSettings(url=broker_url), count()
        self._connections: dict[str, BrokerConnection] = {}
        self._seqs = dict.fromkeys(self.devices, 0)
        self._index, self._due_s = 0, time.monotonic()

    def run_until(self, is_done: Callable[[], object], timeout_s: float) -> None:
        deadline_s = time.monotonic() + timeout_s
        while not is_done() and (now_s := time.monotonic()) < deadline_s:
            time.sleep(min(max(self._due_s - now_s, 0), 0.01))
            if now_s >= self._due_s:
                self.publish_window(self.devices[self._index % len(self.devices)])
                self._index += 1
                self._due_s = max(self._due_s, now_s - 1) + PERIOD_S / len(self.devices)

    def run_for(self, duration_s: float) -> None:
        self.run_until(lambda: False, duration_s)

    def publish_window(self, device: str, *, with_alarm: bool = False) -> None:
        seq = self._seqs[device] + 1
        messages = list(make_window_messages(device, seq, time.time(), with_pattern=True))
        if with_alarm:
            fields = {"asset": f"pump at {device}", "time": datetime.now(UTC), "evidence": [seq]}
            messages.insert(0, make_alarm_message(device, stream=STREAM, **fields))
        try:
            publish_messages(self._connections.get(device) or self._connect(device), messages)
            self._seqs[device] = seq
        except BrokerError:
            if connection := self._connections.pop(device, None):
                with suppress(BrokerError):
                    connection.close()

    def _connect(self, device: str) -> BrokerConnection:
        fields = {"stream": STREAM, "connection": str(next(self._connection_ids))}
        will = make_status_message(device, online=False, **fields)
        connection = BrokerConnection(self._settings, client_id=device, will=will)
        publish_messages(connection, [make_status_message(device, period_s=PERIOD_S, **fields)])
        self._connections[device] = connection
        return connection


def measure_latency_s(fleet: Fleet, device: str, store: Store, messages: list[dict]) -> float:
    """Return the time from the last moment at which an alarm was not stored to its receipt."""
    expected_count, absent_s = len(messages) + 1, time.monotonic()

    def is_stored() -> bool:
        nonlocal absent_s
        query_s = time.monotonic()
        if not (rows := store.execute("SELECT 1 FROM alarms WHERE device = ?", device)):
            absent_s = query_s
        return bool(rows)

    fleet.publish_window(device, with_alarm=True)
    fleet.run_until(is_stored, 60)
    fleet.run_until(lambda: len(messages) >= expected_count, 60)
    assert len(messages) == expected_count, [message["title"] for message in messages]
    assert device in messages[-1]["title"]
    return float(messages[-1]["received_s"] - absent_s)


def main() -> None:
    appliance_count = int(sys.argv[1]) if sys.argv[1:] else 1000
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    with (
        create_temporary_directory() as directory,
        LocalBroker(directory) as broker,
        run_webhook() as webhook,
        open_store(store_url := str(directory / "fleet.db")) as store,
    ):
        # Isolate the run from the user's keys and saved broker.
        os.environ.update(XDG_CONFIG_HOME=str(directory), XDG_DATA_HOME=str(directory))
        run_program(
            "host", "notify", "add", webhook.url, "--database", store_url
        ).check_returncode()
        options = ["--broker", broker.url, "--database", store_url, "--port", 0]
        with start_program("host", "fleet", *options) as process:
            process.stderr.readline()
            fleet = Fleet(broker.url, appliance_count)
            fleet.run_for(2 * PERIOD_S)
            (service := psutil.Process(process.pid)).cpu_percent()
            latencies_s = []
            for device in fleet.devices[:ALARM_COUNT]:
                latencies_s.append(measure_latency_s(fleet, device, store, webhook.messages))
                fleet.run_for(2.3)
            image_count = sum(bool(message["attachments"]) for message in webhook.messages)
            print(
                f"{appliance_count:,} simulated appliances. From a stored alarm to the webhook: "
                f"median {statistics.median(latencies_s):.2f} s, maximum {max(latencies_s):.2f} s "
                f"of {len(latencies_s)}, {image_count} with a PRPD pattern. `host fleet` took "
                f"{service.cpu_percent():.0f} % of a core.",
                flush=True,
            )
            webhook.messages.clear()
            broker.stop()
            fleet.run_for(OUTAGE_S)
            broker.start()
            fleet.run_for(OBSERVATION_S)
            titles = [message["title"] for message in webhook.messages]
            print(f"A broker outage of {OUTAGE_S} s gave {len(titles)} notification(s): {titles}")
    sys.exit(max(latencies_s) > MAX_LATENCY_S or len(titles) != 1)


if __name__ == "__main__":
    main()
