"""The inverter quantities in the terminal, the report and the exports."""

import csv
import io
from contextlib import closing

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread

from edge.config.appliance import Config
from edge.reporting.html_report import render_report
from edge.reporting.inverter import list_inverter_quantities
from edge.reporting.plots import SERIES_COLORS
from edge.reporting.status import format_reading, format_status
from edge.simulation.inverter.recording import Discharges, Recording, Scenario
from edge.storage.export import write_csv, write_hours_csv
from edge.storage.history import History
from harness.drive_readings import make_drive_window
from harness.factories import append_readings, make_reading
from harness.programs import run_program


@pytest.fixture
def reading():
    inverter = {"probability": 0.062, "probability_pos": 0.1, "probability_neg": 0.024}
    return make_drive_window(np.random.default_rng(0), 0.062, inverter=inverter)[0]


def test_status_report_and_hours_show_inverter_quantities(tmp_path, reading):
    config = Config(device="box", history={"folder": tmp_path})
    with closing(History(config.directory, config.device, create=True)) as history:
        append_readings(history, 2, every_s=1000)
        append_readings(history, 5, every_s=1000, inverter=reading.inverter)
        write_hours_csv(history.hours.iter_json(), output := io.StringIO())
    for text in (format_reading(reading), " ".join(format_status(config).split())):
        assert "24,000 edges/s of 80 mV, discharge on 6.2% after 250 ns, sensitivity 9 mV" in text
    report = render_report(config, 1)
    assert "6.2% (positive edges 10%, negative 2.4%)" in report
    assert "against delay after the edge" in report
    hour = next(csv.DictReader(io.StringIO(output.getvalue())))
    assert hour["inverter.probability.median"] == "0.062"


def test_analyze_prints_inverter_line_and_plots_delays(tmp_path):
    scenario = Scenario(discharges=Discharges(probability=0.2))
    np.save(path := tmp_path / "drive.npy", Recording(scenario, 0.15).compute_samples())
    options = ["--sample-rate", 62.5e6, "--signal", 0, "--reference", 1]
    result = run_program("edge", "analyze", path, *options, "--plot", tmp_path / "drive.png")
    assert "inverter: carrier" in result.stdout, result.stderr
    right_half = np.array_split(imread(tmp_path / "drive.png")[..., :3], 2, axis=1)[1]
    marker_color = (np.array(to_rgb(SERIES_COLORS[0])) + 1) / 2
    assert np.count_nonzero(np.abs(right_half - marker_color).max(axis=2) < 0.02) > 1000


def test_export_has_a_column_for_each_inverter_quantity(reading):
    write_csv([item.model_dump_json() for item in (make_reading(), reading)], text := io.StringIO())
    rows = csv.DictReader(io.StringIO(text.getvalue()))
    assert [row["inverter.probability_pos"] for row in rows] == ["", "0.1"]


def test_null_quantity_shows_its_reason(reading):
    inverter = reading.inverter.model_copy(update={"sensitivity": None})
    changes = {"inverter": inverter, "withheld": {"inverter.sensitivity": "the edges clip"}}
    quantities = dict(list_inverter_quantities(reading.model_copy(update=changes)))
    assert quantities["Sensitivity"] == "withheld: the edges clip"
