"""Read a text file in any supported encoding as UTF-8 blocks of complete lines."""

import re
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from edge.errors import InputError

BLOCK_BYTES = 2**20
"""The size of one read, which is also the maximum line length."""
_DETECTION_BYTES = 2**15
"""The encoding is detected from this many leading bytes."""

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_ASCII_EQUIVALENTS = str.maketrans({"−": "-", "\u00a0": " ", "\u202f": " ", "\ufeff": ""})
# A comment has a space after `#`, unlike a specimen named `#1` or a spreadsheet's `#N/A`.
_NON_DATA_LINE = re.compile(r"[\s,;\"\x1a]*(#+(\s.*)?)?|\"?sep=.\"?")


def is_data_line(line: str) -> bool:
    """Return False for a blank row, a comment, or a spreadsheet's `sep=` directive."""
    return not _NON_DATA_LINE.fullmatch(line)


def decode_line(line: bytes) -> str:
    """Decode `line` without its terminator, and normalize minus signs and spaces to ASCII."""
    return line.decode(errors="replace").translate(_ASCII_EQUIVALENTS).rstrip("\r\n")


def iter_line_blocks(path: Path) -> Iterator[bytes]:
    """Yield the content of `path` as UTF-8 blocks that each end with a line terminator."""
    partial_line = b""
    for data in _iter_utf8_blocks(path):
        # A final CR may be the first half of a CRLF.
        end = data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1
        if end:
            yield partial_line + memoryview(data)[:end]
        if len(partial_line := data[end:] if end else partial_line + data) > BLOCK_BYTES:
            raise InputError(f"{path} has a line of over 1 MiB. Save one row per sample or pulse.")
    yield partial_line + b"\n"


def _iter_utf8_blocks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        head = file.read(_DETECTION_BYTES)
        # Except in UTF-16, which contains NUL bytes, a line boundary never splits a character.
        head += b"" if b"\0" in head else file.readline(BLOCK_BYTES)
        matches = charset_normalizer.from_bytes(
            head, cp_isolation=_ENCODINGS, threshold=10, enable_fallback=False
        )
        # The library's own ranking prefers cp1252 for a UTF-8 table that contains µ or ∞.
        best = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
        if best is None or "\0" in str(best):
            raise InputError(
                f"{path} is not text, and its format is unknown. Export it as CSV. Only if it "
                "holds raw samples, specify their type, such as --dtype int16, and the length of "
                "any header with --skip-bytes."
            )
        file.seek(0)
        if best.encoding == "utf_8":
            yield from iter(lambda: file.read(BLOCK_BYTES), b"")
            return
    with path.open(encoding=best.encoding, errors="replace", newline="") as text:
        yield from iter(lambda: text.read(BLOCK_BYTES).encode(), b"")
