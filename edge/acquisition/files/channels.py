"""Build a table from the channels that a library has read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from edge.acquisition.files.columns import parse_header
from edge.acquisition.files.table import Table
from edge.acquisition.files.units import parse_unit
from edge.common.progress import log_message
from edge.errors import InputError


@dataclass(frozen=True)
class FileChannel:
    """One channel of a file. `values` times `scale` are in `unit`, apart from an offset."""

    name: str
    values: NDArray[Any]
    interval_s: float | None = None
    unit: str = ""
    scale: float = 1.0


def build_table(path: Path, channels: list[FileChannel]) -> Table:
    """Return the longest of `channels`, and all others that have its length and time base."""
    if not channels:
        raise InputError(f"{path} holds no analog samples. Save a waveform with its samples.")
    longest = max(channels, key=lambda channel: (len(channel.values), channel.interval_s or 0))
    selected, omitted = [], []
    for channel in channels:
        has_interval = channel.interval_s in (None, longest.interval_s)
        if has_interval and len(channel.values) == len(longest.values):
            selected.append(channel)
        else:
            omitted.append(channel.name)
    if omitted:
        log_message(f"{path}: omitted {', '.join(omitted[:20])}, for another length or rate.")
    return Table(
        [parse_header(i, c.name, parse_unit(c.unit)) for i, c in enumerate(selected)],
        dict(enumerate(channel.values for channel in selected)),
        longest.interval_s,
        scales=dict(enumerate(channel.scale for channel in selected)),
    )
