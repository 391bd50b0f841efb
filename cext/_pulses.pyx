"""The streaming pulse finder behind `cext.pulses`. docs/measurement.md explains its rules.

The stream is searched in frames of a fixed length, counted from its start, so that the result does
not depend on the chunking. A frame that lies inside one chunk is searched in place. Any other frame
is first copied to a staging buffer.
"""

from cpython.buffer cimport PyBuffer_Release
from libc.math cimport NAN, fabs, rint
from libc.stdint cimport int8_t, int16_t, int64_t, uint8_t
from libc.stdlib cimport free
from libc.string cimport memcpy, memmove, memset

from cext._bursts cimport (
    FRAME_SIZE, GAP_LIMIT, LEFT_MARGIN, RIGHT_MARGIN, pdw_find_bursts, pdw_scan_blocks,
)
from cext._filter cimport (
    FILTER_BLOCK_SIZE, FORECAST_SIZE, ORDER, get_residual_gain, pdw_compute_residual,
)
from cext._flat cimport (
    MIN_FLAT_RUN, PROBE_SIZE, FlatRun, find_run_start, find_run_stop, is_constant,
    is_probe_constant,
)
from cext._noise cimport Noise, pdw_adjust_for_spikes, update_noise
from cext._peak cimport Interpolator
from cext._ringing cimport Rules
from cext._search cimport (
    FORECAST_LEAD, Detector, PulseRecord, Search, advance_frame, close_pulse, is_pulse_open,
    pdw_find_pulses,
)
from cext._simd cimport CodeRange, code_t, contains_range, make_range
from cext._stream cimport DynamicArray, get_code_buffer, reserve_items
from cext._waveforms cimport WAVEFORM_SAMPLES, FrameView, Sampler, WaveformRecord, sample_pulses

import numpy as np


cdef enum:
    HISTORY = 128  # Samples before a frame that are read with it.
    LOOKAHEAD = 2 * FILTER_BLOCK_SIZE  # Samples after a frame that are read with it.
    STAGE_SIZE = FRAME_SIZE + LOOKAHEAD
    MAX_FRAME_PULSES = (FRAME_SIZE >> 1) + 2  # Segments start at least two samples apart.
    REFIT_FRAMES = 1024  # The interval between fits of the radio filter in stationary noise.
    MIN_REFIT_FRAMES = 8  # The interval after the noise level has changed by REFIT_RATIO.
    MIN_FIT_SAMPLES = 8192

cdef double REFIT_RATIO = 1.5
cdef double SCAN_FRACTION = 0.97  # Of the trigger level: more than σ changes in most frames.
cdef double MIN_FLAT_S = 500e-6  # A shorter run of equal samples may be a clipped pulse.

FILTER_ORDER = ORDER
FORECAST_SAMPLES = FORECAST_SIZE
FRAME_DTYPE = np.dtype([
    ("start_s", "f8"), ("stop_s", "f8"), ("threshold", "f4"), ("noise", "f4"), ("flat", "i4"),
    ("filtered", "i4"), ("quiet_fraction", "f8"),
])
WAVEFORM_DTYPE = np.dtype([
    ("time_s", "f8"), ("sample_rate_hz", "f8"), ("unit_per_code", "f4"), ("baseline_code", "f4"),
    ("peak_index", "i4"), ("code_bytes", "i4"), ("codes", "i2", WAVEFORM_SAMPLES),
])


cdef struct FrameRecord:
    double start_s
    double stop_s
    float threshold
    float noise
    int flat
    int filtered
    double quiet_fraction


