"""Measurement of the bursts of a frame, and their grouping into pulses.

A segment is a burst, or a part of a long one. Segments are processed in batches, stage by stage.
A stage over samples vectorizes within a segment, and any other stage across the segments.
"""

from libc.math cimport fabsf
from libc.stdint cimport int16_t, int64_t, uintptr_t

from cext._bursts cimport FRAME_SIZE, Bursts
from cext._filter cimport ORDER, Predictor, get_residual_gain, subtract_forecast
from cext._noise cimport Noise
from cext._peak cimport (
    GROUP_SIZE, SEARCH_SIZE, TAP_RADIUS, Interpolator, Peak, find_peak, find_polarity_lobe,
    interpolate_height, interpolate_sign, limit_search, locate_peak,
)
from cext._ringing cimport (
    MAX_PRETRIGGER, POLARITY_RATIO, Event, Rules, compute_pretrigger_energy, find_pile_up,
    get_pretrigger_length, is_continuation,
)
from cext._shape cimport (
    SHAPE_MARGIN, FoldedMoments, Moments, add_moments, compute_bandwidth,
    compute_lane_moments, compute_width, sum_lanes,
)
from cext._simd cimport (
    CACHE_LINE_BYTES, CodeRange, all_in_range, code_t, output_floats, prefetch, vectorized,
)
from cext._stream cimport DynamicArray


cdef enum:
    MAX_SEGMENT_SIZE = SEARCH_SIZE - 2 * SHAPE_MARGIN  # Longer bursts are split, to fit a search.
    FORECAST_LEAD = 3  # The forecast starts this many samples before a burst.
    MIN_FORECAST_SIZE = 12
    MIN_EXCESS_SIGMA = 4  # Inside a pulse there is no forecast, so a new peak needs this margin.
    BATCH_SIZE = 32  # The samples of this many short segments fit in the L1 cache.
    SLOT_COUNT = BATCH_SIZE + 1
    LANE_COUNT = 8  # A stage across segments takes a multiple of this, so it has no scalar tail.
    PREFETCH_BYTES = 3 * CACHE_LINE_BYTES  # Memory delivers this much during a stage of a segment.
    TRAILING_SAMPLES = 2 * TAP_RADIUS  # Read after the last group of a segment.
    # A row has a segment's samples and then its magnitudes.
    VALUE_COUNT = MAX_PRETRIGGER + SEARCH_SIZE + TRAILING_SAMPLES
    ROW_SIZE = VALUE_COUNT + SEARCH_SIZE


cdef struct PulseRecord:
    double time_s
    float amplitude
    float width_s
    float bandwidth_hz
    float dead_s  # Negated for a clipped pulse, which keeps the record at 24 bytes.


# Slot 0 holds the open pulse, and slot i + 1 segment i of the batch. A segment that starts a pulse
# keeps its slot, into which later segments are merged. Indices are relative to the frame's start.
cdef struct Slots:
    int first[SLOT_COUNT]
    int last[SLOT_COUNT]
    int peak_index[SLOT_COUNT]
    float detector_peak[SLOT_COUNT]  # Differs from `height` if the radio filter is on.
    float height[SLOT_COUNT]
    float sign[SLOT_COUNT]
    float polarity_height[SLOT_COUNT]  # The height of the burst that set `sign`.
    int clipped[SLOT_COUNT]
    int moments_start[SLOT_COUNT]
    Moments moments[SLOT_COUNT]
    int is_pulse[SLOT_COUNT]


# The intermediate results of each segment. They persist, so that unused lanes hold valid numbers.
cdef struct Batch:
    int count
    int is_pile_up[BATCH_SIZE]
    int moments_stop[BATCH_SIZE]
    int peak_offset[BATCH_SIZE]
    int lobe_offset[BATCH_SIZE]  # The interval that sets the polarity.
    float pretrigger_energy[BATCH_SIZE]
    int continues_previous[BATCH_SIZE]
    int needs_grouping[BATCH_SIZE]
    int search_count[BATCH_SIZE]
    float peak_samples[2 * TAP_RADIUS][BATCH_SIZE]
    FoldedMoments lane_moments[BATCH_SIZE]
    # The samples minus the baseline. See `get_values`.
    float values[BATCH_SIZE * ROW_SIZE + LANE_COUNT]


# The signal in which the bursts were detected.
cdef struct Detector:
    const int16_t *residual  # NULL if the radio filter is off.
    float baseline
    float sigma
    int max_gap


