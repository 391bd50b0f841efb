"""The loops behind `cext.binning`.

Cell indices are computed for a block of pulses in a vectorized loop, and counted in a scalar one.
"""

from libc.math cimport fabsf
from libc.stdint cimport INT32_MAX, int32_t, uint8_t, uint16_t, uint32_t, uint64_t

from cext._peak cimport get_bits, get_float
from cext._simd cimport vectorized

import numpy as np


cdef enum:
    BLOCK_SIZE = 1024
    DEGREE_COUNT = 360
    MANTISSA_BITS = 23
    ONE_BITS = 0x3F800000  # The bits of the float 1.

cdef extern from *:
    float MIN_LOG_ARGUMENT "1e-30f"  # Keeps the logarithm of zero finite.

ctypedef fused item_t:
    uint8_t
    uint32_t
    uint64_t


# The extremes of non-negative floats as integers, whose reductions vectorize. NaN is the largest.
cdef struct Extremes:
    int32_t low
    int32_t high


# Logarithmic bins in ascending order, of which the last ends at the largest value.
cdef struct LogAxis:
    float scale
    float bins_per_octave
    int last_bin


cdef inline float compute_log2(float value) noexcept nogil:
    """Return the logarithm within 3e-6. Unlike libm's, it vectorizes and is the same everywhere."""
    cdef int32_t bits = get_bits(value) - ONE_BITS
    cdef float x = get_float((bits & ((1 << MANTISSA_BITS) - 1)) + ONE_BITS) - <float>1
    # A least-squares fit of log2(1 + x) from 0 to 1.
    cdef float tail = <float>-0.2773394 + x * (<float>0.1214707 + x * <float>-0.0257915)
    return <float>(bits >> MANTISSA_BITS) + x * (
        <float>1.4425348 + x * (<float>-0.7180334 + x * (<float>0.4571571 + x * tail))
    )


cdef inline int get_bin(float value, LogAxis axis) noexcept nogil:
    """Return the bin of `value`, which is within the axis for any float."""
    cdef float bins_below_top = -axis.bins_per_octave * compute_log2(value * axis.scale)
    return axis.last_bin - min(max(<int>bins_below_top, <int>0), axis.last_bin)


cdef inline LogAxis make_axis(
    Extremes extremes, float bins_per_octave, int max_bins
) noexcept nogil:
    """Return the axis that spans `extremes`, or its upper `max_bins` bins."""
    cdef float scale = <float>1 / max(get_float(extremes.high), MIN_LOG_ARGUMENT)
    cdef LogAxis axis = LogAxis(scale, bins_per_octave, max_bins - 1)
    axis.last_bin -= get_bin(get_float(min(extremes.low, extremes.high)), axis)
    return axis


cdef inline void update_extremes(Extremes *extremes, float value) noexcept nogil:
    cdef int32_t bits = get_bits(value) & INT32_MAX
    extremes.low, extremes.high = min(extremes.low, bits), max(extremes.high, bits)


cdef inline float pad_width(float width_s, float bandwidth_hz, float min_periods) noexcept nogil:
    """Return the square of the width with `min_periods` of the bandwidth added in quadrature."""
    cdef float min_width_s = min_periods / max(bandwidth_hz, <float>1)
    return width_s * width_s + min_width_s * min_width_s


cdef vectorized pdw_find_shape_extremes(
    const float *width_s, const float *bandwidth_hz, Py_ssize_t count, float min_periods,
    Extremes *result,
) noexcept nogil:
    cdef Extremes width = Extremes(INT32_MAX, 0), bandwidth = width
    cdef Py_ssize_t i
    for i in range(count):
        update_extremes(&width, pad_width(width_s[i], bandwidth_hz[i], min_periods))
        update_extremes(&bandwidth, bandwidth_hz[i])
    result[0], result[1] = width, bandwidth


cdef vectorized pdw_compute_shape_cells(
    const float *width_s, const float *bandwidth_hz, int count, float min_periods, LogAxis rows,
    LogAxis columns, uint16_t *cells,
) noexcept nogil:
    cdef int i, row
    for i in range(count):
        row = get_bin(pad_width(width_s[i], bandwidth_hz[i], min_periods), rows)
        cells[i] = row * (columns.last_bin + 1) + get_bin(fabsf(bandwidth_hz[i]), columns)


