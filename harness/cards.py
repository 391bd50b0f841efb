"""Appliances whose memory cards can be imaged, restored and cloned."""

import itertools
import shutil
import sqlite3
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import numpy as np

from edge.config.appliance import Config
from edge.storage.database import HISTORY_FILE_NAME
from edge.storage.fingerprint import read_fingerprint
from edge.storage.history import History
from host.demo.appliance import SimulatedAppliance
from host.simulation.windows import DEFAULT_WINDOW, LIVE_S, SimulatedSource, measure_series

DEVICE = "box"
BASELINE_WINDOW_COUNT = 14
DETERIORATED_GAIN = 8
"""Four windows with this factor on the magnitudes raise an `act` alarm."""
_VARIANT_COUNT = 11
_SHORT_INTERVALS = {
    "edge.uplink.outbox.BACKLOG_RATE_HZ": 5000,
    "edge.uplink.record_exchange._CHECK_INTERVAL_S": 0.1,
    "edge.uplink.status_publisher._CHECK_INTERVAL_S": 0.1,
    "edge.uplink.status_publisher._REFRESH_INTERVAL_S": 0.5,
    "edge.uplink.uplink._MAX_BACKOFF_S": 0.5,
    "host.collector.collector._MAINTENANCE_INTERVAL_S": 0.1,
    "host.collector.collector._MAX_MAINTENANCE_FRACTION": 0.5,
    "host.collector.collector._POLL_TIMEOUT_S": 0.05,
    "host.collector.collector._RECONNECT_DELAY_S": 0.1,
    "host.collector.requests._INITIAL_BACKOFF_S": 0.2,
    "host.collector.requests._MAX_BACKOFF_S": 2,
    "host.store.assignments.GRACE_PERIOD_S": 3,
    "edge.formats.signals.GRACE_PERIOD_S": 3,
}
_window_numbers = itertools.count()
_START_S = time.time() - 30 * 86_400


@contextmanager
def shorten_intervals():
    """Make appliances and collectors in this process retry and refresh sooner."""
    with ExitStack() as stack:
        for target, value in _SHORT_INTERVALS.items():
            stack.enter_context(patch(target, value))
        yield


@cache
def _simulate_window(gain, variant):
    cavity = SimulatedSource.draw_specimen("cavity", 20, 60, np.random.default_rng(0))
    pulses = cavity.generate_pulses(np.random.default_rng(variant), gain, 1 + variant / 200)
    return measure_series([pulses], replace(DEFAULT_WINDOW, full_scale=1000))


def copy_card(source, destination):
    """Copy a history directory as it is at one instant, even while its appliance runs."""
    shutil.copytree(source, destination, ignore=shutil.ignore_patterns(f"{HISTORY_FILE_NAME}*"))
    with (
        closing(sqlite3.connect(source / HISTORY_FILE_NAME)) as database,
        closing(sqlite3.connect(destination / HISTORY_FILE_NAME)) as copy,
    ):
        database.backup(copy)
    return destination


def hide_copying(directory):
    """Give a copied directory a matching fingerprint, as a block-level image has."""
    with closing(sqlite3.connect(directory / HISTORY_FILE_NAME, autocommit=True)) as database:
        database.execute("UPDATE about SET fingerprint = ?", [read_fingerprint(directory)])
    return directory


class Card:
    """An appliance that runs the real code on the history in `directory`, inside a `with` block."""

    def __init__(self, broker, directory, asset="pump"):
        self.directory, self.is_running, self._cleanup = directory, False, ExitStack()
        self._config = Config(
            device=DEVICE,
            asset=asset,
            broker=broker and {"url": broker.url},
            history={"folder": directory},
            meter={"window_s": 0.3},
            alarms={"rated_voltage_v": 6600},
        )

    def start(self):
        self._appliance = SimulatedAppliance(self._config)
        self.history = self._cleanup.enter_context(closing(self._appliance.history))
        if broker := self._config.broker:
            # As in `edge run`, so that a new baseline waits for the fleet before it connects.
            self.history.set_uplink_status(f"connecting to {broker.url}")
        self._cleanup.enter_context(self._appliance)
        self.is_running = True
        return self

    def stop(self, *_):
        self.is_running = False
        self._cleanup.close()

    __enter__, __exit__ = start, stop

    def open_history(self):
        return closing(History(self.directory, DEVICE))

    def measure_windows(self, count=1, gain=1):
        """Store `count` windows, each later than any other card's, and return the last reading."""
        for number in itertools.islice(_window_numbers, count):
            measurement = _simulate_window(gain, number % _VARIANT_COUNT)
            measurement = replace(measurement, start_s=number * LIVE_S)
            reading = self._appliance.process_window(measurement, _START_S + measurement.start_s)
        return reading