cdef class Finder:
    """The compiled base class of `cext.pulses.PulseFinder`."""

    cdef Search search
    cdef Sampler sampler
    cdef DynamicArray frames, flat_runs
    cdef int16_t staging[HISTORY + STAGE_SIZE]
    cdef int16_t residual[HISTORY + STAGE_SIZE]
    cdef Py_ssize_t staged_count  # Samples received of the next frame and its lookahead.
    cdef bint is_first_frame
    cdef int code_bytes
    cdef object fit_filter  # None if the radio filter is off.
    cdef double filter_gain, fitted_sigma
    cdef int64_t frames_since_fit

    def __init__(self, const float[:, ::1] interpolator):
        memcpy(&self.search.interpolator, &interpolator[0, 0], sizeof(Interpolator))
        self.sampler.open_pulse.time_s = NAN

    def __dealloc__(self):
        free(self.search.pulses.data)
        free(self.frames.data)
        free(self.flat_runs.data)
        free(self.sampler.records.data)

    def configure(self, Rules rules, double sample_rate_hz, float unit_per_code, fit):
        """Set the rules and the scale, and reset the noise estimate and the radio filter."""
        self.search.rules = rules
        self.search.sample_rate_hz, self.search.unit_per_code = sample_rate_hz, unit_per_code
        self.search.raw_noise.sigma = self.search.is_filtering = 0
        self.fit_filter = fit
        self.frames_since_fit = REFIT_FRAMES

    def enable_sampling(
        self, double origin_s, double window_s, double period_s, float min_magnitude
    ):
        """Sample waveforms in windows of `window_s` that start every `period_s` from `origin_s`."""
        self.sampler.origin_s, self.sampler.window_s = origin_s, window_s
        self.sampler.period_s, self.sampler.min_magnitude = period_s, min_magnitude

    def start_run(self, int64_t index, int code_bytes, int rail_code):
        """Start a contiguous run of samples at the stream index `index`."""
        self.search.frame_start = index
        self.search.unclipped = make_range(0, rail_code - 1, code_bytes)
        self.code_bytes = code_bytes
        self.is_first_frame = True

    def feed(self, codes):
        """Process the next `codes`, a contiguous 1-D array of the run's type, without the GIL."""
        cdef Py_buffer view
        get_code_buffer(codes, &view)
        try:
            if self.code_bytes != view.itemsize:
                raise TypeError(
                    f"codes has type int{8 * view.itemsize}, expected int{8 * self.code_bytes}"
                )
            with nogil:
                if view.itemsize == 1:
                    process_chunk(self, <const int8_t *>view.buf, view.shape[0])
                else:
                    process_chunk(self, <const int16_t *>view.buf, view.shape[0])
        finally:
            PyBuffer_Release(&view)

    def flush(self):
        """End the run: search the staged samples and close the open pulse."""
        cdef FrameView no_samples = FrameView(NULL, 0, 0, 0)
        with nogil:
            while self.staged_count:
                if self.code_bytes == 1:
                    search_staged(self, <int8_t *>self.staging + <int>HISTORY)
                else:
                    search_staged(self, <int16_t *>self.staging + <int>HISTORY)
            if is_pulse_open(&self.search):
                close_pulse(&self.search)
                sample_pulses(
                    &self.sampler, &self.search, &no_samples, self.search.pulses.count - 1
                )

    cdef bint is_refit_due(self, Py_ssize_t count) noexcept nogil:
        cdef double sigma = self.search.raw_noise.sigma, fitted = self.fitted_sigma
        cdef bint has_changed = not fitted / REFIT_RATIO < sigma < fitted * REFIT_RATIO
        if self.search.is_filtering:
            has_changed = self.search.residual_noise.sigma > REFIT_RATIO * fitted
        cdef int interval = MIN_REFIT_FRAMES if has_changed else REFIT_FRAMES
        return count >= MIN_FIT_SAMPLES and self.frames_since_fit >= interval

    cdef refit_filter(self, const char *codes, Py_ssize_t count):
        cdef Search *search = &self.search
        cdef const float[:, ::1] forecast
        cdef const float[::1] error
        fit = self.fit_filter(
            np.frombuffer(codes[:count * self.code_bytes], f"i{self.code_bytes}"),
            search.raw_noise.baseline, search.raw_noise.sigma, search.is_filtering,
        )
        self.frames_since_fit = 0
        self.fitted_sigma = search.raw_noise.sigma
        search.is_filtering = fit is not None
        if search.is_filtering:
            forecast, error, self.filter_gain = fit
            memcpy(search.predictor.forecast, &forecast[0, 0], sizeof(search.predictor.forecast))
            memcpy(search.predictor.error, &error[0], sizeof(search.predictor.error))
            search.residual_noise.sigma = 0

    @property
    def settled_s(self):
        """The time before which all pulses are final."""
        cdef Search *search = &self.search
        cdef int offset = search.slots.first[0] if is_pulse_open(search) else 0
        return (search.frame_start + offset) / search.sample_rate_hz

    def get_pulse_time_s(self, size_t index):
        """Return the time of the buffered pulse at `index`, or infinity if there is none."""
        if index >= self.search.pulses.count:
            return np.inf
        return (<const PulseRecord *>self.search.pulses.data)[index].time_s

    def take_columns(self, double before_s):
        """Remove the pulses before `before_s`, and return the fields of `DetectedPulses`."""
        cdef PulseRecord *pulses = <PulseRecord *>self.search.pulses.data
        cdef Py_ssize_t i, count = self.search.pulses.count
        while count and pulses[count - 1].time_s >= before_s:
            count -= 1
        arrays = [np.empty(count, dtype) for dtype in ("f8", "f4", "f4", "f4", "?")]
        cdef double[::1] time_s
        cdef float[::1] amplitude, width_s, bandwidth_hz
        cdef uint8_t[::1] clipped
        time_s, amplitude, width_s, bandwidth_hz, clipped = arrays
        cdef double dead_s = 0
        with nogil:
            for i in range(count):
                time_s[i], amplitude[i] = pulses[i].time_s, pulses[i].amplitude
                width_s[i], bandwidth_hz[i] = pulses[i].width_s, pulses[i].bandwidth_hz
                clipped[i] = pulses[i].dead_s < 0
                dead_s += fabs(pulses[i].dead_s)
            self.search.pulses.count -= count
            if count:
                memmove(pulses, pulses + count, self.search.pulses.count * sizeof(PulseRecord))
        return (*arrays, dead_s)

    def take_waveforms(self, double start_s, double stop_s):
        """Return the sampled WAVEFORM_DTYPE records in [start_s, stop_s), and free older ones."""
        cdef Sampler *sampler = &self.sampler
        cdef WaveformRecord *records = <WaveformRecord *>sampler.records.data
        cdef size_t i, count = 0, freed_count = 0
        for i in range(sampler.records.count):
            count += start_s <= records[i].time_s < stop_s and records[i].code_bytes > 0
        result = np.empty(count, WAVEFORM_DTYPE)
        cdef uint8_t[::1] output = result.view(np.uint8)
        count = 0
        for i in range(sampler.records.count):
            if start_s <= records[i].time_s < stop_s and records[i].code_bytes:
                memcpy(&output[count * sizeof(WaveformRecord)], &records[i], sizeof(WaveformRecord))
                count += 1
        while freed_count < sampler.first_record and records[freed_count].time_s < stop_s:
            freed_count += 1
        if freed_count:
            sampler.first_record -= freed_count
            sampler.records.count -= freed_count
            memmove(records, records + freed_count, sampler.records.count * sizeof(WaveformRecord))
        return result

    def take_frames(self):
        """Remove and return one FRAME_DTYPE record for each frame that has been searched."""
        data = self.frames.data[:self.frames.count * sizeof(FrameRecord)]
        self.frames.count = 0
        return np.frombuffer(data, FRAME_DTYPE)

    def take_flat_runs(self):
        """Remove and return the start and stop time of each long run of equal samples."""
        data = self.flat_runs.data[:self.flat_runs.count * sizeof(FlatRun)]
        self.flat_runs.count = 0
        return np.frombuffer(data).reshape(-1, 2)


