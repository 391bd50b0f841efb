import numpy as np
import pytest

from edge.errors import InputError
from harness.programs import run_program
from host.datasets.index import open_dataset
from tests.support.aging import count_pulses, make_lobe_pulses

HEADER = "file,specimen,time_s,breakdown_s,live_s,full_scale_mv,supply_hz\n"


@pytest.fixture
def open_index(tmp_path):
    """Return a function that writes its text as `index.csv` and opens the dataset."""
    for name in "abc":
        np.save(tmp_path / f"{name}.npy", count_pulses(make_lobe_pulses()))

    def write_and_open(text):
        (tmp_path / "index.csv").write_bytes(text.encode())
        return open_dataset(tmp_path, required_columns=("time_s", "breakdown_s"))

    return write_and_open


@pytest.mark.parametrize(
    "text",
    [
        "file,specimen,time_s,breakdown_s\nb.npy,S,900.0,3600\na.npy,S,0,3600\n",
        "file,specimen,time_s,breakdown_s\nb.npy,S,900,\na.npy,S,0,3600\n",
        "\ufeffRun 4\r\n\r\nFile;Specimen;Time_s;Breakdown_s\r\n"
        "b.npy;S;0,5;2,0\r\na.npy;S;0;2,0\r\n",
        "file,specimen,time_s,breakdown_s\nb.npy,S,2027-01-02 10:15,3600\n"
        "a.npy,S,2027-01-02 10:00,\n",
        "file,specimen,time_s,breakdown_s\nb.npy,S,1800000900,1800003600\na.npy,S,1800000000,\n",
        "file,specimen,time_s,breakdown_s\nb.npy,S,2027-01-02T11:15+01:00,2027-01-02T11:00Z\n"
        "a.npy,S,2027-01-02T10:00:00Z,2027-01-02T11:00Z\n",
        'file,specimen,time,breakdown,note\n,,h,min,-\nb.npy,S,1,240,"two\nlines"\na.npy,S,0,,\n',
        "Datei;Prüfling;Zeit (min);Durchschlag [h]\nb.npy;S;30;2\na.npy;S;0;2\n",
        "file,specimen,time_s,breakdown_s,probe\nb.npy,S,15 min,1 h,x\na.npy,S,0,3600 s,y\n",
        'file,specimen,time_s,breakdown_s\nb.npy,S,900.0,"3,600"\na.npy,S,0,"3,600"\n',
        "file,specimen,time,breakdown\nb.npy,S,02.01.2027 00:00,05.01.2027\na.npy,S,1.1.2027,\n",
        "file,specimen,time,breakdown\nb.npy,S,1/11/2027,1/14/2027\na.npy,S,1/10/2027 12:00 AM,\n",
        "file,specimen,time,breakdown\nb.npy,S,11/1/27,14/1/27\na.npy,S,10/1/27,\n",
        'file,specimen,time,breakdown\nb.npy,S,2 Jan 2027,"January 5, 2027"\na.npy,S,2027/01/01,\n',
    ],
)
def test_open_dataset_gives_same_life_fractions_for_every_time_format(open_index, text):
    assert [(row.file, row.life_fraction) for row in open_index(text).rows] == [
        ("b.npy", 0.25),
        ("a.npy", 0),
    ]


def test_open_dataset_requires_date_order_for_ambiguous_dates(open_index, tmp_path):
    text = "file,specimen,time_s,breakdown_s\na.npy,S,01/01/2027,01/05/2027\nb.npy,S,01/02/2027,\n"
    with pytest.raises(InputError, match=r"day or month could be first.*dataset\.json"):
        open_index(text)
    for order, life_fraction in [("month-first", 1 / 4), ("day-first", 31 / 120)]:
        (tmp_path / "dataset.json").write_text(f'{{"dates": "{order}"}}')
        assert open_index(text).rows[1].life_fraction == life_fraction


