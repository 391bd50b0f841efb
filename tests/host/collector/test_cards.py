"""Restored cards, cloned cards and duplicate names, with a real broker and collector."""

import json
from contextlib import ExitStack

import pytest

from edge.config.broker import BrokerSettings
from edge.uplink.connection import BrokerConnection
from harness.card_faults import run_card_faults
from harness.cards import (
    BASELINE_WINDOW_COUNT,
    DETERIORATED_GAIN,
    Card,
    copy_card,
    hide_copying,
    shorten_intervals,
)
from harness.fleet import make_reading_message, run_collector
from harness.mosquitto import JsonSubscriber, wait_until
from host.collector.history_import import import_history
from host.fleet.loader import load_ranked_motors
from host.store.conflicts import list_conflicts
from host.store.database import get_time_ms, open_store
from host.store.devices import add_acknowledgement, list_skipped_messages
from host.store.readings import count_readings, find_reading


@pytest.fixture(autouse=True)
def _shorten_intervals():
    with shorten_intervals():
        yield


@pytest.fixture
def sqlite_url(tmp_path):
    return str(tmp_path / "fleet.db")


@pytest.fixture
def sqlite_store(sqlite_url):
    with open_store(sqlite_url) as store:
        yield store


def wait_for_empty_outbox(card):
    wait_until(lambda: not card.history.get_totals().unsent)


def load_motor(store):
    return next(iter(load_ranked_motors(store, get_time_ms())), None)


def test_block_level_restore_forks_before_publishing_without_collector(broker, tmp_path):
    consumer = JsonSubscriber(broker, "pdwatch/v1/box/reading")
    with Card(broker, tmp_path / "card") as card:
        card.measure_windows(2)
    image = hide_copying(copy_card(card.directory, tmp_path / "image"))
    with card:
        original = card.measure_windows(3)
        wait_for_empty_outbox(card)
    # The restored card measures during a broker outage, and is then restarted.
    with Card(None, image) as restored:
        assert restored.measure_windows(2).stream == original.stream
    with Card(broker, image) as restored:
        restored.measure_windows(1)
        wait_until(lambda: consumer.poll() or len({m["time"] for m in consumer.messages}) == 8)
    assert len({(message["stream"], message["seq"]) for message in consumer.messages}) == 8
    assert len(set(map(json.dumps, consumer.messages))) == 8


def test_collector_reveals_restore_whose_readings_it_never_received(
    broker, tmp_path, sqlite_store, sqlite_url
):
    with run_collector(broker, sqlite_url), Card(broker, tmp_path / "card") as card:
        card.measure_windows(2)
        image = hide_copying(copy_card(card.directory, tmp_path / "image"))
        original = card.measure_windows(3)
        wait_until(lambda: count_readings(sqlite_store, "box") == 5)
    # The restart deletes the retained status and the collector's session.
    broker.stop()
    broker.start()
    with Card(broker, image) as restored:
        assert restored.measure_windows(4).stream == original.stream
        wait_for_empty_outbox(restored)
        with run_collector(broker, sqlite_url):
            wait_until(lambda: count_readings(sqlite_store, "box") == 9)
        keys = sqlite_store.execute("SELECT stream, seq FROM readings ORDER BY time_ms")
        assert keys[5:] == [(restored.history.stream, seq) for seq in (3, 4, 5, 6)]


def test_restored_card_regains_later_alarm_which_can_be_acknowledged(
    broker, tmp_path, sqlite_store, sqlite_url
):
    with run_collector(broker, sqlite_url):
        with Card(broker, tmp_path / "card") as card:
            card.measure_windows(BASELINE_WINDOW_COUNT)
            image = copy_card(card.directory, tmp_path / "image")
            card.measure_windows(4, DETERIORATED_GAIN)
            (alarm,) = wait_until(lambda: (motor := load_motor(sqlite_store)) and motor.alarms)
        with Card(broker, image) as restored:
            reading = restored.measure_windows()

            def has_regained_alarm():
                motor = load_motor(sqlite_store)
                assert (motor.state, [shown.uid for shown in motor.alarms]) == ("act", [alarm.uid])
                return motor.alarms[0].stream == reading.stream

            wait_until(has_regained_alarm)
            add_acknowledgement(sqlite_store, load_motor(sqlite_store).alarms[0], None, 0)
            wait_until(lambda: restored.history.alarms.list_active()[0].acknowledged)
    baseline = find_reading(sqlite_store, "box", reading.stream, reading.baseline_seq)
    assert baseline.stream == alarm.stream != reading.stream


