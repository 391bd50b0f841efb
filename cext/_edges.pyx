"""The streaming edge canceller behind `cext.edges`. docs/inverter.md explains its rules.

Samples are appended to a buffer, in which each edge is replaced by the residual of its fit. An
event is processed only once all samples that it reads are there, so the chunking has no effect.
"""

from cpython.buffer cimport PyBuffer_Release
from libc.math cimport INFINITY, copysignf, fabsf, rint, sqrtf
from libc.stdint cimport int8_t, int16_t, int64_t
from libc.stdlib cimport free
from libc.string cimport memcpy, memmove

from cext._edge_fit cimport (
    LANES, MAX_GAPS, MAX_LENGTH, MAX_RANK, ONSET_INDEX, PHASE_COUNT, SEARCH_START,
    Alignment, Fit, Model, compute_dot, find_max_magnitude, get_basis, pdw_align_edge,
)
from cext._edge_search cimport (
    MAX_MODELS, MAX_PULSE_SAMPLES, ONSET_SLACK, QUIET_SAMPLES, TAIL_LIMIT_FRACTION, TRIGGER_SIGMA,
    Search, compute_roughness, find_excess, find_max_ratio, find_pulse_end, pdw_select_fit,
)
from cext._noise cimport Noise, update_noise
from cext._simd cimport (
    CodeRange, all_in_range, code_t, is_out_of_range, make_range, output_floats, vectorized,
)
from cext._stream cimport DynamicArray, get_code_buffer, reserve_items

import numpy as np


cdef enum:
    BUFFER_SIZE = 1 << 18
    NOISE_INTERVAL = 65536  # The noise is updated at multiples of this index.
    NOISE_SAMPLES = 8192  # The output samples from which it is updated.
    MARGIN = 128  # Samples that are loaded on each side of an edge, for all of its alignments.
    WORK_SIZE = 2 * (MAX_LENGTH + 2 * MARGIN)
    HISTORY = NOISE_SAMPLES + WORK_SIZE
    SCAN_SIZE = 64
    FILTER_LENGTH = 2 * LANES  # The taps of the high-pass, whose center is at index LANES.
    FILTERED_SAMPLES = 96  # Those after the trigger of an unexplained edge that are filtered.

# An enum cannot hold a float, so these constants have a literal as their C name.
cdef extern from *:
    float KEEP_SIGMA "4.0f"  # A larger residual is folded into the noise, unless it is a pulse.
    float UNIFORM_WIDTH "3.4641f"  # The width of a uniform distribution in its σ.
    float POSTERIOR_SIGMA "3.0f"  # The limit on the error of each extrapolated component.
    float MIN_CORRELATION "0.4f"  # From this on, an unexplained event may have an edge's tail.
    float MAX_RAIL_FRACTION "0.8f"  # A larger edge may be what reached the rail.
    float EXTENT_FRACTION "0.35f"  # The extent of a residual is measured at this part of its peak.
    float COINCIDENCE_GAIN "1.5f"  # Opposite edges can cancel, and yet add in the high band.

LIMITS = {
    "onset_index": ONSET_INDEX, "search_start": SEARCH_START, "phase_count": PHASE_COUNT,
    "block_size": LANES, "max_classes": MAX_MODELS, "max_rank": MAX_RANK, "max_length": MAX_LENGTH,
    "margin": MARGIN, "filter_length": FILTER_LENGTH,
}
EDGE_DTYPE = np.dtype([
    ("index", "f8"), ("amplitude", "f4"), ("limit", "f4"), ("misfit", "f4"), ("class_index", "i4"),
])
CANDIDATE_DTYPE = np.dtype([
    ("start", "i8"), ("stop", "i8"), ("amplitude", "f4"), ("ratio", "f4"), ("roughness", "f4"),
    ("added_fraction", "f4"), ("is_on_edge", "i8"),
])


