"""Rules that decide whether a burst is a new pulse or the ringing of the previous pulse."""

from libc.math cimport fabsf

from cext._peak cimport get_bits, get_float


cdef enum:
    MAX_PRETRIGGER = 24
    MIN_PILE_UP_GAP = 5  # A pulse on the tail of another follows a gap of more samples than this,
    MAX_PILE_UP_RISE = 4  # and rises within this many samples.
    MIN_SLOW_RISE = 8  # The rise time, in samples, of a slow lobe after the null of a beat.
    MAX_NULL_RISES = 16  # That null lasts at most this many rise times.
    HOLDOFF_LENGTHS = 4  # A beat can resume within this many lengths of the pulse,
    HOLDOFF_RISES = 3  # or within this many rise times of the burst.

# Empirical limits. An enum cannot hold a float, so each has a literal as its C name.
cdef extern from *:
    float MAX_SLOPE_RATIO "2.5f"  # Ringing rises at most this much faster than its gap implies.
    # The peak of a slow lobe over the trigger level. Just after the null of a fast beat, one lobe
    # can be three times the previous one.
    float MAX_LOBE_RATIO "4.0f"
    float PILE_UP_FRACTION "0.25f"  # A gap within a burst stays below this fraction of its peak.
    float MIN_ONSET_RATIO "4.5f"  # A new pulse exceeds the pretrigger RMS by this factor.
    float MAX_FILTER_ECHO_FRACTION "0.7f"  # The size of the radio filter's copy of a pulse.
    float MAX_PRECURSOR_FRACTION "0.5f"  # A precursor is below this fraction of the main burst,
    float MAX_PRECURSOR_SIGMA "16.0f"  # and below this level.
    float LONG_WEAK_ECHO_SIGMA "10.0f"  # A weak echo of a long pulse is below this level.
    float SHORT_WEAK_ECHO_SIGMA "8.5f"  # A weak echo of a short pulse is below this level,
    float SHORT_WEAK_ECHO_FRACTION "0.6f"  # and below this fraction of the pulse.
    float MAX_ECHO_FRACTION "0.8f"  # A larger echo is below this fraction of a long pulse,
    float MAX_ECHO_ONSET_RATIO "16.0f"  # and below this multiple of the pretrigger RMS.
    float POLARITY_RATIO "1.5f"  # 1 / POLARITY_FRACTION: the same rule as within a burst.


# Levels are in σ of the noise and times in samples. cext/pulses.py sets and documents them.
cdef struct Rules:
    float threshold_sigma
    float trigger_sigma
    int max_gap
    int resolution
    int pretrigger
    int short_ringing
    int echo_window
    int max_holdoff
    int max_pulse_length
    bint splits_pile_up


# A burst, or a pulse of merged bursts, as the detector sees it. Indices count samples.
cdef struct Event:
    int first
    int last
    int peak_index
    float peak


cdef inline int get_pretrigger_length(int gap, const Rules *rules) noexcept nogil:
    """Return the number of samples to examine before a burst that follows a pulse by `gap`."""
    cdef int quiet_count = gap - 1
    return min(quiet_count, rules.pretrigger)


cdef inline float compute_pretrigger_energy(
    const float *burst_values, int count, float sigma
) noexcept nogil:
    """Return the sum of squares of the `count` samples before a burst, in σ²."""
    # An integer sum with a branch-free mask vectorizes. No sample here exceeds a few σ.
    # The limit is applied to the bits, whose minimum takes one instruction.
    cdef float value, scale = <float>64 / sigma
    cdef int i, total = 0
    for i in range(MAX_PRETRIGGER):
        value = burst_values[i - MAX_PRETRIGGER] * scale
        value = get_float(min(get_bits(value * value), get_bits(1e7)))
        total += <int>value & -(MAX_PRETRIGGER - i <= count)
    return total * <float>(1.0 / (64 * 64))


cdef inline bint is_ringing_slope(float height, float level, float gap, float rise) noexcept nogil:
    """Test whether ringing that crossed ±`level` in `gap` samples can reach `height` in `rise`."""
    return (height - level) * gap < MAX_SLOPE_RATIO * level * rise


