"""Detection of bursts: runs of samples beyond the trigger level that have only short gaps.

Most blocks of a frame stay within the trigger level, and cost one memory-bound pass. The others
are converted to bit masks, so that finding the edges of a burst needs no branch per sample. Each
stage appends to a list without a branch, because the positions of pulses are unpredictable.
"""

from libc.stdint cimport uint8_t, uint64_t
from libc.string cimport memcpy, memset

from cext._simd cimport (
    CodeRange, all_in_range, code_t, count_leading_zeros, count_set_bits, count_trailing_zeros,
    is_out_of_range, pack_flags, vectorized,
)


cdef enum:
    FRAME_SIZE = 65536
    BLOCK_SIZE = 256
    WORD_BITS = 64
    MAX_BLOCKS = FRAME_SIZE >> 8
    MAX_WORDS = FRAME_SIZE >> 6
    STREAM_COUNT = 4  # The CPU prefetches this many interleaved streams faster than one.
    GAP_LIMIT = 63  # The largest `max_gap`: a shift must be less than WORD_BITS.
    LEFT_MARGIN = 32  # Samples before a burst that later stages read.
    RIGHT_MARGIN = 48  # Samples after a burst that later stages read.


cdef struct Bursts:
    # 255 for each block that has a sample outside `scanned_range`, and otherwise 0.
    uint8_t is_active[MAX_BLOCKS]
    CodeRange scanned_range
    # Pairs of indices: the first sample of a burst, and its last sample plus `max_gap`.
    int edges[(FRAME_SIZE >> 1) + WORD_BITS]
    int edge_count


cdef inline vectorized pdw_scan_blocks(
    const code_t *codes, int count, CodeRange noise_range, Bursts *bursts
) noexcept nogil:
    """Flag the blocks among `count` codes that leave `noise_range`. It reads whole blocks."""
    cdef int stream, step, block, block_count = (count + BLOCK_SIZE - 1) // BLOCK_SIZE
    cdef int step_count = (block_count + STREAM_COUNT - 1) // STREAM_COUNT
    memset(bursts.is_active, 0, MAX_BLOCKS)
    for step in range(step_count):
        for stream in range(STREAM_COUNT):
            block = min(stream * step_count + step, block_count - 1)
            bursts.is_active[block] = (
                all_in_range(codes + block * BLOCK_SIZE, BLOCK_SIZE, noise_range) - 1
            )
    bursts.scanned_range = noise_range


cdef inline int *append_edges(int *edges, uint64_t word, int start) noexcept nogil:
    """Append `start` plus the index of each set bit of `word`, and return the new end.

    Entries are written four at a time, even past the end, which is faster than a branch per bit.
    """
    cdef int *end = edges + count_set_bits(word)
    cdef int i
    while True:
        for i in range(4):
            edges[i] = start + count_trailing_zeros(word | (1ULL << 63))
            word &= word - 1
        edges += 4
        if edges >= end:
            return end


cdef inline vectorized pdw_find_bursts(
    const code_t *codes, int count, CodeRange noise_range, int max_gap, Bursts *bursts
) noexcept nogil:
    """Find the bursts in the active blocks. `noise_range` must contain the scanned range."""
    cdef uint8_t[BLOCK_SIZE] is_triggered
    cdef uint64_t[MAX_WORDS] masks, dilated_masks
    cdef int[MAX_WORDS] word_starts
    cdef uint64_t blocks, mask, toggles
    cdef int group, start, i, shift, word_count = 0, dilation = 1, stop = -1
    cdef int *edges = bursts.edges
    cdef bint joins
    for group in range(MAX_BLOCKS // WORD_BITS):
        blocks = pack_flags(&bursts.is_active[WORD_BITS * group])
        while blocks:
            start = (WORD_BITS * group + count_trailing_zeros(blocks)) * BLOCK_SIZE
            blocks &= blocks - 1
            for i in range(BLOCK_SIZE):
                is_triggered[i] = 255 if is_out_of_range((codes + start)[i], noise_range) else 0
            for i in range(count - start, BLOCK_SIZE):
                is_triggered[i] = 0
            for i in range(BLOCK_SIZE // WORD_BITS):
                mask = masks[word_count] = pack_flags(is_triggered + WORD_BITS * i)
                word_starts[word_count] = start + WORD_BITS * i
                word_count += mask != 0

    # Dilating each set bit to `max_gap` bits turns the part of a burst in a word into one run.
    memcpy(dilated_masks, masks, word_count * sizeof(uint64_t))
    while dilation < max_gap:
        shift = min(dilation, max_gap - dilation)
        for i in range(word_count):
            dilated_masks[i] |= dilated_masks[i] << shift
        dilation += shift

    for i in range(word_count):
        mask, start = dilated_masks[i], word_starts[i]
        # A run that continues the previous burst has no start, and replaces that burst's stop.
        joins = start + count_trailing_zeros(mask) <= stop
        toggles = mask ^ (mask << 1)
        edges = append_edges(edges - joins, toggles & (toggles - joins), start)
        edges += mask >> (WORD_BITS - 1)
        stop = start + WORD_BITS - 1 - count_leading_zeros(masks[i]) + max_gap
        (edges - 1)[0] = stop
    bursts.edge_count = edges - bursts.edges
