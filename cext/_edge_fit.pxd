"""Alignment and weighted least-squares fit of a low-rank model to one switching edge.

Every sum runs over fixed lanes, so that it vectorizes and rounds alike on all processors.
"""

from libc.math cimport copysignf, fabsf, sqrtf
from libc.string cimport memcpy, memset

from cext._simd cimport vectorized


cdef extern from * nogil:
    """
    typedef float pdw_lanes __attribute__((vector_size(32), aligned(4), may_alias));
    #define pdw_add_product(sums, left, right) \\
        (*(pdw_lanes *)(sums) += *(const pdw_lanes *)(left) * *(const pdw_lanes *)(right))
    #define pdw_add_scaled(sums, scale, values) \\
        (*(pdw_lanes *)(sums) += (scale) * *(const pdw_lanes *)(values))
    static inline float pdw_sum_lanes(const float *sums) {
        pdw_lanes all = *(const pdw_lanes *)sums + *(const pdw_lanes *)(sums + 8);
        typedef float half __attribute__((vector_size(16)));
        half sum = (half){all[0], all[1], all[2], all[3]} + (half){all[4], all[5], all[6], all[7]};
        return (sum[0] + sum[2]) + (sum[1] + sum[3]);
    }
    """
    # Eight lanes each. GCC would otherwise vectorize the loops around them, with many shuffles.
    void add_product "pdw_add_product"(float *sums, const float *left, const float *right)
    void add_scaled "pdw_add_scaled"(float *sums, float scale, const float *values)
    float sum_lanes "pdw_sum_lanes"(const float *sums)  # Of all LANES.

# An enum cannot hold a float, so these constants have a literal as their C name.
cdef extern from *:
    float MAX_DEVIATION "2.5f"  # The limit on each coefficient, in units of its prior deviation.
    float RANGE_TOLERANCE "1.3f"  # A model applies up to this factor beyond its magnitudes.


cdef enum:
    LANES = 16  # The model's length and its head are multiples of this.
    MAX_RANK = 12
    MAX_LENGTH = 4096
    PHASE_COUNT = 4  # The model is tabulated at this many fractions of a sample.
    ONSET_INDEX = 24  # The sample of the model at which its typical edge triggers.
    SEARCH_START = ONSET_INDEX - 8  # The first sample of the model that aligns an edge.
    MAX_LAGS = 48
    MAX_GAPS = 3


# One class of edges. Its arrays and limits are relative to the edge's peak.
cdef struct Model:
    int rank
    int length
    int head_length  # A second edge within these samples is coincident.
    int search_length  # The samples from SEARCH_START that align an edge, equal for all models.
    const float *basis  # [phase][component][sample], orthonormal for each phase.
    const float *spread  # The prior deviation of each coefficient, relative to the first.
    const float *error  # The limit on the residual.
    const float *variation  # The limit on the deviation from the mean edge.
    const float *envelope  # The limit on an edge that the model cannot explain.
    float peak_gain  # The peak of the first component.
    float search_energy  # Its energy in the samples that align an edge.
    float bias  # The error of the alignment in samples, because those end within the edge.
    float min_coefficient, max_coefficient  # Its range in the training edges, in codes.


# Samples that may hold a discharge, and whose weight in the fit is therefore reduced.
cdef struct Gap:
    int start
    int stop
    float weight


cdef struct Alignment:
    const Model *model
    int start  # The index of the model's first sample.
    int phase
    float coefficient  # Of the mean edge alone.
    float energy  # What that explains, with a coefficient in the model's range.


cdef struct Fit:
    Alignment alignment
    int stop  # The samples of the model from this one on are not fitted.
    int gap_count
    Gap gaps[MAX_GAPS]
    float coefficients[LANES]
    float deviations[LANES]  # Their posterior standard deviations, unless all weights are 1.
    float distance  # The sum of the squared coefficients over their prior variances.


cdef inline float compute_dot(const float *left, const float *right, int count) noexcept nogil:
    """Return the dot product of `count` values, which must be a multiple of LANES."""
    cdef float[LANES] sums
    cdef Py_ssize_t block, lane
    for lane in range(LANES):
        sums[lane] = 0
    for block in range(count >> 4):
        add_product(sums, left + LANES * block, right + LANES * block)
        add_product(&sums[8], left + LANES * block + 8, right + LANES * block + 8)
    return sum_lanes(sums)


