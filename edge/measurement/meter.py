"""Split a stream of chunks into windows, and measure every channel in each window."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cext import reference
from cext.phase import PhaseTracker, interpolate_phase_deg
from edge.config.meter import MeterSettings
from edge.formats.chunk import Chunk
from edge.formats.inverter import EdgeModel
from edge.formats.pulses import Pulses
from edge.formats.quality import QualityFlag
from edge.formats.reading import Origin
from edge.formats.window import TIME_DECIMALS, Window
from edge.measurement.attribution import summarize_channels
from edge.measurement.channel import Channel
from edge.measurement.channel_threads import ChannelThreads
from edge.measurement.inverter.phase import track_switching_phase
from edge.measurement.inverter.separation import Separation
from edge.measurement.measurement import Measurement

MAX_WINDOW_PULSES = 2**21
"""A window closes early at this many pulses on one channel, which bounds memory."""
MAX_POLL_INTERVAL_SAMPLES = 2**25
"""The longest interval between polls of the kernels, at which `MAX_WINDOW_PULSES` is checked."""
MIN_POLL_INTERVAL_S = 0.05
"""The shortest interval between polls. Between polls, a chunk executes almost no Python."""


class _FlaggedInterval(NamedTuple):
    start_s: float
    stop_s: float
    flags: tuple[str, ...]


class Meter:
    """Measure a stream of chunks, window by window.

    The kernels restart for each run: a sequence of samples with no gap, and no change of sample
    rate, scale or channels. A window can span several runs.

    A pulse that several sensors see is counted on one channel, unless `attribute_pulses` is False.
    """

    def __init__(self, settings: MeterSettings, *, attribute_pulses: bool = True) -> None:
        self._settings, self._attribute_pulses = settings, attribute_pulses
        self._period_s = settings.every_s or settings.window_s
        self._channels: dict[str, Channel] = {}
        self._active_channels: list[tuple[str, Channel]] = []
        self.threads = ChannelThreads()
        self._tracker: PhaseTracker | None = None
        self._has_reference = False
        self._spans = reference.NO_CYCLES.spans
        self._reference_mv_per_code: float | None = None
        self._flagged_intervals: list[_FlaggedInterval] = []
        self._origin: Origin = "measured"
        self._rate_hz = math.nan
        self._next_index = self._poll_index = 0
        self._stream_start_s = self._window_start_s = 0.0
        self._completed_window_count = 0
        self._is_paused = False

    def process_chunk(self, chunk: Chunk) -> list[Measurement]:
        """Return the measurements that `chunk` completes, ordered by time and then by channel."""
        if not self._continues_run(chunk):
            self._start_run(chunk)
        # A window's result can change how the next is measured, so polls are at exact indices.
        measurements: list[Measurement] = []
        while 0 < (count := self._poll_index - chunk.first_index) < len(chunk):
            measurements += self._feed_chunk(chunk.slice_samples(0, count))
            chunk = chunk.slice_samples(count, len(chunk))
        return measurements + self._feed_chunk(chunk)

    def _feed_chunk(self, chunk: Chunk) -> list[Measurement]:
        sensors = chunk.sensors
        sample_count, jobs = 0, []
        for name, channel in self._active_channels:
            codes = sensors[name].codes
            sample_count = len(codes)
            jobs.append((channel.suppressor.feed_codes, codes))
        self.threads.run_jobs(jobs)
        if self._tracker is not None and chunk.reference is not None:
            self._tracker.feed(chunk.reference)
        self._next_index = chunk.first_index + sample_count
        if chunk.quality:
            self._record_flags(chunk)
        if self._next_index < self._poll_index:
            return []
        return self._close_windows(self._poll_kernels())

    def flush_windows(self) -> list[Measurement]:
        """End the stream, and return the remaining measurements. The last window may be partial."""
        if not self._channels:
            return []
        self.threads.close()
        self._end_run()
        end_s = self._next_index / self._rate_hz
        measurements = self._close_windows(end_s)
        if end_s - self._window_start_s > 0.5 / self._rate_hz:
            measurements += self._measure_window(end_s)
        return measurements

    def _continues_run(self, chunk: Chunk) -> bool:
        sensors = chunk.sensors
        if (
            chunk.first_index != self._next_index
            or chunk.sample_rate_hz != self._rate_hz
            or chunk.reference_mv_per_code != self._reference_mv_per_code
            or len(sensors) != len(self._active_channels)
            or (chunk.reference is None) != (self._tracker is None)
        ):
            return False
        for name, channel in self._active_channels:
            trace = sensors.get(name)
            if (
                trace is None
                or trace.unit_per_code != channel.unit_per_code
                or trace.rail_code != channel.rail_code
                or trace.codes.itemsize != channel.code_bytes
            ):
                return False
        return True

    def _start_run(self, chunk: Chunk) -> None:
        rate_hz = chunk.sample_rate_hz
        if not self._channels:
            self._stream_start_s = (chunk.first_index - chunk.gap_samples) / rate_hz
            self._window_start_s = self._stream_start_s
        self._end_run()
        for name, trace in chunk.sensors.items():
            if name not in self._channels:
                self._channels[name] = Channel(self._settings.get_sensor(name))
            channel = self._channels[name]
            channel.start_run(chunk.first_index, rate_hz, trace, chunk.unit)
            floor = channel.apply_calibration(channel.settings.floor) or 0
            channel.finder.enable_sampling(
                self._stream_start_s, self._settings.window_s, self._period_s, floor
            )
            self._active_channels.append((name, channel))
        if chunk.reference is not None:
            self._has_reference = True
            # A window is returned only once its phases are final.
            self._tracker = PhaseTracker(rate_hz, chunk.first_index, self._settings.window_s / 4)
        if rate_hz != self._rate_hz:
            self._rate_hz = rate_hz
            self._schedule_poll(chunk.first_index)
        self._origin, self._reference_mv_per_code = chunk.origin, chunk.reference_mv_per_code

    def _end_run(self) -> None:
        for _, channel in self._active_channels:
            channel.suppressor.end_run()
        if self._tracker is not None:
            self._add_spans(self._tracker.take_spans(self._next_index / self._rate_hz))
        self._active_channels, self._tracker = [], None

    def _add_spans(self, spans: NDArray[np.float64]) -> None:
        spans[:, reference.SPAN_AMPLITUDE] *= self._reference_mv_per_code or math.nan
        self._spans = np.concatenate([self._spans, spans])

    def _record_flags(self, chunk: Chunk) -> None:
        intervals = self._flagged_intervals
        start_s = (chunk.first_index - chunk.gap_samples) / self._rate_hz
        if intervals and intervals[-1].stop_s == start_s and intervals[-1].flags == chunk.quality:
            start_s = intervals.pop().start_s
        intervals.append(_FlaggedInterval(start_s, self._next_index / self._rate_hz, chunk.quality))

    def _poll_kernels(self) -> float:
        """Collect new phase spans, and return the time up to which pulses and phases are final."""
        settled_s = min(channel.finder.settled_s for _, channel in self._active_channels)
        if self._tracker is not None:
            self._add_spans(self._tracker.take_spans())
            settled_s = min(settled_s, self._tracker.settled_s)
        return settled_s

    def _get_next_boundary_s(self) -> float:
        """Return the scheduled end of the current window, or of the pause before the next one."""
        start_s = self._stream_start_s + self._completed_window_count * self._period_s
        return start_s if self._is_paused else start_s + self._settings.window_s

    def _schedule_poll(self, index: int) -> None:
        remaining_samples = self._get_next_boundary_s() * self._rate_hz - index
        interval_samples = max(remaining_samples, MIN_POLL_INTERVAL_S * self._rate_hz)
        self._poll_index = index + int(min(interval_samples, MAX_POLL_INTERVAL_SAMPLES))

    def _close_windows(self, settled_s: float) -> list[Measurement]:
        measurements: list[Measurement] = []
        channels = self._channels.values()
        while True:
            boundary_s = round(self._get_next_boundary_s(), TIME_DECIMALS)
            overflow_s = min(channel.get_overflow_s(MAX_WINDOW_PULSES) for channel in channels)
            if min(boundary_s, overflow_s) > settled_s:
                break
            measurements += self._measure_window(min(boundary_s, overflow_s))
            if boundary_s > overflow_s:
                continue
            if self._is_paused:
                self._is_paused = False
            else:
                self._completed_window_count += 1
                self._is_paused = (self._settings.every_s or 0) > self._settings.window_s
        if self._is_paused and settled_s > self._window_start_s:
            self._measure_window(settled_s)
        self._schedule_poll(self._next_index)
        return measurements

    def _measure_window(self, stop_s: float) -> list[Measurement]:
        """Consume all kernel output up to `stop_s`. During a pause, it is discarded."""
        start_s, self._window_start_s = self._window_start_s, stop_s
        intervals = self._flagged_intervals
        flags = [flag for item in intervals if item.start_s < stop_s for flag in item.flags]
        self._flagged_intervals = [item for item in intervals if item.stop_s > stop_s]
        if not self._has_reference and (fixed_hz := self._settings.supply_hz):
            phase = start_s * fixed_hz % 1
            spans = reference.make_spans(
                start=start_s, stop=stop_s, phase=phase, frequency=fixed_hz
            )
            flags.append(QualityFlag.FIXED_FREQUENCY)
        else:
            span_count = np.searchsorted(self._spans[:, reference.SPAN_START], stop_s)
            spans = reference.clip_spans(self._spans[:span_count], start_s, stop_s)
            self._spans = self._spans[max(span_count - 1, 0) :]
        locked_s, supply_hz, reference_mv = _average_spans(spans)
        voltage_v = reference_mv * (self._settings.volts_per_reference_mv or math.nan) / 2**0.5

        detections: dict[str, tuple[Window, Pulses]] = {}
        switchings: list[Separation] = []
        edge_models: dict[str, EdgeModel | None] = {}
        waveforms = {name: c.take_waveforms(start_s, stop_s) for name, c in self._channels.items()}
        for name, channel in self._channels.items():
            detected = channel.finder.take_pulses(stop_s)
            live_intervals_s, levels = channel.take_frames(start_s, stop_s)
            if self._is_paused:
                channel.discard_edges(stop_s)
                continue
            live_s = round(float(np.diff(live_intervals_s).sum()), TIME_DECIMALS)
            window = Window(
                channel=name,
                start_s=start_s,
                window_s=round(stop_s - start_s, TIME_DECIMALS),
                live_s=live_s,
                supply_hz=supply_hz,
                unit=channel.unit,
                origin=self._origin,
                quality=(*flags, *levels.quality),
                gaps_s=_find_gaps(live_intervals_s, start_s, stop_s),
                locked_s=min(round(locked_s, TIME_DECIMALS), live_s),
                reference_mv=_round_voltage(reference_mv),
                voltage_v=_round_voltage(voltage_v),
                dead_s=detected.dead_s,
                threshold=levels.threshold,
                noise=levels.noise,
                floor=channel.apply_calibration(channel.settings.floor),
                full_scale=channel.apply_calibration(channel.settings.full_scale),
                polarity=channel.settings.polarity,
                phase_offset_deg=channel.settings.phase_offset_deg,
            )
            pulses = Pulses(
                time_s=detected.time_s,
                phase_deg=interpolate_phase_deg(detected.time_s, spans, window.phase_offset_deg),
                amplitude=detected.amplitude,
                clipped=detected.clipped,
                rejected=np.zeros_like(detected.clipped),
                gated=np.zeros_like(detected.clipped),
                width_s=detected.width_s,
                bandwidth_hz=detected.bandwidth_hz,
            )
            edge_models[name] = channel.suppressor.model
            if separation := channel.separate_edges(window, pulses, stop_s):
                window, pulses = replace(window, edges=separation.statistics), separation.pulses
                if separation.carrier_hz:
                    switchings.append(separation)
            detections[name] = window, pulses
        if switchings and not self._has_reference and not self._settings.supply_hz:
            switching = max(switchings, key=lambda item: item.statistics.evaluable_fraction)
            detections = _add_switching_phase(detections, switching)
        measurements = summarize_channels(
            detections, self._settings, self._rate_hz, attribute_pulses=self._attribute_pulses
        )
        return [
            replace(
                item,
                waveforms=waveforms[item.channel],
                edge_model=edge_models[item.channel] if item.edges else None,
            )
            for item in measurements
        ]


def _average_spans(spans: NDArray[np.float64]) -> tuple[float, float | None, float]:
    """Return the total duration of `spans`, and their mean frequency and amplitude."""
    durations_s = spans[:, reference.SPAN_STOP] - spans[:, reference.SPAN_START]
    if not (locked_s := float(durations_s.sum())):
        return 0.0, None, math.nan
    supply_hz = round(float(durations_s @ spans[:, reference.SPAN_FREQUENCY]) / locked_s, 5)
    return locked_s, supply_hz, float(durations_s @ spans[:, reference.SPAN_AMPLITUDE]) / locked_s


def _add_switching_phase(
    detections: dict[str, tuple[Window, Pulses]], switching: Separation
) -> dict[str, tuple[Window, Pulses]]:
    """Give the pulses of all channels the phase that the edges of one channel show."""
    spans = track_switching_phase(switching.edge_times_s, switching.carrier_hz or 0)
    locked_s, supply_hz, _ = _average_spans(spans)
    if supply_hz is None:
        return detections
    return {
        name: (
            replace(
                window,
                supply_hz=supply_hz,
                locked_s=min(round(locked_s, TIME_DECIMALS), window.live_s or 0),
                quality=(*window.quality, QualityFlag.SWITCHING_PHASE),
            ),
            replace(
                pulses,
                phase_deg=interpolate_phase_deg(pulses.time_s, spans, window.phase_offset_deg),
            ),
        )
        for name, (window, pulses) in detections.items()
    }


def _round_voltage(value: float) -> float | None:
    """Round `value` to four significant digits, and convert NaN to None."""
    return None if math.isnan(value) else float(f"{value:.4g}")


def _find_gaps(
    live_intervals_s: NDArray[np.float64], start_s: float, stop_s: float
) -> tuple[tuple[float, float], ...]:
    gaps_s = np.concatenate([[start_s], live_intervals_s.ravel(), [stop_s]]).reshape(-1, 2)
    gaps_s = gaps_s[np.diff(gaps_s).ravel() > 10.0**-TIME_DECIMALS]
    return tuple((gap_start_s, gap_stop_s) for gap_start_s, gap_stop_s in gaps_s.tolist())
