"""Load the waveform evidence for the page of one motor."""

from collections.abc import Iterable
from typing import NamedTuple

from markupsafe import Markup

from edge.formats.alarm import Alarm
from edge.formats.alarm_text import get_alarm_title
from edge.formats.reading import Reading
from edge.reporting.waveform_plots import render_waveforms
from host.store.database import Store
from host.store.readings import find_reading
from host.store.waveforms import load_waveforms


class WaveformPanel(NamedTuple):
    """The plots of one reading's waveforms, or the reason why it has none."""

    title: str
    reading: Reading | None
    html: Markup


def load_waveform_panels(
    store: Store, selected: Reading, baseline: Reading | None, active_alarms: Iterable[Alarm]
) -> list[WaveformPanel]:
    """Return panels for `selected`, or else its channel's first alarm, and for `baseline`."""
    readings: dict[str, Reading | None] = {}
    alarm = next((alarm for alarm in active_alarms if alarm.channel == selected.channel), None)
    if selected.has_waveforms and selected != baseline:
        readings["Selected reading"] = selected
    elif alarm:
        seq = max(alarm.evidence, default=None)
        title = f"Alarm: {get_alarm_title(alarm.kind)}"
        readings[title] = find_reading(store, alarm.device, alarm.stream, seq)
    if baseline:
        readings["Baseline"] = baseline
    return [_build_panel(store, title, reading) for title, reading in readings.items()]


def _build_panel(store: Store, title: str, reading: Reading | None) -> WaveformPanel:
    waveforms = load_waveforms(store, reading) if reading else None
    return WaveformPanel(title, reading, render_waveforms(reading, waveforms))
