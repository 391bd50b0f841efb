"""Read National Instruments' LabVIEW Measurement files."""

from pathlib import Path

import lvm_read
import numpy as np

from edge.acquisition.files.channels import FileChannel, build_table
from edge.acquisition.files.table import Table
from edge.common.progress import log_message


def read_lvm(path: Path) -> Table:
    """Return the channels of `path`. Its segments are consecutive writes of one recording."""
    # `lvm_read.read` would load a pickle file that lies beside `path`.
    content = lvm_read.read_str(path.read_text("utf-8-sig", errors="replace"))
    segments = [content[index] for index in range(content["Segments"])]
    first = segments[0]
    if any(segment["Channel names"] != first["Channel names"] for segment in segments):
        raise ValueError("its segments have different channels")
    if first.get("X_Dimension", ["Time"])[0] not in ("Time", ""):
        raise ValueError(f"its horizontal axis is {first['X_Dimension'][0]}, not time")
    if len(segments) > 1:
        log_message(f"{path}: its {len(segments)} segments are joined without gaps.")
    data = np.concatenate([segment["data"] for segment in segments])
    interval_s = float(first.get("Delta_X", [1])[0])
    units = first.get("Y_Unit_Label", [])
    # The settings of a channel are above its column, and the first column has none.
    offset = 0 if content.get("X_Columns") == "No" else 1
    channels = []
    for index, (name, values) in enumerate(zip(first["Channel names"], data.T, strict=False)):
        if name == "X_Value" and index == 0 and len(segments) == 1 and 0 <= interval_s < 1:
            # Delta_X is rounded to six decimals, so the times give a more exact rate.
            channels.append(FileChannel("time", values, unit="s"))
        elif name not in ("X_Value", "Comment") and not np.isnan(values).all():
            unit = units[index - offset] if index - offset < len(units) else ""
            has_times = bool(channels) and channels[0].name == "time"
            is_stated = 0 < interval_s < 1 and not has_times
            channels.append(FileChannel(name, values, interval_s if is_stated else None, unit))
    return build_table(path, channels)
