"""The content of the web UI, through Flask's test client."""

import csv
import io
import re
import time
from datetime import UTC, datetime
from html import unescape

import pytest

from edge.formats.checks import Check
from edge.formats.coincidence import Coincidence
from edge.formats.reading import Aging, Context, ContextValue
from harness.factories import make_reading
from harness.fleet import (
    make_alarm_message,
    make_pattern_message,
    make_reading_message,
    make_status_message,
)
from host.collector.ingestion import ingest_messages
from host.fleet.loader import load_ranked_motors
from host.store.database import get_time_ms
from host.store.destinations import Destination, insert_destination
from host.store.retention import apply_retention, set_max_age_days
from host.store.trends import TrendPoint, refresh_aggregates
from host.web.app import create_app
from host.web.charts import TimeAxis, build_trend_chart


@pytest.fixture
def client(store_url):
    return create_app(store_url, lambda: None).test_client()


def test_ranking_orders_by_urgency_and_flags_offline_appliances(store, client):
    states = {"normal": "ok", "offline": "ok", "critical": "act", "warning": "watch", "both": "act"}
    messages = [make_reading_message(device, state=state) for device, state in states.items()]
    messages += [make_status_message(device, online=False) for device in ("offline", "both")]
    ingest_messages(store, [*messages, make_status_message("new"), make_alarm_message("both")])
    motors = client.get("/api/devices").json
    assert [(motor["device"], motor["state"], motor["silent"]) for motor in motors] == [
        ("both", "act", True),
        ("critical", "act", False),
        ("offline", "silent", True),
        ("warning", "watch", False),
        ("new", "unknown", False),
        ("normal", "ok", False),
    ]
    assert motors[-1]["reading"]["pulses"]["qm_neg"] == 50
    assert re.match("The appliance is offline.* Before that: It reads act", motors[0]["reason"])
    assert all(client.get(f"/motors/{motor['device']}").status_code == 200 for motor in motors)
    assert re.findall(r'href="/motors/(\w+)', client.get("/?state=act&q=CRI").text) == ["critical"]


def test_silence_timeout_depends_on_acquisition_period(store):
    ingest_messages(store, [make_reading_message("fast"), make_status_message("fast")])
    ingest_messages(
        store, [make_reading_message("slow"), make_status_message("slow", period_s=3600)]
    )
    motors = load_ranked_motors(store, get_time_ms() + 600_000)
    assert {motor.device: motor.state for motor in motors} == {"fast": "silent", "slow": "ok"}


def test_motor_state_follows_worst_channel_of_current_stream(store):
    readings = [make_reading_message(seq=1, state="act", channel="B"), make_reading_message(seq=2)]
    ingest_messages(store, [*readings, make_alarm_message(), make_status_message()])
    assert load_ranked_motors(store, get_time_ms())[0].state == "act"
    ingest_messages(store, [make_status_message(online=False)])
    new_status = make_status_message(stream="new", connection="d")
    ingest_messages(store, [new_status, make_reading_message(stream="new")])
    (motor,) = load_ranked_motors(store, get_time_ms())
    # The channels are those of the new stream, whereas the alarm stays with the motor.
    assert (motor.worst_reading.condition.state, motor.state) == ("ok", "watch")


def test_motor_page_shows_selected_pattern_and_baseline(store, client):
    for seq in (1, 2, 3):
        reading = make_reading_message(seq=seq, time_s=1.7e9 + 100 * seq, baseline_seq=1)
        ingest_messages(store, [reading, make_pattern_message(seq=seq)])

    def get_pattern_times(query):
        html = client.get(f"/motors/box?{query}").text
        return re.findall(r"22:(\d\d:\d\d) · [\d,]+ pulses", html)

    assert get_pattern_times("") == ["18:20", "15:00"]
    assert get_pattern_times("at=2023-11-14T22:17") == ["16:40", "15:00"]
    assert get_pattern_times("seq=2") == ["16:40", "15:00"]
    assert get_pattern_times("at=0") == ["15:00", "15:00"]
    assert get_pattern_times("at=2023-11-14T22:17:53") == ["18:20", "15:00"]
    assert "days earlier." in client.get("/motors/box?at=2030-01-01").text
    assert "reading is not stored" in client.get("/motors/box?seq=9").text
    assert "The last one is from 2023-11-14" in client.get("/motors/box?range=week").text
    assert client.get("/motors/box?at=soon").status_code == 400
    for query in (f"at={'9' * 30}", f"seq={'9' * 30}", "seq=1&stream=%00", "range=x"):
        assert client.get(f"/motors/box?{query}").status_code == 200
    for device in ("no", "a%00"):
        assert client.get(f"/motors/{device}").status_code == 404


