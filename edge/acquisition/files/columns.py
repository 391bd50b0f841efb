"""Parse a column header into a name and a unit, and look up columns."""

import re
import unicodedata
from dataclasses import dataclass

from edge.acquisition.files.units import parse_unit
from edge.errors import InputError

_SYNONYMS = {
    "time": "t, timestamp, zeit, temps, tiempo, tempo, tijd, czas, tid, время, 时间, 時間",
    "phase": "phase angle, phi, φ, angle, phasenwinkel, phasenlage, winkel, fase, angulo, faza, "
    "фаза, 相位",
    "amplitude": "peak, magnitude, q, amp, charge, apparent charge, ladung, scheitelwert, "
    "amplitud, carga, ampiezza, amplituda, амплитуда, 幅值",
    "signal": "senal, segnale, signaal, sinal, sygnał",
    "reference": "ref, referenz, referencia, riferimento, referentie",
    "channel": "kanal, canal, canale, kanaal",
    "file": "filename, file name, path, datei, fichier, archivo, bestand",
    "specimen": "probe, prufling, eprouvette, echantillon, muestra, probeta, provino",
    "breakdown": "breakdown time, durchschlag, claquage, ruptura",
    "source": "quelle, fuente, sorgente",
    "live": "live time, messdauer",
    "supply": "supply frequency, netzfrequenz",
    "threshold": "schwelle, seuil, umbral",
    "voltage": "spannung, tension",
}
_CANONICAL_NAMES = {alias: name for name in _SYNONYMS for alias in _SYNONYMS[name].split(", ")}
_BRACKETED_UNIT = re.compile(r"(?P<stem>[^(\[]*)[(\[](?P<unit>[^)\]]*)[)\]]")
_TRAILING_UNIT = re.compile(r"(?P<stem>.*?)(?: in | ?/ ?|[_ ])(?P<unit>[^_/ ]+)")
_RIGOL_HEADER = re.compile(r"(?P<stem>CH\d)(?P<unit>m?V)")
_MAX_HEADER_LENGTH = 200
"""Longer headers are truncated, which bounds the cost of the regular expressions."""


@dataclass(frozen=True)
class Column:
    """A column of a file, identified by its zero-based index."""

    index: int
    header: str = ""
    stem: str = ""
    """The header without its unit."""
    unit: str | None = None
    """The normalized unit, or the verbatim text of a unit that is not recognized."""

    @property
    def name(self) -> str:
        """The stem in lower case without accents, translated if it is a known synonym."""
        unaccented = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", self.stem.lower()))
        name = " ".join(re.split(r"[\s_-]+", unaccented)).strip()
        return _CANONICAL_NAMES.get(name, name)

    @property
    def channel_label(self) -> str | None:
        """The instrument's name for the channel, such as `B` for the header `Kanal B`."""
        prefix, _, label = self.stem.partition(" ")
        if label and Column(0, stem=prefix).name == "channel":
            return label
        return self.stem if re.fullmatch(r"(?i)ch\w*\d|[a-h]", self.stem) else None

    def __str__(self) -> str:
        return f"{self.index} ({self.header})" if self.header else str(self.index)


def parse_header(index: int, header: str, default_unit: str | None = None) -> Column:
    """Return the column that `header` describes. A unit in it overrides `default_unit`."""
    # Programs that convert names to title case turn `signal_mV` into `Signal M V`.
    header = re.sub(r"(?<=\w [MmUu]) (?=V$)", "", header.strip()[:_MAX_HEADER_LENGTH])
    if match := _RIGOL_HEADER.fullmatch(header):
        return Column(index, header, match["stem"], parse_unit(match["unit"]))
    if match := _BRACKETED_UNIT.fullmatch(header):
        unit = parse_unit(match["unit"]) or default_unit or match["unit"] or None
        return Column(index, header, match["stem"].strip(), unit)
    match = _TRAILING_UNIT.fullmatch(header)
    unit = parse_unit(match["unit"]) if match else None
    # The D in `Channel D` is a label, not the unit for days.
    if match and unit and parse_header(0, match["stem"]).name != "channel":
        return Column(index, header, match["stem"].rstrip(" ,"), unit)
    return Column(index, header, header, default_unit)


def find_column(columns: list[Column], name: str) -> Column | None:
    """Return the column with the canonical `name`. An exact match has priority over a synonym."""
    matches = [column for column in columns if column.name == name]
    matches = [column for column in matches if column.stem.lower() == name] or matches
    if len(matches) > 1:
        raise InputError(f"several columns match {name}: {format_columns(matches)}. Use --columns.")
    return matches[0] if matches else None


def is_pulse_list(columns: list[Column]) -> bool:
    """Return whether `columns` includes both phase and amplitude."""
    return {"phase", "amplitude"} <= {column.name for column in columns}


def format_columns(columns: list[Column]) -> str:
    """Format the first 20 columns for an error message."""
    return ", ".join(map(str, columns[:20]))


def select_column(columns: list[Column], selector: str, option: str) -> Column:
    """Return the column that `selector`, the value of `option`, gives by name or else by index."""
    key = selector.strip().lower()
    matches = []
    for column in columns:
        names = column.header, column.stem, column.channel_label or ""
        if key and key in (column.name, *map(str.lower, names)):
            matches.append(column)
    matches = matches or [column for column in columns if key == str(column.index)]
    if len(matches) != 1:
        raise InputError(
            f"{option} {selector} must match exactly one of the columns {format_columns(columns)}."
        )
    return matches[0]
