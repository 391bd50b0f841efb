"""The numeric columns of a file, independent of its format."""

import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from edge.acquisition.files.columns import Column
from edge.common.files import RESERVED_DISK_BYTES
from edge.errors import InputError

MAX_COLUMNS = 64
"""A wider table is a matrix of counts or of segments."""
BLOCK_VALUES = 2**20
"""The size of one read from a library, which bounds memory."""
_MAX_CONVERTED_VALUES = 2**32
"""A small compressed file can declare any size, and its values are written to a temporary file."""
_MAX_BUFFERED_BYTES = 2**25
"""Larger tables are spooled to a temporary file, which bounds memory."""


@dataclass(frozen=True)
class Table:
    """The columns of a file with their values, or a count matrix."""

    columns: list[Column]
    arrays: dict[int, NDArray[Any]] = field(repr=False)
    """The values by column index. All have the same length, and may be memory-mapped."""
    interval_s: float | None = None
    """The sample interval, if the file states it."""
    matrix: NDArray[Any] | None = None
    """All values of a table wider than `MAX_COLUMNS`, in which case `columns` is empty."""
    channel_names: dict[float, str] = field(default_factory=dict)
    """The name of each channel ID, for a pulse list whose `channel` column holds text."""
    scales: dict[int, float] = field(default_factory=dict)
    """The factor that converts a column's values to its unit, by column index. The default is 1."""
    matrix_columns: list[Column] = field(default_factory=list)
    """The columns of `matrix`, if the file has headers."""
    matrix_unit: str | None = None
    is_transposed: bool = False
    """Whether the columns are the rows of the stored array."""
    segment_count: int = 0
    """The number of equally long segments that each column holds end to end, or 0 if continuous."""
    trigger_times_s: NDArray[np.float64] | None = None
    trigger_phases_deg: NDArray[np.float64] | None = None
    triggered_s: float | None = None
    """For the pulse list of a segmented capture with trigger times, the time that it covers."""

    @classmethod
    def from_rows(cls, values: NDArray[Any], columns: list[Column] | None = None) -> Self:
        """Wrap `values`, which has shape (row_count, column_count), without a copy."""
        if values.shape[1] > MAX_COLUMNS:
            return cls([], {}, matrix=values, matrix_columns=columns or [])
        columns = columns or [Column(index) for index in range(values.shape[1])]
        return cls(columns, {column.index: values[:, i] for i, column in enumerate(columns)})

    def __getitem__(self, column: Column) -> NDArray[Any]:
        return self.arrays[column.index]

    def __len__(self) -> int:
        return len(self[self.columns[0]]) if self.columns else 0


def is_real(values: NDArray[Any]) -> bool:
    """Return whether `values` has an integer, floating-point or boolean dtype."""
    return values.dtype.kind in "iufb"


def orient_channels(path: Path, values: NDArray[Any]) -> NDArray[Any]:
    """Return `values` with shape (sample_count, channel_count)."""
    if not is_real(values):
        raise InputError(f"{path} has dtype {values.dtype}. Save it as real numbers.")
    values = values.squeeze() if values.ndim > 2 else values
    if values.ndim > 2:
        raise InputError(f"{path} has shape {values.shape}. Save one column per channel.")
    values = values.reshape(-1, 1) if values.ndim < 2 or not values.size else values
    return values.T if len(values) < values.shape[1] and len(values) <= MAX_COLUMNS else values


def limit_value_count(path: Path, value_count: int) -> None:
    """Raise InputError if a file declares more values than its reader may convert."""
    if value_count > _MAX_CONVERTED_VALUES:
        raise InputError(
            f"{path} has {value_count:,} values, over the limit of {_MAX_CONVERTED_VALUES:,}. "
            "Split the recording."
        )


def concatenate_blocks(path: Path, blocks: Iterable[NDArray[Any]]) -> NDArray[Any]:
    """Concatenate one or more row blocks of `path`. A large result maps a temporary file."""
    buffered, size_bytes, remaining = [], 0, iter(blocks)
    for block in remaining:
        buffered.append(block)
        if (size_bytes := size_bytes + block.nbytes) > _MAX_BUFFERED_BYTES:
            break
    else:
        return np.concatenate(buffered)
    dtype, row_shape, directory = block.dtype, block.shape[1:], tempfile.gettempdir()
    with tempfile.TemporaryFile() as spool:
        for block in chain(buffered, remaining):
            if shutil.disk_usage(directory).free < RESERVED_DISK_BYTES:
                raise InputError(
                    f"{directory} has too little space to convert {path}. "
                    "Set TMPDIR to a larger disk."
                )
            spool.write(np.ascontiguousarray(block).data)
        spool.flush()
        return np.asarray(np.memmap(spool, dtype, "r")).reshape(-1, *row_shape)
