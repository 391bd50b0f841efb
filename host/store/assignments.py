"""Which appliance has monitored which asset, and from which one each inherits the record."""

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

from edge.formats.alarm import Alarm
from edge.formats.asset_names import normalize_asset_name
from edge.formats.messages import Status
from edge.formats.signals import GRACE_PERIOD_S, compute_reading_timeout_s
from host.store.database import Store
from host.store.retirements import load_retirements

_MAX_DEVICES_PER_ASSET = 16
"""A name that more unretired devices share identifies no motor. This also bounds the cost."""
_SIMULTANEOUS_START_MS = 1000
"""No appliance is exchanged within this time."""


def compute_silence_timeout_ms(period_s: float | None) -> float:
    """Return the time without a reading after which an appliance is silent."""
    return 1000 * compute_reading_timeout_s(period_s)


class Assignment(NamedTuple):
    """The latest period in which one stream has monitored one asset: a row of `assignments`."""

    device: str
    stream: str
    asset: str
    """It is empty if the readings name no asset."""
    origin: str
    first_setup: int
    setup: int
    last_seq: int
    start_ms: int
    end_ms: int
    """The times of the first and the last reading, on the appliance's clock."""
    start_heard_ms: int
    end_heard_ms: int
    """Their times of receipt."""
    restore_id: str | None
    """The last `RestoreCommand` that the appliance has confirmed."""
    restored_from: str | None
    """The `stream_path` of the assignment whose record the appliance has merged."""
    restored_seq: int
    """The last reading before that merge."""
    settings_order: int | None
    """The `order` of the change that returns the settings, or 0 if none was needed."""

    @property
    def key(self) -> tuple[str, str, str, str]:
        return self.device, self.stream, self.asset, self.origin

    @property
    def stream_path(self) -> str:
        return f"{self.device}/{self.stream}"

    @property
    def order(self) -> tuple[int, int, int]:
        """Sorts by start. The time of receipt decides, because a new board's clock may be wrong."""
        return self.start_heard_ms, self.start_ms, self.last_seq

    @property
    def is_rebaselined(self) -> bool:
        return self.setup != self.first_setup

    def overlaps(self, other: Assignment) -> bool:
        """Return whether both were measuring at once, on their own clocks and on the fleet's."""
        # Unlike the length of the intersection, this is positive for a period of a single batch.
        heard_overlap_ms = min(
            self.end_heard_ms - other.start_heard_ms, other.end_heard_ms - self.start_heard_ms
        )
        overlap_ms = min(self.end_ms - other.start_ms, other.end_ms - self.start_ms)
        if self.start_heard_ms == other.start_heard_ms and self.device != other.device:
            return overlap_ms > -_SIMULTANEOUS_START_MS
        return overlap_ms > 0 and heard_overlap_ms > 0