def test_csv_export_has_each_reading_once_and_escapes_formulas(store, client, monkeypatch):
    monkeypatch.setattr("host.store.readings._PAGE_SIZE", 2)
    for seq, time_s in enumerate([1.7e9, 1.7e9, 1.7e9, time.time() - 5], start=2):
        ingest_messages(store, [make_reading_message(seq=seq, time_s=time_s, asset="=1+1")])
    ingest_messages(store, [make_reading_message(seq=1, time=None, asset="=1+1")])

    def get_rows(query):
        text = client.get(f"/motors/box/readings.csv{query}").data.decode("utf-8-sig")
        return [(row["seq"], row["asset"]) for row in csv.DictReader(io.StringIO(text))]

    assert get_rows("") == [(seq, "'=1+1") for seq in "12345"]
    assert get_rows("?range=day") == [("5", "'=1+1")]


def test_trend_line_breaks_at_gaps_and_withheld_values():
    values = {0: 1.0, 1: 1.0, 2: None, 3: 1.0, 4: 1.0, 90: 1.0}
    points = [TrendPoint(ms, "", {"q": value}, {"q": value}) for ms, value in values.items()]
    (trace,) = build_trend_chart("", {"q": ""}, points, TimeAxis(0, 100)).traces
    assert trace.line_path == "M0,0 1,0h0M3,0 4,0h0M90,0h0"
    assert trace.dot_path == "M90,0h0"


def test_aging_trend_marks_model_change(store, client):
    for seq, model in enumerate(("old", "new")):
        aging = Aging(score=0.4, low=0.3, high=0.5, tracked=0.4, model=model)
        reading = make_reading_message(seq=seq, time_s=time.time() - 9 + seq, aging=aging)
        ingest_messages(store, [reading])
    assert "The model changed to new" in client.get("/motors/box").text


def test_motor_page_shows_phases_and_checks(store, client):
    checks = {"rate": Check(status="not_evaluable", reason="no_reference")}
    for seq, (channel, conductor) in enumerate({"A": "L2", "B": "L3", "C": "L1"}.items(), start=1):
        pairs = {"A": 7} if conductor == "L1" else {}
        coincidence = Coincidence(phase_to_phase=pairs, diagram=[(seq, 90, 10)])
        fields = {"conductor": conductor, "coincidence": coincidence, "checks": checks}
        ingest_messages(store, [make_reading_message(seq=seq, channel=channel, **fields)])
    html = client.get("/motors/box").text

    assert "Channel C (L1)" in html
    assert "L1–L2: 7" in html
    assert re.findall(r'cx="(\d)" cy="-90".*?<title>(L\d)', html) == [
        ("3", "L1"),
        ("1", "L2"),
        ("2", "L3"),
    ]
    assert re.search(r"Not evaluable.*Pulse rate.*there is no phase lock", html)


@pytest.mark.parametrize("range_name", ["hour", "week", "year"])
def test_trend_marks_lower_bounds(store, client, range_name):
    path = f"/motors/box?range={range_name}"
    ingest_messages(store, [make_reading_message(time_s=time.time() - 600)])
    assert "≥" not in client.get(path).text

    pulses = make_reading().pulses.model_copy(update={"lower_bounds": ["qm_neg"]})
    ingest_messages(store, [make_reading_message(seq=2, pulses=pulses)])
    html = client.get(path).text
    assert "≥ 61.5" in html
    assert "Lower bound (≥)" in html
    assert r"Negative \u2265" in html
    assert r"Rate \u2265" not in html


