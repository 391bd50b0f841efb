"""Batched, idempotent writes of validated messages."""

from collections import defaultdict
from operator import attrgetter, itemgetter

from edge.formats.alarm import Alarm
from edge.formats.captures import CaptureManifest
from edge.formats.hourly_aggregate import HourlyAggregatePage
from edge.formats.messages import ResendHoursRequest, ResendRequest, Status
from edge.formats.pattern_band import PatternBand
from edge.formats.reading import Reading
from edge.formats.waveforms import WaveformMessage
from host.store.alarm_writer import reopen_alarm, write_alarm
from host.store.archive import store_hours_page
from host.store.asset_batch import AssetBatch
from host.store.database import Record, Store, get_time_ms, to_time_ms
from host.store.delivery import get_complete_seq
from host.store.events import Event, insert_events
from host.store.message_events import describe_baseline, record_status_events
from host.store.quantities import get_auxiliary_quantities, get_quantities
from host.store.reading_writer import LockRequiredError, build_band_record, write_readings
from host.store.streams import write_runs, write_status
from host.store.trends import HOUR_MS

_get_alarm_key = attrgetter("device", "stream", "id")
# The no-op update locks the row, so that the hour is not aggregated before this commit.
_LOCK_STALE_HOUR = "(device, channel, start_ms) DO UPDATE SET start_ms = excluded.start_ms"
_ADD_SKIPPED = """(kind) DO UPDATE SET messages = skipped.messages + excluded.messages,
    last_topic = excluded.last_topic, last_reason = excluded.last_reason"""


