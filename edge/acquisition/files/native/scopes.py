"""Read oscilloscopes' own formats through RigolWFM, which has parsers for several vendors.

Its common interface omits segments and some units, so the formats that have them are read through
the underlying parsers.
"""

import io
import re
from collections import defaultdict
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from RigolWFM import Wfm, isf
from RigolWFM.agilent_agxx_bin import AgilentAgxxBin
from RigolWFM.lecroy_2_3_be_trc import Lecroy23BeTrc
from RigolWFM.lecroy_2_3_le_trc import Lecroy23LeTrc
from RigolWFM.tektronix_wfm_001_be_wfm import TektronixWfm001BeWfm
from RigolWFM.tektronix_wfm_001_le_wfm import TektronixWfm001LeWfm
from RigolWFM.tektronix_wfm_002_be_wfm import TektronixWfm002BeWfm
from RigolWFM.tektronix_wfm_002_le_wfm import TektronixWfm002LeWfm

from edge.acquisition.files.channels import FileChannel, build_table
from edge.acquisition.files.formats import find_header_path
from edge.acquisition.files.table import Table
from edge.errors import InputError

_LECROY_BYTE_ORDER_OFFSET = 34
_TEKTRONIX_DTYPES = ("i2", "i4", "u4", "u8", "f4", "f8", "u1", "i1")
"""The sample type for each value of the header's `format`."""
_TEKTRONIX_VECTOR_TYPE = 2
"""The header's `data_type` for analog samples."""


def read_scope(path: Path) -> Table:
    """Read any format that RigolWFM detects."""
    # The library prints its warnings, which would corrupt JSON output.
    with redirect_stdout(io.StringIO()):
        waveform = Wfm.from_file(str(find_header_path(path)))
    channels = [
        FileChannel(c.name.replace(" ", ""), c.volts, c.seconds_per_point, c.unit.name)
        for c in waveform.channels
        if c.enabled and c.volts is not None
    ]
    return build_table(path, channels)


def read_isf(path: Path) -> Table:
    """Read Tektronix's `.isf`."""
    with path.open("rb") as file:
        header = file.read(4096).partition(b":CURV")[0].decode(errors="replace")
    # The library would average the envelope, and would take any samples for signed integers.
    if re.search(r"PT_F(MT)? ENV", header):
        raise _make_peak_detect_error(path)
    if re.search(r"BN_F(MT)? [RF]P|ENC(DG)? ASC|BYT_NR? [48]", header):
        raise ValueError("the samples are not signed 8-bit or 16-bit integers")
    units = dict(re.findall(r'([XY])UN(?:IT)? "([^"]*)"', header))
    _require_time_axis(path, units.get("X", "s"))
    trace = isf.from_file(str(path)).header
    channel = FileChannel("", trace.channel_data[0], trace.x_increment, units.get("Y", ""))
    return build_table(path, [channel])


def read_lecroy(path: Path) -> Table:
    """Read LeCroy's `.trc`, which can hold a sequence of segments."""
    data = path.read_bytes()
    data = data[data.index(b"WAVEDESC") :]
    if b"LECROY_1_0" in data[:32]:
        return read_scope(path)
    is_little_endian = data[_LECROY_BYTE_ORDER_OFFSET] == 1
    trace = (Lecroy23LeTrc if is_little_endian else Lecroy23BeTrc).from_bytes(data)
    header = trace.wavedesc
    _require_time_axis(path, _decode_text(header.hor_unit))
    dtype = ("<" if is_little_endian else ">") + ("i2" if header.is_16bit else "i1")
    codes = np.frombuffer(trace.wave_array_1, dtype, header.wave_array_count)
    unit = _decode_text(header.vert_unit)
    channel = FileChannel("", codes, header.horiz_interval, unit, header.vertical_gain)
    times_s = [entry.trigger_time for entry in trace.trigtime_array or []]
    return _add_segments(
        build_table(path, [channel]), len(times_s) or header.subarray_count, times_s
    )


