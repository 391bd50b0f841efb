"""Read NumPy files and raw binary samples. All but `.npz` are memory-mapped."""

from dataclasses import replace
from pathlib import Path
from tokenize import TokenError

import numpy as np

from edge.acquisition.files.columns import parse_header
from edge.acquisition.files.table import Table, is_real, orient_channels
from edge.acquisition.files.variables import MAX_LOADED_VALUES, build_variable_table, is_real_matrix
from edge.errors import InputError


def read_npy(path: Path) -> Table:
    """Map a `.npy` file. The fields of a structured array become named columns."""
    try:
        values = np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except ValueError, TypeError, OverflowError, SyntaxError, TokenError:
        raise InputError(
            f"{path} is not a valid numeric .npy array. Save it again with numpy.save."
        ) from None
    if (names := values.dtype.names) and values.ndim == 1:
        fields = [name for name in names if is_real(values[name]) and values[name].ndim == 1]
        columns = [parse_header(index, name) for index, name in enumerate(fields)]
        return Table(columns, dict(enumerate(values[name] for name in fields)))
    rows = orient_channels(path, values)
    return replace(Table.from_rows(rows), is_transposed=len(rows) != len(np.atleast_1d(values)))


def read_npz(path: Path) -> Table:
    """Load the arrays of a `.npz` file, like the variables of a MATLAB file."""
    with np.load(path) as archive:
        if sum(member.file_size for member in archive.zip.infolist()) > MAX_LOADED_VALUES:
            raise MemoryError
        arrays = {name: array for name, array in archive.items() if is_real_matrix(array)}
    return build_variable_table(path, arrays)


def read_raw(path: Path, dtype_name: str, channel_count: int, skip_bytes: int) -> Table:
    """Map the interleaved samples that follow a header of `skip_bytes`."""
    try:
        dtype = np.dtype(dtype_name)
    except TypeError, ValueError, SyntaxError:
        dtype = None
    if dtype is None or dtype.kind not in "iuf":
        raise InputError(
            f"--dtype {dtype_name} is not a sample type. Use a NumPy type such as int8, uint8, "
            "int16, float32, or '>i2' for big-endian int16."
        )
    size_bytes = path.stat().st_size - skip_bytes
    row_count, excess_bytes = divmod(size_bytes, channel_count * dtype.itemsize)
    if row_count < 1 or excess_bytes:
        raise InputError(
            f"{path} does not hold whole rows of {channel_count} × {dtype_name}. "
            "Check --dtype, --columns and --skip-bytes."
        )
    values = np.memmap(path, dtype, mode="r", offset=skip_bytes, shape=(row_count, channel_count))
    return Table.from_rows(np.asarray(values))
