"""Scan the fleet store for conditions that require a notification, and queue them."""

import logging
import math
import time
from collections.abc import Iterable

from edge.errors import InputError
from host.config import read_host_config
from host.fleet.loader import load_ranked_motors
from host.fleet.motor import Motor
from host.notifications.digest import build_digest, compute_next_digest_ms
from host.notifications.notification import (
    Notification,
    NotificationKind,
    build_broker_notification,
    build_silence_notification,
)
from host.notifications.routing import (
    Groups,
    Scan,
    build_record,
    list_alarm_notifications,
    reconcile_outbox,
)
from host.store import outbox
from host.store.collectors import load_collector_state
from host.store.database import Store
from host.store.destinations import (
    OUTBOX_LOCK,
    Destination,
    advance_digest,
    list_destinations,
    save_web_url,
)
from host.store.notification_sources import find_last_connection_ms, load_alarm_versions
from host.store.shelves import remove_expired_shelves

logger = logging.getLogger(__name__)

BROKER_ON_DELAY_MS = 10_000
"""A restart of the broker is shorter."""
OFFLINE_ON_DELAY_MS = 30_000
"""Twice the longest reconnection backoff of an appliance. A restart of its program is shorter."""
QUIET_ON_DELAY_MS = 60_000
"""Two MQTT keep-alive intervals, within which a hung broker is recognized as the cause."""
RECOVERY_DELAY_MS = 60_000
"""After a reported broker outage, the appliances have this additional time to reconnect."""
FULL_SCAN_INTERVAL_MS = 2000
_MAX_SCAN_FRACTION = 0.03
"""The interval grows so that full scans take at most this fraction of a core."""
_MAX_PARTIAL_SCAN_DEVICES = 10
"""Beyond this, loading the whole fleet once is cheaper than loading each device."""


class Watcher:
    """Finds new alarms by a cheap query, and all other changes by a periodic full scan."""

    def __init__(self, store: Store, web_url: str | None = None) -> None:
        self._store, self._web_url = store, web_url
        self._destination_urls: set[str] = set()
        self._alarm_versions: dict[str, tuple[int, int]] = {}
        self._groups: Groups = {}
        self._warnings: set[str] = set()
        self._first_seen_ms: dict[str, int] = {}
        self._last_scan_ms = self._scan_interval_ms = self._recovery_end_ms = 0

    def run_round(self, now_ms: int) -> None:
        """Queue what has changed since the previous call."""
        store = self._store
        remove_expired_shelves(store, now_ms)
        if not (destinations := list_destinations(store)):
            self._first_seen_ms.clear()
            return
        if (urls := {item.encrypted_url for item in destinations}) != self._destination_urls:
            self._destination_urls = urls
            if self._web_url:
                save_web_url(store, self._web_url)
        # This precedes the scan, so that a change during the scan causes another one.
        versions, previous = load_alarm_versions(store), self._alarm_versions
        changed_devices = [name for name in versions if versions[name] != previous.get(name)]
        self._alarm_versions = versions
        is_scan_due = not 0 <= now_ms - self._last_scan_ms < self._scan_interval_ms
        if is_scan_due or len(changed_devices) > _MAX_PARTIAL_SCAN_DEVICES:
            self._scan_fleet(destinations, now_ms)
        elif changed_devices:
            motors = [m for d in changed_devices for m in load_ranked_motors(store, now_ms, d)]
            self._load_groups(destinations)
            self._queue_scan(Scan(now_ms, list_alarm_notifications(store, motors, now_ms)))

    def _scan_fleet(self, destinations: list[Destination], now_ms: int) -> None:
        store, start_s = self._store, time.thread_time()
        self._load_groups(destinations)
        motors = load_ranked_motors(store, now_ms)
        kinds: list[NotificationKind] = ["alarm", "broker"]
        candidates: Iterable[tuple[Notification, float]] = []
        error, connected_ms = load_collector_state(store, now_ms)
        if error:
            item = build_broker_notification(error, find_last_connection_ms(store), now_ms)
            candidates = [(item, BROKER_ON_DELAY_MS)]
        elif now_ms >= self._recovery_end_ms:
            # During an outage, silence says nothing about an appliance.
            kinds.append("silence")
            candidates = [
                (build_silence_notification(motor), _get_on_delay_ms(motor, connected_ms or 0))
                for motor in motors
                # An appliance without a status has only been imported.
                if motor.is_silent and motor.online is not None and not motor.is_withdrawn
            ]
        confirmed = self._apply_on_delays(candidates, now_ms)
        if error and confirmed:
            self._recovery_end_ms = now_ms + RECOVERY_DELAY_MS
        notifications = list_alarm_notifications(store, motors, now_ms) + confirmed
        self._queue_scan(Scan(now_ms, notifications, kinds, self._first_seen_ms.keys()))
        self._queue_digests(destinations, motors, now_ms)
        interval_ms = round(1000 * (time.thread_time() - start_s) / _MAX_SCAN_FRACTION)
        self._last_scan_ms, self._scan_interval_ms = now_ms, max(FULL_SCAN_INTERVAL_MS, interval_ms)

    def _apply_on_delays(
        self, candidates: Iterable[tuple[Notification, float]], now_ms: int
    ) -> list[Notification]:
        """Return the candidates that every full scan has found for their on-delay in ms."""
        previous, self._first_seen_ms, confirmed = self._first_seen_ms, {}, []
        for item, on_delay_ms in candidates:
            first_ms = self._first_seen_ms[item.key] = min(previous.get(item.key, now_ms), now_ms)
            if now_ms - first_ms >= on_delay_ms:
                confirmed.append(item)
        return confirmed

    def _queue_scan(self, scan: Scan) -> None:
        with self._store.transaction(lock=OUTBOX_LOCK):
            for destination in list_destinations(self._store):
                reconcile_outbox(self._store, destination, scan, self._groups)
            if scan.complete_kinds:
                outbox.delete_ended_entries(self._store, scan.time_ms)

    def _queue_digests(
        self, destinations: list[Destination], motors: list[Motor], now_ms: int
    ) -> None:
        store = self._store
        for destination in destinations:
            if destination.digest_due_ms is not None and destination.digest_due_ms <= now_ms:
                digest = build_digest(store, destination, motors, self._groups, now_ms)
                with store.transaction(lock=OUTBOX_LOCK):
                    outbox.insert_entries(store, [build_record(destination, digest, now_ms)])
                    advance_digest(store, destination.name, compute_next_digest_ms(now_ms))

    def _load_groups(self, destinations: list[Destination]) -> None:
        """Read the groups again. If that fails, the previous ones stay in effect."""
        warnings = set()
        if names := {name for item in destinations for name in item.group_names}:
            try:
                self._groups = {n: set(g) for n, g in read_host_config().groups.items()}
            except (InputError, OSError) as error:
                warnings.add(f"the groups for notifications cannot be read: {error}")
            warnings |= set(map(describe_missing_group, names - self._groups.keys()))
        for message in warnings - self._warnings:
            logger.warning(message)
        self._warnings = warnings


def _get_on_delay_ms(motor: Motor, connected_ms: int) -> float:
    """Return the on-delay of a silent motor, whose collector has been up since `connected_ms`."""
    if not motor.online:
        return OFFLINE_ON_DELAY_MS
    has_had_time_to_report = motor.now_ms - connected_ms > motor.timeout_ms
    return QUIET_ON_DELAY_MS if has_had_time_to_report else math.inf


def describe_missing_group(name: str) -> str:
    return f"host.toml has no group {name}, so its destinations receive all appliances' alarms."
