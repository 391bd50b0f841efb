"""Read Parquet files."""

from pathlib import Path

import arro3.io
import numpy as np
from arro3.core import DataType

from edge.acquisition.files.channels import FileChannel, build_table
from edge.acquisition.files.isolation import call_isolated
from edge.acquisition.files.table import Table

_MAX_VALUES = 2**27
"""The limit on rows times columns, which are loaded into memory."""
_MAX_MEMORY_BYTES = 2**32
_BATCH_ROWS = 2**16


def read_parquet(path: Path) -> Table:
    """Return the numeric columns of `path`, and the names in a text column `channel`."""
    return call_isolated(_load_table, path, max_bytes=_MAX_MEMORY_BYTES)


def _load_table(path: Path) -> Table:
    batches, value_count = [], 0
    for batch in arro3.io.read_parquet(str(path), batch_size=_BATCH_ROWS):
        batches.append(batch)
        if (value_count := value_count + batch.num_rows * batch.num_columns) > _MAX_VALUES:
            raise MemoryError
    channels, channel_names = [], {}
    for index, field in enumerate(batches[0].schema if batches else []):
        arrays, name = [batch.column(index) for batch in batches], field.name
        if name.startswith("__index_level_") and not DataType.is_floating(field.type):
            continue
        if DataType.is_numeric(field.type) or DataType.is_boolean(field.type):
            # Only a Python list represents nulls, which become NaN.
            parts = [
                np.array(a.to_pylist(), float) if a.null_count else a.to_numpy() for a in arrays
            ]
            channels.append(FileChannel(name, np.concatenate(parts)))
        elif DataType.is_timestamp(field.type) or DataType.is_duration(field.type):
            ticks = np.concatenate([array.cast(DataType.int64()).to_numpy() for array in arrays])
            channels.append(FileChannel(name, ticks - ticks.min(), unit=field.type.time_unit))
        elif name.lower() == "channel":
            labels = [str(label) for array in arrays for label in array.to_pylist()]
            names, indices = np.unique(labels, return_inverse=True)
            channel_names = {-1.0 - i: str(label) for i, label in enumerate(names)}
            channels.append(FileChannel(name, -1.0 - indices))
    table = build_table(path, channels)
    table.channel_names.update(channel_names)
    return table
