"""The state of one sensor channel: its pulse finder, and the frames of the open window."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cext.pulses import PulseFinder
from edge.config.meter import SensorSettings
from edge.formats.chunk import Trace
from edge.formats.pulses import Pulses
from edge.formats.quality import QualityFlag
from edge.formats.window import Window
from edge.measurement.dropout import has_dropout
from edge.measurement.inverter import recognition, separation, suppression
from edge.measurement.measurement import WaveformSample

THRESHOLD_QUANTILE = 0.95
"""The time-weighted quantile reported as a window's threshold. It ignores short noise bursts."""


class NoiseLevels(NamedTuple):
    """The detection threshold and the median noise of a window, in the unit of the channel."""

    threshold: float | None = None
    noise: float | None = None
    quality: tuple[str, ...] = ()


class Channel:
    """A sensor channel, with the calibration and the code format of its current run."""

    def __init__(self, settings: SensorSettings) -> None:
        self.settings = settings
        self.finder = PulseFinder(settings.radio_filter)
        self.suppressor = suppression.EdgeSuppressor(self.finder, settings.edge_model)
        self.unit: str | None = None
        self._input_unit: str | None = None
        self.calibration = 1.0
        self.unit_per_code = 0.0
        self.rail_code = self.code_bytes = 0
        self._frames = self.finder.take_frames()
        self._flat_runs_s = self.finder.take_flat_runs()
        self._sample_rate_hz = 0.0

    def set_unit(self, input_unit: str | None) -> None:
        """Set `unit` and `calibration` for an input in `input_unit`. Only mV can be calibrated."""
        self._input_unit = input_unit
        pc_per_mv = self.settings.pc_per_mv if input_unit == "mV" else None
        self.unit, self.calibration = ("pC", pc_per_mv) if pc_per_mv else (input_unit, 1.0)

    def start_run(self, index: int, sample_rate_hz: float, trace: Trace, unit: str | None) -> None:
        """Restart the pulse finder at sample `index`, with the code format of `trace`."""
        self.set_unit(unit)
        self.finder.start(
            sample_rate_hz,
            trace.codes.dtype,
            index=index,
            unit_per_code=self.settings.polarity * self.calibration * trace.unit_per_code,
            rail_code=trace.rail_code,
        )
        self.suppressor.start_run(index, sample_rate_hz, trace)
        self.unit_per_code, self.rail_code = trace.unit_per_code, trace.rail_code
        self.code_bytes, self._sample_rate_hz = trace.codes.itemsize, sample_rate_hz

    def apply_calibration(self, level_mv: float | None) -> float | None:
        """Convert a configured level to the unit of the channel."""
        pc_per_mv = self.settings.pc_per_mv if self.unit == "pC" else None
        return level_mv and level_mv * (pc_per_mv or 1.0)

    def take_waveforms(self, start_s: float, stop_s: float) -> WaveformSample:
        """Consume the sampled waveforms of a window."""
        records = self.finder.take_waveforms(start_s, stop_s)
        return WaveformSample(records, self._input_unit, self.calibration)

    def get_overflow_s(self, max_count: int) -> float:
        """Return the time at which the open window has `max_count` pulses or edges."""
        self.suppressor.collect_records()
        queues = self.suppressor.edges, self.suppressor.candidates
        time_s = min(queue.get_time_s(max_count) for queue in queues)
        return min(time_s, self.finder.get_pulse_time_s(max_count))

    def discard_edges(self, stop_s: float) -> None:
        self.suppressor.edges.take_records(stop_s)
        self.suppressor.candidates.take_records(stop_s)

    def separate_edges(
        self, window: Window, pulses: Pulses, stop_s: float
    ) -> separation.Separation | None:
        """Consume the edges of a window, and adapt the suppressor. Return None without a drive."""
        suppressor = self.suppressor
        result = separation.separate_edges(
            window,
            pulses,
            suppressor.edges.take_records(stop_s),
            suppressor.candidates.take_records(stop_s),
            suppressor.model,
            suppressor.model_start_s,
            gain=self.settings.polarity * self.calibration,
        )
        if result is None:
            return None
        update: dict[str, object] = {"edge_model": suppressor.model_origin}
        time_s = separation.remove_gaps(
            result.edge_times_s[-recognition.SAMPLE_EDGE_COUNT :], window
        )
        is_long = len(time_s) >= recognition.MIN_EDGE_COUNT
        if is_long and not result.carrier_hz and not recognition.has_steady_rate(time_s):
            # The motor is on the mains, and what the model has cancelled may be discharge.
            update |= {"evaluable_pos_count": 0, "evaluable_neg_count": 0, "sensitivity": None}
            suppressor.discard_model()
        elif result.statistics.evaluable_fraction < suppression.MIN_EXPLAINED_FRACTION:
            suppressor.request_probe(window.start_s)
        return result._replace(statistics=result.statistics.model_copy(update=update))

    def take_frames(self, start_s: float, stop_s: float) -> tuple[NDArray[np.float64], NoiseLevels]:
        """Consume the frames of a window, and return their intervals and noise levels.

        The intervals have shape (frame_count, 2), and hold start and stop times in seconds.
        """
        frames = self._frames
        if len(new_frames := self.finder.take_frames()):
            frames = np.concatenate([frames, new_frames]) if len(frames) else new_frames
        self._frames = frames[np.searchsorted(frames["stop_s"], stop_s, "right") :]
        frames = frames[: np.searchsorted(frames["start_s"], stop_s)]
        intervals_s = np.column_stack([frames["start_s"], frames["stop_s"]]).clip(start_s, stop_s)
        flat_runs_s = self._take_flat_runs(start_s, stop_s)
        if not len(frames):
            return intervals_s, NoiseLevels()
        order = np.argsort(frames["threshold"])
        durations_s = np.diff(intervals_s).ravel()
        elapsed_s = np.cumsum(durations_s[order])
        quantiles_s = np.array([0.5, THRESHOLD_QUANTILE]) * elapsed_s[-1]
        median, upper = frames[order[np.searchsorted(elapsed_s, quantiles_s)]]
        rate_hz, quiet_s = self._sample_rate_hz, float(durations_s @ frames["quiet_fraction"])
        # At a low sample rate, a flat window may be only a part of a frame.
        is_one_run = len(flat_runs_s) and elapsed_s[-1] - np.diff(flat_runs_s).sum() < 0.5 / rate_hz
        conditions = {
            QualityFlag.FLAT: frames["flat"].all() or is_one_run,
            QualityFlag.PARTLY_FLAT: has_dropout(flat_runs_s, intervals_s, quiet_s, rate_hz),
            QualityFlag.RADIO_FILTER: frames["filtered"].any(),
        }
        quality = tuple(flag for flag in conditions if conditions[flag])
        return intervals_s, NoiseLevels(float(upper["threshold"]), float(median["noise"]), quality)

    def _take_flat_runs(self, start_s: float, stop_s: float) -> NDArray[np.float64]:
        runs_s = np.concatenate([self._flat_runs_s, self.finder.take_flat_runs()])
        self._flat_runs_s = runs_s[runs_s[:, 1] > stop_s]
        return runs_s[runs_s[:, 0] < stop_s].clip(start_s, stop_s)
