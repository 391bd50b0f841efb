"""Read National Instruments' TDMS files."""

from pathlib import Path

from nptdms import TdmsFile

from edge.acquisition.files.channels import FileChannel, build_table
from edge.acquisition.files.table import BLOCK_VALUES, Table, concatenate_blocks, limit_value_count


def read_tdms(path: Path) -> Table:
    """Return the numeric channels of all groups, scaled as the file specifies."""
    with TdmsFile.open(path) as file:
        sources = [
            channel
            for group in file.groups()
            for channel in group.channels()
            if len(channel) and channel.dtype.kind in "iuf"
        ]
        limit_value_count(path, sum(map(len, sources)))
        has_unique_names = len({source.name for source in sources}) == len(sources)
        channels = []
        for source in sources:
            starts = range(0, len(source), BLOCK_VALUES)
            values = concatenate_blocks(path, (source.read_data(i, BLOCK_VALUES) for i in starts))
            name = source.name if has_unique_names else f"{source.group_name}.{source.name}"
            # LabVIEW writes an increment of 1 for data without a time base.
            interval_s = source.properties.get("wf_increment", 1)
            unit = str(source.properties.get("unit_string", ""))
            channels.append(
                FileChannel(name, values, None if interval_s == 1 else interval_s, unit)
            )
    return build_table(path, channels)
