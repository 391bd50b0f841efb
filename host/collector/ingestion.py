"""Validate MQTT messages and write them to the fleet store."""

import re
from collections.abc import Iterable
from datetime import datetime

from pydantic import ValidationError

from edge.formats.alarm import Alarm
from edge.formats.asset_record import AssetRecord
from edge.formats.captures import CaptureReply
from edge.formats.hourly_aggregate import HourlyAggregatePage
from edge.formats.messages import (
    MAX_MESSAGE_BYTES,
    Reply,
    ResendHoursRequest,
    ResendRequest,
    Status,
    validate_device_name,
)
from edge.formats.pattern import decompress_counts
from edge.formats.pattern_band import PatternBand
from edge.formats.reading import Reading
from edge.formats.waveforms import WaveformMessage
from edge.uplink.connection import MqttMessage
from host.store.batch import WriteBatch
from host.store.branches import BRANCH_SEPARATOR
from host.store.database import Store, to_time_ms
from host.store.quantities import MAX_QUANTITY, MIN_QUANTITY, get_quantities

_MAX_NAME_LENGTH = 200
"""Names are part of index keys, whose size PostgreSQL limits."""
_ID_PATTERN = re.compile(f"[^{BRANCH_SEPARATOR}]{{1,48}}")
"""A branch appends its separator and a number to a stream, and must still be a `StreamId`."""
_MAX_REASON_LENGTH = 300
"""The reason for skipping a message can quote it, and is displayed in the web UI."""
_MAX_TIME_MS = 7_258_118_400_000
"""The start of the year 2200."""
_MAX_COUNTER = 2**53
"""Integers are exact in double precision up to this value."""


def ingest_messages(store: Store, messages: Iterable[MqttMessage]) -> None:
    """Store `messages` in one transaction. Malformed messages are counted and skipped."""
    batch = WriteBatch()
    for message in messages:
        _, _, device, message_type = message.topic.split("/")
        if not message.payload and message_type == "status":
            # An empty payload deletes the retained status.
            continue
        try:
            if len(message.payload) > MAX_MESSAGE_BYTES:
                raise ValueError(f"payload exceeds the limit of {MAX_MESSAGE_BYTES} bytes")
            _add_message(
                batch, validate_device_name(device), message_type, message.payload.decode()
            )
        except (ValueError, OverflowError) as error:
            batch.add_skipped(message_type, message.topic[:_MAX_NAME_LENGTH], _format_reason(error))
    batch.commit(store)


def _add_message(batch: WriteBatch, device: str, message_type: str, text: str) -> None:
    """Add one message to `batch`, or raise `ValueError` and add nothing."""
    match message_type:
        case "reading":
            reading = Reading.model_validate_json(text)
            _validate_reading(reading, device)
            batch.add_reading(reading, text)
        case "pattern":
            band = PatternBand.model_validate_json(text)
            _validate_sender(band.device, device)
            _validate_names(stream=band.stream)
            decompress_counts(band.counts, band.rows, band.width)
            batch.add_pattern_band(band, text)
        case "waveforms":
            waveforms = WaveformMessage.model_validate_json(text)
            _validate_sender(waveforms.device, device)
            _validate_names(stream=waveforms.stream)
            batch.add_waveforms(waveforms, text)
        case "alarm":
            alarm = Alarm.model_validate_json(text)
            _validate_alarm(alarm, device)
            batch.add_alarm(alarm)
        case "record":
            record = AssetRecord.model_validate_json(text)
            _validate_sender(record.device, device)
            _validate_names(stream=record.stream, channel=record.channel, asset=record.asset)
            _validate_names(unit=record.unit)
            batch.assets.add_record(record, text)
        case "status":
            status = Status.model_validate_json(text)
            _validate_status(status, device)
            batch.add_status(status, text)
        case "reply":
            reply = Reply.model_validate_json(text)
            if isinstance(reply.request, ResendRequest) and reply.held == 0:
                _validate_names(stream=reply.request.stream)
                batch.add_gap(device, reply.request)
            elif reply.command == "capture":
                capture = CaptureReply.model_validate_json(text)
                if capture.order and capture.manifest:
                    batch.add_capture(device, capture.order, capture.manifest)
            elif isinstance(reply.request, ResendHoursRequest) and reply.hours:
                _validate_hours(reply.request, reply.hours)
                batch.add_hours(device, reply.request, reply.hours)


