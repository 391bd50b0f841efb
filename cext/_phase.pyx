"""The loops behind `cext.phase` and `cext.reference`."""

from cpython.buffer cimport PyBuffer_Release
from libc.limits cimport INT_MAX, INT_MIN
from libc.math cimport M_PI, NAN, atan2, cos, floor, sin, sqrt
from libc.stdint cimport int8_t, int16_t, uint64_t
from libc.stdlib cimport free

from cext._simd cimport CACHE_LINE_BYTES, code_t, prefetch, vectorized
from cext._stream cimport DynamicArray, get_code_buffer, reserve_items

import numpy as np


cdef enum:
    POINTS_PER_CYCLE = 32
    REFINEMENT_COUNT = 4
    PROBE_SIZE = 64
    MIN_PROBED_FACTOR = 4 * PROBE_SIZE
    STEP_DIVISOR = 8  # A change between probes of more than their range over this is a step.
    FULL_SUM_BLOCKS = 1000  # After a step, this many blocks are summed in full.
    SPARSE_STRIDE = 8  # The blocks per probe of a slow and clean reference.
    SLOW_DIVISOR = 32  # That changes by less than its range over this within a stride,
    MIN_SLOW_STRIDES = 3200  # and has done so for longer than a cycle at 5 Hz.
    PREFETCH_PROBES = 12
    SEARCH_STRIDE = 32

# The first columns of an array of spans, as defined in `cext.reference`.
cdef enum:
    SPAN_START
    SPAN_STOP
    SPAN_PHASE
    SPAN_FREQUENCY


cdef struct DecimatorState:
    DynamicArray means
    Py_ssize_t factor  # Samples per block.
    uint64_t block_index  # Of the first block of the stride.
    Py_ssize_t stride_offset  # Samples received of the stride.
    int block_sum
    int probe_sum
    int last_probe, min_probe, max_probe
    int full_sums_left
    int stride  # The number of blocks up to and including the next probed one.
    int stride_probe  # The probe at the last multiple of SPARSE_STRIDE blocks.
    int slow_strides


