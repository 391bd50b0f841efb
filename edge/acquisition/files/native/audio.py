"""Read WAV, FLAC and AIFF files."""

from dataclasses import replace
from pathlib import Path

import soundfile

from edge.acquisition.files.table import BLOCK_VALUES, Table, concatenate_blocks, limit_value_count


def read_audio(path: Path) -> Table:
    """Return 16-bit samples as codes, and any others as fractions of the full scale."""
    with soundfile.SoundFile(path) as file:
        if not file.frames:
            raise ValueError("it has no samples")
        limit_value_count(path, file.frames * file.channels)
        dtype = "int16" if file.subtype == "PCM_16" else "float32"
        blocks = file.blocks(BLOCK_VALUES // file.channels, dtype=dtype, always_2d=True)
        table = Table.from_rows(concatenate_blocks(path, blocks))
        return replace(table, interval_s=1 / file.samplerate)
