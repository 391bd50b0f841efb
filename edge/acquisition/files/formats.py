"""Recognize a file format by its content, and call its reader.

A reader is a function from a path to a `Table`. It is imported on demand, because its library is
slow to import or absent from the appliance. `read_format` translates the library's exceptions.
"""

import pkgutil
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

from edge.acquisition.files.table import Table
from edge.errors import InputError, PdwatchError

MAX_FILE_BYTES = 2**40
"""The documented size limit of a recording, if its reader streams it."""
_MAX_LOADED_BYTES = 2**28
"""The limit for a library that loads the file, and can expand each byte to two float64 values."""
_MAX_PARSED_BYTES = 2**26
"""The limit for a library that makes a Python object of each value."""
HEAD_BYTES = 8192
"""Formats are recognized from this many leading bytes."""


@dataclass(frozen=True)
class FileFormat:
    """A file format. Without a `reader`, its files are refused with `advice`."""

    name: str
    signature: bytes | None
    """A regular expression that matches the first bytes. Raw samples must be unlikely to match."""
    reader: str | None = None
    """The reader as `module:function`, relative to this package."""
    max_bytes: int = MAX_FILE_BYTES
    suffixes: tuple[str, ...] = ()
    """The name suffixes that identify a file that matches no signature."""
    advice: str = "Export it as CSV from the program that wrote it."


def _define_scope_format(
    name: str, signature: bytes | None, function: str = "read_scope", *suffixes: str
) -> FileFormat:
    return FileFormat(name, signature, f"native.scopes:{function}", _MAX_LOADED_BYTES, suffixes)


_SIGLENT = _define_scope_format("Siglent waveform", None)
_ROHDE_SCHWARZ = _define_scope_format(
    "Rohde & Schwarz waveform", rb'<\?xml.*<Database.*SaveItemType="Data"'
)
_FORMATS = (
    FileFormat("NumPy", rb"\x93NUMPY", "binary:read_npy", suffixes=(".npy",)),
    FileFormat(
        "MATLAB",
        rb"MATLAB \d\.\d MAT-file",
        "matlab:read_matlab",
        suffixes=(".mat",),
        advice="Save it again, or export it as CSV.",
    ),
    FileFormat("NumPy archive", rb"PK\x03\x04.{26}[^\0]{1,200}\.npy", "binary:read_npz"),
    _define_scope_format("LeCroy waveform", rb".{0,64}WAVEDESC\0", "read_lecroy", ".trc"),
    _define_scope_format("Tektronix waveform", rb"(\x0f\x0f|\xf0\xf0):WFM#", "read_tektronix"),
    _define_scope_format("Tektronix waveform", rb".{0,3}LLWFM"),
    _define_scope_format("Tektronix ISF", rb":WFM[ -~\r\n]*:CURVE? ", "read_isf", ".isf"),
    _define_scope_format("Keysight waveform", rb"AG(01|03|10).{4,9}\0\0", "read_keysight"),
    _define_scope_format(
        "Rigol waveform",
        rb"RG0\d.{4,9}\0\0|\xa5\xa5(\xa4\x01|\x38\0)|[\xa1\xa5]\xa5\0\0..\0{4}"
        rb"|\x01\xff\xff\xff.{4}(DS|MSO)",
    ),
    _ROHDE_SCHWARZ,
    _define_scope_format("Yokogawa waveform", rb"[ -~\r\n]*(NR_PT:.*YMU:|\$PublicInfo)"),
    _define_scope_format("oscilloscope waveform", None, "read_scope", ".wfm"),
    FileFormat(
        "NI TDMS", rb"TDSm.{4}(..\0\0|\0\0..)", "native.tdms:read_tdms", suffixes=(".tdms",)
    ),
    FileFormat(
        "NI LVM", rb"(\xef\xbb\xbf)?LabVIEW Measurement", "native.lvm:read_lvm", _MAX_PARSED_BYTES
    ),
    FileFormat(
        "audio",
        rb"(RIFF|RIFX|RF64).{4}WAVE|riff\x2e\x91\xcf\x11|fLaC[\0\x80]|FORM.{4}AIF",
        "native.audio:read_audio",
        suffixes=(".wav",),
    ),
    FileFormat(
        "HDF5",
        rb"(.{512}|.{1024}|.{2048})?\x89HDF\r\n\x1a\n",
        "native.hdf5:read_hdf5",
        suffixes=(".h5", ".hdf5"),
    ),
    FileFormat("Parquet", rb"PAR1\x15", "native.parquet:read_parquet", 2**30, (".parquet",)),
    FileFormat(
        "spreadsheet",
        rb"PK\x03\x04.{26}(\[Content_Types\]|_rels/|docProps/|xl/|mimetype)"
        rb"|\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1",
        "native.spreadsheet:read_spreadsheet",
        _MAX_PARSED_BYTES,
        (".xlsx", ".xls", ".ods"),
    ),
    FileFormat(
        "PicoScope data",
        None,
        suffixes=(".psdata",),
        advice="Open it in PicoScope, and save it as CSV or MATLAB.",
    ),
    FileFormat(
        "Tektronix session",
        None,
        suffixes=(".tss",),
        advice="Recall it on the oscilloscope, and save the waveforms as .wfm or CSV.",
    ),
    FileFormat(
        "NI TDMS index", rb"TDSh.{4}(..\0\0|\0\0..)", advice="Name the .tdms file beside it."
    ),
    FileFormat("Yokogawa data", rb"%WDF", suffixes=(".wdf", ".wvf")),
    FileFormat("Owon waveform", rb"SPB[A-Z0-9]{3}"),
    FileFormat("GW Instek waveform", None, suffixes=(".lsf",)),
    FileFormat("Saleae capture", rb"<SALEAE>", suffixes=(".sal",)),
    FileFormat("Dewesoft data", None, suffixes=(".dxd", ".d7d", ".dxz")),
    FileFormat("ASAM MDF", rb"MDF {5}\d"),
    FileFormat("Arrow", rb"ARROW1\0\0"),
    FileFormat("SQLite", rb"SQLite format 3\0"),
    FileFormat(
        "compressed",
        rb"PK\x03\x04.\0|\x1f\x8b\x08[\0\x08]|BZh\d1AY|\xfd7zXZ\0|7z\xbc\xaf\x27\x1c|Rar!\x1a"
        rb"|\x28\xb5\x2f\xfd|.{257}ustar",
        advice="Extract it, and name the recording that it contains.",
    ),
    FileFormat(
        "picture or document",
        rb"\x89PNG\r\n|\xff\xd8\xff.{3}(JFIF|Exif)|GIF8[79]a|%PDF-",
        suffixes=(".bmp", ".tif", ".tiff"),
        advice="Export the samples or the pulses as CSV.",
    ),
)
_BASE_PACKAGES = ("scipy", "h5py")
"""The libraries that are not part of the extra `formats`."""


