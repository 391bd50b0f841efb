"""The output files of training: the bundle, its model card, and an HTML report with plots."""

import base64
import io
import math
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from edge.common.files import write_atomically
from edge.common.templates import render_template
from edge.diagnosis.aging.domain import DOMAIN_FEATURES, format_feature
from edge.formats.aging_bundle import AgingManifest
from host.aging.train import TrainingResult
from host.bundles import save_bundle

_MAX_PANELS = 60
"""The report plots at most this many specimens."""
_NON_NEGATIVE_FEATURES = ("log_spread", "phase_lock", "imbalance", "clipped")
"""The margin can make the lower bound of these features negative, which is displayed as 0."""


def write_training_outputs(training: TrainingResult, output_path: Path | None) -> str:
    """Write the bundle, with its card and report in the same directory, and return a summary."""
    manifest = training.bundle.manifest
    path = save_bundle(manifest.name, training.bundle.to_bytes(), output_path)
    card_path, report_path = path.with_suffix(".card.md"), path.with_suffix(".report.html")
    context = {
        "manifest": manifest,
        "metrics": training.metrics,
        "domain": _format_domain(manifest),
        "paths": {"Bundle": path, "Card": card_path, "Report": report_path},
        "score_plot": base64.b64encode(_plot_specimen_scores(training)).decode(),
        "quantization_plot": base64.b64encode(_plot_quantization_error(training)).decode(),
    }
    write_atomically(card_path, render_template("host", "card.md.j2", **context).encode())
    write_atomically(report_path, render_template("host", "report.html", **context).encode())
    return render_template("host", "trained.txt.j2", **context).rstrip()


def configure_life_axes(axes: Axes) -> None:
    """Set up `axes` for score against life fraction, with the identity line."""
    axes.plot([0, 1], [0, 1], color="black", linewidth=1, label="ideal")
    axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    axes.grid(alpha=0.25)


def encode_png(figure: Figure) -> bytes:
    """Render `figure` as a PNG image."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=90)
    return buffer.getvalue()


def _format_domain(manifest: AgingManifest) -> dict[str, str]:
    """Return the label and the value of each row of the training domain table."""
    domain, setup = manifest.domain, manifest.measurement_setup
    supply = domain.supply_hz and "{:.4g} to {:.4g} Hz".format(*domain.supply_hz)
    table = {
        "Insulation": manifest.insulation or "not stated",
        "Sensor type": manifest.sensor_type or "not stated",
        "Magnitude unit": setup.unit or "not stated",
        "Supply frequency": supply or "not stated",
        "Noise threshold (floor)": f"{setup.floor:.3g}",
        "Detection threshold": f"up to {setup.max_threshold:.3g}",
        "Pulses per pattern": f"{domain.min_pulses} or more",
    }
    for name, (low, high) in domain.feature_bounds.items():
        if name in _NON_NEGATIVE_FEATURES:
            low = max(low, 0)
        bounds = (format_feature(name, bound, setup) for bound in (low, high))
        table[DOMAIN_FEATURES[name].label.capitalize()] = " to ".join(bounds)
    return table


def _plot_specimen_scores(training: TrainingResult) -> bytes:
    examples, scores = training.examples, training.scores
    tested_ids = np.unique(examples.specimen_ids[~np.isnan(scores["int8"])])
    panel_count = min(len(tested_ids), _MAX_PANELS)
    column_count = 3 if panel_count <= 9 else 5
    row_count = math.ceil(panel_count / column_count)
    height_in = 9 / column_count * row_count + 1
    figure = Figure((11, height_in))
    # The margins are fixed, because a layout engine takes seconds for many panels.
    bottom, top = 0.7 / height_in, 1 - 0.75 / height_in
    figure.subplots_adjust(left=0.07, right=0.99, bottom=bottom, top=top, wspace=0.15, hspace=0.32)
    for panel, specimen_id in enumerate(tested_ids[:panel_count], 1):
        mask = examples.specimen_ids == specimen_id
        life = examples.life_fractions[mask]
        axes = figure.add_subplot(row_count, column_count, panel)
        configure_life_axes(axes)
        low, high = scores["low"][mask], scores["high"][mask]
        axes.fill_between(life, low, high, alpha=0.15, linewidth=0, label="90 % interval")
        axes.plot(life, scores["int8"][mask], ".", color="C0", markersize=4, label="score")
        axes.plot(life, scores["tracked"][mask], color="C1", label="tracked")
        mae = np.abs(scores["int8"][mask] - life).mean()
        title = f"{examples.get_first_row(specimen_id).specimen[:24]}: MAE {mae:.3f}"
        axes.set_title(title, fontsize=10, parse_math=False)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="upper center", ncols=4)
    note = (
        f"; the first {panel_count} of {len(tested_ids)}" if len(tested_ids) > _MAX_PANELS else ""
    )
    figure.supxlabel(f"Life fraction ({examples.origin} specimens{note})", y=0.1 / height_in)
    figure.supylabel("Aging score", x=0.005)
    return encode_png(figure)


def _plot_quantization_error(training: TrainingResult) -> bytes:
    figure = Figure((7, 2.8), layout="constrained")
    axes = figure.add_subplot(xlabel="Float score", ylabel="int8 − float")
    scores = training.scores
    axes.axhline(0, color="black", linewidth=1)
    axes.plot(scores["float"], scores["int8"] - scores["float"], ".", markersize=3, alpha=0.6)
    axes.grid(alpha=0.25)
    return encode_png(figure)
