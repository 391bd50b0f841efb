"""Flag a recording that pulse detection cannot represent, so that it does not read as quiet.

Dense bursts raise the adaptive detection threshold above themselves. On an appliance, the
commissioned noise threshold (`floor`) reveals that. For a recording, the samples are tested.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cext.pulses import THRESHOLD_SIGMA
from edge.formats.chunk import Chunk
from edge.formats.quality import QualityFlag
from edge.measurement.measurement import Measurement
from edge.measurement.summary import summarize_window

MIN_SAMPLE_RATE_HZ = 20e3
"""Below this rate, a column of a 60 Hz PRPD pattern has about one sample or fewer."""
_SNIPPET_SAMPLES = 64
"""The level of this many noise samples varies by about 10 %."""
_SNIPPET_INTERVAL_S = 370e-6
"""A burst of a tenth of a cycle has several snippets. No usual period is a multiple of it."""
_QUIET_QUANTILE = 0.1
_MAX_QUIET_RATIO = 1.6
"""A snippet up to this multiple of the quiet level lies between bursts."""
_MIN_BURST_RATIO = 2.5
"""A snippet above this multiple of the quiet level lies in a burst."""
_MIN_BURST_FRACTION = 0.1
_MIN_TRANSITION_COUNT = 3
"""Bursts recur, whereas a step of the noise level is one transition."""
_MIN_THRESHOLD_RATIO = 1.7
"""Bursts mask themselves if they raise the detection threshold by more than this factor."""


class ResolutionMonitor:
    """Keeps snippets of a stream, and tests each window against those that it covers."""

    def __init__(self) -> None:
        self._times_s: defaultdict[str, list[NDArray[np.float64]]] = defaultdict(list)
        self._levels: defaultdict[str, list[NDArray[np.float32]]] = defaultdict(list)
        self._sample_rate_hz = np.inf

    def add_chunk(self, chunk: Chunk) -> None:
        """Record the standard deviation and the mean step of each snippet in `chunk`."""
        self._sample_rate_hz = rate_hz = chunk.sample_rate_hz
        stride = max(round(_SNIPPET_INTERVAL_S * rate_hz), _SNIPPET_SAMPLES)
        if len(chunk) < (first := -chunk.first_index % stride) + _SNIPPET_SAMPLES:
            return
        for name, trace in chunk.sensors.items():
            views = np.lib.stride_tricks.sliding_window_view(trace.codes, _SNIPPET_SAMPLES)
            snippets = views[first::stride].astype(np.float32)
            levels = np.column_stack([snippets.std(axis=1), np.abs(np.diff(snippets)).mean(axis=1)])
            # A level below one code is not resolved.
            self._levels[name].append(levels.clip(1) * np.float32(abs(trace.unit_per_code)))
            indices = chunk.first_index + first + stride * np.arange(len(snippets))
            self._times_s[name].append(indices / rate_hz)

    def check_window(self, measurement: Measurement) -> Measurement:
        """Return `measurement`, flagged and with its quantities withheld if they are invalid."""
        levels = self._take_levels(measurement)
        if self._sample_rate_hz < MIN_SAMPLE_RATE_HZ:
            flag = QualityFlag.LOW_SAMPLE_RATE
        elif _has_masked_bursts(measurement, levels):
            flag = QualityFlag.DENSE_BURSTS
        else:
            return measurement
        window = replace(measurement, quality=(*measurement.quality, flag))
        result = summarize_window(window, measurement.pulses)
        return replace(result, waveforms=measurement.waveforms)

    def _take_levels(self, measurement: Measurement) -> NDArray[np.float32]:
        if not self._times_s[name := measurement.channel]:
            return np.empty((0, 2), np.float32)
        times_s, levels = np.concatenate(self._times_s[name]), np.concatenate(self._levels[name])
        start_s = measurement.start_s
        start, stop = np.searchsorted(times_s, [start_s, start_s + (measurement.window_s or 0)])
        self._times_s[name], self._levels[name] = [times_s[stop:]], [levels[stop:]]
        return levels[start:stop]


def _has_masked_bursts(measurement: Measurement, levels: NDArray[np.float32]) -> bool:
    if measurement.floor or measurement.inverter or not measurement.threshold or not len(levels):
        return False
    quiet_sigma, quiet_step = np.quantile(levels, _QUIET_QUANTILE, axis=0)
    quiet_sigma *= measurement.waveforms.calibration if measurement.waveforms else 1
    if measurement.threshold < _MIN_THRESHOLD_RATIO * THRESHOLD_SIGMA * quiet_sigma:
        return False
    # Unlike the standard deviation, the step between samples is steady in low-frequency noise.
    ratios = levels[:, 1] / quiet_step
    # An isolated pulse raises only one snippet.
    is_burst = np.minimum(ratios[1:], ratios[:-1]) > _MIN_BURST_RATIO
    states = is_burst[is_burst | (ratios[1:] < _MAX_QUIET_RATIO)]
    is_recurring = np.count_nonzero(np.diff(states)) >= _MIN_TRANSITION_COUNT
    return bool(is_recurring and is_burst.mean() >= _MIN_BURST_FRACTION)