cdef int process_chunk(Finder finder, const code_t *chunk, Py_ssize_t count) except -1 nogil:
    cdef code_t *staging = <code_t *>finder.staging + <int>HISTORY
    cdef Py_ssize_t start = 0, length
    cdef const code_t *frame
    while start < count:
        length = min(count - start, STAGE_SIZE - finder.staged_count)
        finder.search.prefetch_start = <const char *>(chunk + start + length)
        finder.search.prefetch_stop = <const char *>(
            chunk + min(start + length + FRAME_SIZE, count)
        )
        if start >= HISTORY + finder.staged_count and finder.staged_count + length == STAGE_SIZE:
            frame = chunk + start - finder.staged_count
            finder.staged_count += length
            search_frame(finder, frame)
        else:
            memcpy(staging + finder.staged_count, chunk + start, length * sizeof(code_t))
            finder.staged_count += length
            if finder.staged_count == STAGE_SIZE:
                search_staged(finder, staging)
        start += length
    return 0


cdef int search_staged(Finder finder, code_t *frame) except -1 nogil:
    """Search the staged frame, padded with the baseline beyond both ends of the run."""
    cdef Py_ssize_t i
    cdef Noise noise = finder.search.raw_noise
    if finder.is_first_frame or finder.staged_count < STAGE_SIZE:
        update_noise(frame, min(finder.staged_count, FRAME_SIZE), &noise)
        for i in range(-HISTORY if finder.is_first_frame else 0, 0):
            frame[i] = <code_t>rint(noise.baseline)
        for i in range(finder.staged_count, min(finder.staged_count, FRAME_SIZE) + LOOKAHEAD):
            frame[i] = <code_t>rint(noise.baseline)
    return search_frame(finder, <const code_t *>frame)


