"""Restore, clone and replace an appliance's card at random, with a real broker and collector.

The motor deteriorates early on and never recovers, so the web UI must then always show `act`.
"""

import itertools
import random
import time
from collections import Counter
from contextlib import ExitStack, contextmanager

from edge.formats.reading import Reading
from harness.cards import (
    BASELINE_WINDOW_COUNT,
    DETERIORATED_GAIN,
    Card,
    copy_card,
    hide_copying,
    shorten_intervals,
)
from harness.fleet import run_collector
from harness.mosquitto import TIMEOUT_S
from host.collector.history_import import import_history
from host.demo.broker import LocalBroker
from host.fleet.loader import load_ranked_motors
from host.store.acknowledgements import record_acknowledgement
from host.store.conflicts import list_conflicts
from host.store.database import MAX_INTEGER, get_time_ms, open_store, to_time_ms
from host.store.readings import load_pattern

_POLL_INTERVAL_S = 0.1
_SELECT_COMPLETE_READINGS = "SELECT time_ms FROM readings JOIN patterns USING (device, stream, seq)"
_SELECT_RECORDS = "SELECT device FROM asset_records"


class CardFaultInjector:
    """One motor's appliance, the images of its cards, and everything that the cards have stored."""

    def __init__(self, directory, broker, store, store_url, seed):
        self.rng, self.broker, self.store, self.store_url = (
            random.Random(seed),
            broker,
            store,
            store_url,
        )
        self.paths = (directory / f"card-{number}" for number in itertools.count())
        self.collector = ExitStack()
        self.card = Card(broker, next(self.paths))
        self.images, self.steps = [], []
        self.gain, self.has_shown_act = 1, False
        self.expected_readings, self.expected_alarms = {}, set()

    def start_collector(self):
        self.collector.enter_context(run_collector(self.broker, self.store_url))

    def load_motor(self):
        """Return the motor as the web UI shows it, and fail if its state has improved."""
        motors = load_ranked_motors(self.store, get_time_ms())
        state = motors[0].state if motors else None
        assert state == "act" or not self.has_shown_act, f"act became {state} after {self.steps}"
        self.has_shown_act = state == "act"
        return motors[0] if motors else None

    def wait_until(self, condition, description):
        deadline_s = time.monotonic() + TIMEOUT_S
        while not condition():
            assert time.monotonic() < deadline_s, f"timeout: {description}, after {self.steps}"
            time.sleep(_POLL_INTERVAL_S)
            self.load_motor()

    def measure_windows(self, card, count, gain):
        for _ in range(count):
            reading = card.measure_windows(gain=gain)
            pattern = card.history.get_pattern(reading.seq)
            self.expected_readings[reading.time] = reading, pattern.counts.tobytes()
            self.load_motor()
        self.expected_alarms |= {
            alarm.uid for alarm in card.history.alarms.list_latest(MAX_INTEGER)
        }
        return reading

    def is_delivered(self):
        times_ms = {time_ms for (time_ms,) in self.store.execute(_SELECT_COMPLETE_READINGS)}
        uids = {uid for (uid,) in self.store.execute("SELECT uid FROM alarms")}
        return (
            times_ms >= set(map(to_time_ms, self.expected_readings))
            and uids >= self.expected_alarms
        )

    def wait_for_delivery(self):
        self.wait_until(self.is_delivered, "a reading, pattern or alarm is missing")

    def has_duplicate_name(self):
        return any(conflict.kind == "duplicate_name" for conflict in list_conflicts(self.store))

    def take_image(self):
        self.images.append(copy_card(self.card.directory, next(self.paths)))

    def write_image(self):
        """Return a card with a random image, copied either by file or by block."""
        directory = copy_card(image := self.rng.choice(self.images), next(self.paths))
        is_block_level = self.rng.random() < 0.6
        self.steps.append(f"{'block' if is_block_level else 'file'} copy of {image.name}")
        return Card(self.broker, hide_copying(directory) if is_block_level else directory)

    @contextmanager
    def inject_outage(self, outage):
        """Stop the servers in `outage`. The broker loses its queues and retained messages."""
        self.steps.append(f"outage of {outage}")
        if "collector" in outage:
            self.collector.close()
        if "broker" in outage:
            self.broker.stop()
        yield
        if "broker" in outage:
            self.broker.start()
        if "collector" in outage:
            # The broker accepts these readings, even if no session would queue them.
            if self.card.is_running:
                self.wait_until(
                    lambda: not self.card.history.get_totals().unsent, "unsent readings"
                )
            self.start_collector()

    def swap_card(self, card, outage):
        """Run `card` instead of the current one, whose content has been delivered."""
        with self.inject_outage(outage):
            self.card.stop()
            self.card = card.start()
            self.measure_windows(card, self.rng.randint(1, BASELINE_WINDOW_COUNT), self.gain)

    def restore_card(self, outage):
        self.swap_card(self.write_image(), outage)

    def replace_card(self, outage):
        self.swap_card(Card(self.broker, next(self.paths)), outage)

    def clone_card(self, outage):
        """Run a clone on a healthy motor beside the original, or on the same motor in turn."""
        clone, is_concurrent = self.write_image(), self.rng.random() < 0.7
        self.steps.append("concurrent" if is_concurrent else "in turn")
        with ExitStack() as stack:
            with self.inject_outage(outage):
                if not is_concurrent:
                    self.card.stop()
                    stack.callback(self.card.start)
                stack.enter_context(clone)
                # Too few windows to clear an alarm: until the original has connected too, the
                # fleet could not tell that from a recovery of the motor.
                for _ in range(self.rng.randint(1, 3)):
                    self.measure_windows(clone, 1, 1 if is_concurrent else self.gain)
                    if is_concurrent:
                        self.measure_windows(self.card, 1, self.gain)
            self.wait_for_delivery()
            if is_concurrent:
                self.wait_until(self.has_duplicate_name, "no duplicate name is listed")
                for _ in range(5):
                    self.measure_windows(clone, 1, gain=1)
                    self.measure_windows(self.card, 1, self.gain)
                self.wait_for_delivery()

    def import_card(self, outage):
        """Run a clone without a broker, and import its history."""
        with Card(None, self.write_image().directory) as clone, self.inject_outage(outage):
            self.measure_windows(clone, self.rng.randint(1, 6), self.gain)
        import_history(self.store, clone.directory)

    def acknowledge_alarms(self):
        self.steps.append("acknowledge")
        for alarm in self.load_motor().unacknowledged_alarms:
            record_acknowledgement(self.store, alarm, "operator", None, get_time_ms())
        self.wait_until(
            lambda: not self.load_motor().unacknowledged_alarms, "unacknowledged alarms"
        )

    def wait_for_recovery(self):
        """Wait until the appliance itself reports `act`, and nothing is missing."""

        def has_recovered():
            return self.measure_windows(self.card, 1, self.gain).condition.state == "act"

        self.wait_until(has_recovered, "the appliance does not report act")
        self.wait_for_delivery()
        self.wait_until(lambda: self.has_shown_act, "the web UI does not show act")

    def verify_store(self):
        """Assert that each reading is stored once, unaltered, and with its own pattern."""
        rows = self.store.execute("SELECT json FROM readings")
        readings = [Reading.model_validate_json(row.json) for row in rows]
        counts = Counter(reading.time for reading in readings)
        assert counts == Counter(self.expected_readings.keys()), f"duplicates after {self.steps}"
        for reading in readings:
            expected, expected_counts = self.expected_readings[reading.time]
            name = f"reading {reading.stream} {reading.seq}"
            assert reading.model_dump(exclude={"stream"}) == expected.model_dump(
                exclude={"stream"}
            ), name
            assert load_pattern(self.store, reading).counts.tobytes() == expected_counts, name
        return len(readings)