def _format_reason(error: Exception) -> str:
    reason = str(error)
    if isinstance(error, ValidationError):
        details = error.errors()[0]
        reason = f"{'.'.join(map(str, details['loc'])) or 'JSON'}: {details['msg']}"
    return reason.encode("unicode_escape").decode()[:_MAX_REASON_LENGTH]


def _validate_reading(reading: Reading, device: str) -> None:
    _validate_sender(reading.device, device)
    if reading.stream is None:
        raise ValueError("stream is missing")
    _validate_names(stream=reading.stream, channel=reading.channel, asset=reading.asset)
    _validate_names(unit=reading.unit, model=reading.aging.model, run=reading.run)
    _validate_counters(seq=reading.seq, baseline_seq=reading.baseline_seq or 0)
    _validate_time(reading.time)
    _validate_quantities(**get_quantities(reading))


def _validate_hours(request: ResendHoursRequest, page: HourlyAggregatePage) -> None:
    _validate_names(stream=request.stream)
    _validate_counters(last_seq=page.last_seq)
    for hour in page.aggregates:
        trend = hour.get_trend_summary()
        _validate_names(
            channel=hour.channel, asset=hour.asset, unit=hour.unit, model=trend.aging_model
        )
        _validate_counters(first_seq=hour.first_seq, last_seq=hour.last_seq)
        _validate_time(hour.time)
        if not 0 < hour.reading_count <= hour.last_seq - hour.first_seq + 1:
            raise ValueError(f"states counts {hour.reading_count} readings, which is out of range")
        for mean, maximum, value_count in trend.values.values():
            _validate_quantities(mean=mean, maximum=maximum)
            _validate_counters(value_count=value_count)


def _validate_quantities(**quantities: float | None) -> None:
    for name, value in quantities.items():
        if value and not MIN_QUANTITY < value < MAX_QUANTITY:
            raise ValueError(f"{name} is {value:g}, which is out of range")


def _validate_alarm(alarm: Alarm, device: str) -> None:
    _validate_sender(alarm.device, device)
    _validate_names(stream=alarm.stream, channel=alarm.channel)
    _validate_counters(id=alarm.id, revision=alarm.revision)
    for seq in alarm.evidence:
        _validate_counters(evidence=seq)
    _validate_time(alarm.time)


def _validate_status(status: Status, device: str) -> None:
    _validate_sender(status.device, device)
    if not status.connection:
        raise ValueError("connection is missing. Upgrade pdwatch on the appliance")
    _validate_names(stream=status.stream, connection=status.connection)
    _validate_counters(revision=status.revision, alarm_revisions=status.alarm_revisions)
    _validate_counters(last_seq=status.history.last_seq if status.history else 0)
    if status.settings:
        _validate_names(asset=str(status.settings.effective.get("asset", "")))
    for run in status.runs:
        _validate_names(run=run.id)
    for ancestor in status.ancestors:
        _validate_names(stream=ancestor.stream)
    for alarm in status.alarms:
        _validate_alarm(alarm, device)


def _validate_sender(payload_device: str | None, topic_device: str) -> None:
    """Require both names to match, because the broker's ACL authorizes only the topic."""
    if payload_device != topic_device:
        raise ValueError(f"device is {payload_device!r}, but the topic names {topic_device!r}")


def _validate_names(**names: str | None) -> None:
    for field, name in names.items():
        if name and (len(name) > _MAX_NAME_LENGTH or "\0" in name):
            raise ValueError(f"{field} exceeds {_MAX_NAME_LENGTH} characters or has a NUL: {name}")
        if field in ("stream", "run") and name and not _ID_PATTERN.fullmatch(name):
            raise ValueError(
                f"{field} exceeds 48 characters or contains {BRANCH_SEPARATOR}: {name}"
            )


def _validate_counters(**counters: int) -> None:
    for field, value in counters.items():
        if not 0 <= value < _MAX_COUNTER:
            raise ValueError(f"{field} is {value}, which is out of range")


def _validate_time(time: datetime | None) -> None:
    if time and (time.tzinfo is None or not 0 <= to_time_ms(time) < _MAX_TIME_MS):
        raise ValueError(f"time {time} has no time zone, or is outside the years 1970 to 2200")
