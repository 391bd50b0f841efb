"""Build the motors from the fleet store."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from edge.alarms.record import compare_with_baseline, decode_record
from edge.formats.alarm import sort_alarms
from edge.formats.asset_names import normalize_asset_name
from edge.formats.asset_record import AssetRecord
from edge.formats.dead_sensor import withhold_dead_sensor_values
from edge.formats.messages import Status
from edge.formats.reading import Reading
from host.fleet.motor import STATE_RANKS, Motor
from host.fleet.reading_times import ReadingClock
from host.store import devices
from host.store.asset_alarms import AttributedAlarm, attribute_alarms
from host.store.asset_records import load_last_readings, load_records
from host.store.assignments import AssetMap, Assignment
from host.store.conflicts import list_conflicts
from host.store.database import Row, Store

_MAX_CHANNEL_LAG = 100
"""A channel that has none of this many latest readings is considered removed."""


def load_ranked_motors(store: Store, now_ms: int, device: str | None = None) -> list[Motor]:
    """Return the rows of the overview, or only those of `device`, most urgent first.

    The cost is a few rows per motor, regardless of the number of stored readings.
    """
    with read_fleet(store, now_ms, device) as fleet:
        return sorted(fleet.iter_listed_motors(), key=lambda motor: motor.sort_key)


def load_motor(
    store: Store, now_ms: int, device: str, former_asset: str | None = None
) -> Motor | None:
    """Return the motor of `device` even if it is not listed, or None if there is none.

    `former_asset` selects one of the device's `Motor.former_assets` instead of its current one.
    """
    with read_fleet(store, now_ms, device) as fleet:
        if device not in fleet.device_names:
            return None
        motor, *former_motors = fleet.build_motors(device)
        if former_asset is None or former_asset == (motor.asset or ""):
            return motor
        if not any(item.asset == former_asset for item in fleet.assets.list_for_device(device)):
            return None
        matches = (other for other in former_motors if other.former_asset == former_asset)
        return next(matches, None) or fleet.build_former_motor(device, former_asset)


@contextmanager
def read_fleet(store: Store, now_ms: int, device: str | None = None) -> Iterator[FleetReader]:
    """Yield a reader of `device`, or of all devices if that is None. It is valid in the block."""
    # Between two queries, an alarm could pass to its copy and be in neither result.
    with store.read_snapshot():
        yield FleetReader(store, now_ms, device)


class FleetReader:
    """Builds motors on demand, because parsing their messages costs far more than the queries."""

    def __init__(self, store: Store, now_ms: int, device: str | None) -> None:
        self._store, self._now_ms = store, now_ms
        self.assets = AssetMap(store, now_ms)
        self._clock = ReadingClock(store, device)
        self._statuses = {row.device: row for row in devices.list_statuses(store, device)}
        self._reading_rows = _group_by_device(devices.list_latest_readings(store, device))
        self._conflicts = _group_by_device(list_conflicts(store, device))
        self._alarms = self._load_alarms(device)
        self.device_names = sorted({*self._statuses, *self._reading_rows, *self._alarms})

    def iter_listed_motors(
        self, first_device: str = "", *, only_with_alarms: bool = False
    ) -> Iterator[Motor]:
        """Yield the rows of the overview in the order of their devices, from `first_device` on."""
        for device in self.device_names:
            if device >= first_device and (device in self._alarms or not only_with_alarms):
                yield from (motor for motor in self.build_motors(device) if motor.is_listed)

    def build_motors(self, device: str) -> list[Motor]:
        """Return the current motor of `device`, and then the former ones that have alarms."""
        motor = Motor(device, self._now_ms, asset_map=self.assets)
        if row := self._statuses.get(device):
            motor.stream, motor.online = row.stream, bool(row.online)
            motor.status = Status.model_validate_json(row.json)
        if rows := self._reading_rows.get(device):
            self._add_readings(motor, rows)
        if not motor.readings:
            motor.waiting_since_ms = self._clock.find_waiting_since_ms(device)
        former_motors: dict[str, Motor] = {}
        for entry in self._alarms.get(device, []):
            motor.stream = motor.stream or entry.alarm.stream
            if owner := self._select_motor(motor, former_motors, entry):
                owner.alarms = sort_alarms([*owner.alarms, entry.alarm])
        motor.conflicts = self._conflicts.get(device, [])
        motor.retirement = self.assets.retirements.get(device)
        if item := self._find_assignment(motor):
            self._add_succession(motor, item)
            self._compare_with_predecessor(motor, item)
        return [motor, *(former_motors[asset] for asset in sorted(former_motors))]

    def build_former_motor(self, device: str, asset: str) -> Motor:
        """Return the motor that `device` has monitored as `asset`, without its alarms."""
        motor = Motor(device, self._now_ms, former_asset=asset, asset_map=self.assets)
        items = [item for item in self.assets.list_for_device(device) if item.asset == asset]
        for item in items[-1:]:
            readings = map(withhold_dead_sensor_values, load_last_readings(self._store, item))
            motor.stream, motor.readings = item.stream, list(readings)
            end_ms = self._clock.outages.estimate_sent_ms(item.end_heard_ms, item.end_ms)
            motor.measured_times_ms = {reading.channel: end_ms for reading in motor.readings}
        return motor

    def _find_assignment(self, motor: Motor) -> Assignment | None:
        """Return the assignment of the motor's stream, or the last one until it has a reading."""
        items = self.assets.list_for_device(motor.device)
        return self.assets.find_latest(motor.device, motor.stream) or (items[-1] if items else None)

    def _add_readings(self, motor: Motor, rows: list[Row]) -> None:
        """Add the readings of the current stream, or of a worse one that shares the device name."""
        motor.stream = motor.stream or max(rows, key=lambda row: row.received_ms).stream
        self._set_readings(motor, [row for row in rows if row.stream == motor.stream])
        cutoff_ms = self._now_ms - motor.timeout_ms
        recent_streams = {row.stream for row in rows if row.received_ms >= cutoff_ms}
        candidates = [motor] if motor.online is not False and motor.stream in recent_streams else []
        for stream in sorted(recent_streams - {motor.stream}):
            is_replaced = self.assets.find_latest(motor.device, stream) in self.assets.successors
            if not is_replaced and (motor.device, stream) not in self.assets.offline_streams:
                candidates.append(other := Motor(motor.device, self._now_ms, stream))
                self._set_readings(other, [row for row in rows if row.stream == stream])
        if candidates and candidates != [motor]:
            worst = min(candidates, key=lambda item: STATE_RANKS[item.reported_condition[0]])
            motor.stream, motor.readings = worst.stream, worst.readings
            motor.measured_times_ms = worst.measured_times_ms
            # The offline status may be that of another appliance with this name.
            if (motor.device, motor.stream) in self.assets.online_streams:
                motor.online = True

    def _set_readings(self, motor: Motor, rows: list[Row]) -> None:
        """Set the motor's readings from the rows of one stream's channels."""
        cutoff_seq = max((row.last_seq for row in rows), default=0) - _MAX_CHANNEL_LAG
        for row in rows:
            if row.last_seq > cutoff_seq:
                reading = withhold_dead_sensor_values(Reading.model_validate_json(row.json))
                motor.readings.append(reading)
                end_ms = self._clock.estimate_end_ms(reading, row.received_ms, motor.status)
                motor.measured_times_ms[reading.channel] = end_ms

    def _load_alarms(self, device: str | None) -> dict[str, list[AttributedAlarm]]:
        """Return the active alarms, by the device that is responsible for them."""
        names: Iterable[str | None] = [None]
        if device:
            own = self.assets.list_for_device(device)
            names = {device, *(o.device for item in own for o in self.assets.list_related(item))}
        alarms = [
            alarm for name in names for alarm in devices.list_active_alarms(self._store, name)
        ]
        entries = defaultdict(list)
        for entry in attribute_alarms(self._store, self.assets, alarms):
            if device in (None, name := (entry.successor or entry.alarm).device):
                entries[name].append(entry)
        return entries

    def _select_motor(
        self, motor: Motor, former_motors: dict[str, Motor], entry: AttributedAlarm
    ) -> Motor | None:
        """Return the motor that shows an alarm, or None if the alarm no longer counts.

        That is `motor`, or one that its device has left, which is added to `former_motors`.
        """
        alarm, successor, device = entry.alarm, entry.successor, motor.device
        if entry.is_held:
            return motor
        if alarm.acknowledged and alarm.cleared:
            return None
        if successor:
            # An appliance that cannot receive the alarm closes it by a re-baseline.
            is_accepted = (
                alarm.acknowledged and successor.is_rebaselined and not successor.restore_id
            )
            return None if is_accepted else motor
        current, item = self._find_assignment(motor), entry.assignment
        if current and (alarm.origin, current.origin) == ("simulated", "measured"):
            return None
        names = {normalize_asset_name(other and other.asset) for other in (item, current)}
        if alarm.suspended or len(names - {""}) > 1:
            if (asset := item.asset if item else alarm.asset or "") not in former_motors:
                former_motors[asset] = self.build_former_motor(device, asset)
            return former_motors[asset]
        # A simulation shows nothing about the real motor.
        is_unverified = current is None or current.origin != alarm.origin or current == item
        # A stream without a reading has no assignment yet, so `current` is another stream's.
        is_unverified = is_unverified or self.assets.find_latest(device, motor.stream) is None
        return motor if is_unverified or not alarm.acknowledged else None

    def _add_succession(self, motor: Motor, item: Assignment) -> None:
        assets = self.assets
        own_names = (other.asset for other in assets.list_for_device(motor.device) if other.asset)
        motor.last_asset = item.asset or None
        motor.former_assets = [name for name in dict.fromkeys(own_names) if name != item.asset]
        successor = assets.find_replacement(item)
        if successor and successor.device != motor.device and successor.end_ms >= item.end_ms:
            # An appliance that has merely timed out stays visible until its record is passed on.
            is_passed_on = successor.restored_from or item[:2] in assets.offline_streams
            motor.replaced_by = successor.device if is_passed_on else None
        rivals = {
            rival.device
            for rival in assets.list_rivals(item)
            if rival.device != motor.device
            and rival == assets.list_for_device(rival.device)[-1]
            and (rival.overlaps(item) or assets.is_live(item))
        }
        if rivals or assets.has_ambiguous_name(item):
            others = ", ".join(sorted(rivals)) or "many other appliances"
            motor.asset_problems.append(
                f"the asset {item.asset} is also monitored by {others}, so no baseline or alarm is "
                "passed on. Correct `asset`, or retire the appliance that has been replaced"
            )
        settings = motor.status and motor.status.settings
        for change in settings.changes[-1:] if settings else []:
            if change.order == item.settings_order and change.state in ("refused", "reverted"):
                motor.asset_problems.append(
                    f"the previous appliance's settings were {change.state}: {change.reason}"
                )

    def _compare_with_predecessor(self, motor: Motor, item: Assignment) -> None:
        """Compare the readings with the asset's baseline, unless the appliance has that itself."""
        certain_holders = self.assets.list_record_holders(item)
        holders = certain_holders or self.assets.list_possible_holders(item)
        if not holders or item.is_rebaselined:
            return
        has_merged = item.restored_from == holders[0].stream_path
        readings = [
            reading
            for reading in motor.readings
            if reading.seq <= item.restored_seq or not has_merged
            if (reading.asset or "", reading.origin) == (item.asset, item.origin)
        ]
        records = load_records(self._store, holders, is_approximate=True) if readings else {}
        for reading in readings:
            record = records.get(reading.channel)
            if record and (result := _compare_with_record(reading, record)):
                # A baseline that may be another motor's rules out `ok`, but proves nothing.
                state = result[0] if certain_holders else "unknown"
                motor.predecessor_results[reading.channel] = state, result[1]


def _group_by_device(rows: Iterable[Row]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.device].append(row)
    return groups


def _compare_with_record(reading: Reading, record: AssetRecord) -> tuple[str, str] | None:
    """Return the state and reason that an earlier baseline implies, if it rules out `ok`."""
    if record.unit != reading.unit:
        unit = record.unit or "no unit"
        return "unknown", f"the previous appliance's baseline is in {unit}, and is not comparable"
    if set(reading.faults) - {"clipping", "edges"}:
        return None
    try:
        result = compare_with_baseline(reading, decode_record(record).baseline)
    except ArithmeticError:
        return "unknown", "the reading's values are out of range"
    reason = f"Against the previous appliance's baseline: {result.message}"
    return (result.severity, reason) if result.severity else None
