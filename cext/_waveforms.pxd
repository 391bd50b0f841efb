"""A bounded sample of the raw waveforms of each window's pulses.

A pulse's source is known only after its window has closed, so the sample is stratified by what is
known at once. It has the largest pulse of each cell of polarity, magnitude and shape, which covers
a rare source that differs in any of these. A uniform reservoir covers one that differs in phase.
"""

from libc.math cimport fabsf, floor, llrint
from libc.stdint cimport int16_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from cext._peak cimport get_bits
from cext._search cimport PulseRecord, Search, is_pulse_open
from cext._stream cimport DynamicArray, reserve_items


cdef enum:
    WAVEFORM_SAMPLES = 512
    PRETRIGGER_SAMPLES = 128
    RESERVOIR_SIZE = 256
    CELL_COUNT = 1 << 11
    MAX_BUFFERED_WAVEFORMS = 16384  # 17 MB. Only a backlog of dozens of windows reaches this.


cdef struct WaveformRecord:
    double time_s
    double sample_rate_hz
    float unit_per_code
    float baseline_code
    int peak_index
    int code_bytes  # 0 if the run is shorter than a waveform.
    int16_t codes[WAVEFORM_SAMPLES]  # int8 codes fill only the first half.


cdef struct Slot:
    float magnitude  # 0 for an empty slot.
    int offset  # The index of its record, relative to `Sampler.first_record`.


# The raw samples at hand. `first` and `stop` are indices relative to `codes`, the frame's start.
cdef struct FrameView:
    const char *codes
    int code_bytes
    Py_ssize_t first
    Py_ssize_t stop


cdef struct Sampler:
    double origin_s
    double window_s  # 0 turns sampling off.
    double period_s
    float min_magnitude
    double stop_s  # The end of the window, or of the pause, that the slots belong to.
    size_t first_record  # Earlier records belong to earlier windows, and are final.
    uint64_t pulse_count
    uint64_t random_state
    Slot cells[CELL_COUNT]
    Slot reservoir[RESERVOIR_SIZE]
    WaveformRecord open_pulse  # A pulse can close in a later frame, when its samples are gone.
    DynamicArray records


cdef inline uint32_t compute_cell_index(const PulseRecord *pulse) noexcept nogil:
    """Combine the sign, 16 octaves of magnitude, 16 quarter octaves of bandwidth and 4 of width.

    The exponent of a float is its octave. Each field wraps around, so any unit and rate fit.
    """
    cdef uint32_t amplitude = get_bits(pulse.amplitude)
    return (
        amplitude >> 31 << 10 | (amplitude >> 23 & 15) << 6
        | (get_bits(pulse.bandwidth_hz) >> 21 & 15) << 2
        | get_bits(pulse.width_s) >> 23 & 3
    )


cdef inline void copy_waveform(
    WaveformRecord *record, const Search *search, const FrameView *frame, double time_s
) noexcept nogil:
    """Copy the samples around the peak at `time_s`. At the ends of a run, the range is shifted."""
    cdef int64_t peak = llrint(time_s * search.sample_rate_hz) - search.frame_start
    cdef int64_t start = min(
        max(peak - <int>PRETRIGGER_SAMPLES, frame.first), frame.stop - <int>WAVEFORM_SAMPLES
    )
    record.time_s, record.sample_rate_hz = time_s, search.sample_rate_hz
    record.unit_per_code = search.unit_per_code
    record.baseline_code = <float>search.raw_noise.baseline
    record.peak_index = peak - start
    record.code_bytes = frame.code_bytes if start >= frame.first else 0
    if record.code_bytes:
        memcpy(
            record.codes, frame.codes + start * frame.code_bytes,
            WAVEFORM_SAMPLES * frame.code_bytes,
        )


cdef inline int fill_slot(
    Sampler *sampler, Slot *slot, const Search *search, const FrameView *frame,
    const PulseRecord *pulse,
) except -1 nogil:
    cdef WaveformRecord *record
    if slot.magnitude == 0:
        if sampler.records.count >= MAX_BUFFERED_WAVEFORMS:
            return 0
        reserve_items(&sampler.records, 1, sizeof(WaveformRecord))
        slot.offset = sampler.records.count - sampler.first_record
        sampler.records.count += 1
    slot.magnitude = fabsf(pulse.amplitude)
    record = <WaveformRecord *>sampler.records.data + sampler.first_record + slot.offset
    if pulse.time_s == sampler.open_pulse.time_s:
        record[0] = sampler.open_pulse
    else:
        copy_waveform(record, search, frame, pulse.time_s)
    return 0


cdef inline void start_window(Sampler *sampler, double time_s) noexcept nogil:
    """Empty the slots for the window that contains `time_s`. A pause is treated as a window."""
    cdef double period_index = floor((time_s - sampler.origin_s) / sampler.period_s)
    cdef double start_s = sampler.origin_s + period_index * sampler.period_s
    sampler.stop_s = start_s + sampler.window_s
    if time_s >= sampler.stop_s:
        sampler.stop_s = start_s + sampler.period_s
    sampler.first_record, sampler.pulse_count = sampler.records.count, 0
    memset(sampler.cells, 0, sizeof(sampler.cells))
    memset(sampler.reservoir, 0, sizeof(sampler.reservoir))


cdef inline int sample_pulses(
    Sampler *sampler, const Search *search, const FrameView *frame, size_t first_pulse
) except -1 nogil:
    """Offer the pulses from index `first_pulse` to the sample, and save the open pulse's codes."""
    cdef const PulseRecord *pulse
    cdef Slot *cell
    cdef uint64_t index
    cdef size_t i
    cdef float magnitude
    cdef int64_t open_index = search.frame_start + search.slots.peak_index[0]
    cdef double open_time_s = open_index / search.sample_rate_hz
    if sampler.window_s == 0:
        return 0
    for i in range(first_pulse, search.pulses.count):
        pulse = <const PulseRecord *>search.pulses.data + i
        magnitude = fabsf(pulse.amplitude)
        if not magnitude >= sampler.min_magnitude:
            continue
        if pulse.time_s >= sampler.stop_s:
            start_window(sampler, pulse.time_s)
        cell = &sampler.cells[compute_cell_index(pulse)]
        if magnitude > cell.magnitude:
            fill_slot(sampler, cell, search, frame, pulse)
        # Vitter's algorithm R, with Knuth's linear congruential generator.
        index = sampler.pulse_count
        sampler.pulse_count += 1
        sampler.random_state = (
            sampler.random_state * 6364136223846793005ULL + 1442695040888963407ULL
        )
        if index >= RESERVOIR_SIZE:
            index = (sampler.random_state >> 32) * sampler.pulse_count >> 32
        if index < RESERVOIR_SIZE:
            fill_slot(sampler, &sampler.reservoir[index], search, frame, pulse)
    if is_pulse_open(search) and open_time_s != sampler.open_pulse.time_s:
        copy_waveform(&sampler.open_pulse, search, frame, open_time_s)
    return 0