def read_tektronix(path: Path) -> Table:
    """Read Tektronix's `.wfm`, which can hold FastFrame segments."""
    data = path.read_bytes()
    is_little_endian = data[0] == 0x0F
    if is_first_version := data[3:10] == b"WFM#001":
        parser = TektronixWfm001LeWfm if is_little_endian else TektronixWfm001BeWfm
    else:
        parser = TektronixWfm002LeWfm if is_little_endian else TektronixWfm002BeWfm
    trace = parser.from_bytes(data)
    header, frame_count = trace.wfm_header, trace.static_file_info.n_fast_frames_minus_1 + 1
    vertical, horizontal, curve = header.exp_dim1, header.imp_dim1, header.curve
    if header.data_type != _TEKTRONIX_VECTOR_TYPE or b"IQ_centerFrequency" in data[-4096:]:
        raise ValueError("it holds no analog waveform")
    if is_first_version and frame_count > 1:
        raise ValueError("FastFrame is not supported in version WFM#001")
    _require_time_axis(path, _decode_text(horizontal.units))
    frames = np.frombuffer(trace.curve_buffer, np.uint8).reshape(frame_count, -1)
    frames = frames[:, curve.data_start_offset : curve.postcharge_start_offset]
    specs = [header.update_spec, *(trace.frame_update_specs if frame_count > 1 else [])]
    if frame_count > 1 and header.summary_frame_type:
        # The last frame is the average or the envelope of the others.
        frames, specs = frames[:-1], specs[:-1]
    dtype = ("<" if is_little_endian else ">") + _TEKTRONIX_DTYPES[vertical.format]
    codes, unit = frames.ravel().view(dtype), _decode_text(vertical.units)
    channel = FileChannel("", codes, horizontal.dim_scale, unit, vertical.dim_scale)
    times_s = [(spec.gmt_sec - specs[0].gmt_sec) + spec.frac_sec for spec in specs]
    return _add_segments(build_table(path, [channel]), len(frames), times_s)


def read_keysight(path: Path) -> Table:
    """Read Keysight's or Agilent's `.bin`, which has a record for each channel and segment."""
    records: defaultdict[str, list[Any]] = defaultdict(list)
    for record in AgilentAgxxBin.from_bytes(path.read_bytes()).waveforms:
        buffer_types = [buffer.data_header.buffer_type for buffer in record.buffers]
        if AgilentAgxxBin.BufferTypeEnum.maximum_float32 in buffer_types:
            raise _make_peak_detect_error(path)
        is_spectrum = record.wfm_header.x_units == AgilentAgxxBin.UnitEnum.hz
        if buffer_types == [AgilentAgxxBin.BufferTypeEnum.normal_float32] and not is_spectrum:
            records[record.wfm_header.waveform_label.strip()].append(record)
    channels = []
    for label, segments in records.items():
        header = segments[0].wfm_header
        values = np.stack([np.frombuffer(s.buffers[0].data_raw, "<f4") for s in segments]).ravel()
        unit = "V" if header.y_units == AgilentAgxxBin.UnitEnum.v else ""
        name = f"CH{label}" if label.isdigit() else label
        channels.append(FileChannel(name, values, header.x_increment, unit))
    table = build_table(path, channels)
    times_s = [segment.wfm_header.time_tag for segment in max(records.values(), key=len)]
    return _add_segments(table, len(times_s), times_s)


def _add_segments(table: Table, count: int, times_s: list[float]) -> Table:
    if count <= 1:
        return table
    return replace(table, segment_count=count, trigger_times_s=np.array(times_s))


def _decode_text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="replace")


def _require_time_axis(path: Path, unit: str) -> None:
    if unit.strip().lower() not in ("s", ""):
        raise InputError(f"{path} has a horizontal axis in {unit!r}. Save a waveform against time.")


def _make_peak_detect_error(path: Path) -> InputError:
    return InputError(
        f"{path} holds an envelope of minima and maxima, in which pulses cannot be detected. "
        "Acquire in sample mode."
    )