def bin_shapes(
    const float[::1] width_s, const float[::1] bandwidth_hz, float min_periods, width_axis,
    bandwidth_axis,
):
    """Return the cell of each pulse and the counts, or None if a shape is not finite.

    The columns must have equal lengths. Each axis is a `cext.binning.LogAxis`.
    """
    cdef Py_ssize_t i, length, start = 0, count = width_s.shape[0]
    cdef Extremes[2] extremes
    with nogil:
        pdw_find_shape_extremes(&width_s[0], &bandwidth_hz[0], count, min_periods, extremes)
    if not get_float(max(extremes[0].high, extremes[1].high)) < np.inf:
        return None
    # A squared width spans twice as many octaves.
    cdef LogAxis rows = make_axis(extremes[0], width_axis[0] / 2.0, width_axis[1])
    cdef LogAxis columns = make_axis(extremes[1], bandwidth_axis[0], bandwidth_axis[1])
    shape = rows.last_bin + 1, columns.last_bin + 1
    result = np.empty(count, np.uint16), np.zeros(shape, np.intp)
    cdef uint16_t[::1] cells = result[0]
    cdef Py_ssize_t[::1] counts = result[1].ravel()
    with nogil:
        while start < count:
            length = min(count - start, BLOCK_SIZE)
            pdw_compute_shape_cells(
                &width_s[start], &bandwidth_hz[start], length, min_periods, rows, columns,
                &cells[start],
            )
            for i in range(start, start + length):
                counts[cells[i]] += 1
            start += length
    return result


cdef vectorized pdw_compute_phase_cells(
    const float *phase_deg, const float *amplitude, int count, LogAxis rows, uint16_t *cells
) noexcept nogil:
    cdef int i, row
    cdef float degrees
    for i in range(count):
        row = get_bin(fabsf(amplitude[i]), rows) + (rows.last_bin + 1) * (amplitude[i] < 0)
        degrees = phase_deg[i] if phase_deg[i] > 0 else 0
        cells[i] = row * DEGREE_COUNT + <int>min(degrees, <float>(DEGREE_COUNT - 1))


def bin_phases(
    const float[::1] phase_deg, const float[::1] amplitude, const size_t[::1] indices,
    magnitude_axis,
):
    """Return the cell of each of `indices`, and the counts by [polarity, magnitude, degree].

    The columns must have equal lengths. `magnitude_axis` is a `cext.binning.LogAxis`.
    """
    cdef Py_ssize_t i, length, start = 0, count = indices.shape[0]
    cdef size_t index, pulse_count = amplitude.shape[0]
    cdef float[BLOCK_SIZE] block_phase_deg, block_amplitude
    cdef Extremes extremes = Extremes(INT32_MAX, 0)
    with nogil:
        for i in range(count):
            if indices[i] >= pulse_count:
                raise IndexError(f"indices must be less than {pulse_count}, got {indices[i]}")
            update_extremes(&extremes, amplitude[indices[i]])
    cdef LogAxis rows = make_axis(extremes, magnitude_axis[0], magnitude_axis[1])
    result = np.empty(count, np.uint16), np.zeros((2, rows.last_bin + 1, DEGREE_COUNT), np.intp)
    cdef uint16_t[::1] cells = result[0]
    cdef Py_ssize_t[::1] counts = result[1].ravel()
    with nogil:
        while start < count:
            length = min(count - start, BLOCK_SIZE)
            for i in range(length):
                index = indices[start + i]
                block_phase_deg[i], block_amplitude[i] = phase_deg[index], amplitude[index]
            pdw_compute_phase_cells(block_phase_deg, block_amplitude, length, rows, &cells[start])
            for i in range(start, start + length):
                counts[cells[i]] += 1
            start += length
    return result


def look_up_cells(const uint8_t[::1] table, const uint16_t[::1] cells, uint8_t[::1] values):
    """Store `table[cells[i]]` in `values[i]`. A cell beyond the table takes its last entry.

    `table` must not be empty, and `values` must be as long as `cells`.
    """
    cdef const uint8_t *entries = &table[0]
    cdef const uint16_t *keys = &cells[0]
    cdef uint8_t *output = &values[0]
    cdef Py_ssize_t i, last = table.shape[0] - 1
    with nogil:
        for i in range(cells.shape[0]):
            output[i] = entries[min(keys[i], last)]


def compress_items(const item_t[::1] items, const uint8_t[::1] mask, item_t[::1] selected):
    """Copy the `items` that `mask` selects. `selected` must hold one item more than that."""
    cdef const item_t *source = &items[0]
    cdef const uint8_t *flags = &mask[0]
    cdef item_t *output = &selected[0]
    cdef Py_ssize_t i
    with nogil:
        for i in range(items.shape[0]):
            output[0] = source[i]
            output += flags[i] != 0
