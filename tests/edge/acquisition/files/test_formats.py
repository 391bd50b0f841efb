"""Native formats are recognized by content, and give the samples that were written."""

import gzip
import struct
import sys
import zipfile

import arro3.core
import arro3.io
import h5py
import nptdms
import numpy as np
import pytest
import soundfile
from scipy.io import savemat

from edge.acquisition.files.options import FileOptions
from edge.acquisition.files.reader import open_table
from edge.analysis import measure_file
from edge.config.meter import MeterSettings
from edge.errors import InputError
from tests.support.signals import embed_in_noise, make_damped_sine

RATE_HZ = 500e3
PEAKS_MV = [40, -60, 80, 50]
SHAPES = [peak_mv * make_damped_sine(RATE_HZ, 60e3, 15e-6) for peak_mv in PEAKS_MV]
CODES = np.rint(embed_in_noise(SHAPES, 1000, np.random.default_rng(0), 1.5)).astype(np.int16)
"""One code is 1 mV."""
TRIGGER_TIMES_S = [0.0, 0.005, 0.0325, 0.075]


def measure(path, **options):
    return list(measure_file(path, FileOptions(**options), MeterSettings(supply_hz=50)))


def write_lecroy(path, times_s=(), order="<"):
    header = bytearray(b"WAVEDESC".ljust(16, b"\0") + b"LECROY_2_3".ljust(330, b"\0"))
    struct.pack_into(f"{order}hhi", header, 32, 1, order == "<", 346)
    struct.pack_into(f"{order}i8xi", header, 48, 16 * len(times_s), CODES.nbytes)
    struct.pack_into(f"{order}i24xi8xf", header, 116, len(CODES), len(times_s) or 1, 1e-3)
    struct.pack_into(f"{order}f16xc47xc", header, 176, 1 / RATE_HZ, b"V", b"S")
    triggers = b"".join(struct.pack(f"{order}dd", time_s, 0) for time_s in times_s)
    path.write_bytes(b"#9000000000" + header + triggers + CODES.astype(f"{order}i2").tobytes())


def write_tektronix(path, times_s=(0.0,)):
    count, frame_bytes = len(times_s), CODES.nbytes // len(times_s)
    header = bytearray(b"\x0f\x0f:WFM#003".ljust(838, b"\0"))
    struct.pack_into("<Bi52xI", header, 15, 2, 838 + 54 * (count - 1), count - 1)
    struct.pack_into("<i", header, 122, 2)
    struct.pack_into("<d12xc", header, 168, 1e-3, b"V")
    struct.pack_into("<d12xc", header, 488, 1 / RATE_HZ, b"s")
    specs = [struct.pack("<12xdi", (0.99 + t) % 1, 10**9 + int(0.99 + t)) for t in times_s]
    curve = struct.pack("<18x3I", *[frame_bytes] * 3)
    header[784:] = specs[0] + curve
    path.write_bytes(header + b"".join(specs[1:]) + curve * (count - 1) + CODES.tobytes())


def write_keysight(path, times_s=(0.0,)):
    body = b""
    for index, values in enumerate((CODES / 1000).astype("<f4").reshape(len(times_s), -1)):
        body += struct.pack("<4I16xd8x2I", 140, 1, 1, len(values), 1 / RATE_HZ, 2, 1)
        body += struct.pack("<56x16sdI", b"1", times_s[index], index)
        body += struct.pack("<IHHI", 12, 1, 4, values.nbytes) + values.tobytes()
    path.write_bytes(b"AG10" + struct.pack("<II", len(body) + 12, len(times_s)) + body)


def write_rigol(path):
    """Rigol's `.bin` is a variant of Keysight's format."""
    write_keysight(path)
    path.write_bytes(b"RG01" + path.read_bytes()[4:])


def write_keysight_hdf5(path, times_s=(0.0,)):
    with h5py.File(path, "w") as file:
        group = file.create_group("Waveforms/Channel 1")
        group.attrs.update(XInc=1 / RATE_HZ, YInc=1e-3, YUnits=np.bytes_("Volt"))
        for index, codes in enumerate(CODES.reshape(len(times_s), -1)):
            name = f"Channel 1 Seg{index + 9}Data" if len(times_s) > 1 else "Channel 1Data"
            group.create_dataset(name, data=codes).attrs["SegmentedTimeTag"] = times_s[index]


def write_isf(path, point_format="Y"):
    header = f':WFMP:BYT_N 2;BYT_O MSB;PT_F {point_format};XIN 2E-6;YUN "V";YMU 1E-3;:CURV #48000'
    path.write_bytes(header.encode() + CODES.astype(">i2").tobytes())