cdef int search_frame(Finder finder, const code_t *frame) except -1 nogil:
    """Find the pulses of `frame`, record its noise level, and advance to the next frame."""
    cdef Search *search = &finder.search
    cdef Rules *rules = &search.rules
    cdef Py_ssize_t count = min(finder.staged_count, FRAME_SIZE)
    cdef const int16_t *residual = NULL
    cdef int max_gap = min(rules.max_gap, GAP_LIMIT)
    cdef double gain = 1

    # Memory is fastest when it is read in order, so the scan precedes the sparse reads of the noise
    # estimate. It uses the previous estimate, and is repeated if that was too high.
    cdef Noise noise = search.raw_noise
    cdef bint is_scanned = noise.sigma > 0 and not search.is_filtering
    if is_scanned:
        pdw_scan_blocks(frame, count, make_range(
            noise.baseline, SCAN_FRACTION * rules.trigger_sigma * noise.sigma, sizeof(code_t)
        ), &search.bursts)
    update_noise(frame, count, &search.raw_noise)
    noise = search.raw_noise
    finder.frames_since_fit += 1
    if finder.fit_filter is not None and finder.is_refit_due(count):
        with gil:
            finder.refit_filter(<const char *>frame, count)
    if search.is_filtering:
        filter_frame(finder, frame, count)
        noise, gain = search.residual_noise, finder.filter_gain * get_residual_gain(frame)
        residual = &finder.residual[HISTORY]
        pdw_adjust_for_spikes(residual, count, &noise)
        detect_bursts(search, residual, count, noise, max_gap, False)
    else:
        detect_bursts(search, frame, count, noise, max_gap, is_scanned)

    reserve_items(&search.pulses, MAX_FRAME_PULSES, sizeof(PulseRecord))
    cdef size_t first_pulse = search.pulses.count
    pdw_find_pulses(
        search, frame, Detector(residual, <float>noise.baseline, <float>noise.sigma, max_gap)
    )
    if count - search.slots.last[0] > rules.max_holdoff:
        close_pulse(search)
    cdef FrameView view = FrameView(
        <const char *>frame, sizeof(code_t), 0 if finder.is_first_frame else -HISTORY,
        finder.staged_count,
    )
    sample_pulses(&finder.sampler, search, &view, first_pulse)

    cdef float noise_level = <float>fabs(noise.sigma / gain * search.unit_per_code)
    reserve_items(&finder.frames, 1, sizeof(FrameRecord))
    (<FrameRecord *>finder.frames.data)[finder.frames.count] = FrameRecord(
        start_s=search.frame_start / search.sample_rate_hz,
        stop_s=(search.frame_start + count) / search.sample_rate_hz,
        threshold=rules.threshold_sigma * noise_level, noise=noise_level,
        flat=is_constant(frame, count), filtered=search.is_filtering,
        quiet_fraction=record_flat_runs(finder, frame, count),
    )
    finder.frames.count += 1

    finder.staged_count -= count
    cdef size_t retained_bytes = (HISTORY + finder.staged_count) * sizeof(code_t)
    memmove(finder.staging, frame + count - HISTORY, retained_bytes)
    advance_frame(search, count)
    finder.is_first_frame = False
    return 0


