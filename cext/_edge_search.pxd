"""Select the class of edges that explains an event, with or without pulses added to the edge."""

from libc.math cimport INFINITY, fabsf, sqrtf

from cext._edge_fit cimport (
    LANES, MAX_GAPS, MAX_LAGS, MAX_LENGTH, ONSET_INDEX, RANGE_TOLERANCE, SEARCH_START, Alignment,
    Fit, Gap, Model, apply_weights, compute_dot, find_max_magnitude, fit_edge, get_basis,
    pdw_align_edge,
)
from cext._simd cimport vectorized


cdef enum:
    MAX_MODELS = 64
    MAX_FITS = 5  # The best alignments that are fitted if the first leaves an excess.
    MAX_ITERATIONS = 5
    ONSET_SLACK = 6  # An event starts up to this many samples before it exceeds its limit.
    QUIET_SAMPLES = 6  # A pulse ends after this many samples below its tail level.
    MAX_PULSE_SAMPLES = 128  # A longer residual is a shape that the model lacks.

# An enum cannot hold a float, so these constants have a literal as their C name.
cdef extern from *:
    float TRIGGER_SIGMA "5.0f"  # Below the pulse finder's threshold, as peaks lie between samples.
    float ONSET_FRACTION "0.25f"  # A pulse starts where it first reaches this part of its peak.
    float TAIL_FRACTION "0.12f"
    float TAIL_LIMIT_FRACTION "0.55f"  # Noise seldom exceeds this part of its limit.
    float MODEL_ERROR "0.008f"  # The typical residual, relative to the peak, is added to the noise.
    float NEAR_MATCH "0.03f"  # A mean edge that leaves this part of the energy ends the search.
    float SIZE_TOLERANCE "1.08f"  # The first search skips the models of another magnitude.
    float RANKING_MARGIN "0.12f"  # A mean edge that explains this much less is not fitted.
    float MIN_EDGE_ENERGY "30.0f"  # In variances. A noise peak gives the model less.
    float TRUNCATION_COST "2.5f"  # The cost of a sample that is not fitted. Noise costs 1.
    float MIN_DISTINCT_ROUGHNESS "1.0f"  # That of a sine at a sixth of the sample rate.


cdef struct Search:
    Model models[MAX_MODELS]  # The most frequent class is first.
    int model_count
    bint has_own_band  # Whether the edges are so slow that a discharge has another spectrum.
    float min_roughness  # A smoother residual of such an edge is made of edges.
    float variance  # Of the noise and the model's error, for the current event.
    float correlation  # The largest part of the event's energy that a mean edge explains.
    bint is_explained
    Fit fit  # The result, to which the following arrays belong.
    float residual[MAX_LENGTH]
    float limits[MAX_LENGTH]  # The squared limits on `residual`.
    float scratch[MAX_LENGTH]


cdef inline int find_excess(
    const float *values, const float *limits, int start, int stop
) noexcept nogil:
    """Return the first index at which the square of `values` exceeds `limits`, or else `stop`."""
    cdef Py_ssize_t lane
    cdef int has_excess
    cdef int block
    while start < stop and stop >= 2 * LANES:
        # The last block overlaps the previous one, since a scalar loop would be slower.
        block, has_excess = min(start, stop - 2 * LANES), 0
        for lane in range(2 * LANES):
            has_excess |= values[block + lane] * values[block + lane] > limits[block + lane]
        if has_excess:
            break
        start = block + 2 * LANES
    while start < stop and not values[start] * values[start] > limits[start]:
        start += 1
    return start


cdef inline float find_max_ratio(
    const float *values, const float *limits, int start, int stop
) noexcept nogil:
    """Return the largest magnitude of `values` over the square root of `limits`."""
    cdef float ratio = 0
    cdef Py_ssize_t i
    for i in range(start, stop):
        ratio = max(ratio, values[i] * values[i] / limits[i])
    return sqrtf(ratio)


