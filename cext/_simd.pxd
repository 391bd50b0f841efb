"""Compiler support for the kernels, whose plain loops are vectorized automatically."""

from libc.math cimport ceil, floor
from libc.stdint cimport int8_t, int16_t, uint8_t, uint16_t, uint64_t


cdef extern from * nogil:
    """
    #if __GNUC__ >= 12
    #define PDW_AVX2 "arch=x86-64-v3"  /* This adds the faster bit scans of BMI. */
    #else
    #define PDW_AVX2 "avx2"
    #endif
    #if defined(__x86_64__) && defined(__GLIBC__)
    #define PDW_VECTORIZED __attribute__((target_clones(PDW_AVX2, "sse4.2", "default"), flatten))
    #else
    #define PDW_VECTORIZED __attribute__((noinline, flatten))
    #endif
    #ifdef __SSE2__
    #include <emmintrin.h>
    #define pdw_pack_16(flags) _mm_movemask_epi8(_mm_loadu_si128((const __m128i *)(flags)))
    #else
    static inline int pdw_pack_16(const unsigned char *flags) {
        /* The product gathers one bit of each byte in the top byte. */
        unsigned long long words[2], bits = 0x8040201008040201, ones = 0x0101010101010101;
        __builtin_memcpy(words, flags, 16);
        return (words[0] & bits) * ones >> 56 | (words[1] & bits) * ones >> 56 << 8;
    }
    #endif
    #pragma GCC diagnostic ignored "-Wattributes"
    #define pdw_prefetch(address) __builtin_prefetch(address, 0, 2)
    """
    # This return type adds clones of a function for AVX2 and SSE4.2. The loader selects one.
    ctypedef void vectorized "PDW_VECTORIZED void"

    # A pointer to floats that no other pointer accesses. Without this, int8 codes might alias them.
    ctypedef float *output_floats "float *__restrict__"

    int count_trailing_zeros "__builtin_ctzll"(uint64_t word)
    int count_leading_zeros "__builtin_clzll"(uint64_t word)
    # No compiler derives x86's instruction for this from a loop.
    unsigned int pack_16_flags "pdw_pack_16"(const uint8_t *flags)
    int count_set_bits "__builtin_popcountll"(uint64_t word)
    # Prefetches into the L2 cache, which is large enough for a frame.
    void prefetch "pdw_prefetch"(const void *address)


ctypedef fused code_t:
    int8_t
    int16_t

cdef enum:
    CACHE_LINE_BYTES = 64


# The codes from `low` to `low + width`. With wrap-around, one comparison tests both ends.
cdef struct CodeRange:
    int low
    int width


cdef inline CodeRange make_range(double center, double radius, int code_bytes) noexcept nogil:
    """Return the representable codes within `radius` of `center`."""
    cdef double limit = 128 if code_bytes == 1 else 32768
    cdef double low = max(ceil(center - radius), -limit)
    cdef double high = min(floor(center + radius), limit - 1)
    return CodeRange(low=<int>low, width=<int>max(high - low, 0.0))


cdef inline bint contains_range(CodeRange outer, CodeRange inner) noexcept nogil:
    return outer.low <= inner.low and inner.low + inner.width <= outer.low + outer.width


cdef inline uint64_t pack_flags(const uint8_t *flags) noexcept nogil:
    """Pack 64 bytes of 0 or 255 into one word, with `flags[0]` as the lowest bit."""
    cdef uint64_t word = 0
    cdef int i
    for i in range(4):
        word |= <uint64_t>pack_16_flags(flags + 16 * i) << (16 * i)
    return word


cdef inline bint is_out_of_range(code_t code, CodeRange bounds) noexcept nogil:
    # x86 has only signed vector comparisons, so the range is moved to the most negative code.
    cdef int min_code = -128 if sizeof(code_t) == 1 else -32768
    return <code_t>(code - <code_t>(bounds.low - min_code)) > <code_t>(bounds.width + min_code)


cdef inline bint all_in_range(
    const code_t *codes, Py_ssize_t count, CodeRange bounds
) noexcept nogil:
    cdef Py_ssize_t i
    cdef uint8_t max_offset_8 = 0
    cdef uint16_t max_offset_16 = 0
    for i in range(count):
        if code_t is int8_t:
            max_offset_8 = max(max_offset_8, <uint8_t>(codes[i] - bounds.low))
        else:
            max_offset_16 = max(max_offset_16, <uint16_t>(codes[i] - bounds.low))
    return max_offset_16 + max_offset_8 <= bounds.width
