"""Collectors with simulated appliances and a real broker, on SQLite and PostgreSQL."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from edge.config.broker import BrokerSettings
from edge.storage.alarms import AlarmCause
from edge.storage.retention import RetentionPolicy
from edge.uplink.connection import BrokerConnection
from harness.factories import append_readings, make_pattern
from harness.fleet import make_appliance, make_reading_message, run_collector
from harness.mosquitto import wait_until
from host.collector.ingestion import ingest_messages
from host.fleet.loader import load_ranked_motors
from host.store.database import Store, get_time_ms, open_store
from host.store.devices import add_acknowledgement, count_deleted_readings
from host.store.readings import find_reading, load_pattern

SPARSE_PATTERN = replace(make_pattern(), counts=np.eye(256, dtype=np.uint32))


@pytest.fixture(autouse=True)
def _shorten_intervals(monkeypatch):
    monkeypatch.setattr("edge.uplink.outbox.BACKLOG_RATE_HZ", 5000)
    monkeypatch.setattr("edge.uplink.status_publisher._REFRESH_INTERVAL_S", 0.5)
    monkeypatch.setattr("host.collector.collector._MAINTENANCE_INTERVAL_S", 0.05)
    monkeypatch.setattr("host.collector.collector._MAX_MAINTENANCE_FRACTION", 0.5)
    monkeypatch.setattr("host.collector.collector._POLL_TIMEOUT_S", 0.05)
    monkeypatch.setattr("host.collector.collector._RECONNECT_DELAY_S", 0.1)
    monkeypatch.setattr("host.collector.requests._INITIAL_BACKOFF_S", 0.2)


def wait_for_row_count(store, table, expected_count):
    query = f"SELECT count(*) FROM {table}"
    wait_until(lambda: store.fetch_value(query) >= expected_count)
    assert store.fetch_value(query) == expected_count


def wait_for_empty_outbox(history):
    wait_until(lambda: not (history.get_totals().unsent or history.alarms.list_unsent(1)))


def raise_alarm(history):
    with history.transaction():
        reading = append_readings(history, pattern=SPARSE_PATTERN)
        history.alarms.update(reading, {"level": AlarmCause("act", "Qm rose.")}, [], None)


def test_collector_refetches_messages_dropped_by_broker(broker, tmp_path, store, store_url):
    # Create the persistent session, whose queue then overflows.
    with run_collector(broker, store_url):
        pass
    with make_appliance(broker, tmp_path) as appliance:
        history = appliance.history
        append_readings(history, 599, pattern=SPARSE_PATTERN)
        wait_for_empty_outbox(history)
        # The alarm is raised and closed in one transaction, so that no status includes it.
        with history.transaction():
            raise_alarm(history)
            history.alarms.update(history.get_latest_readings()[0], {}, ["level"], None)
            history.alarms.acknowledge(1)
        wait_for_empty_outbox(history)
        assert "Outgoing messages are being dropped" in (tmp_path / "mosquitto.log").read_text()
        with run_collector(broker, store_url):
            wait_for_row_count(store, "readings", 600)
            wait_for_row_count(store, "patterns", 600)
            wait_for_row_count(store, "alarms", 1)
            wait_until(lambda: store.fetch_value("SELECT complete_seq FROM streams") == 600)
    last_reading = find_reading(store, "box", history.stream, 600)
    assert last_reading == history.get_reading(600)
    assert (load_pattern(store, last_reading).counts == SPARSE_PATTERN.counts).all()


def test_new_collector_backfills_all_retained_readings(broker, tmp_path, store, store_url):
    appliance = make_appliance(broker, tmp_path)
    history, retention = appliance.history, RetentionPolicy(1_000_000, False)
    append_readings(history, 150, every_s=7200, pattern=make_pattern(), retention=retention)
    history.outbox.mark_sent(range(151))
    totals = history.get_totals()
    with appliance, run_collector(broker, store_url):
        wait_until(lambda: store.fetch_value("SELECT complete_seq FROM streams") == 150)
    wait_for_row_count(store, "patterns", totals.stored)
    (motor,) = load_ranked_motors(store, get_time_ms())
    assert count_deleted_readings(store, motor.device, motor.stream) == totals.dropped > 50


def test_missing_pattern_does_not_block_later_gaps(broker, tmp_path, monkeypatch):
    monkeypatch.setattr("host.collector.requests._MAX_PATTERN_ATTEMPTS", 1)
    monkeypatch.setattr("host.collector.requests.MAX_RESEND_COUNT", 3)
    appliance, url = make_appliance(broker, tmp_path), str(tmp_path / "fleet.db")
    append_readings(appliance.history, 1)
    append_readings(appliance.history, 7, pattern=SPARSE_PATTERN)
    appliance.history.outbox.mark_sent(range(9))
    with open_store(url) as store, appliance, run_collector(broker, url):
        wait_for_row_count(store, "readings", 8)


def test_shared_collectors_divide_messages_evenly(broker, store, store_url, monkeypatch):
    counts_by_collector = Counter()

    def ingest_and_count(collector_store, messages):
        ingest_messages(collector_store, messages)
        counts_by_collector[collector_store] += len(messages)

    monkeypatch.setattr("host.collector.collector.ingest_messages", ingest_and_count)
    with (
        run_collector(broker, store_url, shared=True),
        run_collector(broker, store_url, shared=True),
    ):
        connection = BrokerConnection(BrokerSettings(url=broker.url))
        for index in range(400):
            message = make_reading_message(f"box-{index % 7}", seq=index // 7 + 1)
            connection.publish(message.topic, message.payload)
            connection.poll(30)
        wait_for_row_count(store, "readings", 400)
    assert list(counts_by_collector.values()) == [200, 200]


def test_collector_loses_no_message_during_database_outage(broker, postgres):
    open_store(url := postgres.create_database()).close()
    with run_collector(broker, url) as collector:
        postgres.stop()
        try:
            connection = BrokerConnection(BrokerSettings(url=broker.url))
            message = make_reading_message()
            connection.publish(message.topic, message.payload)
            wait_until(lambda: "cannot be used" in (collector.last_error or ""))
        finally:
            postgres.start()
        with Store(url) as store:
            wait_for_row_count(store, "readings", 1)


def test_acknowledgement_is_delivered_when_appliance_reconnects(broker, tmp_path, store, store_url):
    appliance = make_appliance(broker, tmp_path)
    raise_alarm(appliance.history)
    with run_collector(broker, store_url):
        with appliance:
            wait_for_row_count(store, "alarms", 1)
        wait_until(lambda: store.fetch_value("SELECT online FROM devices") == 0)
        (motor,) = load_ranked_motors(store, get_time_ms())
        add_acknowledgement(store, motor.alarms[0], "ann", get_time_ms())
        with appliance:
            wait_until(lambda: store.fetch_value("SELECT acknowledged FROM alarms"))
    assert appliance.history.alarms.list_active()[0].acknowledged
