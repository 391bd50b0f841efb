"""The user's options for reading a file."""

from dataclasses import dataclass
from enum import StrEnum
from itertools import batched

from edge.errors import InputError


class Layout(StrEnum):
    """A keyword of `--layout`, which overrides what is inferred about a matrix."""

    SEGMENT_ROWS = "segment-rows"
    SEGMENT_COLUMNS = "segment-columns"
    PHASE_ROWS = "phase-rows"
    PHASE_COLUMNS = "phase-columns"
    UNIPOLAR = "unipolar"
    BIPOLAR = "bipolar"
    ASCENDING = "ascending"
    DESCENDING = "descending"


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """The file options of `edge analyze`. None means that an option is not specified."""

    sample_rate_hz: float | None = None
    signal: str | None = None
    """A comma-separated list of column names or indices."""
    reference: str | None = None
    columns: str | None = None
    """Comma-separated headers, for a file whose headers are missing or wrong."""
    dtype: str | None = None
    """The NumPy type name of raw binary samples."""
    skip_bytes: int = 0
    layout: str | None = None
    """Comma-separated values of `Layout`."""
    live_s: float | None = None
    """The live time of a pulse list or count matrix that does not state it."""
    floor: float | None = None
    full_scale: float | None = None

    def __post_init__(self) -> None:
        floor, full_scale = self.floor, self.full_scale
        values = {"--live-time": self.live_s, "--floor": floor, "--full-scale": full_scale}
        for option, value in values.items():
            if value is not None and not 1e-30 < value < 1e30:
                raise InputError(f"{option} {value:g} is out of range. Use a positive number.")
        if floor and full_scale and floor >= full_scale:
            raise InputError(f"--floor {floor:g} must be below --full-scale {full_scale:g}.")
        if self.skip_bytes and not self.dtype:
            raise InputError(f"--skip-bytes {self.skip_bytes} requires --dtype (raw binary input).")
        self.parse_layout()

    def parse_layout(self) -> set[Layout]:
        """Return the keywords of `layout`. Raise InputError if they are unknown or conflict."""
        words = {word.strip().lower() for word in self.layout.split(",")} if self.layout else set()
        # `Layout` lists pairs of opposites, and only those of a count matrix can be combined.
        has_conflict = any(set(pair) <= words for pair in batched(Layout, 2, strict=True))
        is_segmented = bool(words & {Layout.SEGMENT_ROWS, Layout.SEGMENT_COLUMNS})
        if not words <= set(Layout) or has_conflict or (is_segmented and len(words) > 1):
            raise InputError(
                f"--layout {self.layout} has unknown or conflicting keywords. "
                f"Choose from {', '.join(Layout)}."
            )
        return set(map(Layout, words))