# The position in `Bursts.edges` at which the next batch starts.
cdef struct Cursor:
    int edge_index
    int first  # The sample after the previous segment.
    bint is_pile_up


cdef struct Search:
    Batch batch
    Slots slots
    Rules rules
    Interpolator interpolator
    bint is_filtering
    Predictor predictor
    Noise raw_noise
    Noise residual_noise
    CodeRange unclipped
    double sample_rate_hz
    float unit_per_code
    int64_t frame_start
    # The part of the next frame that is in the chunk, and has not been prefetched.
    const char *prefetch_start
    const char *prefetch_stop
    DynamicArray pulses
    Bursts bursts


cdef inline bint is_pulse_open(const Search *search) noexcept nogil:
    return search.slots.is_pulse[0]


cdef inline void prefetch_next_frame(Search *search) noexcept nogil:
    """Prefetch a part of the next frame, so that memory is not idle while pulses are measured.

    Each stage calls this once per segment. Larger parts would stall on the cache's miss buffers.
    """
    cdef int line
    if search.prefetch_stop - search.prefetch_start >= PREFETCH_BYTES:
        for line in range(PREFETCH_BYTES // CACHE_LINE_BYTES):
            prefetch(search.prefetch_start + line * CACHE_LINE_BYTES)
        search.prefetch_start += <int>PREFETCH_BYTES


cdef inline int round_up(int count, int power_of_two) noexcept nogil:
    return (count + power_of_two - 1) & -power_of_two


cdef inline float *get_values(Batch *batch, int segment) noexcept nogil:
    """Return the address of the first sample of `segment`, which is aligned to a vector."""
    cdef uintptr_t address = <uintptr_t>&batch.values[LANE_COUNT] & -(LANE_COUNT * sizeof(float))
    return <float *>address + segment * ROW_SIZE + <int>MAX_PRETRIGGER


cdef inline float *get_magnitudes(Batch *batch, int segment) noexcept nogil:
    return get_values(batch, segment) + <int>(VALUE_COUNT - MAX_PRETRIGGER)


cdef inline Event get_event(const Slots *slots, int slot) noexcept nogil:
    return Event(
        first=slots.first[slot], last=slots.last[slot], peak_index=slots.peak_index[slot],
        peak=slots.detector_peak[slot],
    )


cdef inline void append_pulses(Search *search, int slot_count) noexcept nogil:
    """Append the pulses in the first `slot_count` slots to `search.pulses`, which has capacity."""
    cdef const Slots *slots = &search.slots
    cdef double[BATCH_SIZE] time_s
    cdef float[BATCH_SIZE] amplitude, width_s, bandwidth_hz, dead_s
    cdef double frame_start = search.frame_start
    cdef float rate_hz = <float>search.sample_rate_hz, interval_s = <float>1 / rate_hz
    cdef PulseRecord *record = <PulseRecord *>search.pulses.data + search.pulses.count
    cdef int i, dead_samples, max_gap = search.rules.max_gap, resolution = search.rules.resolution
    for i in range(round_up(slot_count, LANE_COUNT)):
        time_s[i] = (frame_start + slots.peak_index[i]) / search.sample_rate_hz
        amplitude[i] = slots.sign[i] * slots.height[i] * search.unit_per_code
        width_s[i] = compute_width(&slots.moments[i]) * interval_s
        bandwidth_hz[i] = compute_bandwidth(&slots.moments[i]) * rate_hz
        dead_samples = max(slots.last[i] - slots.first[i] + max_gap, resolution)
        dead_s[i] = dead_samples * (1 - 2 * slots.clipped[i]) * interval_s
    for i in range(slot_count):
        record[0] = PulseRecord(time_s[i], amplitude[i], width_s[i], bandwidth_hz[i], dead_s[i])
        record += slots.is_pulse[i]
    search.pulses.count = record - <PulseRecord *>search.pulses.data


cdef inline void close_pulse(Search *search) noexcept nogil:
    """Append the open pulse, if there is one, to `search.pulses`, which must have a free slot."""
    if is_pulse_open(search):
        append_pulses(search, 1)
        search.slots.is_pulse[0] = False


cdef inline void move_open_pulse(Slots *slots, int slot, int origin) noexcept nogil:
    """Move the pulse in `slot` to slot 0, and make its indices relative to `origin`."""
    slots.first[0], slots.last[0] = slots.first[slot] - origin, slots.last[slot] - origin
    slots.peak_index[0] = slots.peak_index[slot] - origin
    slots.moments_start[0] = slots.moments_start[slot] - origin
    slots.detector_peak[0], slots.height[0] = slots.detector_peak[slot], slots.height[slot]
    slots.sign[0], slots.polarity_height[0] = slots.sign[slot], slots.polarity_height[slot]
    slots.clipped[0], slots.is_pulse[0] = slots.clipped[slot], slots.is_pulse[slot]
    slots.moments[0] = slots.moments[slot]


cdef inline void advance_frame(Search *search, int count) noexcept nogil:
    search.frame_start += count
    if is_pulse_open(search):
        move_open_pulse(&search.slots, 0, count)


cdef inline void merge_slot(Slots *slots, int pulse, int burst) noexcept nogil:
    slots.last[pulse] = slots.last[burst]
    slots.clipped[pulse] |= slots.clipped[burst]
    add_moments(
        &slots.moments[pulse], &slots.moments[burst],
        slots.moments_start[burst] - slots.moments_start[pulse],
    )
    slots.detector_peak[pulse] = max(slots.detector_peak[pulse], slots.detector_peak[burst])
    cdef float height = slots.height[burst]
    if height > slots.height[pulse]:
        slots.height[pulse], slots.peak_index[pulse] = height, slots.peak_index[burst]
    if height > POLARITY_RATIO * slots.polarity_height[pulse]:
        slots.sign[pulse], slots.polarity_height[pulse] = slots.sign[burst], height


cdef inline Peak find_raw_peak(
    const Search *search, const code_t *codes, int count, float sigma, bint starts_pulse,
    float pulse_height,
) noexcept nogil:
    """Measure the peak of a filtered segment on its raw `codes`. `sigma` is the residual's."""
    cdef float baseline = <float>search.raw_noise.baseline
    cdef float uncertainty_scale = <float>2 * sigma / get_residual_gain(codes)
    cdef float[TAP_RADIUS + SEARCH_SIZE + GROUP_SIZE] values
    cdef float[SEARCH_SIZE] uncertainty
    cdef int i, padded_count = (count + GROUP_SIZE - 1) & -GROUP_SIZE
    cdef Peak peak
    if starts_pulse:
        for i in range(TAP_RADIUS):
            values[i] = 0
        subtract_forecast(codes, padded_count + 1, baseline, &search.predictor, &values[TAP_RADIUS])
        for i in range(padded_count):
            uncertainty[i] = uncertainty_scale * search.predictor.error[i]
        return find_peak(&values[TAP_RADIUS], count, &search.interpolator, uncertainty)
    for i in range(padded_count + 2 * TAP_RADIUS):
        values[i] = codes[i - TAP_RADIUS] - baseline
    peak = find_peak(&values[TAP_RADIUS], count, &search.interpolator, NULL)
    if peak.height < pulse_height + <int>MIN_EXCESS_SIGMA * search.raw_noise.sigma:
        peak.height = 0
    return peak


cdef inline void check_clipping(Search *search, const code_t *codes, int slot) noexcept nogil:
    cdef Slots *slots = &search.slots
    cdef int i, first = slots.first[slot], count = slots.last[slot] - first + 1
    cdef float height = 0
    slots.clipped[slot] = not all_in_range(codes + first, count, search.unclipped)
    if slots.clipped[slot] and not search.is_filtering:
        # Interpolation overshoots a flat top, and the height must be a lower bound.
        for i in range(count):
            height = max(height, fabsf(codes[first + i] - <float>search.raw_noise.baseline))
        slots.height[slot] = height


cdef inline void convert_segment(
    const code_t *codes, int count, float baseline, output_floats row
) noexcept nogil:
    """Fill a `row` of `Batch.values` for the segment of `count` samples at `codes`."""
    cdef int i
    codes -= <int>MAX_PRETRIGGER
    count += MAX_PRETRIGGER + TRAILING_SAMPLES + 2 * SHAPE_MARGIN
    # Most segments need two groups, which take no branch.
    for i in range(2 * GROUP_SIZE):
        row[i] = codes[i] - baseline
    while count > 2 * GROUP_SIZE:
        codes, row, count = codes + <int>GROUP_SIZE, row + <int>GROUP_SIZE, count - GROUP_SIZE
        for i in range(GROUP_SIZE, 2 * GROUP_SIZE):
            row[i] = codes[i] - baseline


cdef inline void load_batch(
    Search *search, const code_t *codes, Detector detector, Cursor *cursor
) noexcept nogil:
    """Split the bursts from `cursor` on into a batch of segments, and convert their samples."""
    cdef Batch *batch = &search.batch
    cdef Slots *slots = &search.slots
    cdef const int *edges = search.bursts.edges + cursor.edge_index
    cdef const int *edges_end = search.bursts.edges + search.bursts.edge_count
    cdef int count = 0, first = cursor.first, last, length, start, stop, next_start
    cdef bint is_pile_up = cursor.is_pile_up
    cdef bint splits_pile_up = search.rules.splits_pile_up and not search.is_filtering
    cdef float *row
    while count < BATCH_SIZE and edges < edges_end:
        # The moments include the margins of the segment, up to the start of the next one's.
        start = max(edges[0] - SHAPE_MARGIN, first)
        first = max(edges[0], first)
        last = min(edges[1] - detector.max_gap, first + MAX_SEGMENT_SIZE - 1)
        length, row = last - first + 1, get_values(batch, count) - <int>MAX_PRETRIGGER
        if detector.residual:
            convert_segment(detector.residual + first, length, detector.baseline, row)
        else:
            convert_segment(codes + first, length, detector.baseline, row)
        prefetch_next_frame(search)
        batch.is_pile_up[count], is_pile_up = is_pile_up, False
        if splits_pile_up:
            length = find_pile_up(row + <int>MAX_PRETRIGGER, length, detector.sigma, &search.rules)
            is_pile_up, last = first + length <= last, first + length - 1
        edges += 2 * (last == edges[1] - detector.max_gap)  # Branch-free step to the next burst.
        next_start = edges[0] - SHAPE_MARGIN if edges < edges_end else FRAME_SIZE
        stop = start + round_up(last + SHAPE_MARGIN + 1 - start, GROUP_SIZE)
        batch.moments_stop[count] = max(min(stop, next_start), last + 1)
        count += 1
        slots.first[count], slots.last[count], slots.moments_start[count] = first, last, start
        first = last + 1
    batch.count = count
    cursor[0] = Cursor(edges - search.bursts.edges, first, is_pile_up)


cdef inline void measure_energies(Search *search, float sigma) noexcept nogil:
    """Compute the moments and the pretrigger energy of each segment."""
    cdef Batch *batch = &search.batch
    cdef Slots *slots = &search.slots
    cdef int i, start, length
    for i in range(batch.count):
        prefetch_next_frame(search)
        start = slots.moments_start[i + 1]
        compute_lane_moments(
            get_values(batch, i) + start - slots.first[i + 1], batch.moments_stop[i] - start, sigma,
            &batch.lane_moments[i],
        )
    for i in range(batch.count):
        prefetch_next_frame(search)
        length = get_pretrigger_length(slots.first[i + 1] - slots.last[i], &search.rules)
        batch.pretrigger_energy[i] = compute_pretrigger_energy(get_values(batch, i), length, sigma)
    sum_lanes(batch.lane_moments, round_up(batch.count, LANE_COUNT), &slots.moments[1])


cdef inline void measure_peaks(Search *search) noexcept nogil:
    """Fill the slots with the peak of each segment.

    The search starts at the interval before the segment, since the peak may lie before the first
    sample beyond the trigger level. The offsets count from that interval.
    """
    cdef Batch *batch = &search.batch
    cdef Slots *slots = &search.slots
    cdef Interpolator interpolator = search.interpolator
    cdef const float *values
    cdef float[2 * TAP_RADIUS] window
    cdef int i, tap, offset, length, count = batch.count
    cdef float height
    for i in range(count):
        prefetch_next_frame(search)
        length = slots.last[i + 1] - slots.first[i + 1] + 1
        batch.search_count[i] = 1 + limit_search(get_values(batch, i), length)
    for i in range(count):
        prefetch_next_frame(search)
        batch.peak_offset[i] = locate_peak(
            get_values(batch, i) - 1, batch.search_count[i], interpolator, NULL,
            get_magnitudes(batch, i),
        )
    for i in range(count):
        prefetch_next_frame(search)
        batch.lobe_offset[i] = find_polarity_lobe(get_magnitudes(batch, i), batch.peak_offset[i])
    for i in range(count):
        prefetch_next_frame(search)
        values, offset = get_values(batch, i), batch.peak_offset[i]
        for tap in range(2 * TAP_RADIUS):
            batch.peak_samples[tap][i] = (values + offset - <int>TAP_RADIUS)[tap]
        slots.sign[i + 1] = interpolate_sign(values + batch.lobe_offset[i] - 1, &interpolator)
    for i in range(round_up(count, LANE_COUNT)):
        for tap in range(2 * TAP_RADIUS):
            window[tap] = batch.peak_samples[tap][i]
        height = interpolate_height(&window[TAP_RADIUS - 1], &interpolator)
        slots.height[i + 1] = slots.detector_peak[i + 1] = slots.polarity_height[i + 1] = height
        offset = batch.peak_offset[i] - 1
        slots.peak_index[i + 1] = slots.first[i + 1] + offset * (offset > 0)
        slots.clipped[i + 1], slots.is_pulse[i + 1] = False, True


cdef inline int group_segment(
    Search *search, const code_t *codes, int slot, int open_slot, float sigma, float headroom
) noexcept nogil:
    """Merge `slot` into the open pulse, keep it as a new pulse, or discard it as noise.

    Return the slot of the pulse that is open afterwards.
    """
    cdef Slots *slots = &search.slots
    cdef Event burst = get_event(slots, slot), pulse = get_event(slots, open_slot)
    cdef bint merges = search.batch.continues_previous[slot - 1]
    cdef int count = burst.last - burst.first + 1
    cdef Peak peak
    if open_slot != slot - 1:
        merges = is_continuation(pulse, burst, compute_pretrigger_energy(
            get_values(&search.batch, slot - 1),
            get_pretrigger_length(burst.first - pulse.last, &search.rules), sigma,
        ), sigma, search.rules, ORDER * search.is_filtering)
    merges &= slots.is_pulse[open_slot] & (not search.batch.is_pile_up[slot - 1])
    slots.is_pulse[slot] = (not merges) & (burst.peak >= search.rules.threshold_sigma * sigma)
    if not (merges | slots.is_pulse[slot]):
        return open_slot
    if search.is_filtering:
        peak = find_raw_peak(
            search, codes + burst.first - FORECAST_LEAD,
            max(FORECAST_LEAD + count + 1, MIN_FORECAST_SIZE), sigma, not merges,
            slots.height[open_slot],
        )
        slots.peak_index[slot] = burst.first + min(max(peak.offset - FORECAST_LEAD, 0), count - 1)
        slots.height[slot], slots.sign[slot] = peak.height, peak.sign
    if burst.peak > headroom:
        check_clipping(search, codes, slot)
    slots.polarity_height[slot] = slots.height[slot]
    if not merges:
        return slot
    merge_slot(slots, open_slot, slot)
    return open_slot


cdef inline void group_batch(Search *search, const code_t *codes, float sigma) noexcept nogil:
    """Group the segments into pulses, and append all but the last pulse to `search.pulses`.

    Most segments are a pulse of their own. The vectorized pass assumes that of each predecessor,
    so the sequential pass has to handle only the exceptions.
    """
    cdef Batch *batch = &search.batch
    cdef Slots *slots = &search.slots
    cdef Rules rules = search.rules
    cdef int i, open_slot = 0, filter_order = ORDER * search.is_filtering
    cdef float peak
    # A segment whose peak is below this level cannot have clipped.
    cdef float headroom = -1 if search.is_filtering else (
        search.unclipped.width // 2 - fabsf(<float>search.raw_noise.baseline)
    )
    for i in range(round_up(batch.count, LANE_COUNT)):
        batch.continues_previous[i] = is_continuation(
            get_event(slots, i), get_event(slots, i + 1), batch.pretrigger_energy[i], sigma, rules,
            filter_order,
        )
        peak = slots.detector_peak[i + 1]
        batch.needs_grouping[i] = (
            batch.continues_previous[i] | (peak < rules.threshold_sigma * sigma) | (peak > headroom)
        )
    for i in range(batch.count):
        if batch.needs_grouping[i] | (open_slot != i):
            open_slot = group_segment(search, codes, i + 1, open_slot, sigma, headroom)
        else:
            open_slot = i + 1
    append_pulses(search, open_slot)
    move_open_pulse(slots, open_slot, 0)


cdef inline vectorized pdw_find_pulses(
    Search *search, const code_t *codes, Detector detector
) noexcept nogil:
    """Group `search.bursts` into pulses. `codes` are the raw samples of the frame."""
    cdef Cursor cursor = Cursor(edge_index=0, first=0, is_pile_up=False)
    while cursor.edge_index < search.bursts.edge_count:
        load_batch(search, codes, detector, &cursor)
        measure_energies(search, detector.sigma)
        measure_peaks(search)
        group_batch(search, codes, detector.sigma)