cdef inline int find_pulse_end(
    const float *values, int index, int step, int end, float level
) noexcept nogil:
    """Return the last sample above `level` from `index` towards `end`, before a quiet interval."""
    cdef int last = index
    while index != end and abs(index - last) <= QUIET_SAMPLES:
        last = index if fabsf(values[index]) > level else last
        index += step
    return last


cdef inline float compute_roughness(
    const float *values, int start, int stop, float variance
) noexcept nogil:
    """Return the energy of the differences of `values` over their own, less that of the noise."""
    cdef float step, energy = 0, step_energy = 0
    cdef Py_ssize_t i
    for i in range(start + 1, stop):
        step = values[i] - values[i - 1]
        energy += values[i] * values[i] - variance
        step_energy += step * step - <float>2 * variance
    return step_energy / max(energy, variance)


cdef inline int find_largest_excess(const Search *search) noexcept nogil:
    """Return the sample outside the gaps that exceeds its limit the most, or else -1."""
    cdef const Fit *fit = &search.fit
    cdef float ratio, largest = 0
    cdef int gap, best = -1, index = find_excess(search.residual, search.limits, 0, fit.stop)
    while index < fit.stop:
        ratio = search.residual[index] * search.residual[index] / search.limits[index]
        for gap in range(fit.gap_count):
            if fit.gaps[gap].start <= index < fit.gaps[gap].stop:
                ratio = 0
        if ratio > largest:
            best, largest = index, ratio
        index = find_excess(search.residual, search.limits, index + 1, fit.stop)
    return best


cdef inline bint add_gap(Fit *fit, Gap gap) noexcept nogil:
    """Insert `gap` in order, merged with those it touches. Return False if it is one too many."""
    cdef Gap[MAX_GAPS + 1] gaps
    cdef Gap other
    cdef int i, count = 0, position = 0
    for i in range(fit.gap_count):
        other = fit.gaps[i]
        if other.start <= gap.stop and gap.start <= other.stop:
            gap.start, gap.stop = min(gap.start, other.start), max(gap.stop, other.stop)
            gap.weight = min(gap.weight, other.weight)
        else:
            gaps[count] = other
            count += 1
            position += other.start < gap.start
    if count == MAX_GAPS or gap.stop - gap.start > MAX_PULSE_SAMPLES:
        return False
    for i in range(count):
        fit.gaps[i + (i >= position)] = gaps[i]
    fit.gaps[position], fit.gap_count = gap, count + 1
    return True


cdef inline void truncate_fit(Fit *fit, int stop) noexcept nogil:
    fit.stop = stop
    while fit.gap_count and fit.gaps[fit.gap_count - 1].start >= stop:
        fit.gap_count -= 1
    if fit.gap_count:
        fit.gaps[fit.gap_count - 1].stop = min(fit.gaps[fit.gap_count - 1].stop, stop)


cdef inline vectorized pdw_refit_edge(
    Search *search, const float *values, const float *limits
) noexcept nogil:
    """Fit the edge, and compute the limits on its residual."""
    cdef Fit *fit = &search.fit
    cdef const Model *model = fit.alignment.model
    fit_edge(values + fit.alignment.start, search.variance, fit, search.residual)
    cdef float error, peak = fit.coefficients[0] * model.peak_gain
    cdef Py_ssize_t i
    limits += fit.alignment.start
    for i in range(model.length):
        error = peak * model.error[i]
        search.limits[i] = limits[i] + error * error