cdef struct EdgeRecord:
    double index
    float amplitude
    float limit
    float misfit
    int class_index


cdef struct CandidateRecord:
    int64_t start
    int64_t stop
    float amplitude
    float ratio
    float roughness
    float added_fraction
    int64_t is_on_edge


# Indices are relative to the buffer, whose first sample has the stream index `base`.
cdef struct State:
    Search search
    Noise noise
    float rail
    float taps[FILTER_LENGTH]
    float max_magnitude  # The largest edge of all classes, in codes.
    float leakage  # The part of that which passes the high-pass.
    int64_t base, noise_index
    int cursor  # The search for events continues here.
    int written  # The samples before this index are final.
    int origin, loaded  # The range of samples in `values` and `limits`.
    float values[WORK_SIZE]  # The samples less the baseline and the edges so far.
    float limits[WORK_SIZE]  # The squared limits on `values` from noise and from earlier edges.
    DynamicArray edges, candidates


cdef class Canceller:
    """The compiled base class of `cext.edges.EdgeCanceller`."""

    cdef State state
    cdef object tables, buffer
    cdef char *codes
    cdef int code_bytes, filled, emitted

    def __init__(
        self, tables, int search_length, const float[::1] taps, float leakage, float min_roughness
    ):
        """`leakage` is 0 if the high-pass `taps` cannot separate discharges from the edges."""
        cdef Search *search = &self.state.search
        cdef const float[:, :, ::1] basis
        cdef const float[::1] spread, error, variation, envelope
        cdef const float *mean
        if not 0 < len(tables) <= MAX_MODELS:
            raise ValueError(f"tables must have 1 to {MAX_MODELS} items, got {len(tables)}")
        self.tables, search.model_count, search.has_own_band = tables, len(tables), leakage > 0
        for index, item in enumerate(tables):
            basis, spread, error, variation, envelope = item[:5]
            head_length, peak_gain, bias, low, high = item[5:]
            mean = &basis[0, 0, <int>SEARCH_START]
            search.models[index] = Model(
                rank=basis.shape[1], length=basis.shape[2], head_length=head_length,
                search_length=search_length, basis=&basis[0, 0, 0], spread=&spread[0],
                error=&error[0], variation=&variation[0], envelope=&envelope[0],
                peak_gain=peak_gain, bias=bias,
                search_energy=max(compute_dot(mean, mean, search_length), <float>1e-6),
                min_coefficient=low / peak_gain, max_coefficient=high / peak_gain,
            )
            self.state.max_magnitude = max(self.state.max_magnitude, high)
        self.state.leakage, search.min_roughness = leakage, min_roughness
        memcpy(self.state.taps, &taps[0], sizeof(self.state.taps))

    def __dealloc__(self):
        free(self.state.edges.data)
        free(self.state.candidates.data)

    cdef create_output(self, const float[:, ::1] snippets, int row_count):
        cdef int length = self.state.search.models[0].length + MARGIN
        if snippets.shape[1] != length:
            raise ValueError(f"snippets must have {length} columns, got {snippets.shape[1]}")
        return np.zeros((row_count, snippets.shape[0]))

    def align_snippets(self, const float[:, ::1] snippets):
        """Return the first class's fractional start, amplitude and explained energy in each row."""
        cdef const Model *model = &self.state.search.models[0]
        cdef double[:, ::1] output = self.create_output(snippets, 3)
        cdef Alignment alignment
        cdef Py_ssize_t row
        for row in range(snippets.shape[0]):
            pdw_align_edge(model, &snippets[row, 0], MARGIN // 2, 2 * LANES, &alignment)
            output[0, row] = alignment.start + alignment.phase / <double>PHASE_COUNT
            output[1, row] = alignment.coefficient * model.peak_gain
            output[2, row] = alignment.energy
        return output.base

    def fit_snippets(self, const float[:, ::1] snippets, float sigma):
        """Return each row's largest residual over its limit, and the properties of that pulse.

        The first is infinite for a row that is not explained. The others are the extent in
        samples, the roughness, the added fraction, and the energy over that of the edge under it.
        """
        cdef Search *search = &self.state.search
        cdef int start, stop, length = search.models[0].length
        cdef float level, value, energy, product, edge_energy
        cdef Py_ssize_t i
        cdef double[:, ::1] output = self.create_output(snippets, 5)
        cdef Py_ssize_t row
        for row in range(WORK_SIZE):
            self.state.limits[row] = TRIGGER_SIGMA * TRIGGER_SIGMA * sigma * sigma
        for row in range(snippets.shape[0]):
            pdw_select_fit(search, &snippets[row, 0], self.state.limits, MARGIN // 2)
            if not search.is_explained:
                output[0, row] = INFINITY
                continue
            output[0, row] = find_max_ratio(search.residual, search.limits, 0, length)
            if output[0, row] > 1:
                level = EXTENT_FRACTION * find_max_magnitude(search.residual, 0, length)
                level = max(level, TRIGGER_SIGMA * sigma)
                start, stop = 0, length
                while start < stop and fabsf(search.residual[start]) < level:
                    start += 1
                while start < stop and fabsf(search.residual[stop - 1]) < level:
                    stop -= 1
                output[1, row] = stop - start
                output[2, row] = compute_roughness(
                    search.residual, max(start - 4, 0), min(stop + 4, length), sigma * sigma
                )
                energy, product, edge_energy = <float>1e-9, 0, <float>1e-9
                for i in range(start, stop):
                    value = snippets[row, search.fit.alignment.start + i]
                    energy += search.residual[i] * search.residual[i]
                    product += search.residual[i] * value
                    edge_energy += (value - search.residual[i]) * (value - search.residual[i])
                output[3, row], output[4, row] = product / energy, energy / edge_energy
        return output.base

    def start_run(self, int64_t index, int code_bytes, int rail_code):
        """Start a contiguous run at the stream index `index`."""
        cdef State *state = &self.state
        self.buffer = np.zeros(BUFFER_SIZE + HISTORY, f"i{code_bytes}")
        cdef unsigned char[::1] buffer_bytes = self.buffer.view(np.uint8)
        self.codes, self.code_bytes = <char *>&buffer_bytes[0], code_bytes
        self.filled = self.emitted = state.cursor = state.written = MARGIN
        state.origin = state.loaded = 0
        state.base, state.noise_index = index - MARGIN, index + NOISE_INTERVAL
        state.noise.sigma, state.noise.min_step, state.rail = 0, 0, rail_code

    def append_codes(self, codes):
        """Process the first of `codes` that fit, and return their count and the new output."""
        cdef Py_buffer view
        cdef int count
        get_code_buffer(codes, &view)
        try:
            if self.code_bytes != view.itemsize:
                raise TypeError(
                    f"codes has type int{8 * view.itemsize}, expected int{8 * self.code_bytes}"
                )
            with nogil:
                if self.filled == BUFFER_SIZE:
                    self.shift_buffer()
                count = min(view.shape[0], BUFFER_SIZE - self.filled)
                memcpy(self.codes + self.filled * view.itemsize, view.buf, count * view.itemsize)
                self.filled += count
                if self.state.noise.sigma > 0 or self.filled >= MARGIN + NOISE_INTERVAL:
                    self.process_buffer(False)
        finally:
            PyBuffer_Release(&view)
        return count, self.take_output()

    def end_run(self):
        """Process the remaining samples, and return the rest of the output."""
        if self.filled > self.emitted:
            self.process_buffer(True)
        return self.take_output()

    cdef take_output(self):
        start, self.emitted = self.emitted, min(self.state.written, self.filled)
        return self.buffer[start:self.emitted]

    cdef void shift_buffer(self) noexcept nogil:
        cdef State *state = &self.state
        cdef int shift = self.emitted - HISTORY, size = self.code_bytes
        memmove(self.codes, self.codes + shift * size, (self.filled - shift) * size)
        self.filled, self.emitted = self.filled - shift, self.emitted - shift
        state.cursor, state.written = state.cursor - shift, state.written - shift
        state.origin, state.loaded = max(state.origin - shift, 0), max(state.loaded - shift, 0)
        state.base += shift

    cdef int process_buffer(self, bint is_last) except -1 nogil:
        cdef State *state = &self.state
        # Each event advances the cursor by at least QUIET_SAMPLES.
        cdef size_t max_count = max(self.filled - state.cursor, 0) // QUIET_SAMPLES + 1
        reserve_items(&state.edges, max_count, sizeof(EdgeRecord))
        reserve_items(&state.candidates, MAX_GAPS * max_count, sizeof(CandidateRecord))
        if self.code_bytes == 1:
            pdw_cancel_edges(state, <int8_t *>self.codes, self.filled, is_last)
        else:
            pdw_cancel_edges(state, <int16_t *>self.codes, self.filled, is_last)
        return 0

    def take_records(self):
        """Remove and return the EDGE_DTYPE and the CANDIDATE_DTYPE records, in time order."""
        cdef State *state = &self.state
        edges = state.edges.data[:state.edges.count * sizeof(EdgeRecord)]
        candidates = state.candidates.data[:state.candidates.count * sizeof(CandidateRecord)]
        state.edges.count = state.candidates.count = 0
        return np.frombuffer(edges, EDGE_DTYPE), np.frombuffer(candidates, CANDIDATE_DTYPE)


cdef vectorized pdw_cancel_edges(
    State *state, code_t *codes, int filled, bint is_last
) noexcept nogil:
    cdef int i, boundary, reach = state.search.models[0].length + <int>(2 * MARGIN)
    cdef int stop = filled if is_last else filled - reach
    if state.noise.sigma == 0:
        update_noise(
            <const code_t *>codes + <int>MARGIN, min(filled - MARGIN, NOISE_INTERVAL), &state.noise
        )
        state.noise.min_step = state.noise.step
        for i in range(MARGIN):
            codes[i] = <code_t>rint(state.noise.baseline)
    if is_last:
        for i in range(filled, filled + reach):
            codes[i] = <code_t>rint(state.noise.baseline)
    while state.cursor < stop:
        boundary = state.noise_index - state.base
        if state.cursor >= boundary:
            write_samples(state, codes, boundary - MARGIN, False)
            update_noise(
                <const code_t *>codes + boundary - <int>(MARGIN + NOISE_SAMPLES), NOISE_SAMPLES,
                &state.noise,
            )
            state.noise_index += NOISE_INTERVAL
        elif find_trigger(state, codes, min(stop, boundary)):
            process_event(state, codes, filled)
    write_samples(state, codes, filled if is_last else state.cursor - MARGIN, False)


cdef inline bint find_trigger(State *state, const code_t *codes, int stop) noexcept nogil:
    """Advance the cursor to the next sample beyond its limit, and return False at `stop`."""
    cdef int index = state.cursor, loaded = min(state.loaded, stop)
    cdef CodeRange bounds = make_range(
        state.noise.baseline, TRIGGER_SIGMA * state.noise.sigma, sizeof(code_t)
    )
    if index < loaded:
        index = state.origin + find_excess(
            state.values, state.limits, index - state.origin, loaded - state.origin
        )
    if index >= loaded:
        while index + SCAN_SIZE <= stop and all_in_range(codes + index, SCAN_SIZE, bounds):
            index += SCAN_SIZE
        while index < stop and not is_out_of_range(codes[index], bounds):
            index += 1
    state.cursor = index
    return index < stop


cdef vectorized pdw_write_codes(
    output_floats values, int count, const Noise *noise, float limit, code_t *codes
) noexcept nogil:
    """Convert `values` to `codes`. Those beyond `limit` are folded into the range of the noise."""
    cdef float value, baseline = <float>noise.baseline
    cdef float width = UNIFORM_WIDTH * <float>noise.sigma, inverse_width = <float>1 / width
    # Left-justified codes keep their step, on which the noise estimates depend.
    cdef int step = 1 if code_t is int8_t else noise.step
    cdef float inverse_step = <float>1 / step
    cdef int fold_count, level, highest = (127 if code_t is int8_t else 32767) // step
    cdef Py_ssize_t i
    for i in range(count):
        value = values[i]
        # Folding keeps the noise estimates unbiased, unlike blanking or clipping.
        fold_count = <int>(value * inverse_width + copysignf(0.5, value))
        # GCC vectorizes neither a choice between these floats nor limits on them.
        value = (value - width * (fold_count * (fabsf(value) > limit)) + baseline) * inverse_step
        level = <int>(value + copysignf(0.5, value))
        codes[i] = <code_t>(step * min(max(level, -highest), highest))


cdef inline void write_samples(State *state, code_t *codes, int stop, bint is_pulse) noexcept nogil:
    """Make the samples before `stop` final. Only a pulse may reach the pulse finder's trigger."""
    cdef int start = max(state.written, state.origin), count = min(stop, state.loaded) - start
    cdef float limit = INFINITY if is_pulse else KEEP_SIGMA * state.noise.sigma
    if count > 0:
        pdw_write_codes(
            &state.values[start - state.origin], count, &state.noise, limit, codes + start
        )
    state.written = max(state.written, stop)


cdef inline void load_samples(State *state, code_t *codes, int start, int stop) noexcept nogil:
    """Extend `values` and `limits` to cover the samples from `start` to `stop`."""
    cdef float baseline = <float>state.noise.baseline
    cdef float limit = TRIGGER_SIGMA * <float>state.noise.sigma
    cdef int kept_count = max(state.loaded - start, 0), shift = start - state.origin
    cdef Py_ssize_t i
    if not kept_count or stop - state.origin > WORK_SIZE:
        write_samples(state, codes, start, False)
        if kept_count:
            memmove(state.values, &state.values[shift], kept_count * sizeof(float))
            memmove(state.limits, &state.limits[shift], kept_count * sizeof(float))
        state.origin, state.loaded = start, start + kept_count
    cdef float *values = state.values - state.origin
    cdef float *limits = state.limits - state.origin
    for i in range(state.loaded, stop):
        values[i] = codes[i] - baseline
    for i in range(state.loaded, stop):
        limits[i] = limit * limit
    state.loaded = max(state.loaded, stop)


cdef inline void record_candidate(
    State *state, code_t *codes, int start, int stop, float sign, bint is_on_edge
) noexcept nogil:
    """Pass `values` from `start` to `stop` on to the pulse finder, if they exceed their limits."""
    cdef float *values = state.values
    start = max(start, state.written - state.origin)
    cdef float ratio = find_max_ratio(values, state.limits, start, stop)
    cdef float variance = <float>(state.noise.sigma * state.noise.sigma)
    if ratio <= 1:
        return
    cdef float energy = 0, product = 0, magnitude = find_max_magnitude(values, start, stop)
    cdef int i, clipped_index = -1
    for i in range(start, stop):
        energy += values[i] * values[i]
        product += values[i] * (codes[state.origin + i] - <float>state.noise.baseline)
        if fabsf(codes[state.origin + i]) >= state.rail:
            clipped_index = state.origin + i
    (<CandidateRecord *>state.candidates.data)[state.candidates.count] = CandidateRecord(
        start=state.base + state.origin + start, stop=state.base + state.origin + stop,
        amplitude=copysignf(magnitude, sign), ratio=ratio,
        roughness=compute_roughness(values, start, stop, variance),
        added_fraction=product / energy, is_on_edge=is_on_edge,
    )
    state.candidates.count += 1
    cdef code_t clipped_code = codes[max(clipped_index, 0)]
    write_samples(state, codes, state.origin + start, False)
    write_samples(state, codes, state.origin + stop, True)
    # The rail marks a pulse as clipped, but would overstate a small one on top of an edge.
    if clipped_index >= 0 and 2 * magnitude > state.rail:
        codes[clipped_index] = clipped_code
    for i in range(start, stop):
        values[i] = 0


cdef inline void record_edge(
    State *state, double index, float amplitude, float limit, float misfit, int class_index
) noexcept nogil:
    (<EdgeRecord *>state.edges.data)[state.edges.count] = EdgeRecord(
        index=state.base + state.origin + index, amplitude=amplitude, limit=limit, misfit=misfit,
        class_index=class_index,
    )
    state.edges.count += 1


cdef inline float compute_misfit(const Search *search) noexcept nogil:
    """Return the mean squared residual outside the gaps of the head, which is 1 for noise."""
    cdef const Fit *fit = &search.fit
    cdef float total = 0
    cdef int i = SEARCH_START, k = 0, count = 0
    while i < min(fit.stop, SEARCH_START + fit.alignment.model.search_length + LANES):
        if k < fit.gap_count and i >= fit.gaps[k].start:
            i, k = max(i, fit.gaps[k].stop), k + 1
        else:
            total += search.residual[i] * search.residual[i]
            i, count = i + 1, count + 1
    return (total / search.variance + fit.distance) / max(count, 1)


cdef inline void accept_edge(State *state, code_t *codes) noexcept nogil:
    """Replace the edge by its residual, and pass on the pulses in it."""
    cdef const Search *search = &state.search
    cdef const Fit *fit = &search.fit
    cdef const Model *model = fit.alignment.model
    cdef const float *basis = get_basis(&fit.alignment)
    cdef int start = fit.alignment.start
    cdef float *limits = state.limits + start
    cdef float deviation
    cdef Py_ssize_t i, k
    memcpy(state.values + start, search.residual, model.length * sizeof(float))
    memcpy(limits, search.limits, model.length * sizeof(float))
    for k in range(model.rank if fit.stop < model.length else 0):
        for i in range(fit.stop, model.length):
            deviation = POSTERIOR_SIGMA * fit.deviations[k] * basis[k * model.length + i]
            limits[i] += deviation * deviation
    record_edge(
        state,
        start + ONSET_INDEX + fit.alignment.phase / <double>PHASE_COUNT,
        fit.coefficients[0] * model.peak_gain,
        sqrtf(find_max_magnitude(search.limits, ONSET_INDEX, model.head_length)),
        compute_misfit(search) if fit.gap_count or fit.stop < model.length else 0,
        model - search.models,
    )
    for k in range(fit.gap_count):
        record_candidate(
            state, codes, start + fit.gaps[k].start, start + fit.gaps[k].stop, 1, True
        )
    state.cursor = max(state.origin + start + fit.stop, state.cursor + QUIET_SAMPLES)


cdef inline float mask_tail(State *state, int trigger) noexcept nogil:
    """Raise the limits over an unexplained event as for an edge, and return its magnitude."""
    cdef const Model *model = &state.search.models[0]
    cdef int start = trigger - ONSET_INDEX
    cdef float level, magnitude = find_max_magnitude(state.values, start, start + model.head_length)
    cdef Py_ssize_t i
    for i in range(model.head_length, model.length):
        level = magnitude * model.envelope[i]
        state.limits[start + i] += level * level
    return magnitude


cdef inline void filter_edge(State *state, code_t *codes, int trigger) noexcept nogil:
    """Suppress a slow edge that no class explains by its spectrum, and pass on a pulse in it."""
    cdef float[FILTERED_SAMPLES] filtered
    cdef float *values = state.values + trigger
    cdef float magnitude = mask_tail(state, trigger), noise = TRIGGER_SIGMA * state.noise.sigma
    cdef float limit = state.leakage * COINCIDENCE_GAIN * max(magnitude, state.max_magnitude)
    cdef int i, index = 0
    limit = sqrtf(limit * limit + noise * noise)
    if not all_in_range(
        codes + state.origin + trigger, FILTERED_SAMPLES + LANES,
        make_range(0, state.rail - 1, sizeof(code_t)),
    ):
        limit = INFINITY
    magnitude = copysignf(magnitude, state.search.fit.alignment.coefficient)
    record_edge(state, trigger, magnitude, limit, INFINITY, -1)
    for i in range(FILTERED_SAMPLES):
        filtered[i] = compute_dot(values + i - <int>LANES, state.taps, FILTER_LENGTH)
        index = i if fabsf(filtered[i]) > fabsf(filtered[index]) else index
    cdef int start = max(index - ONSET_SLACK, 0), stop = min(index + LANES, FILTERED_SAMPLES)
    state.cursor += state.search.models[0].head_length - ONSET_INDEX
    if fabsf(filtered[index]) > limit:
        for i in range(start, stop):
            values[i], state.limits[trigger + i] = filtered[i], limit * limit
        record_candidate(state, codes, trigger + start, trigger + stop, 1, True)
        state.cursor = max(state.cursor, state.origin + trigger + stop)


cdef inline void pass_pulse(State *state, code_t *codes, int trigger) noexcept nogil:
    """Pass on an event that is not known to be an edge."""
    cdef float level = TAIL_LIMIT_FRACTION * sqrtf(state.limits[trigger]), sign = 1
    cdef int stop = QUIET_SAMPLES + find_pulse_end(
        state.values, trigger, 1, trigger + MAX_PULSE_SAMPLES, level
    )
    if state.search.correlation > MIN_CORRELATION:
        sign = state.search.fit.alignment.coefficient
        mask_tail(state, trigger)
    record_candidate(state, codes, trigger - ONSET_SLACK, stop, sign, False)
    state.cursor = state.origin + stop


cdef inline bint is_clipped(State *state, const code_t *codes) noexcept nogil:
    """Return whether the edge reaches the rail, other than through a pulse that is added to it."""
    cdef const Fit *fit = &state.search.fit
    cdef const Model *model = fit.alignment.model
    cdef CodeRange bounds = make_range(0, state.rail - 1, sizeof(code_t))
    if all_in_range(codes + state.origin + fit.alignment.start, model.head_length, bounds):
        return False
    cdef float peak = fabsf(fit.coefficients[0]) * model.peak_gain
    peak += fabsf(<float>state.noise.baseline)
    return not fit.gap_count or peak > MAX_RAIL_FRACTION * state.rail


cdef inline void process_event(State *state, code_t *codes, int filled) noexcept nogil:
    """Decide whether the event at the cursor is an edge, and advance the cursor beyond it."""
    cdef Search *search = &state.search
    cdef int length = max(search.models[0].length, MAX_PULSE_SAMPLES + LANES)
    # Whole blocks vectorize best. They are aligned in the stream, so that chunks have no effect.
    cdef int start = state.cursor - MARGIN // 2 - (state.base + state.cursor) % LANES
    load_samples(state, codes, start, start + MARGIN // 2 + length + LANES)
    cdef int trigger = state.cursor - state.origin
    pdw_select_fit(search, state.values, state.limits, trigger)
    if search.is_explained:
        if (
            state.origin + search.fit.alignment.start + search.fit.stop <= filled
            and not is_clipped(state, codes)
        ):
            accept_edge(state, codes)
            return
        search.correlation = 1
    if search.has_own_band and search.correlation > MIN_CORRELATION:
        filter_edge(state, codes, trigger)
    else:
        pass_pulse(state, codes, trigger)
