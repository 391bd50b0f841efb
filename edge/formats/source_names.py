"""The names of the source labels in the terms of the field."""

import re

_SOURCE_DESCRIPTIONS = {
    "cavity": ("Internal void", "Voids or delamination in the insulation"),
    "multi_cavity": ("Multiple voids", "Internal voids of different sizes"),
    "slot": ("Slot discharge", "A gap between insulation and metal, as from a loose coil"),
    "surface": ("Surface discharge", "Tracking on the end winding"),
    "floating": ("Floating potential", "Sparking at loose or unearthed metal"),
    "phase_to_phase": ("Phase-to-phase discharge", "Between the coils of two conductors"),
    "air_corona": ("Corona", "A sharp point in air, often outside the machine"),
    "oil_corona": ("Corona in oil", "Possibly a transformer on the same cable"),
    "interference": ("Interference", "Rejected, and excluded from Qm and the PRPD pattern"),
    "unknown": ("Unclassified source", "Matches no known source, and is included in Qm"),
}
_LABEL_LIST = re.compile(
    r"(appeared: |Discharge \(|source is )([\w-]+(?:, [\w-]+)*)(?=[.)]|, which is a defect)"
)
"""The phrases in which alarms and conditions list labels. Elsewhere a label is a plain word."""


def describe_source(label: str) -> tuple[str, str]:
    """Return the display name and explanation of a source label. A custom label has no text."""
    return _SOURCE_DESCRIPTIONS.get(label, (label, ""))


def replace_source_labels(message: str) -> str:
    """Return an appliance's `message` with the display names of the labels that it lists."""

    def get_name(label: str) -> str:
        return describe_source(label)[0].lower() if label in _SOURCE_DESCRIPTIONS else label

    return _LABEL_LIST.sub(lambda m: m[1] + ", ".join(map(get_name, m[2].split(", "))), message)