def test_alarm_of_an_earlier_asset_stays_on_the_page(store, client):
    reading = make_reading_message(seq=2, asset="Pump", setup=2)
    ingest_messages(store, [make_alarm_message(severity="act"), reading])
    html = client.get("/motors/box").text

    assert "Channel A, raised for pump in setup 1" in html
    assert "<button>Acknowledge</button>" in html
    assert client.get("/api/devices").json[0]["state"] == "act"


def test_alarm_is_dated_and_shown_with_the_latest_values_and_its_next_step(store, client):
    alarm = make_alarm_message(message="Qm is 273 mV.", time=datetime(2026, 3, 4, 5, 6, tzinfo=UTC))
    ingest_messages(store, [alarm, make_reading_message(qm=77.7, asset="pump")])
    for path in ("/", "/motors/box"):
        assert "High Qm. As of 2026-03-04 05:06 UTC: Qm is 273 mV." in client.get(path).text
    html = client.get("/motors/box").text
    assert "Latest reading: Qm 77.7" in html
    assert "Next step:</b> Compare the trend" in html


def test_overview_shows_a_queued_acknowledgement(store, client):
    alarms = [make_alarm_message(id=alarm_id) for alarm_id in (1, 2)]
    ingest_messages(store, [*alarms, make_status_message(online=False)])
    client.post("/motors/box/alarms/1", data={"stream": "s", "severity": "watch"})
    html = client.get("/").text
    assert "1 unacknowledged alarm" in html
    assert "1 acknowledgement queued" in html


def test_search_ignores_punctuation_and_accents_and_keeps_the_state(store, client):
    ingest_messages(store, [make_reading_message("box-17", asset="Kühlwasserpumpe")])
    for text, is_found in {"box 17": True, "kuhl": True, "box 18": False}.items():
        html = client.get("/", query_string={"q": text, "state": "ok"}).text
        assert ("/motors/box-17" in html) == is_found
    assert 'name="state" value="ok"' in html
    assert "state=act&amp;q=box+18" in html


def test_export_of_all_readings_has_every_channel(store, client):
    readings = [make_reading_message(seq=seq, channel=name) for seq, name in enumerate("AB", 1)]
    ingest_messages(store, readings)
    exports = {}
    html = client.get("/motors/box?channel=B").text
    for url in re.findall(r'href="([^"]*readings.csv[^"]*)', html):
        response = client.get(unescape(url))
        rows = csv.DictReader(io.StringIO(response.text))
        exports[response.headers["Content-Disposition"].split('"')[1]] = [
            r["channel"] for r in rows
        ]
    assert exports == {"box-B-hour.csv": ["B"], "box.csv": ["A", "B"]}


def test_replacement_shows_the_trend_alarm_evidence_and_log_of_its_predecessor(store, client):
    start_s = time.time() - 10 * 86_400
    old_reading = make_reading_message("old", time_s=start_s, qm=444, asset="pump", baseline_seq=1)
    ingest_messages(store, [old_reading, make_pattern_message("old"), make_alarm_message("old")])
    ingest_messages(store, [make_status_message("old", online=False)])
    ingest_messages(store, [make_reading_message(stream="new", asset="Pump")])

    html = client.get("/motors/box").text
    for text in ("Negative 444", "from appliance old", "Evidence: 1 reading", "Appliance old."):
        assert text in html
    for query in ("stream=s&seq=1", f"at={round(1000 * start_s)}"):
        assert "<image" in client.get(f"/motors/box?{query}").text
    rows = csv.DictReader(io.StringIO(client.get("/motors/box/readings.csv").text))
    assert [row["device"] for row in rows] == ["old", "box"]
    assert 'href="/motors/box">box</a>' in client.get("/motors/old").text