cdef inline vectorized pdw_start_fit(
    Search *search, Alignment alignment, const float *values, const float *limits
) noexcept nogil:
    """Fit the model without gaps, up to the first event after its head."""
    cdef const Model *model = alignment.model
    cdef const float *mean = get_basis(&alignment)
    cdef float deviation, peak = alignment.coefficient * model.peak_gain
    cdef Py_ssize_t i
    cdef int first = model.head_length - LANES
    for i in range(first, model.length):
        search.residual[i] = values[alignment.start + i] - alignment.coefficient * mean[i]
    for i in range(first, model.length):
        deviation = peak * model.variation[i]
        search.limits[i] = limits[alignment.start + i] + deviation * deviation
    search.fit.alignment, search.fit.gap_count, search.fit.stop = alignment, 0, model.length
    cdef int onset = find_excess(search.residual, search.limits, model.head_length, model.length)
    if onset < model.length:
        deviation = TAIL_LIMIT_FRACTION * sqrtf(search.limits[onset])
        onset = find_pulse_end(search.residual, onset, -1, first, deviation)
        if onset >= model.head_length:
            search.fit.stop = onset - ONSET_SLACK
    pdw_refit_edge(search, values, limits)


cdef inline bint fit_robustly(
    Search *search, const float *values, const float *limits
) noexcept nogil:
    """Reduce the weight of each pulse in the residual. Return whether the rest is explained."""
    cdef Fit *fit = &search.fit
    cdef const float *residual = search.residual
    cdef float peak, level
    cdef int index, onset
    cdef Gap gap
    for _ in range(MAX_ITERATIONS):
        index = find_largest_excess(search)
        if index < 0:
            return has_edge_size(fit) and has_rough_pulses(search, search.min_roughness)
        peak = fabsf(residual[index])
        level = max(TAIL_FRACTION * peak, TAIL_LIMIT_FRACTION * sqrtf(search.limits[index]))
        onset = find_pulse_end(residual, index, -1, -1, max(ONSET_FRACTION * peak, level))
        if onset >= fit.alignment.model.head_length:
            truncate_fit(fit, onset - ONSET_SLACK)
        else:
            gap.start = max(onset - 3, 0)
            gap.stop = find_pulse_end(residual, index, 1, fit.stop, level) + QUIET_SAMPLES
            gap.stop = min(gap.stop, fit.stop)
            # The pulse is treated as noise whose σ is half of its peak.
            gap.weight = <float>1 / (<float>1 + peak * peak / (<float>4 * search.variance))
            if is_smooth(search, gap, search.min_roughness) or not add_gap(fit, gap):
                return False
        pdw_refit_edge(search, values, limits)
    return False


cdef inline bint has_edge_size(const Fit *fit) noexcept nogil:
    cdef const Model *model = fit.alignment.model
    return (
        model.min_coefficient / RANGE_TOLERANCE <= fabsf(fit.coefficients[0])
        <= model.max_coefficient * RANGE_TOLERANCE
    )


cdef inline float compute_weighted_energy(Search *search, const float *values) noexcept nogil:
    """Return the energy of `values` with the weights of the fit, in variances."""
    cdef int count = (search.fit.stop + LANES - 1) & -LANES
    apply_weights(&search.fit, values, 0, count, 0, search.scratch)
    return compute_dot(search.scratch, values, count) / search.variance


cdef inline float compute_cost(Search *search, const float *values) noexcept nogil:
    """Return twice the negative log-likelihood of the fit, or infinity if its edge is too faint."""
    cdef const Fit *fit = &search.fit
    cdef float ratio, cost = compute_weighted_energy(search, search.residual)
    cdef int k
    if compute_weighted_energy(search, values + fit.alignment.start) < cost + MIN_EDGE_ENERGY:
        return INFINITY
    for k in range(fit.gap_count):
        # This approximates a logarithm, and rounds alike on all processors.
        ratio = <float>8 * (<float>1 / sqrtf(sqrtf(sqrtf(fit.gaps[k].weight))) - <float>1)
        cost += ratio * (fit.gaps[k].stop - fit.gaps[k].start)
    return cost + fit.distance + TRUNCATION_COST * (fit.alignment.model.length - fit.stop)


cdef inline bint is_smooth(const Search *search, Gap gap, float min_roughness) noexcept nogil:
    """Return whether the residual in `gap` is in the band of slow edges."""
    return search.has_own_band and min_roughness > (
        compute_roughness(search.residual, gap.start, gap.stop, search.variance)
    )