@pytest.mark.parametrize("is_clone", [False, True])
def test_duplicate_name_is_listed_and_never_hides_act(
    broker, tmp_path, sqlite_store, sqlite_url, is_clone
):
    with (
        run_collector(broker, sqlite_url),
        Card(broker, tmp_path / "a") as card,
        ExitStack() as stack,
    ):
        card.measure_windows(BASELINE_WINDOW_COUNT)
        if is_clone:
            hide_copying(copy_card(card.directory, tmp_path / "b"))
        card.measure_windows(4, DETERIORATED_GAIN)
        wait_until(lambda: (motor := load_motor(sqlite_store)) and motor.state == "act")
        other = stack.enter_context(Card(broker, tmp_path / "b", asset="fan"))
        other.measure_windows(BASELINE_WINDOW_COUNT)
        expected_count = 2 * BASELINE_WINDOW_COUNT + 4
        wait_until(lambda: list_conflicts(sqlite_store))
        for _ in range(4):
            card.measure_windows(1, DETERIORATED_GAIN)
            assert other.measure_windows().condition.state != "act"
            expected_count += 2
            wait_until(lambda n=expected_count: count_readings(sqlite_store, "box") == n)
            assert load_motor(sqlite_store).state == "act"
        wait_until(lambda: [c.kind for c in list_conflicts(sqlite_store)] == ["duplicate_name"])
        (conflict,) = load_motor(sqlite_store).to_json()["conflicts"]
        assert set(conflict["streams"]) == {card.history.stream, other.history.stream}
        assert all(text in conflict["message"] for text in ("at pump", "at fan", "own `device`"))
        if not is_clone:
            assert sqlite_store.fetch_value("SELECT count(DISTINCT connection) FROM health") == 2

        stack.close()
        wait_until(lambda: not list_conflicts(sqlite_store))
        motor = load_motor(sqlite_store)
        assert (motor.state, motor.online, motor.stream) == ("act", True, card.history.stream)
    assert sqlite_store.execute("SELECT asset FROM events WHERE kind = 'conflict'")


def test_alarm_that_concurrent_clone_closes_returns_to_replacement(
    broker, tmp_path, sqlite_store, sqlite_url
):
    def wait_for_readings(count):
        wait_until(lambda: count_readings(sqlite_store, "box") == count)

    with run_collector(broker, sqlite_url):
        with Card(broker, tmp_path / "card") as card:
            card.measure_windows(BASELINE_WINDOW_COUNT)
            card.measure_windows(4, DETERIORATED_GAIN)
            card.history.alarms.acknowledge(1)
            wait_for_readings(BASELINE_WINDOW_COUNT + 4)
            with Card(broker, copy_card(card.directory, tmp_path / "clone")) as clone:
                clone.measure_windows(8)
                wait_until(lambda: sqlite_store.execute("SELECT id FROM alarms WHERE cleared = 1"))
                wait_for_readings(BASELINE_WINDOW_COUNT + 12)
                card.measure_windows(1, DETERIORATED_GAIN)
                wait_for_readings(BASELINE_WINDOW_COUNT + 13)
        with Card(broker, tmp_path / "new") as replacement:
            query = "SELECT stream FROM devices"
            wait_until(lambda: sqlite_store.fetch_value(query) == replacement.history.stream)
            assert load_motor(sqlite_store).state == "act"
            replacement.measure_windows(1, DETERIORATED_GAIN)
            wait_until(replacement.history.alarms.list_active)
            assert load_motor(sqlite_store).state == "act"


def test_import_keeps_diverged_histories_and_is_idempotent(tmp_path, store):
    with Card(None, tmp_path / "a") as card:
        card.measure_windows(2)
        block_copy = hide_copying(copy_card(card.directory, tmp_path / "b"))
        file_copy = copy_card(card.directory, tmp_path / "c")
        card.measure_windows(2)
    for directory in (block_copy, file_copy):
        with Card(None, directory) as clone:
            reading = clone.measure_windows(3)
    directories = [file_copy, card.directory, block_copy] * 2
    assert [import_history(store, path)[1] for path in directories] == [5, 2, 3, 0, 0, 0]
    assert store.fetch_value("SELECT count(*) FROM patterns") == 10
    assert find_reading(store, "box", reading.stream, 2).stream != reading.stream
    assert [conflict.kind for conflict in list_conflicts(store)] == ["diverged_history"]


def test_oversized_messages_are_counted_as_skipped(broker, sqlite_store, sqlite_url):
    message = make_reading_message()
    with run_collector(broker, sqlite_url):
        connection = BrokerConnection(BrokerSettings(url=broker.url))
        for padding_bytes in (200_000, 5_000_000, 0):
            connection.publish(message.topic, message.payload + b" " * padding_bytes)
            assert connection.poll(30)[0].error is None
        wait_until(lambda: count_readings(sqlite_store, "box"))
    assert [(row.kind, row.messages) for row in list_skipped_messages(sqlite_store)] == [
        ("reading", 2)
    ]


@pytest.mark.parametrize(
    ("seed", "fault_count"), [(0, 4), pytest.param(1, 24, marks=pytest.mark.soak)]
)
def test_card_faults_lose_nothing_and_improve_no_state(tmp_path, store_url, seed, fault_count):
    assert (
        run_card_faults(tmp_path, store_url, seed, fault_count)
        > BASELINE_WINDOW_COUNT + fault_count
    )