def write_tdms(path):
    properties = {"wf_increment": 1 / RATE_HZ, "unit_string": "mV"}
    with nptdms.TdmsWriter(path) as writer:
        for codes in np.split(CODES, 2):
            writer.write_segment([nptdms.ChannelObject("Test", "PD", codes, properties)])


def write_lvm(path, has_times=False):
    text = (
        "LabVIEW Measurement\t\nSeparator\tTab\nDecimal_Separator\t,\n"
        f"X_Columns\t{'One' if has_times else 'No'}\n***End_of_Header***\t\n\t\nChannels\t1\t\n"
        "Y_Unit_Label\tVolts\t\nDelta_X\t0,000002\t\n***End_of_Header***\t\t\n"
        "X_Value\tPD\tComment\n"
    )
    for index, code in enumerate(CODES):
        time_text = f"{index / RATE_HZ:.6f}" if has_times else ""
        text += f"{time_text}\t{code / 1000}\n".replace(".", ",")
    path.write_text(text)


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file.attrs["sample_rate"] = int(RATE_HZ)
        file.create_dataset("run/signal", data=CODES, compression="gzip").attrs["units"] = "mV"


def write_parquet(path):
    times = arro3.core.Array(np.arange(len(CODES)) * 2).cast(arro3.core.DataType.timestamp("us"))
    columns = {"time": times, "signal_mV": arro3.core.Array(CODES)}
    arro3.io.write_parquet(arro3.core.Table.from_pydict(columns), str(path), compression="snappy")


def write_workbook(path, rows=None):
    if rows is None:
        headers = (f'<c t="inlineStr"><is><t>{t}</t></is></c>' for t in ("Time (ms)", "Signal (V)"))
        rows = f"<row>{''.join(headers)}</row>" + "".join(
            f"<row><c><v>{index / 500}</v></c><c><v>{code / 1000}</v></c></row>"
            for index, code in enumerate(CODES)
        )
    schema = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    link = '<Relationships><Relationship Id="r" Type="{}/{}" Target="{}"/></Relationships>'.format
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("_rels/.rels", link(schema, "officeDocument", "xl/workbook.xml"))
        archive.writestr(
            "xl/workbook.xml",
            f'<workbook xmlns:r="{schema}"><sheets><sheet name="S" sheetId="1" r:id="r"/></sheets>'
            "</workbook>",
        )
        archive.writestr(
            "xl/_rels/workbook.xml.rels", link(schema, "worksheet", "worksheets/s.xml")
        )
        archive.writestr(
            "xl/worksheets/s.xml", f"<worksheet><sheetData>{rows}</sheetData></worksheet>"
        )


def write_npz(path):
    with path.open("wb") as file:
        np.savez_compressed(file, signal_mV=CODES, fs=RATE_HZ)


def write_rows(path, header, template):
    rows = (
        template.format(i=i, t=i / RATE_HZ, ms=-i / 500, v=c / 1000) for i, c in enumerate(CODES)
    )
    path.write_text("\n".join([header, *rows]))


WRITERS = {
    "LeCroy": write_lecroy,
    "LeCroy, big-endian": lambda path: write_lecroy(path, order=">"),
    "Tektronix": write_tektronix,
    "ISF": write_isf,
    "Keysight": write_keysight,
    "Keysight HDF5": write_keysight_hdf5,
    "Rigol": write_rigol,
    "TDMS": write_tdms,
    "LVM": write_lvm,
    "LVM with times": lambda path: write_lvm(path, has_times=True),
    "WAV": lambda path: soundfile.write(path, CODES, int(RATE_HZ), format="WAV"),
    "HDF5": write_hdf5,
    "Parquet": write_parquet,
    "workbook": write_workbook,
    "npz": write_npz,
    "Tektronix MATLAB": lambda path: savemat(
        path, {"data": CODES / 1000, "sampleInterval": 2e-6, "verticalUnits": "V"}, appendmat=False
    ),
    "unnamed times": lambda path: write_rows(path, "X,CH 1 (V)", "{t:.6f},{v}"),
    "Rigol DHO": lambda path: write_rows(path, "CH1V,t0 =-2.0e-03, tInc = 2.0e-06,", "{v:e},,"),
    "Rigol DS1000E": lambda path: write_rows(path, "X,CH1\nSecond,Voltage", "{t:.6f},{v}"),
    "Owon": lambda path: write_rows(path, "#,Time(ms),CH1(V)", "{i},{ms:.4f},{v}"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_format_is_read_by_content_despite_dtype(tmp_path, name):
    WRITERS[name](path := tmp_path / "capture.dat")
    (window,) = measure(path, dtype="int16")
    assert window.unit == (None if name == "WAV" else "mV")
    assert window.live_s == pytest.approx(len(CODES) / RATE_HZ)
    np.testing.assert_allclose(window.pulses.amplitude, PEAKS_MV, rtol=0.15)


@pytest.mark.parametrize(
    "name", ["LeCroy", "Tektronix", "ISF", "Keysight", "HDF5", "Parquet", "workbook"]
)
def test_truncated_file_is_refused(tmp_path, name):
    WRITERS[name](path := tmp_path / "capture.dat")
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(InputError, match="is not a valid"):
        measure(path)


@pytest.mark.parametrize(
    "write", [write_lecroy, write_tektronix, write_keysight, write_keysight_hdf5]
)
def test_trigger_times_give_phase_and_live_time(tmp_path, write):
    write(path := tmp_path / "capture.dat", TRIGGER_TIMES_S)
    (window,) = measure(path)
    np.testing.assert_allclose(window.pulses.amplitude, PEAKS_MV, rtol=0.15)
    np.testing.assert_allclose(window.pulses.phase_deg, [0, 90, 225, 270], atol=0.01)
    assert (window.unit, window.live_s) == ("mV", pytest.approx(0.1))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.psdata", gzip.compress(b"ab"), "Open it in PicoScope"),
        ("a.bin", gzip.compress(b"ab"), "Extract it"),
        ("a.wfm", bytes(range(256)), "Export it as CSV"),
        ("a.dat", b"\x89PNG\r\n\x1a\n", "picture"),
    ],
    ids=["psdata", "gzip", "wfm", "png"],
)
def test_unreadable_format_is_named_and_not_read_as_samples(tmp_path, name, content, message):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        measure(path, dtype="int8", sample_rate_hz=1e6)