cdef inline bint has_rough_pulses(const Search *search, float min_roughness) noexcept nogil:
    cdef int k
    for k in range(search.fit.gap_count):
        if is_smooth(search, search.fit.gaps[k], min_roughness):
            return False
    return True


cdef inline bint fit_nearest_model(
    Search *search, const float *values, const float *limits, int trigger, float energy
) noexcept nogil:
    """Fit the best of the models whose edges have about `energy`. Return whether it suffices."""
    cdef Alignment alignment, best
    cdef const Model *model
    cdef float coefficient
    cdef int i
    best.energy = 0
    for i in range(search.model_count):
        model = &search.models[i]
        coefficient = sqrtf(energy / model.search_energy)
        if model.min_coefficient / SIZE_TOLERANCE < coefficient < (
            model.max_coefficient * SIZE_TOLERANCE
        ):
            pdw_align_edge(model, values, trigger, LANES, &alignment)
            if alignment.energy > best.energy:
                best = alignment
                if energy - best.energy < NEAR_MATCH * energy:
                    break
    if best.energy < MIN_EDGE_ENERGY * search.variance:
        return False
    pdw_start_fit(search, best, values, limits)
    if not search.has_own_band:
        return find_largest_excess(search) < 0 and has_edge_size(&search.fit)
    # No other class could explain a pulse with another spectrum.
    return fit_robustly(search, values, limits) and has_rough_pulses(search, MIN_DISTINCT_ROUGHNESS)


cdef inline bint find_best_fit(
    Search *search, const float *values, const float *limits, int trigger
) noexcept nogil:
    """Fit the event at `trigger` of `values`, and return whether an edge and pulses explain it.

    A fit without a pulse is always preferred. `limits` are the squared limits on the noise.
    """
    cdef const float *head = values + trigger - <int>ONSET_INDEX + <int>SEARCH_START
    cdef int i, j, count = search.models[0].search_length
    cdef float error = MODEL_ERROR * find_max_magnitude(head, 0, 3 * LANES)
    cdef float noise = limits[trigger] / (TRIGGER_SIGMA * TRIGGER_SIGMA)
    cdef float energy = max(compute_dot(head, head, count) - count * noise, noise)
    search.variance = noise + error * error
    if fit_nearest_model(search, values, limits, trigger, energy):
        return True

    cdef Alignment[MAX_FITS + 1] ranking
    cdef Alignment alignment
    cdef const Model *model
    cdef float product, explained = 0
    cdef int lag_count = MAX_LAGS if search.has_own_band else LANES
    count = 0
    for i in range(search.model_count):
        model = &search.models[i]
        if model.min_coefficient * model.min_coefficient * model.search_energy > 3 * energy:
            continue
        pdw_align_edge(model, values, trigger, lag_count, &alignment)
        j = count
        product = alignment.coefficient * model.search_energy
        explained = max(explained, alignment.coefficient * product)
        while j and ranking[j - 1].energy < alignment.energy:
            ranking[j], j = ranking[j - 1], j - 1
        ranking[j], count = alignment, min(count + 1, MAX_FITS)
    search.correlation = explained / energy

    cdef Fit best
    cdef float cost, best_cost = INFINITY
    for i in range(count):
        if ranking[0].energy - ranking[i].energy > RANKING_MARGIN * energy:
            break
        pdw_start_fit(search, ranking[i], values, limits)
        if fit_robustly(search, values, limits):
            cost = compute_cost(search, values)
            if cost < INFINITY and not search.fit.gap_count:
                if search.fit.stop == search.fit.alignment.model.length:
                    return True
            if cost < best_cost:
                best, best_cost = search.fit, cost
    if best_cost == INFINITY:
        if count:
            search.fit.alignment = ranking[0]
        return False
    search.fit = best
    pdw_refit_edge(search, values, limits)
    return True


cdef inline vectorized pdw_select_fit(
    Search *search, const float *values, const float *limits, int trigger
) noexcept nogil:
    search.is_explained = find_best_fit(search, values, limits, trigger)