def identify_format(path: Path, head: bytes, *, trust_suffix: bool) -> FileFormat | None:
    """Return the format of `path`, which starts with `head`, or None for text or raw samples."""
    matches = [f for f in _FORMATS if f.signature and re.match(f.signature, head, re.DOTALL)]
    if trust_suffix:
        named = [f for f in _FORMATS if path.suffix.lower() in f.suffixes]
        # A vendor's format can be a compressed archive, which the user must not be told to extract.
        matches = [f for f in matches if f.reader] + named + matches
    if matches:
        return matches[0]
    if b"\0" in head and find_header_path(path) != path:
        return _ROHDE_SCHWARZ
    # Siglent's header has no signature. It is mostly padding, which raw samples rarely are.
    is_padded = 0.5 < head[:2048].count(0) / 2048 < 1
    return _SIGLENT if is_padded and _is_siglent(path, head) else None


def find_header_path(path: Path) -> Path:
    """Return the header file for Rohde & Schwarz's `NAME.Wfm.bin`, and otherwise `path`."""
    header_path = path.with_name(re.sub(r"(?i)\.wfm(?=\.bin$)", "", path.name))
    return header_path if header_path.is_file() else path


def _is_siglent(path: Path, head: bytes) -> bool:
    if path.suffix.lower() != ".bin":
        return False
    try:
        from RigolWFM.siglent import detect_revision_from_bytes

        return bool(detect_revision_from_bytes(head, path.stat().st_size))
    except ImportError, ValueError:
        return False


def read_format(path: Path, file_format: FileFormat) -> Table:
    """Read `path` as `file_format`. Raise InputError, with advice, if that is impossible."""
    name, advice = file_format.name, file_format.advice
    if file_format.reader is None:
        raise InputError(f"{path}: {name} files cannot be read. {advice}")
    if path.stat().st_size > file_format.max_bytes:
        raise InputError(
            f"{path} exceeds the limit of {file_format.max_bytes >> 20:,} MiB for {name} files. "
            "Save a shorter recording, or export it as CSV."
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            table: Table = pkgutil.resolve_name(f"{__package__}.{file_format.reader}")(path)
    except PdwatchError, PermissionError:
        raise
    except ImportError as error:
        package = (error.name or "").partition(".")[0]
        requirement = package if package in _BASE_PACKAGES else "'pdwatch[formats]'"
        raise InputError(
            f"{path} is a {name} file, which requires the Python package {package} ({error}). "
            f"Run `pip install {requirement}`, or convert the file to CSV or .npy."
        ) from error
    except MemoryError:
        raise InputError(
            f"{path} is too large to load. Split it, or save it as CSV, .npy or MATLAB -v7.3."
        ) from None
    # No library has a single exception type for a corrupt file.
    except Exception as error:
        cause = " ".join(str(error).split())[:160] or type(error).__name__
        raise InputError(f"{path} is not a valid {name} file ({cause}). {advice}") from error
    return table