cdef inline float find_max_magnitude(const float *values, int start, int stop) noexcept nogil:
    cdef float magnitude = 0
    cdef int bits, largest = 0
    cdef Py_ssize_t i
    for i in range(start, stop):
        memcpy(&bits, values + i, sizeof(bits))  # The maximum of integers vectorizes.
        largest = max(largest, bits & 0x7FFFFFFF)
    memcpy(&magnitude, &largest, sizeof(largest))
    return magnitude


cdef inline const float *get_basis(const Alignment *alignment) noexcept nogil:
    cdef const Model *model = alignment.model
    return model.basis + alignment.phase * model.rank * model.length


cdef inline vectorized pdw_align_edge(
    const Model *model, const float *values, int trigger, int lag_count, Alignment *result
) noexcept nogil:
    """Align the mean edge with the event at `trigger`, at one of `lag_count` starts."""
    cdef float[MAX_LAGS] scores
    cdef float[2 * LANES] sums
    # Noise delays a trigger more than it advances it.
    cdef int first = trigger - ONSET_INDEX - 9 * lag_count // 16, bits, key = 0
    cdef const float *mean = model.basis + <int>SEARCH_START
    cdef const float *shifted
    cdef Py_ssize_t block, i, lane
    for block in range(lag_count >> 4):
        shifted = values + first + <int>SEARCH_START + LANES * block
        for lane in range(2 * LANES):
            sums[lane] = 0
        for i in range(0, model.search_length, 2):
            add_scaled(sums, mean[i], shifted + i)
            add_scaled(&sums[8], mean[i], shifted + i + 8)
            add_scaled(&sums[16], mean[i + 1], shifted + i + 1)
            add_scaled(&sums[24], mean[i + 1], shifted + i + 9)
        for lane in range(LANES):
            scores[LANES * block + lane] = sums[lane] + sums[LANES + lane]
    # The lag replaces the lowest bits of each magnitude, so that the search vectorizes.
    for i in range(lag_count):
        memcpy(&bits, &scores[i], sizeof(bits))
        key = max(key, bits & 0x7FFFFFC0 | <int>i)
    cdef int best = min(max(key & 0x3F, 1), lag_count - 2)
    cdef float before = scores[best - 1], top = scores[best], after = scores[best + 1]
    cdef float curvature = (top - before) + (top - after), slope = <float>0.5 * (after - before)
    cdef float offset = slope / curvature if curvature * top > 0 else 0
    offset = min(max(offset, <float>-1), <float>1)
    # Near its peak, the correlation is a cosine. A parabola would misjudge edges that ring.
    cdef float cosine = <float>0.5 * (before + after) / top if top else 0
    cdef float excess = slope * slope / max(<float>1 - cosine * cosine, <float>1e-6)
    top = copysignf(sqrtf(top * top + min(excess, top * top) * (fabsf(offset) < 1)), top)
    cdef int steps = <int>((first + best + offset - model.bias) * PHASE_COUNT + <float>0.5)
    cdef float coefficient = top / model.search_energy
    cdef float bounded = min(
        max(fabsf(coefficient), model.min_coefficient / RANGE_TOLERANCE),
        model.max_coefficient * RANGE_TOLERANCE,
    )
    result[0] = Alignment(
        model=model, start=steps // PHASE_COUNT, phase=steps % PHASE_COUNT, coefficient=coefficient,
        energy=bounded * (<float>2 * fabsf(top) - bounded * model.search_energy),
    )


cdef inline void invert_matrix(float *matrix, int rank) noexcept nogil:
    """Invert a positive definite `matrix` with rows of LANES values, by Gauss-Jordan."""
    cdef float[LANES] pivot_row
    cdef float factor
    cdef float *row
    cdef Py_ssize_t pivot, other, lane
    for pivot in range(rank):
        row = matrix + pivot * LANES
        factor = <float>1 / max(row[pivot], <float>1e-6)
        for lane in range(LANES):
            pivot_row[lane] = (<float>1 if lane == pivot else row[lane]) * factor
        for other in range(rank):
            row = matrix + other * LANES
            factor = row[pivot]
            for lane in range(LANES):
                row[lane] = (<float>0 if lane == pivot else row[lane]) - factor * pivot_row[lane]
        memcpy(matrix + pivot * LANES, pivot_row, sizeof(pivot_row))