def test_former_asset_keeps_its_own_page_alarm_and_log(store, client):
    ingest_messages(store, [make_reading_message(asset="pump", qm=444), make_status_message()])
    ingest_messages(store, [make_alarm_message()])
    moved = make_reading_message(seq=2, asset="fan", time_s=time.time())
    ingest_messages(store, [moved, make_alarm_message(revision=2, suspended=True)])

    assert 'href="/motors/box?asset=pump"' in client.get("/").text
    former, current = client.get("/motors/box?asset=pump").text, client.get("/motors/box").text
    for text in ("444", "was raised at Watch", 'action="/motors/box/alarms/1?asset=pump"'):
        assert (text in former, text in current) == (True, False)
    assert "/retire" not in former
    assert client.get("/motors/box?asset=other").status_code == 404


def test_conflict_is_shown_with_its_remedy(store, client):
    ingest_messages(store, [make_reading_message(qm=50)])
    ingest_messages(store, [make_reading_message(qm=60)])
    assert ">Conflict<" in client.get("/").text
    assert re.search("restored or cloned.*<code>device</code>", client.get("/motors/box").text)


def test_trend_says_where_retention_has_deleted_readings(store, client):
    start_s = (time.time() // 86_400 - 100) * 86_400
    readings = [make_reading_message(seq=seq, time_s=start_s + seq) for seq in range(1, 9)]
    ingest_messages(store, [*readings, make_reading_message(seq=1000)])
    refresh_aggregates(store)
    assert "hourly aggregates." not in client.get("/motors/box").text
    set_max_age_days(store, 30)
    assert sum(apply_retention(store)) > 0
    assert "hourly aggregates." in client.get("/motors/box").text
    assert "hourly aggregates." not in client.get("/motors/box?range=week").text


def test_nqn_and_conditions_are_trended_also_from_before_their_columns(store, client):
    hour_s = (time.time() // 3600 - 2) * 3600
    for seq, value in enumerate((10, 30), 1):
        pulses = make_reading().pulses.model_copy(update={"nqn_neg": value})
        context = Context(
            load=ContextValue(value=1e300),
            temperature=ContextValue(value=-value),
            humidity=ContextValue(value=50, stale=True),
        )
        reading = make_reading_message(seq=seq, time_s=hour_s + seq, pulses=pulses, context=context)
        ingest_messages(store, [reading])
    html = client.get("/motors/box?range=week").text
    assert re.findall('id="chart-(\\w+)', html) == ["qm", "rate", "nqn", "temperature"]
    assert "Negative 20 (max 30)" in html
    assert "Temperature -20 (max -10)" in html

    store.execute("UPDATE trends SET nqn_neg_mean = NULL, temperature_mean = NULL")
    html = client.get("/motors/box?range=week").text
    assert re.search('Negative 10".*Temperature -10".*first reading', html, re.DOTALL)


def test_detached_sensor_of_an_earlier_release_is_withheld(store, client):
    pulses = make_reading().pulses.model_copy(update={"rate_hz": 0, "nqn_neg": 0})
    reading = make_reading_message(pulses=pulses, faults=["sensor_dead"])
    ingest_messages(store, [reading, make_pattern_message()])
    html = client.get("/motors/box").text
    assert html.count("Every value in this range is withheld") == 2
    assert "No pattern: the sensor signal is lost" in html


def test_shelving_requires_a_reason_and_an_offered_duration(store, client):
    ingest_messages(store, [make_reading_message(), make_status_message(online=False)])
    for form in ({"duration": "1 day", "note": " "}, {"duration": "forever", "note": "Overhaul"}):
        assert client.post("/motors/box/shelve", data=form).status_code == 400
    assert "shelved" not in client.get("/").text
    client.post("/motors/box/shelve", data={"duration": "30 days", "note": "<i>Overhaul"})
    assert re.search("1 shelved alarm.*until.*&lt;i&gt;Overhaul", client.get("/").text, re.DOTALL)


def test_overview_shows_a_failing_notification_destination(store, client):
    insert_destination(store, Destination("mail", "E-mail", ""))
    assert "failing" not in client.get("/").text
    insert_destination(store, Destination("chat", "Slack", "", last_error="timeout"))
    assert "Notifications to chat are failing: timeout" in client.get("/").text
