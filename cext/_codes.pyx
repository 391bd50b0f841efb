"""The conversion loops behind `cext.codes`."""

from libc.math cimport rint, rintf
from libc.stdint cimport int8_t, int16_t

from cext._simd cimport vectorized

ctypedef fused real_t:
    float
    double

ctypedef fused sample_t:
    int8_t
    int16_t
    float
    double


cdef vectorized pdw_quantize(
    const real_t *values, Py_ssize_t count, real_t zero, real_t gain, real_t limit, int16_t *out
) noexcept nogil:
    cdef Py_ssize_t i
    cdef real_t scaled
    for i in range(count):
        scaled = (values[i] - zero) * gain
        scaled = scaled if scaled < limit else limit
        scaled = scaled if scaled > -limit else -limit
        if real_t is float:
            out[i] = <int16_t><int>rintf(scaled)
        else:
            out[i] = <int16_t><int>rint(scaled)


cdef vectorized pdw_deinterleave(
    const sample_t *values, Py_ssize_t count, sample_t *out
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        out[i] = values[2 * i]


def quantize(const real_t[::1] values, double zero, double gain, double limit, int16_t[::1] out):
    """Fill `out` with (`values` − `zero`) × `gain`, clipped to ±`limit` and rounded."""
    cdef Py_ssize_t count = values.shape[0]
    with nogil:
        pdw_quantize(&values[0], count, <real_t>zero, <real_t>gain, <real_t>limit, &out[0])


def deinterleave(const sample_t[:] values, sample_t[::1] out):
    """Copy `values`, whose stride must be two items, to `out`."""
    with nogil:
        pdw_deinterleave(&values[0], values.shape[0], &out[0])
