"""The PRPD pattern that accompanies an alarm."""

import time
from functools import lru_cache
from threading import Lock

from edge.formats.alarm import Alarm
from edge.reporting.pattern_figure import render_pattern_png
from host.notifications.messages import SIMULATED_MARK, format_time, sanitize_line
from host.store.database import Store, get_time_ms, to_time_ms
from host.store.notification_sources import find_last_pattern_seq
from host.store.readings import find_reading, load_pattern

_EVIDENCE_TIMEOUT_MS = 500
"""An appliance publishes an alarm just before the reading that has raised it."""
_POLL_INTERVAL_S = 0.05
_RENDER_LOCK = Lock()
"""Matplotlib is not thread-safe, and several destinations need the same image at once."""


def render_alarm_png(store_url: str, alarm: Alarm, queued_ms: int) -> bytes | None:
    """Return the pattern of the reading that raised `alarm`, or None if none is stored.

    If that has not arrived soon after `queued_ms`, the channel's latest pattern is used.
    """
    with Store(store_url) as store:
        seq, label = max(alarm.evidence, default=None), "At the alarm"
        while not _has_pattern(store, alarm.device, alarm.stream, seq):
            if seq is None or abs(get_time_ms() - queued_ms) > _EVIDENCE_TIMEOUT_MS:
                seq, label = find_last_pattern_seq(store, alarm), "Latest"
                break
            time.sleep(_POLL_INTERVAL_S)
    if seq is None:
        return None
    with _RENDER_LOCK:
        return _render_png(store_url, alarm.device, alarm.stream, seq, label)


def _has_pattern(store: Store, device: str, stream: str, seq: int | None) -> bool:
    reading = find_reading(store, device, stream, seq)
    return reading is not None and load_pattern(store, reading) is not None


@lru_cache(maxsize=16)
def _render_png(store_url: str, device: str, stream: str, seq: int, label: str) -> bytes | None:
    with Store(store_url) as store:
        if (reading := find_reading(store, device, stream, seq)) is None:
            return None
        pattern = load_pattern(store, reading)
    mark = SIMULATED_MARK if reading.origin == "simulated" else ""
    time_text = f", {format_time(to_time_ms(reading.time))}" if reading.time else ""
    title = f"{mark}{device}, channel {sanitize_line(reading.channel)}\n{label}{time_text}"
    return render_pattern_png({title: pattern})