class WriteBatch:
    """Accumulates rows for one transaction. Writing a message again changes nothing.

    Each `text` parameter is the JSON of the message as it was received.
    """

    def __init__(self) -> None:
        self._received_ms = get_time_ms()
        self._records: dict[str, list[Record]] = defaultdict(list)
        self.assets = AssetBatch(self._received_ms)
        self._alarms: list[Alarm] = []
        self._alarm_revisions: dict[tuple[str, str, int], int] = {}
        self._events: list[Event] = []
        self._statuses: list[tuple[Status, str]] = []
        self._hours_pages: list[tuple[str, ResendHoursRequest, HourlyAggregatePage]] = []
        self._skipped: dict[str, Record] = {}

    def add_reading(self, reading: Reading, text: str) -> None:
        record = {
            "device": reading.device,
            "stream": reading.stream,
            "seq": reading.seq,
            "run": reading.run or "",
            "time_ms": to_time_ms(reading.time) if reading.time else None,
            "channel": reading.channel,
            "asset": reading.asset or "",
            "unit": reading.unit or "",
            "origin": reading.origin,
            "state": reading.condition.state,
            "has_pattern": int("pattern" not in reading.withheld),
            "has_waveforms": int(reading.has_waveforms),
            "qm_is_bound": int(reading.pulses.has_bounded_qm),
            "aging_model": reading.aging.model or "",
            "json": text,
        }
        quantities = get_quantities(reading) | get_auxiliary_quantities(reading)
        self._records["readings"].append(record | quantities)
        if reading.baseline_seq == reading.seq:
            self._events.append(describe_baseline(reading))
        self.assets.add_reading(reading)

    def add_pattern_band(self, band: PatternBand, text: str) -> None:
        self._records["patterns"].append(build_band_record(band, text))

    def add_waveforms(self, message: WaveformMessage, text: str) -> None:
        key = {"device": message.device, "stream": message.stream, "seq": message.seq}
        self._records["waveforms"].append(key | {"json": text})

    def add_alarm(self, alarm: Alarm) -> None:
        self._alarms.append(alarm)
        key = _get_alarm_key(alarm)
        self._alarm_revisions[key] = max(self._alarm_revisions.get(key, 0), alarm.revision)

    def add_status(self, status: Status, text: str) -> None:
        self._statuses.append((status, text))
        self.assets.add_status(status)
        for alarm in status.alarms:
            self.add_alarm(alarm)

    def add_gap(self, device: str, request: ResendRequest) -> None:
        """Record that the appliance has deleted all readings that `request` asked for."""
        record = request.model_dump(include={"stream", "first_seq", "last_seq"})
        self._records["gaps"].append(record | {"device": device})

    def add_capture(self, device: str, order: int, manifest: CaptureManifest) -> None:
        """Log that `host capture` has made a recording."""
        text = f"Captured {manifest.duration_s:.3g} s of raw samples."
        fields = device, f"capture/{order}", manifest.asset
        self._events.append(Event(self._received_ms, *fields, "capture", text, manifest.person))

    def add_hours(
        self, device: str, request: ResendHoursRequest, page: HourlyAggregatePage
    ) -> None:
        self._hours_pages.append((device, request, page))

    def add_skipped(self, message_type: str, topic: str, reason: str) -> None:
        """Count a malformed message."""
        count = self._skipped.get(message_type, {}).get("messages", 0) + 1
        latest = {"last_topic": topic, "last_reason": reason}
        self._skipped[message_type] = {"kind": message_type, "messages": count, **latest}

    def commit(self, store: Store) -> None:
        """Write all rows in one transaction, in key order so that collectors cannot deadlock."""
        try:
            self._write_rows(store, lock=None)
        except LockRequiredError:
            self._write_rows(store, lock="branches")
        # Each page takes its device's lock, and so needs its own transaction.
        for device, request, page in self._hours_pages:
            store_hours_page(store, device, request, page)

    def _write_rows(self, store: Store, lock: str | None) -> None:
        with store.transaction(lock):
            readings = write_readings(store, self._records, has_lock=lock is not None)
            write_runs(store, readings)
            self._write_gaps(store)
            for alarm in sorted(self._alarms, key=_get_alarm_key):
                write_alarm(store, alarm)
            self._write_channels(store, readings)
            for status, text in sorted(self._statuses, key=lambda pair: pair[0].device):
                self._write_status(store, status, text)
            insert_events(store, self._events)
            self.assets.write(store, readings)
            skipped = sorted(self._skipped.values(), key=itemgetter("kind"))
            store.insert("skipped", skipped, _ADD_SKIPPED)

    def _write_gaps(self, store: Store) -> None:
        # Readings that were requested only for comparison are not missing.
        gaps = [
            gap
            for gap in sorted(
                self._records["gaps"], key=itemgetter("device", "stream", "first_seq")
            )
            if gap["last_seq"] > get_complete_seq(store, gap["device"], gap["stream"])
        ]
        store.insert_missing("gaps", gaps)

    def _write_channels(self, store: Store, readings: list[Record]) -> None:
        """Update the last `seq` of each channel, and mark the hours of its readings as stale."""
        channels, hours = {}, {}
        for reading in sorted(readings, key=itemgetter("seq")):
            device, channel, stream = reading["device"], reading["channel"], reading["stream"]
            key = {"device": device, "channel": channel}
            latest = {"stream": stream, "last_seq": reading["seq"], "heard_ms": self._received_ms}
            channels[device, channel, stream] = key | latest
            if (time_ms := reading["time_ms"]) is not None:
                start_ms = time_ms - time_ms % HOUR_MS
                hours[device, channel, start_ms] = key | {"start_ms": start_ms}
        store.upsert("channels", [*channels.values()], ("device", "channel", "stream"), "last_seq")
        store.insert("stale_hours", [hours[hour] for hour in sorted(hours)], _LOCK_STALE_HOUR)

    def _write_status(self, store: Store, status: Status, text: str) -> None:
        record = status.model_dump(include={"device", "connection", "revision"})
        record.update(online=int(status.online), json=text)
        is_new = (
            store.insert("health", [record | {"heard_ms": self._received_ms}], "DO NOTHING") > 0
        )
        if is_new:
            record_status_events(store, status)
        if write_status(store, status, text, self._received_ms, is_new=is_new):
            for alarm in status.alarms:
                # A later revision in this batch shows that the status is outdated.
                if alarm.revision == self._alarm_revisions[_get_alarm_key(alarm)]:
                    reopen_alarm(store, alarm)
