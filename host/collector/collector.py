"""Subscribe to the broker, and acknowledge each message only after it is committed."""

import logging
import secrets
import time
from contextlib import closing, suppress
from functools import partial
from threading import Event

from edge.common.time_units import DAY_S
from edge.config.broker import BrokerSettings
from edge.errors import BrokerError
from edge.formats.messages import build_topic
from edge.uplink.connection import BrokerConnection, MqttMessage
from host.collector.change_audit import COMMAND_TOPIC_FILTER, ChangeAuditor, is_command
from host.collector.change_delivery import ChangeRedeliverer
from host.collector.ingestion import ingest_messages
from host.collector.requests import RequestScheduler
from host.collector.restoration import QueueChange, RecordRestorer
from host.store.collectors import Heartbeat
from host.store.conflicts import record_conflicts
from host.store.database import FleetStoreError, Store, get_time_ms
from host.store.trends import HOUR_MS, refresh_aggregates

logger = logging.getLogger(__name__)

_SESSION_EXPIRY_S = 7 * DAY_S
"""The time for which the broker queues messages while the collector is down."""
_POLL_TIMEOUT_S = 0.2
"""Bounds the latency of stopping."""
_RECONNECT_DELAY_S = 1.0
"""The delay after a failure of the broker or the store."""
_MAINTENANCE_INTERVAL_S = 1.0
"""The minimum interval between rounds of requests and aggregation."""
_MAX_MAINTENANCE_FRACTION = 0.1
"""The interval grows so that maintenance takes at most this fraction of the time."""
_MAX_HOURS_PER_REFRESH = 500
"""Bounds the time for which aggregation delays ingestion."""


class Collector:
    """Writes the messages of all appliances to the fleet store.

    One thread calls `run`. Other threads may read `last_error`, which is None while messages are
    being collected, and set `stop_event`. With `shared`, the collectors of one store divide the
    messages through a shared subscription. `queue_change` returns the settings to a replacement.
    """

    def __init__(
        self,
        broker: BrokerSettings,
        store_url: str,
        *,
        shared: bool = False,
        queue_change: QueueChange | None = None,
    ) -> None:
        self._broker, self._store_url, self._is_shared = broker, store_url, shared
        self._scheduler, self._queue_change = RequestScheduler(), queue_change
        self._heartbeat = Heartbeat()
        self.stop_event = Event()
        self.last_error: str | None = f"connecting to {broker.url}."
        # Reject unusable certificate files at startup.
        broker.create_tls_context()

    def run(self) -> None:
        """Collect until `stop_event` is set, reconnecting after each failure."""
        while not self.stop_event.is_set():
            try:
                with Store(self._store_url) as store, closing(self._connect(store)) as connection:
                    self._heartbeat.start_session(store)
                    self._set_error(None)
                    self._collect_messages(connection, store)
                    self._heartbeat.write(store, "the collector has stopped.")
            except (BrokerError, FleetStoreError) as error:
                self._set_error(str(error))
                if isinstance(error, BrokerError):
                    with suppress(FleetStoreError), Store(self._store_url) as store:
                        self._heartbeat.write(store, str(error))
                self.stop_event.wait(_RECONNECT_DELAY_S)

    def _connect(self, store: Store) -> BrokerConnection:
        name = f"pdwatch-fleet-{store.get_id()}"
        client_id, expiry_s, prefix = name, _SESSION_EXPIRY_S, ""
        if self._is_shared:
            # The broker would keep assigning messages to the session of a stopped collector.
            client_id, expiry_s, prefix = f"{name}-{secrets.token_hex(4)}", 0, f"$share/{name}/"
        connection = BrokerConnection(
            self._broker, client_id=client_id, session_expiry_s=expiry_s, accept_oversized=True
        )
        # A shared subscription delivers no retained messages, and statuses must arrive in order.
        for suffix in ("status", "reply"):
            connection.subscribe(build_topic("+", suffix))
        for shared_suffix in ("reading", "pattern", "waveforms", "alarm", "record"):
            connection.subscribe(prefix + build_topic("+", shared_suffix))
        if error := connection.try_subscribe(COMMAND_TOPIC_FILTER):
            logger.warning("queued settings changes are logged only with their outcome: %s", error)
        return connection

    def _collect_messages(self, connection: BrokerConnection, store: Store) -> None:
        maintenance_due_s = time.monotonic() + _MAINTENANCE_INTERVAL_S
        redeliverer = ChangeRedeliverer(store, connection)
        auditor = ChangeAuditor(store, redeliverer)
        start_attempt = partial(self._scheduler.start_attempt, immediate=True)
        restorer = RecordRestorer(store, connection, start_attempt, self._queue_change)
        while not self.stop_event.is_set():
            events = connection.poll(_POLL_TIMEOUT_S)
            if messages := [event for event in events if isinstance(event, MqttMessage)]:
                ingest_messages(store, [item for item in messages if not is_command(item)])
                for topic in auditor.record_messages(messages):
                    connection.publish(topic, "", retain=True)
                connection.acknowledge_messages(messages)
            self._heartbeat.write_if_due(store)
            if (start_s := time.monotonic()) >= maintenance_due_s:
                for topic, request in self._scheduler.iter_due_requests(store):
                    connection.publish(topic, request.model_dump_json())
                restorer.run_round()
                redeliverer.run_round()
                record_conflicts(store)
                refresh_aggregates(store, get_time_ms() - HOUR_MS, _MAX_HOURS_PER_REFRESH)
                interval_s = (time.monotonic() - start_s) / _MAX_MAINTENANCE_FRACTION
                maintenance_due_s = start_s + max(_MAINTENANCE_INTERVAL_S, interval_s)

    def _set_error(self, message: str | None) -> None:
        if message != self.last_error:
            self.last_error = message
            logger.info(message or f"collecting from {self._broker.url}")