def test_raw_samples_that_resemble_a_short_signature_stay_raw(tmp_path):
    np.r_[[1, -1, -1, -1], CODES].astype(np.int8).tofile(path := tmp_path / "a.bin")
    assert len(measure(path, dtype="int8", sample_rate_hz=RATE_HZ)[0].pulses) == 4


def test_envelope_is_refused(tmp_path):
    write_isf(path := tmp_path / "a.isf", "ENV")
    with pytest.raises(InputError, match="sample mode"):
        measure(path)


def test_missing_library_names_the_extra(tmp_path, monkeypatch):
    write_tdms(path := tmp_path / "a.tdms")
    monkeypatch.setitem(sys.modules, "nptdms", None)
    monkeypatch.delitem(sys.modules, "edge.acquisition.files.native.tdms", raising=False)
    with pytest.raises(InputError, match=r"pdwatch\[formats\]"):
        measure(path)


@pytest.mark.parametrize(
    "name", ["LeCroy", "Tektronix", "ISF", "Keysight", "LVM", "Parquet", "workbook"]
)
def test_oversized_file_is_refused(tmp_path, name):
    WRITERS[name](path := tmp_path / "capture.dat")
    with path.open("r+b") as file:
        file.truncate(2**31)
    with pytest.raises(InputError, match="exceeds the limit"):
        measure(path)


def test_small_file_that_declares_a_huge_table_is_refused(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("signal", (2**40,), "i2", chunks=(1024,))
    with pytest.raises(InputError, match="over the limit"):
        measure(path)
    cell = '<row r="{1}"><c r="{0}{1}"><v>1</v></c></row>'.format
    write_workbook(path := tmp_path / "a.xlsx", cell("A", 1) + cell("XFD", 2**20))
    with pytest.raises(InputError, match=r"a\.xlsx"):
        measure(path)


@pytest.mark.parametrize(
    ("name", "signal", "unit", "live_s"),
    [
        ("agilent_1.bin", None, "mV", 2000 * 0.5e-6),
        ("analog_waveform.mat", None, "mV", 50_000 * 40e-12),
        ("analog_waveform.wfm", None, "mV", 50_000 * 40e-12),
        ("sample_Y.isf", None, "mV", 10),
        ("raw1.tdms", "0", "mV", 2000 * 20e-6),
        ("labview.lvm", "F", None, 16_384 * 0.977e-3),
        ("owon-vds1022.csv", None, "mV", 5000 * 4e-6),
        ("DS1102D-A.csv", "1", "mV", 1024 * 10.01e-6),
        ("rs_rtp_04.Wfm.csv", None, None, 4000 * 25e-12),
    ],
)
def test_real_exports_provide_time_base_and_unit(recordings, name, signal, unit, live_s):
    windows = measure(recordings / "scope-exports" / name, signal=signal)
    assert windows[0].unit == unit
    assert sum(window.live_s for window in windows) == pytest.approx(live_s, rel=1e-4)


def test_real_tektronix_formats_hold_the_same_voltages(recordings):
    paths = (recordings / f"scope-exports/analog_waveform.{suffix}" for suffix in ("wfm", "mat"))
    native, exported = (open_table(path, FileOptions()) for path in paths)
    assert np.ptp(native.arrays[0] * native.scales[0] - exported.arrays[1]) < 1e-9