cdef inline int find_pile_up(
    const float *values, int count, float sigma, const Rules *rules
) noexcept nogil:
    """Return the index at which a second pulse starts on the tail of the first, or `count`."""
    cdef float level = 0, height
    cdef int i, start, gap, rise, last_above = -1
    for i in range(count):
        level = max(level, PILE_UP_FRACTION * fabsf(values[i]))
    level = max(level, <float>2 * rules.trigger_sigma * sigma)
    for start in range(count):
        if fabsf(values[start]) <= level:
            continue
        gap = start - last_above
        if last_above >= 0 and gap > MIN_PILE_UP_GAP:
            for rise in range(1, min(MAX_PILE_UP_RISE, count - start) + 1):
                height = fabsf(values[start + rise - 1])
                if height > <float>2 * level and not is_ringing_slope(height, level, gap, rise):
                    return start
        last_above = start
    return count


cdef inline bint is_continuation(
    Event pulse, Event burst, float pretrigger_energy, float sigma, Rules rules, int filter_order
) noexcept nogil:
    """Test whether `burst` belongs to `pulse`. `filter_order` is 0 without the radio filter.

    The conditions are combined without branches, so that a loop over bursts vectorizes.
    """
    cdef int gap = burst.first - pulse.last, delay = burst.first - pulse.first
    cdef int length = pulse.last - pulse.first + 1, rise = burst.peak_index - burst.first + 1
    cdef int holdoff = max(<int>(HOLDOFF_LENGTHS * length), <int>(HOLDOFF_RISES * rise))
    holdoff = min(holdoff, rules.max_holdoff)
    cdef bint is_in_reach = (length < rules.max_pulse_length) & (
        gap <= max(max(holdoff, rules.echo_window), rules.max_gap + filter_order)
    )

    cdef float peak = burst.peak
    cdef float energy = sigma * sigma * pretrigger_energy
    cdef float peak_energy = peak * peak * get_pretrigger_length(gap, &rules)
    cdef bint pulse_is_long = length > rules.short_ringing
    cdef bint burst_is_long = burst.last - burst.first >= rules.short_ringing

    cdef bint is_unresolved = (gap <= rules.max_gap) | (delay < rules.resolution)
    cdef bint is_ringing = peak_energy < MIN_ONSET_RATIO * MIN_ONSET_RATIO * energy
    cdef float level = rules.trigger_sigma * sigma
    cdef bint follows_null = (
        (rise >= MIN_SLOW_RISE) & (gap <= MAX_NULL_RISES * rise) & (peak < MAX_LOBE_RATIO * level)
    )
    cdef bint is_beat = pulse_is_long & (gap <= holdoff) & (
        is_ringing_slope(peak - <float>2 * sigma, level, gap, rise) | follows_null
    )
    cdef bint is_filter_echo = (
        (gap <= filter_order) & (peak < MAX_FILTER_ECHO_FRACTION * pulse.peak)
    )

    # The cable and the winding reflect a pulse. These conditions apply within its echo window.
    cdef bint rises_slowly = gap <= 2 * rise
    cdef bint has_precursor = (
        burst_is_long & (2 * delay < rules.echo_window)
        & (pulse.peak < min(MAX_PRECURSOR_FRACTION * peak, MAX_PRECURSOR_SIGMA * sigma))
    )
    cdef bint is_weak_echo = peak < (
        LONG_WEAK_ECHO_SIGMA * sigma if pulse_is_long
        else min(SHORT_WEAK_ECHO_SIGMA * sigma, SHORT_WEAK_ECHO_FRACTION * pulse.peak)
    )
    cdef bint is_echo = (
        pulse_is_long & (peak < MAX_ECHO_FRACTION * pulse.peak)
        & (peak_energy < MAX_ECHO_ONSET_RATIO * MAX_ECHO_ONSET_RATIO * energy)
    )
    # A slow beat falls below the trigger level at each null, also after the echo window.
    cdef bint is_slow_beat = is_echo & (4 * gap <= rules.echo_window)
    return is_in_reach & (is_unresolved | is_ringing | is_beat | is_filter_echo | is_slow_beat | (
        (delay < rules.echo_window) & (rises_slowly | has_precursor | is_weak_echo | is_echo)
    ))