cdef void detect_bursts(
    Search *search, const code_t *codes, int count, Noise noise, int max_gap, bint is_scanned
) noexcept nogil:
    """Fill `search.bursts`. With `is_scanned`, the blocks of `codes` are flagged."""
    cdef CodeRange noise_range = make_range(
        noise.baseline, search.rules.trigger_sigma * noise.sigma, sizeof(code_t)
    )
    if not (is_scanned and contains_range(noise_range, search.bursts.scanned_range)):
        pdw_scan_blocks(codes, count, noise_range, &search.bursts)
    pdw_find_bursts(codes, count, noise_range, max_gap, &search.bursts)


cdef double record_flat_runs(
    Finder finder, const code_t *frame, Py_ssize_t count
) except -1 nogil:
    """Record the long runs of equal samples, and return the fraction of `frame` in shorter ones."""
    cdef Search *search = &finder.search
    cdef Py_ssize_t min_length = <Py_ssize_t>(MIN_FLAT_S * search.sample_rate_hz)
    min_length = min(max(min_length, MIN_FLAT_RUN), FRAME_SIZE >> 2)
    cdef Py_ssize_t index = 0, start, stop, quiet_count = 0, stride = min_length // 2
    while index + PROBE_SIZE <= count:
        if is_probe_constant(frame + index):
            start, stop = find_run_start(frame, index), find_run_stop(frame, index, count)
            if stop - start >= min_length:
                reserve_items(&finder.flat_runs, 1, sizeof(FlatRun))
                (<FlatRun *>finder.flat_runs.data)[finder.flat_runs.count] = FlatRun(
                    start_s=(search.frame_start + start) / search.sample_rate_hz,
                    stop_s=(search.frame_start + stop) / search.sample_rate_hz,
                )
                finder.flat_runs.count += 1
                index = stop
                continue
            quiet_count += min(stride, count - index)
        index += stride
    return quiet_count / <double>count


cdef void filter_frame(Finder finder, const code_t *frame, Py_ssize_t count) noexcept nogil:
    """Fill `finder.residual` for `frame` and its margins, and update the residual's noise."""
    cdef Search *search = &finder.search
    cdef int16_t *residual = &finder.residual[HISTORY]
    cdef int16_t *margin = residual - <int>LEFT_MARGIN
    cdef Py_ssize_t end = finder.staged_count
    cdef bint is_new_fit = search.residual_noise.sigma == 0
    pdw_compute_residual(
        frame - <int>LEFT_MARGIN, LEFT_MARGIN + count + RIGHT_MARGIN,
        <float>search.raw_noise.baseline, &search.predictor, margin,
    )
    search.residual_noise.min_step = search.raw_noise.step * get_residual_gain(frame)
    update_noise(<const int16_t *>residual, count, &search.residual_noise)
    if is_new_fit:
        finder.fitted_sigma = search.residual_noise.sigma
    # The residual is invalid at the start of a run, which has no history, and beyond its end.
    if finder.is_first_frame:
        memset(margin, 0, (LEFT_MARGIN + ORDER + FORECAST_LEAD) * sizeof(int16_t))
    if end < STAGE_SIZE:
        memset(residual + end, 0, (count + LOOKAHEAD - end) * sizeof(int16_t))
