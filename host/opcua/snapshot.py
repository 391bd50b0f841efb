"""The state of the fleet, arranged by the paths of its nodes, and the thread that loads it."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from threading import Event
from typing import NamedTuple

from edge.formats.alarm import Alarm
from edge.formats.asset_names import normalize_asset_name
from host.fleet.signals import MotorSignals, load_fleet_signals
from host.store.acknowledgements import find_acknowledgement_event
from host.store.collectors import HEARTBEAT_TIMEOUT_MS, CollectorState
from host.store.database import FleetStoreError, Store, get_time_ms, open_store
from host.store.notification_sources import load_alarm_versions, load_queued_acknowledgements
from host.store.shelves import Shelves, load_shelves

logger = logging.getLogger(__name__)

_MIN_POLL_INTERVAL_S = 1.0
_MAX_POLL_INTERVAL_S = 5.0
_INTERVAL_PER_LOAD_TIME = 5
"""A large fleet is polled less often, so that polling takes only a part of one core."""
_ALARM_CHECK_INTERVAL_S = 0.25
"""Between two polls, one small query detects a new or changed alarm."""
_SNAPSHOT_TIMEOUT_S = HEARTBEAT_TIMEOUT_MS / 1000
"""A query that hangs thus invalidates the values as soon as a dead collector does."""

type NodePath = tuple[str, ...]
type AlarmKey = tuple[str, str, int, str]


class Acknowledgement(NamedTuple):
    """The audit record of an acknowledgement. One at the appliance has no person."""

    person: str | None
    note: str | None


class Asset(NamedTuple):
    """An object in the folder `Assets`."""

    name: str
    rows: list[MotorSignals]
    """The rows of the overview whose alarms it reports."""
    source: MotorSignals | None
    """The row whose values it shows, or None if several appliances claim the name."""


class Snapshot(NamedTuple):
    """The content of the store at `now_ms`."""

    now_ms: int
    collector: CollectorState
    rows: list[MotorSignals]
    shelves: Shelves
    acknowledgements: Mapping[AlarmKey, Acknowledgement]
    """It includes those that are still queued for an offline appliance."""

    def invalidate(self, error: str) -> Snapshot:
        """Return this snapshot with bad quality for every signal."""
        collector = CollectorState(error, None)
        rows = [MotorSignals(row.motor, collector) for row in self.rows]
        return self._replace(collector=collector, rows=rows)


def get_alarm_key(alarm: Alarm) -> AlarmKey:
    """Return what an acknowledgement applies to."""
    return alarm.device, alarm.stream, alarm.id, alarm.severity


def arrange_assets(rows: Iterable[MotorSignals]) -> dict[NodePath, Asset]:
    """Return the assets by path. A path follows the motor, and not its appliance.

    A motor without a name is `Appliances/<device>`. So is each of several that claim one name,
    because a tag must never switch between two motors.
    """
    groups: dict[NodePath, list[MotorSignals]] = defaultdict(list)
    for row in rows:
        name = normalize_asset_name(row.motor.asset)
        groups[("Assets", name) if name else ("Appliances", row.motor.device)].append(row)
    assets, claimants = {}, []
    for path, group in groups.items():
        current = [row for row in group if not row.motor.is_withdrawn]
        if len(current) > 1:
            claimants += current
            withdrawn = [row for row in group if row.motor.is_withdrawn]
            assets[path] = Asset(current[0].motor.name, withdrawn, None)
        else:
            source = (current or group)[0]
            assets[path] = Asset(source.motor.name, group, source)
    for row in claimants:
        path = "Appliances", row.motor.device
        name = f"{row.motor.name} ({row.motor.device})"
        assets[path] = Asset(name, [row, *groups.get(path, [])], row)
    return assets


class SnapshotPoller:
    """Loads a snapshot at construction, and then repeatedly in the thread that calls `run`."""

    def __init__(self, store_url: str) -> None:
        self._store_url, self._wake_event, self._is_stopped = store_url, Event(), False
        with open_store(store_url) as store:
            self._snapshot = _load_snapshot(store, {})
        self._polled_s = time.monotonic()
        self._invalid: tuple[Snapshot, Snapshot] | None = None

    def get_snapshot(self) -> Snapshot:
        """Return the latest snapshot, which is the same object until the state changes."""
        snapshot = self._snapshot
        if time.monotonic() - self._polled_s <= _SNAPSHOT_TIMEOUT_S:
            return snapshot
        if not self._invalid or self._invalid[0] is not snapshot:
            self._invalid = snapshot, snapshot.invalidate("the fleet store does not respond.")
        return self._invalid[1]

    def request_poll(self) -> None:
        """Skip the rest of the present interval."""
        self._wake_event.set()

    def stop(self) -> None:
        self._is_stopped = True
        self.request_poll()

    def run(self) -> None:
        while not self._is_stopped:
            try:
                with Store(self._store_url) as store:
                    while not self._is_stopped:
                        self._poll_store(store)
            except FleetStoreError as error:
                # The driver's message is for the log, and not for every client.
                summary = "the fleet store is unreachable."
                if self._snapshot.collector.error != summary:
                    logger.warning("%s", error)
                self._snapshot = self._snapshot.invalidate(summary)
                self._polled_s = time.monotonic()
                time.sleep(_MIN_POLL_INTERVAL_S)

    def _poll_store(self, store: Store) -> None:
        self._wake_event.clear()
        start_s, versions = time.monotonic(), load_alarm_versions(store)
        snapshot = _load_snapshot(store, self._snapshot.acknowledgements)
        self._snapshot, self._polled_s = snapshot, time.monotonic()
        interval_s = max((self._polled_s - start_s) * _INTERVAL_PER_LOAD_TIME, _MIN_POLL_INTERVAL_S)
        due_s = self._polled_s + min(interval_s, _MAX_POLL_INTERVAL_S)
        while time.monotonic() < due_s and not self._wake_event.wait(_ALARM_CHECK_INTERVAL_S):
            if load_alarm_versions(store) != versions:
                break


def _load_snapshot(store: Store, known: Mapping[AlarmKey, Acknowledgement]) -> Snapshot:
    """Load the fleet. The `known` acknowledgements are reused, since they never change."""
    # In this order, an acknowledgement that is delivered between the queries is in one result.
    queued, acknowledgements = load_queued_acknowledgements(store), {}
    now_ms, collector, rows = load_fleet_signals(store, get_time_ms())
    for alarm in (alarm for row in rows for alarm in row.motor.alarms):
        if (key := get_alarm_key(alarm)) not in queued and not alarm.acknowledged:
            continue
        if key in known:
            acknowledgements[key] = known[key]
        else:
            event = find_acknowledgement_event(store, alarm)
            person, note = (event.person, event.note) if event else (None, None)
            acknowledgements[key] = Acknowledgement(person, note)
    return Snapshot(now_ms, collector, rows, load_shelves(store, now_ms), acknowledgements)
