"""Tracking of the supply phase in a stream of reference samples."""

import math

import numpy as np
from numpy.typing import NDArray

from cext import _phase
from cext.reference import (
    NO_CYCLES,
    SMOOTHING_RADIUS_S,
    SPAN_BOUNDS,
    SPAN_FREQUENCY,
    SPAN_PHASE,
    SPAN_START,
    SPAN_STOP,
    clip_spans,
    find_cycles,
)

DECIMATED_RATE_HZ = 100e3
"""High enough that a PWM carrier does not alias onto the fundamental."""
MAX_DECIMATION = 32768
"""The sum of this many int16 codes fits in 32 bits."""
BATCH_S = 0.25
"""The interval between searches for cycles."""
STEADY_BATCH_S = 1.0
"""The interval while the frequency is steady. Most of the cost of a search is fixed."""
MAX_STEADY_PERIOD_CHANGE = 0.01
"""The relative change of the period between two searches up to which the frequency is steady."""
LOCK_SEARCH_S = 1.75
"""The history that is searched while there is no lock. It suffices to lock on to 5 Hz."""
OVERLAP_CYCLES = 4
"""The last cycles of a batch are extrapolated, so the next batch recomputes this many."""


class PhaseTracker(_phase.Decimator):
    """A streaming phase tracker whose result does not depend on the chunking of the stream.

    One instance serves one contiguous run of samples. Call `feed` with each chunk of int8 or int16
    codes, and `take_spans` for the result.

    Parameters
    ----------
    sample_rate_hz : float
        The sample rate of the reference.
    first_index : int
        The stream index of the first sample. Times are indices divided by `sample_rate_hz`.
    max_delay_s : float
        The limit on the interval between searches, within BATCH_S to STEADY_BATCH_S.

    Attributes
    ----------
    settled_s : float
        All spans before this time have been returned.
    """

    def __init__(
        self, sample_rate_hz: float, first_index: int = 0, max_delay_s: float = STEADY_BATCH_S
    ) -> None:
        super().__init__(int(min(max(sample_rate_hz // DECIMATED_RATE_HZ, 1), MAX_DECIMATION)))
        self._rate_hz = sample_rate_hz / self.factor
        self._start_s = self.settled_s = first_index / sample_rate_hz
        # The time of a mean is the center of its block.
        self._first_mean_s = (first_index + (self.factor - 1) / 2) / sample_rate_hz
        self._means = np.empty(0, np.float32)
        # These indices count means from the start of the run.
        self._buffer_start = self._search_stop = 0
        self._settled_index = 0.0
        self._period: float | None = None
        self._batch_s = BATCH_S
        self._steady_batch_s = min(max(max_delay_s, BATCH_S), STEADY_BATCH_S)

    def take_spans(self, end_s: float | None = None) -> NDArray[np.float64]:
        """Return the spans that have become final since the last call.

        Parameters
        ----------
        end_s : float, optional
            The time at which the run has ended. If it is given, all remaining spans are returned.

        Returns
        -------
        ndarray of float64, shape (n, 5)
            Spans with the columns of `cext.reference`, in seconds, cycles, hertz and codes.
            There was no lock at a time that no span covers.
        """
        mean_stop = self._buffer_start + len(self._means) + self.mean_count
        if end_s is None and mean_stop < self._get_batch_stop():
            return NO_CYCLES.spans
        self._means = np.concatenate([self._means, self.take_means()])
        batches = [NO_CYCLES.spans]
        while self._get_batch_stop() <= mean_stop:
            self._search_stop, previous_period = self._get_batch_stop(), self._period or math.nan
            batches.append(self._search_batch(None))
            change = abs((self._period or math.nan) / previous_period - 1)
            self._batch_s = self._steady_batch_s if change < MAX_STEADY_PERIOD_CHANGE else BATCH_S
        if end_s is not None:
            self._search_stop = mean_stop
            batches.append(self._search_batch(end_s))
        return np.concatenate(batches)

    def _get_batch_stop(self) -> int:
        return self._search_stop + max(round(self._batch_s * self._rate_hz), 1)

    def _search_batch(self, end_s: float | None) -> NDArray[np.float64]:
        rate_hz, offset = self._rate_hz, self._buffer_start
        spans, self._period = find_cycles(
            self._means[: self._search_stop - offset],
            rate_hz,
            last_period=self._period,
            is_entire_run=end_s is not None and self._settled_index == 0,
        )
        spans[:, SPAN_BOUNDS] = self._first_mean_s + (spans[:, SPAN_BOUNDS] + offset) / rate_hz
        spans[:, SPAN_FREQUENCY] *= rate_hz
        # Extend the spans to the samples before the first block's center and after the last one's.
        if len(spans) and spans[0, SPAN_START] <= self._first_mean_s + 0.5 / rate_hz:
            cycles = (spans[0, SPAN_START] - self._start_s) * spans[0, SPAN_FREQUENCY]
            spans[0, SPAN_PHASE] = (spans[0, SPAN_PHASE] - cycles) % 1
            spans[0, SPAN_START] = self._start_s
        if self._period is not None and end_s is not None:
            spans[-1, SPAN_STOP] = max(spans[-1, SPAN_STOP], end_s)

        overlap = LOCK_SEARCH_S * rate_hz
        history = overlap / 2
        if self._period:
            overlap = history = OVERLAP_CYCLES * self._period + SMOOTHING_RADIUS_S * rate_hz
        self._settled_index = max(self._settled_index, self._search_stop - overlap)
        previous_s = self.settled_s
        self.settled_s = self._start_s + self._settled_index / rate_hz if end_s is None else end_s
        self._buffer_start = max(int(self._settled_index - history), offset)
        self._means = self._means[self._buffer_start - offset :]
        return clip_spans(spans, previous_s, self.settled_s)


def interpolate_phase_deg(
    time_s: NDArray[np.float64], spans: NDArray[np.float64], offset_deg: float = 0.0
) -> NDArray[np.float32]:
    """Compute the supply phase at each of the given times.

    Parameters
    ----------
    time_s : ndarray of float64, shape (n,)
        Times in seconds, in ascending order.
    spans : ndarray of float64, shape (m, 5)
        Spans in ascending order, in seconds, cycles and hertz. The amplitude column is optional.
    offset_deg : float
        An angle in degrees that is added to every phase.

    Returns
    -------
    ndarray of float32, shape (n,)
        Phases in degrees in [0, 360), and NaN at a time that no span covers.
    """
    if spans.ndim != 2 or spans.shape[1] <= SPAN_FREQUENCY:
        raise ValueError(f"spans must be 2-D with at least 4 columns, got shape {spans.shape}")
    time_s, spans = np.ascontiguousarray(time_s), np.ascontiguousarray(spans)
    return _phase.interpolate_phases(time_s, spans, offset_deg / 360 % 1)