cdef inline Py_ssize_t get_probe_offset(uint64_t block_index, Py_ssize_t factor) noexcept nogil:
    """Return a pseudorandom multiple of PROBE_SIZE below `factor`, by multiplicative hashing."""
    cdef uint64_t hashed = block_index * 0x9E3779B97F4A7C15ULL
    hashed = (hashed ^ (hashed >> 32)) * 0x9E3779B97F4A7C15ULL
    return PROBE_SIZE * (((hashed >> 32) * (factor // PROBE_SIZE)) >> 32)


cdef inline int sum_codes(const code_t *codes, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    cdef int total = 0
    for i in range(count):
        total += codes[i]
    return total


cdef inline Py_ssize_t locate_probe(const DecimatorState *state, int ahead) noexcept nogil:
    """Return the start of the probe `ahead` strides on, relative to the next sample."""
    cdef Py_ssize_t block = state.stride * (ahead + 1) - 1
    return block * state.factor - state.stride_offset + get_probe_offset(
        state.block_index + block, state.factor
    )


cdef inline void finish_stride(DecimatorState *state) noexcept nogil:
    """Append the means of the stride's blocks, and choose how the next stride is sampled."""
    cdef int i, probe = state.probe_sum, change = probe - state.last_probe, extent
    cdef float *means = <float *>state.means.data + state.means.count
    means[state.stride - 1] = (
        <float>state.block_sum / state.factor if state.full_sums_left
        else <float>probe / <int>PROBE_SIZE
    )
    for i in range(1, state.stride):
        means[i - 1] = <float>(SPARSE_STRIDE * state.last_probe + i * change) / <int>(
            SPARSE_STRIDE * PROBE_SIZE
        )
    state.means.count += state.stride
    state.block_index += state.stride
    if state.factor >= MIN_PROBED_FACTOR:
        state.min_probe = min(state.min_probe, probe)
        state.max_probe = max(state.max_probe, probe)
        extent = state.max_probe - state.min_probe
        if STEP_DIVISOR * abs(change) > extent:
            state.full_sums_left = FULL_SUM_BLOCKS
        state.full_sums_left = max(state.full_sums_left - 1, 0)
        if state.block_index % SPARSE_STRIDE == 0:
            state.slow_strides = min(state.slow_strides + 1, MIN_SLOW_STRIDES)
            if state.full_sums_left or SLOW_DIVISOR * abs(probe - state.stride_probe) > extent:
                state.slow_strides = 0
            state.stride = SPARSE_STRIDE if state.slow_strides == MIN_SLOW_STRIDES else 1
            state.stride_probe = probe
    state.last_probe = probe
    state.stride_offset = state.block_sum = state.probe_sum = 0


cdef vectorized pdw_decimate(
    const code_t *codes, Py_ssize_t count, DecimatorState *state
) noexcept nogil:
    """Add `count` codes to `state`, whose `means` must have capacity for the completed blocks."""
    cdef Py_ssize_t length, start, line
    cdef const char *future_probe
    while count:
        length = min(count, state.stride * state.factor - state.stride_offset)
        if state.full_sums_left:
            state.block_sum += sum_codes(codes, length)
        if state.factor >= MIN_PROBED_FACTOR:
            future_probe = <const char *>(codes + locate_probe(state, PREFETCH_PROBES))
            for line in range(<Py_ssize_t>(PROBE_SIZE * sizeof(code_t) // CACHE_LINE_BYTES + 1)):
                prefetch(future_probe + CACHE_LINE_BYTES * line)
            start = locate_probe(state, 0)
            if 0 <= start <= length - PROBE_SIZE:
                state.probe_sum = sum_codes(codes + start, PROBE_SIZE)
            else:
                state.probe_sum += sum_codes(
                    codes + max(start, 0), min(start + PROBE_SIZE, length) - max(start, 0)
                )
        codes += length
        count -= length
        state.stride_offset += length
        if state.stride_offset == state.stride * state.factor:
            finish_stride(state)


cdef class Decimator:
    """Averages the reference in blocks of `factor` samples.

    Reading every sample would cost as much as the pulse search. A smooth reference is therefore
    averaged over one probe of PROBE_SIZE samples per block, at a pseudorandom offset that avoids
    aliasing. After a step, as in PWM, blocks are summed in full, which times each step exactly.
    A slow and clean reference is probed in one of SPARSE_STRIDE blocks, and interpolated linearly.
    """

    cdef DecimatorState state

    def __init__(self, Py_ssize_t factor):
        # The possible probes must tile a block exactly.
        self.state.factor = factor - factor % PROBE_SIZE if factor >= MIN_PROBED_FACTOR else factor
        self.state.full_sums_left, self.state.stride = FULL_SUM_BLOCKS, 1
        self.state.min_probe, self.state.max_probe = INT_MAX, INT_MIN

    @property
    def factor(self):
        return self.state.factor

    @property
    def mean_count(self):
        """The number of means that `take_means` would return."""
        return self.state.means.count

    def __dealloc__(self):
        free(self.state.means.data)

    def feed(self, codes):
        """Process the next `codes`, a contiguous 1-D array of int8 or int16, without the GIL."""
        cdef Py_buffer view
        cdef DecimatorState *state = &self.state
        get_code_buffer(codes, &view)
        try:
            with nogil:
                reserve_items(
                    &state.means, view.shape[0] // state.factor + SPARSE_STRIDE, sizeof(float)
                )
                if view.itemsize == 1:
                    pdw_decimate(<const int8_t *>view.buf, view.shape[0], state)
                else:
                    pdw_decimate(<const int16_t *>view.buf, view.shape[0], state)
        finally:
            PyBuffer_Release(&view)

    def take_means(self):
        """Remove and return the mean, in codes, of each completed block."""
        data = self.state.means.data[:self.state.means.count * sizeof(float)]
        self.state.means.count = 0
        return np.frombuffer(data, np.float32)


def smooth_values(const float[::1] values, Py_ssize_t length):
    """Apply a moving average of `length` twice. Element 0 is centered on `values[length - 1]`."""
    cdef Py_ssize_t i, count = values.shape[0]
    cdef double inner = 0, lagging = 0, outer = 0, scale = 1.0 / (length * length)
    # Leading zeros keep the loop free of branches. Each result replaces a value it no longer needs.
    result = np.concatenate([np.zeros(2 * length, np.float32), values])
    cdef float[::1] padded = result
    with nogil:
        for i in range(count):
            inner += <double>padded[i + 2 * length] - padded[i + length]
            lagging += <double>padded[i + length] - padded[i]
            outer += inner - lagging
            padded[i] = <float>(outer * scale)
    return result[2 * (length - 1):count]


def find_rising_crossings(const float[::1] wave, float level, float hysteresis):
    """Return the fractional indices at which `wave` rises through `level` ± `hysteresis`."""
    cdef Py_ssize_t i = 1, above, count = 0, length = wave.shape[0]
    result = np.empty(length // 2 + 1)
    cdef double[::1] crossings = result
    with nogil:
        while True:
            while i < length and not wave[i] < level - hysteresis:
                i += 1
            while i < length and not wave[i] > level + hysteresis:
                i += 1
            if i >= length:
                break
            above = i
            while above > 1 and wave[above - 1] >= level:
                above -= 1
            crossings[count] = above - (wave[above] - level) / <double>(
                wave[above] - wave[above - 1]
            )
            count += 1
    return result[:count]


cdef inline double interpolate_time(const double *crossing, double cycles) noexcept nogil:
    """Return the time `cycles` after `crossing[0]`, on the linear chirp through its neighbors."""
    cdef double before = (crossing - 1)[0] - crossing[0], after = crossing[1] - crossing[0]
    cdef double curvature = (1 / after + 1 / before) / (after - before)
    cdef double frequency = 1 / after - curvature * after
    return crossing[0] + 2 * cycles / (
        frequency + sqrt(max(frequency * frequency + 4 * curvature * cycles, 0.0))
    )


# A Hann window of two cycles rejects an offset and every harmonic.
cdef double[2 * POINTS_PER_CYCLE] SINE_WEIGHTS, COSINE_WEIGHTS
cdef int _point
cdef double _angle
for _point in range(2 * POINTS_PER_CYCLE):
    _angle = 2 * M_PI * (_point / <double>POINTS_PER_CYCLE - 1)
    SINE_WEIGHTS[_point] = (1 + cos(_angle / 2)) * sin(_angle)
    COSINE_WEIGHTS[_point] = (1 + cos(_angle / 2)) * cos(_angle)


cdef inline double demodulate_crossing(
    const float *wave, Py_ssize_t count, const double *crossing
) noexcept nogil:
    """Return the rising zero crossing of the fundamental that is nearest to `crossing[0]`."""
    cdef double in_phase = 0, quadrature = 0, time, value
    cdef Py_ssize_t point, i
    for point in range(2 * POINTS_PER_CYCLE):
        time = interpolate_time(crossing, point / <double>POINTS_PER_CYCLE - 1)
        # This form also maps NaN to a valid index.
        time = min(time, count - 1.001) if time > 0 else 0
        i = <Py_ssize_t>time
        value = wave[i] + (time - i) * (wave[i + 1] - wave[i])
        in_phase += value * SINE_WEIGHTS[point]
        quadrature += value * COSINE_WEIGHTS[point]
    return interpolate_time(crossing, -atan2(quadrature, in_phase) / (2 * M_PI))


def refine_crossings(const float[::1] wave, double[::1] crossings):
    """Move five or more consecutive `crossings`, in place, to those of the fundamental."""
    cdef Py_ssize_t i, last = crossings.shape[0] - 1
    cdef double[::1] refined = np.empty(last + 1)
    with nogil:
        for _ in range(REFINEMENT_COUNT):
            for i in range(1, last):
                refined[i] = demodulate_crossing(&wave[0], wave.shape[0], &crossings[i])
            refined[0] = interpolate_time(&refined[2], -2)
            refined[last] = interpolate_time(&refined[last - 2], 2)
            crossings[:] = refined


def interpolate_times(
    const double[::1] crossings, const Py_ssize_t[::1] anchors, const double[::1] cycles
):
    """Return the time `cycles[i]` after the first crossing, from inner crossing `anchors[i]`."""
    cdef Py_ssize_t i
    result = np.empty(cycles.shape[0])
    cdef double[::1] times = result
    with nogil:
        for i in range(cycles.shape[0]):
            times[i] = interpolate_time(&crossings[anchors[i]], cycles[i] - anchors[i])
    return result


cdef vectorized pdw_advance_phases(
    const double *times, Py_ssize_t count, const double *span, double offset_cycles,
    float *phase_deg,
) noexcept nogil:
    cdef double cycles, start = span[<int>SPAN_START], phase = span[<int>SPAN_PHASE]
    cdef double frequency = span[<int>SPAN_FREQUENCY]
    cdef float degrees
    cdef Py_ssize_t i
    for i in range(count):
        cycles = phase + (times[i] - start) * frequency + (offset_cycles + 1)
        degrees = <float>(360 * (cycles - floor(cycles)))
        phase_deg[i] = degrees if degrees < 360 else 0


cdef inline Py_ssize_t find_time(
    const double *times, Py_ssize_t index, Py_ssize_t count, double time
) noexcept nogil:
    """Return the first index from `index` on whose time is not before `time`, or `count`."""
    while index + SEARCH_STRIDE < count and times[index + SEARCH_STRIDE] < time:
        index += SEARCH_STRIDE
    while index < count and times[index] < time:
        index += 1
    return index


def interpolate_phases(const double[::1] times, const double[:, ::1] spans, double offset_cycles):
    """Return the phase in degrees at each time, or NaN. `times` and `spans` must be sorted."""
    cdef Py_ssize_t i, row, start, stop = 0, count = times.shape[0]
    result = np.empty(count, np.float32)
    cdef float[::1] phase_deg = result
    with nogil:
        for row in range(spans.shape[0]):
            start = find_time(&times[0], stop, count, spans[row, <int>SPAN_START])
            for i in range(stop, start):
                phase_deg[i] = NAN
            stop = find_time(&times[0], start, count, spans[row, <int>SPAN_STOP])
            pdw_advance_phases(
                &times[start], stop - start, &spans[row, 0], offset_cycles, &phase_deg[start]
            )
        for i in range(stop, count):
            phase_deg[i] = NAN
    return result
