"""Input and output buffers of the streaming kernels, usable without the GIL."""

from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_FORMAT, PyBuffer_Release, PyObject_GetBuffer
from libc.stdlib cimport realloc
from posix.unistd cimport _SC_PAGESIZE, sysconf


cdef extern from * nogil:
    """
    #include <sys/mman.h>
    #ifdef MADV_HUGEPAGE
    #define pdw_request_huge_pages(address, size) madvise(address, size, MADV_HUGEPAGE)
    #else
    #define pdw_request_huge_pages(address, size) 0
    #endif
    """
    int request_huge_pages "pdw_request_huge_pages"(void *page, size_t size)


cdef enum:
    MIN_HUGE_BYTES = 1 << 22  # NumPy requests huge pages from the same size on.
    # Unwritten pages take no memory, and the allocator resizes this much without copying it.
    MIN_HUGE_RESERVE_BYTES = 1 << 26


cdef inline int get_code_buffer(codes, Py_buffer *view) except -1:
    """Acquire the buffer of `codes`, which the caller must release.

    This is much faster than a fused memoryview, which matters for small chunks.
    """
    PyObject_GetBuffer(codes, view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)
    if view.ndim != 1 or view.format[0] not in b"bh":
        actual = f"{view.ndim}-D with buffer format {view.format.decode()!r}"
        PyBuffer_Release(view)
        raise TypeError(f"codes must be a contiguous 1-D array of int8 or int16, got {actual}")
    return 0


cdef struct DynamicArray:
    char *data
    size_t count
    size_t capacity


cdef inline int reserve_items(DynamicArray *array, size_t extra, size_t item_bytes) except -1 nogil:
    """Grow `array` so that `extra` more items fit."""
    cdef size_t capacity = 2 * (array.count + extra)
    cdef size_t page_offset
    cdef char *data
    if array.count + extra > array.capacity:
        if capacity * item_bytes >= MIN_HUGE_BYTES:
            capacity = max(capacity, <size_t>MIN_HUGE_RESERVE_BYTES // item_bytes)
        data = <char *>realloc(array.data, capacity * item_bytes)
        if data == NULL:
            raise MemoryError
        array.data, array.capacity = data, capacity
        if capacity * item_bytes >= MIN_HUGE_BYTES:
            # Otherwise the faults of small pages add a tenth to the cost of a pulse.
            page_offset = <size_t>data % sysconf(_SC_PAGESIZE)
            request_huge_pages(data - page_offset, capacity * item_bytes + page_offset)
    return 0