def test_life_fraction_is_none_without_breakdown(open_index):
    rows = open_index(
        HEADER + "a.npy,S,5,10,1,200,50\nb.npy,T,5,,1,200,50\nc.npy,U,5,NaN,1,200,50"
    ).rows
    assert [row.life_fraction for row in rows] == [0.5, None, None]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("missing.npy,S,5,10,1,200,50", "does not exist"),
        ("a.npy,T,5,10,1,200,50", "also listed at .*line 2"),
        ("b.npy,,5,10,1,200,50", "`specimen` is empty"),
        ("b.npy,S,,10,1,200,50", "`time_s` is empty"),
        ("b.npy,S,soon,10,1,200,50", "`time_s` is 'soon'"),
        ("b.npy,S,-1,10,1,200,50", "`time_s` is '-1'"),
        ("b.npy,S,03/04/2027,10,1,200,50", "a date like"),
        ("b.npy,S,10:30,10,1,200,50", "a date like"),
        ("b.npy,S,2 Jan 2027 10:30 XYZ,10,1,200,50", "a date like"),
        ("b.npy,S,5 mV,10,1,200,50", "`time_s` is '5 mV'"),
        ("b.npy,s,5,10,1,200,50", "specimen 's' may be 'S'"),
        ("b.npy,S,11,10,1,200,50", "not before the breakdown"),
        ("b.npy,S,5,20,1,200,50", "one breakdown time"),
        ("b.npy,S,2027-01-02,10,1,200,50", "mixes dates"),
        ("b.npy,T,5,2027-01-02,1,200,50", "is a date"),
        ("b.npy,T,0,0,1,200,50", "`breakdown_s` is '0'"),
        ("b.npy,S,5,10,0,200,50", "`live_s` is '0'"),
        ("b.npy,S,5,10,1,inf,50", "`full_scale_mv` is 'inf'"),
    ],
)
def test_open_dataset_reports_line_of_invalid_row(open_index, row, message):
    with pytest.raises(InputError, match=f"index.csv, line 3: .*{message}"):
        open_index(f"{HEADER}a.npy,S,0,10,1,200,50\n{row}\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        (f"{HEADER}a.npy,S,46083.5,46101.5,1,200,50", "serial dates"),
        (f'{HEADER}a.npy,"S,0,9,1,200,50', "line 2.*quotes"),
        (HEADER, "no rows"),
        ("file,specimen\na.npy,S\n", "no column `time_s`"),
    ],
)
def test_open_dataset_rejects_invalid_index(open_index, text, message):
    with pytest.raises(InputError, match=message):
        open_index(text)


def test_load_pattern_gives_same_counts_for_every_file_format(tmp_path, open_index):
    phase_deg, amplitude = (np.round(values, 2) for values in make_lobe_pulses(3000))
    expected = count_pulses((phase_deg % 360, amplitude))
    np.save(tmp_path / "floats.npy", expected.astype(float))
    np.savetxt(tmp_path / "commas.csv", expected, "%d", ",")
    np.savetxt(tmp_path / "saved.csv", expected, "%d", ";", "\r\n", encoding="utf-8-sig")
    np.savetxt(tmp_path / "wide.csv", expected, delimiter=",")
    pulses = np.c_[np.linspace(0, 9.9, len(amplitude)), phase_deg, amplitude]
    np.savetxt(
        tmp_path / "list.csv", pulses, "%.4f", ",", header="time_s,phase_deg,amplitude", comments=""
    )
    files = ("floats.npy", "commas.csv", "saved.csv", "wide.csv", "list.csv")
    dataset = open_index(HEADER + "".join(f"{file},S,0,10,10,200,50\n" for file in files))
    for row in dataset.rows:
        pattern = dataset.load_pattern(row)
        assert (pattern.counts == expected).all()
        metadata = (
            pattern.live_s,
            pattern.full_scale,
            pattern.supply_hz,
            pattern.unit,
            pattern.origin,
        )
        assert metadata == (10, 200, 50, "mV", "measured")


def test_load_pattern_agrees_for_recording_and_its_pulse_list(tmp_path, open_index):
    signal = np.random.default_rng(0).normal(0, 1, 1_000_000)
    signal[2500::20_000] = 60
    np.save(tmp_path / "raw.npy", signal)
    options = "--sample-rate", 1e6, "--supply", 50, "--window", 0.4
    run_program(
        "edge", "analyze", tmp_path / "raw.npy", *options, "--pulses", tmp_path / "list.csv"
    )
    dataset = open_index(
        "file,specimen,time_s,breakdown_s,sample_rate_hz,supply_hz\n"
        "raw.npy,S,0,10,1e6,50\nlist.csv,S,5,10,,\n"
    )
    for pattern in map(dataset.load_pattern, dataset.rows):
        assert pattern.counts[128:, 31:33].sum() == pattern.counts.sum() == 50
        assert (pattern.live_s, pattern.supply_hz) == pytest.approx((1, 50), rel=0.01)


@pytest.mark.parametrize(
    ("matrix", "full_scale", "message"),
    [
        (np.full((256, 256), 0.5), 200, "not counts"),
        (np.full((256, 256), -1), 200, "not counts"),
        (np.full((256, 256), np.nan), 200, "not counts"),
        (np.ones((256, 256)), "", "full_scale_mv"),
    ],
)
def test_load_pattern_reports_line_of_invalid_matrix(
    tmp_path, open_index, matrix, full_scale, message
):
    np.save(tmp_path / "b.npy", matrix)
    dataset = open_index(f"{HEADER}b.npy,S,0,10,1,{full_scale},50\n")
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        dataset.load_pattern(dataset.rows[0])
