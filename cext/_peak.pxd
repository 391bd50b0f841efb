"""Peak height and polarity of a burst, interpolated at four points per sample."""

from libc.math cimport copysignf, fabsf
from libc.stdint cimport int32_t
from libc.string cimport memcpy

from cext._simd cimport output_floats


cdef enum:
    GROUP_SIZE = 32  # Samples per vectorized step. Most bursts fit, so the loops do not branch.
    SEARCH_STEP = 16  # Intervals per step of a peak search, which costs much more per sample.
    SEARCH_SIZE = 256  # The maximum length of a peak search. It must be a power of two.
    TAP_RADIUS = 4  # Samples that the interpolator reads on each side.

cdef extern from *:
    # The first lobe to reach this fraction of the peak sets the polarity, so that two lobes of
    # nearly equal height always give the same sign.
    float POLARITY_FRACTION "(2.0f / 3.0f)"
    # No point exceeds the largest sample if all but its two outermost samples on one side are
    # below this fraction of it. This follows from the magnitudes of the taps.
    float MIN_PEAK_FRACTION "0.52f"


# Weights for the symmetric pairs of samples around an interval, innermost first. Its midpoint is
# `half` times their sums, and its quarter points are `even` × sums ± `odd` × differences.
cdef struct Interpolator:
    float half[TAP_RADIUS]
    float even[TAP_RADIUS]
    float odd[TAP_RADIUS]


cdef struct Peak:
    float height
    float sign
    int offset


cdef inline int32_t get_bits(float magnitude) noexcept nogil:
    """Reinterpret `magnitude` as an integer, which sorts alike and whose maximum vectorizes."""
    cdef int32_t bits
    memcpy(&bits, &magnitude, 4)
    return bits


cdef inline float get_float(int32_t bits) noexcept nogil:
    cdef float value
    memcpy(&value, &bits, 4)
    return value


cdef inline float apply_taps(const float *values, const float *taps, float sign) noexcept nogil:
    """Weight the sums (`sign` 1) or differences (-1) of the pairs around `values[0:2]`."""
    cdef const float *before = values - (TAP_RADIUS - 1)
    return (
        taps[0] * (before[3] + sign * values[1]) + taps[1] * (before[2] + sign * values[2])
    ) + (taps[2] * (before[1] + sign * values[3]) + taps[3] * (before[0] + sign * values[4]))


cdef inline int find_last_above(const float *values, int start, int32_t level) noexcept nogil:
    """Return the last index in the group at `start` whose magnitude exceeds `level`, or 0."""
    cdef int i, last = 0
    for i in range(GROUP_SIZE):
        last = max(last, (start + i) & -(get_bits(fabsf((values + start)[i])) > level))
    return last


cdef inline int limit_search(const float *values, int count) noexcept nogil:
    """Return how many of `count` intervals precede the tail, in which no point can be the peak.

    The function reads whole groups, which cover TAP_RADIUS samples past `count`.
    """
    cdef int32_t level = 0
    cdef int i, last, start = GROUP_SIZE
    # Any sample is a lower bound of the peak, and the largest is usually among the first.
    for i in range(GROUP_SIZE):
        level = max(level, get_bits(fabsf(values[i])) & -(i < count))
    level = get_bits(get_float(level) * MIN_PEAK_FRACTION)
    last = find_last_above(values, 0, level)
    while start < count + TAP_RADIUS:
        last = max(last, find_last_above(values, start, level))
        start += GROUP_SIZE
    return min(last + 2, count)


cdef inline int32_t find_best_key(
    const float *values, int start, int count, const Interpolator *taps, const float *uncertainty,
    output_floats magnitudes,
) noexcept nogil:
    """Return the largest key of the SEARCH_STEP intervals from `start`. See `locate_peak`."""
    cdef int32_t best_key = 0, key
    cdef int i, lane
    cdef const float *sample
    cdef float level
    for lane in range(SEARCH_STEP):
        i = start + lane
        sample = values + i
        level = magnitudes[i] = max(
            max(fabsf(values[i]), fabsf(apply_taps(sample, taps.half, 1))),
            fabsf(apply_taps(sample, taps.even, 1)) + fabsf(apply_taps(sample, taps.odd, -1)),
        )
        key = max(get_bits(level - uncertainty[i]), 0) if uncertainty else get_bits(level)
        # The low bits of the key hold the index, so that one maximum finds value and index.
        # Lanes beyond `count` are masked without a branch, so that the loop vectorizes.
        best_key = max(best_key, ((key & -SEARCH_SIZE) | (SEARCH_SIZE - 1 - i)) & -(i < count))
    return best_key


cdef inline int locate_peak(
    const float *values, int count, Interpolator taps, const float *uncertainty, float *magnitudes
) noexcept nogil:
    """Return the index, below `count`, of the sample interval that contains the peak.

    `magnitudes` receives the largest magnitude among the four points of each interval, in whole
    steps. Unless `uncertainty` is NULL, it is subtracted from them for the comparison.
    """
    # Most searches take one step, which is faster with a constant `start`.
    cdef int32_t best_key = find_best_key(values, 0, count, &taps, uncertainty, magnitudes)
    cdef int start = SEARCH_STEP
    while start < count:
        best_key = max(
            best_key, find_best_key(values, start, count, &taps, uncertainty, magnitudes)
        )
        start += SEARCH_STEP
    return SEARCH_SIZE - 1 - (best_key & (SEARCH_SIZE - 1))


cdef inline int find_polarity_lobe(const float *magnitudes, int peak_index) noexcept nogil:
    """Return the index of the first magnitude that reaches POLARITY_FRACTION of the peak."""
    cdef int32_t level = get_bits(magnitudes[peak_index] * POLARITY_FRACTION)
    cdef int i, start = 0
    cdef int remaining = 0  # The distance from that index to the end of its group.
    while True:
        for i in range(GROUP_SIZE):
            remaining = max(
                remaining, (GROUP_SIZE - i) & -(get_bits((magnitudes + start)[i]) >= level)
            )
        start += GROUP_SIZE
        if remaining:
            return start - remaining


cdef inline float interpolate_sign(const float *values, const Interpolator *taps) noexcept nogil:
    return copysignf(1, values[0] + apply_taps(values, taps.even, 1))


cdef inline float interpolate_height(const float *values, const Interpolator *taps) noexcept nogil:
    """Return the vertex of a parabola around the largest point from `values[0]` to `values[1]`."""
    cdef float even = apply_taps(values, taps.even, 1), odd = apply_taps(values, taps.odd, -1)
    cdef float start = fabsf(values[0]), early = fabsf(even + odd), late = fabsf(even - odd)
    cdef float half = fabsf(apply_taps(values, taps.half, 1))
    cdef float top = max(max(early, half), late)
    cdef float before = half if top == late else early if top == half else start
    cdef float after = fabsf(values[1]) if top == late else late if top == half else half
    cdef float slope = after - before, curvature = (top - before) + (top - after)
    cdef float correction = <float>0.125 * slope * slope / max(curvature, <float>1e-9)
    # A vertex more than 1.5 points away would be an extrapolation, and is ignored.
    return max(start, top + correction if fabsf(slope) < <float>3 * curvature else top)


cdef inline Peak find_peak(
    const float *values, int count, const Interpolator *taps, const float *uncertainty
) noexcept nogil:
    cdef float[SEARCH_SIZE] magnitudes
    cdef int offset = locate_peak(values, count, taps[0], uncertainty, magnitudes)
    cdef float sign = interpolate_sign(values + find_polarity_lobe(magnitudes, offset), taps)
    return Peak(height=interpolate_height(values + offset, taps), sign=sign, offset=offset)
