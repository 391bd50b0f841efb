"""Select the reader for a file, and decide whether it holds samples, pulses or counts."""

import re
from dataclasses import replace
from pathlib import Path

from edge.acquisition.files.binary import read_raw
from edge.acquisition.files.columns import parse_header
from edge.acquisition.files.formats import (
    HEAD_BYTES,
    MAX_FILE_BYTES,
    identify_format,
    read_format,
)
from edge.acquisition.files.layout import interpret_layout
from edge.acquisition.files.options import FileOptions
from edge.acquisition.files.pulse_list import infer_pulse_columns
from edge.acquisition.files.segments import interpret_segments
from edge.acquisition.files.table import Table
from edge.common.progress import log_message
from edge.errors import InputError

_CONTROL_BYTE = re.compile(rb"[\0-\x08\x0e-\x1f]")
_NUMERIC_LINES = re.compile(rb"([\r\n][-+. \t]*\d[-+.,;\deE \t]*\r?(?=[\r\n])){3}")
_LIST_PART = re.compile(r"(?P<stem>.+[-_])(?P<part>A|P|Ti)(?P<suffix>\.(?i:txt|csv))")
_LIST_HEADERS = {"A": "amplitude", "P": "phase_deg", "Ti": "time_s"}
"""The column that each file of a split pulse list holds, by the end of its name."""


def open_table(path: Path, options: FileOptions) -> Table:
    """Read `path` according to its content and `options`. Raise InputError if it is unusable.

    Triggered segments become a pulse list, and a count matrix is resampled to the usual pattern.
    """
    headers = options.columns.split(",") if options.columns else []
    table = interpret_layout(path, _read_file(path, options, len(headers) or 1), options)
    if table.matrix is not None:
        return table
    is_waveform = options.sample_rate_hz or options.signal or options.reference
    if not is_waveform and not table.segment_count:
        table = _join_list_parts(path, table)
    if headers:
        if len(headers) != len(table.columns):
            raise InputError(
                f"--columns names {len(headers)} columns, but {path} has {len(table.columns)} "
                "numeric columns. Name each of them."
            )
        pairs = zip(table.columns, headers, strict=True)
        table = replace(table, columns=[parse_header(c.index, name, c.unit) for c, name in pairs])
    if table.segment_count:
        return interpret_segments(path, table, options)
    return table if headers or is_waveform or table.interval_s else infer_pulse_columns(path, table)


def _read_file(path: Path, options: FileOptions, channel_count: int = 1) -> Table:
    size_bytes = path.stat().st_size
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device. Save the recording to a file.")
    if not size_bytes:
        raise InputError(f"{path} is empty. Export it again.")
    if size_bytes > MAX_FILE_BYTES:
        raise InputError(f"{path} exceeds the limit of 1 TiB. Split the recording.")
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    is_text = bool(not _CONTROL_BYTE.search(head) and _NUMERIC_LINES.search(head))
    # With --skip-bytes, the user states the layout of a file that only its name identifies.
    file_format = identify_format(path, head, trust_suffix=not (is_text or options.skip_bytes))
    if options.dtype:
        if not file_format and (options.skip_bytes or not is_text):
            return read_raw(path, options.dtype, channel_count, options.skip_bytes)
        name = file_format.name if file_format else "text"
        log_message(f"{path}: --dtype is ignored, because the format is recognized as {name}.")
    if file_format:
        return read_format(path, file_format)
    # The text reader's dependencies are slow to import.
    from edge.acquisition.files.text import read_text

    return read_text(path)


def _join_list_parts(path: Path, table: Table) -> Table:
    """Return the pulse list of `NAME-A`, `NAME-P` and `NAME-Ti` if `path` is one, else `table`."""
    match = _LIST_PART.fullmatch(path.name)
    if not match or len(table.columns) != 1 or table.interval_s:
        return table
    paths = {
        header: part_path
        for part, header in _LIST_HEADERS.items()
        if (part_path := path.with_name(match["stem"] + part + match["suffix"])).is_file()
    }
    if not {"amplitude", "phase_deg"} <= paths.keys():
        return table
    columns, arrays = [], {}
    for index, (header, part_path) in enumerate(paths.items()):
        part_table = interpret_layout(
            part_path, _read_file(part_path, FileOptions()), FileOptions()
        )
        if len(part_table.columns) != 1 or len(part_table) != len(table):
            raise InputError(
                f"{part_path} must hold one value for each of the {len(table)} pulses of {path}."
            )
        columns.append(parse_header(index, header, part_table.columns[0].unit))
        arrays[index] = part_table[part_table.columns[0]]
    log_message(f"{', '.join(p.name for p in paths.values())} are read as one pulse list.")
    return Table(columns, arrays)