def run_card_faults(directory, store_url, seed, fault_count):
    """Inject `fault_count` faults, and return the number of readings that were verified."""
    with shorten_intervals(), LocalBroker(directory) as broker, open_store(store_url) as store:
        injector = CardFaultInjector(directory, broker, store, store_url, seed)
        with injector.collector:
            injector.start_collector()
            injector.card.start()
            try:
                _inject_faults(injector, fault_count)
            finally:
                injector.card.stop()
        return injector.verify_store()


def _inject_faults(injector, fault_count):
    rng = injector.rng
    for window_count in (rng.randint(1, 10), BASELINE_WINDOW_COUNT):
        injector.measure_windows(injector.card, window_count, gain=1)
        injector.take_image()
    # The fleet can return only a baseline that it has received.
    injector.wait_until(lambda: injector.store.execute(_SELECT_RECORDS), "no record has arrived")
    injector.gain = DETERIORATED_GAIN
    injector.wait_for_recovery()
    faults = [
        injector.restore_card,
        injector.clone_card,
        injector.replace_card,
        injector.import_card,
    ]
    outages = [(), ("broker",), ("collector",), ("broker", "collector")]
    for index in range(fault_count):
        # Each round has every fault and every outage once.
        if not (position := index % len(faults)):
            rng.shuffle(faults)
            rng.shuffle(outages)
        if rng.random() < 0.3:
            injector.acknowledge_alarms()
        injector.steps.append(faults[position].__name__)
        faults[position](outages[position])
        injector.wait_for_recovery()
        if rng.random() < 0.5:
            injector.take_image()