class AssetMap:
    """A snapshot of all assignments at `now_ms`. Its size grows with replacements, not readings."""

    def __init__(self, store: Store, now_ms: int) -> None:
        self._store, self._now_ms = store, now_ms
        self.retirements = load_retirements(store)
        statuses = store.execute("SELECT device, stream, online, heard_ms FROM stream_statuses")
        self._online = {(row.device, row.stream): row.heard_ms for row in statuses if row.online}
        self.online_streams = self._online.keys()
        self.offline_streams = {(row.device, row.stream) for row in statuses if not row.online}
        self._statuses: dict[tuple[str, str], Status | None] = {}
        self._by_device: dict[str, list[Assignment]] = defaultdict(list)
        self._by_asset: dict[tuple[str, str], list[Assignment]] = defaultdict(list)
        self._latest: dict[tuple[str, str], Assignment] = {}
        rows = store.execute(f"SELECT {', '.join(Assignment._fields)} FROM assignments")
        self._related: dict[Assignment, list[Assignment]] = {}
        for item in sorted(map(Assignment._make, rows), key=lambda item: item.order):
            self._by_device[item.device].append(item)
            if item.asset:
                self._by_asset[normalize_asset_name(item.asset), item.origin].append(item)
            if item.last_seq >= self._latest.get(item[:2], item).last_seq:
                self._latest[item.device, item.stream] = item
        self._device_counts = {
            key: len({item.device for item in items if item.device not in self.retirements})
            for key, items in self._by_asset.items()
        }

    def list_for_device(self, device: str) -> list[Assignment]:
        """Return the assignments of `device`, oldest first."""
        return self._by_device.get(device, [])

    def find_latest(self, device: str, stream: str | None) -> Assignment | None:
        """Return the assignment of the stream's last reading."""
        return self._latest.get((device, stream or ""))

    def list_online(self) -> list[Assignment]:
        """Return the latest assignment of each stream whose status is online."""
        return [item for key, item in self._latest.items() if key in self._online]

    def load_status(self, item: Assignment) -> Status | None:
        """Return the latest status of the assignment's stream."""
        if (key := item[:2]) not in self._statuses:
            query = "SELECT json FROM stream_statuses WHERE device = ? AND stream = ?"
            text = self._store.fetch_value(query, *key)
            self._statuses[key] = Status.model_validate_json(text) if text else None
        return self._statuses[key]

    def is_live(self, item: Assignment) -> bool:
        """Return whether the appliance is still monitoring the asset."""
        heard_ms = self._online.get(item[:2])
        if heard_ms is None or self._latest[item[:2]] != item or item.device in self.retirements:
            return False
        # A broker that is restarted publishes no last will, so `online` can be outdated.
        age_ms = self._now_ms - max(heard_ms, item.end_heard_ms)
        if age_ms <= 1000 * GRACE_PERIOD_S:
            return True
        status = self.load_status(item)
        return age_ms <= compute_silence_timeout_ms(status.period_s if status else None)

    def list_related(self, item: Assignment) -> list[Assignment]:
        """Return the other streams' assignments to the same motor, oldest first.

        Where either of two streams names no asset, the device name identifies the motor.
        """
        if item not in self._related:
            self._related[item] = self._find_related(item)
        return self._related[item]

    def _find_related(self, item: Assignment) -> list[Assignment]:
        name = normalize_asset_name(item.asset)
        if (
            len(self._by_device[item.device])
            == 1
            >= len(self._by_asset.get((name, item.origin), []))
        ):
            return []
        related = [
            other
            for other in self._by_device[item.device]
            if other.origin == item.origin
            if normalize_asset_name(other.asset) == name != ""
            or (not (other.asset and name) and self._is_last_on_asset(other))
        ]
        if not self.has_ambiguous_name(item):
            others = self._by_asset.get((name, item.origin), [])
            related += [other for other in others if other.device != item.device]
        return sorted((o for o in related if o[:2] != item[:2]), key=lambda other: other.order)

    def _is_last_on_asset(self, item: Assignment) -> bool:
        """Return whether the stream ended on this asset, and no other device has followed it."""
        items = self._by_asset.get((normalize_asset_name(item.asset), item.origin), [item])
        is_followed = items[-1].device != item.device and not self.has_ambiguous_name(item)
        return item == self._latest[item[:2]] and not is_followed

    def has_ambiguous_name(self, item: Assignment) -> bool:
        """Return whether too many devices name the asset for it to be one motor."""
        key = normalize_asset_name(item.asset), item.origin
        return self._device_counts.get(key, 0) > _MAX_DEVICES_PER_ASSET

    def list_rivals(self, item: Assignment) -> list[Assignment]:
        """Return the related assignments that may be of another motor with the same name.

        These are the live ones, and those that ran alongside the device and are not retired.
        """
        if not (related := self.list_related(item)):
            return []
        own = [item, *(other for other in related if other.device == item.device)]

        def has_overlapped(other: Assignment) -> bool:
            if other.device == item.device:
                return other.overlaps(item)
            return other.device not in self.retirements and any(map(other.overlaps, own))

        return [other for other in related if self.is_live(other) or has_overlapped(other)]

    def list_predecessors(self, item: Assignment) -> list[Assignment]:
        """Return the assignments whose alarms `item` inherits, oldest first."""
        earlier = [other for other in self.list_related(item) if other.order < item.order]
        if not earlier:
            return []
        rival_devices = {
            rival.device for rival in self.list_rivals(item) if rival.order < item.order
        }
        if item.device in rival_devices:
            return []
        # A device that has since taken another name no longer casts doubt on the others.
        is_ambiguous = any(
            self._by_device[device][-1] in self.list_related(item) for device in rival_devices
        )
        direct = [
            other
            for other in earlier
            if other.device == item.device or not (is_ambiguous or other.device in rival_devices)
        ]
        # An unnamed stream reaches the asset's other devices through its device's named stream.
        named = [other for other in direct if other.asset and not item.asset]
        indirect = self.list_predecessors(named[-1]) if named else []
        return sorted({*direct, *indirect}, key=lambda other: other.order)

    def list_record_holders(self, item: Assignment) -> list[Assignment]:
        """Return the predecessors whose baselines count for `item`, the latest first.

        A baseline that was learned without knowledge of the previous one does not count, unless
        a person has re-baselined since.
        """
        holders: list[Assignment] = []
        for other in self.list_predecessors(item):
            holder = holders[0] if holders else None
            if (
                holder is None
                or other.restored_from == holder.stream_path
                or other.is_rebaselined
                # The holder resolved a conflict by taking another name.
                or (other.overlaps(holder) and holder != self._latest[holder[:2]])
            ):
                holders.insert(0, other)
        return holders

    def list_possible_holders(self, item: Assignment) -> list[Assignment]:
        """Return the holders that `item` would have, if no rival shared its asset."""
        rival_devices = {rival.device for rival in self.list_rivals(item)}
        ended = [
            other
            for other in self.list_related(item)
            if other.order < item.order and other.device not in rival_devices
        ]
        return [*self.list_record_holders(ended[-1]), ended[-1]] if ended else []

    def is_undecided(self, item: Assignment) -> bool:
        """Return whether an earlier appliance is live, but has no reading since `item` began."""
        return any(
            other.order < item.order and self.is_live(other) and not other.overlaps(item)
            for other in self.list_related(item)
        )

    @cached_property
    def successors(self) -> dict[Assignment, Assignment]:
        """For each assignment that has been taken over, the latest one that inherits from it."""
        last_streams = {
            device: items[-1].stream for device, items in self._by_device.items() if items
        }
        current = [
            item
            for key, item in self._latest.items()
            if key in self._online or item.stream == last_streams[item.device]
        ]
        current.sort(key=lambda item: item.order)
        return {other: item for item in current for other in self.list_predecessors(item)}

    @cached_property
    def _former_successors(self) -> dict[Assignment, Assignment]:
        """Like `successors`, for assignments that have merged a record and may have ended."""
        items = [i for items in self._by_device.values() for i in items if i.restored_from]
        items.sort(key=lambda item: item.order)
        return {other: item for item in items for other in self.list_predecessors(item)}

    def find_replacement(self, item: Assignment) -> Assignment | None:
        """Return the assignment that took over from `item`, even if it has left the asset since."""
        return self.successors.get(item) or self._former_successors.get(item)

    def find_for_alarm(self, alarm: Alarm) -> Assignment | None:
        """Return the assignment to the motor that `alarm` concerns."""
        items = [i for i in self.list_for_device(alarm.device) if i.origin == alarm.origin]
        if not alarm.suspended:
            # The alarm has followed any renaming of its asset.
            in_stream = (item for item in items if item.stream == alarm.stream)
            return max(in_stream, key=lambda item: item.last_seq, default=None)
        items = [item for item in items if item.asset == (alarm.asset or "")]
        return max(items, key=lambda item: (item.stream == alarm.stream, item.order), default=None)