cdef inline void apply_weights(
    const Fit *fit, const float *values, int start, int stop, float offset, float *output
) noexcept nogil:
    """Write `values` from `start` to `stop`, times their weights less `offset`."""
    cdef Py_ssize_t i, k
    cdef int fit_stop = fit.stop
    for i in range(start, stop):
        output[i] = values[i] * ((<float>1 if <int>i < fit_stop else <float>0) - offset)
    for k in range(fit.gap_count):
        for i in range(fit.gaps[k].start, fit.gaps[k].stop):
            output[i] = values[i] * (fit.gaps[k].weight - offset)


cdef inline void compute_gram(const Fit *fit, float *scratch, float *matrix) noexcept nogil:
    """Write the weighted products of the components to `matrix`, which has rows of LANES values."""
    cdef const float *basis = get_basis(&fit.alignment)
    cdef int rank = fit.alignment.model.rank, length = fit.alignment.model.length
    cdef int start = (fit.gaps[0].start if fit.gap_count else fit.stop) & -LANES
    cdef int stop = length if fit.stop < length else fit.gaps[fit.gap_count - 1].stop
    # The basis is orthonormal, so it suffices to sum over the samples whose weight is not 1.
    cdef float offset = stop - start < fit.stop
    cdef Py_ssize_t j, k
    if not offset:
        start, stop = 0, fit.stop
    stop = (stop + LANES - 1) & -LANES
    memset(matrix, 0, rank * LANES * sizeof(float))
    for k in range(rank):
        apply_weights(fit, basis + k * length, start, stop, offset, scratch)
        for j in range(k + 1):
            matrix[k * LANES + j] = matrix[j * LANES + k] = compute_dot(
                scratch + start, basis + j * length + start, stop - start
            )
        matrix[k * LANES + k] += offset


cdef inline void fit_edge(
    const float *values, float variance, Fit *fit, float *residual
) noexcept nogil:
    """Fit the coefficients to `values`, whose noise has `variance`, and write the `residual`.

    Both arrays start at the model's first sample. The prior keeps the shape near the mean edge
    where the samples do not determine it.
    """
    cdef const Model *model = fit.alignment.model
    cdef const float *basis = get_basis(&fit.alignment)
    cdef float[LANES] products, spreads
    cdef float[MAX_RANK * LANES] matrix
    cdef float coefficient, scale = max(fabsf(fit.alignment.coefficient), model.min_coefficient)
    cdef int length = model.length, count = (fit.stop + LANES - 1) & -LANES
    cdef Py_ssize_t block, k
    for k in range(model.rank):
        spreads[k] = scale * model.spread[k]
    if fit.stop == length and not fit.gap_count:
        for k in range(model.rank):
            coefficient = compute_dot(basis + k * length, values, length)
            fit.coefficients[k] = coefficient / (<float>1 + variance / (spreads[k] * spreads[k]))
    else:
        compute_gram(fit, residual, matrix)
        apply_weights(fit, values, 0, count, 0, residual)
        memset(products, 0, sizeof(products))
        for k in range(model.rank):
            products[k] = compute_dot(basis + k * length, residual, count)
            matrix[k * LANES + k] += variance / (spreads[k] * spreads[k]) + <float>1e-5
        invert_matrix(matrix, model.rank)
        for k in range(model.rank):
            fit.coefficients[k] = compute_dot(&matrix[k * LANES], products, LANES)
            fit.deviations[k] = sqrtf(variance * fabsf(matrix[k * LANES + k]))
    fit.distance = 0
    for k in range(1, model.rank):
        coefficient = min(max(fit.coefficients[k] / spreads[k], -MAX_DEVIATION), MAX_DEVIATION)
        fit.coefficients[k] = coefficient * spreads[k]
        fit.distance += coefficient * coefficient
    memcpy(residual, values, length * sizeof(float))
    for k in range(model.rank):
        coefficient = -fit.coefficients[k]
        for block in range(length >> 4):
            add_scaled(residual + LANES * block, coefficient, basis)
            add_scaled(residual + LANES * block + 8, coefficient, basis + 8)
            basis += LANES
