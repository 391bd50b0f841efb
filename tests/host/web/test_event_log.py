"""The event log and the notes in it, on both databases."""

import csv
import io
import shutil
import sqlite3
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from edge.formats.alarm import Alarm
from edge.formats.releases import MAX_NOTE_LENGTH
from harness.fleet import make_alarm_message, make_reading_message, make_status_message
from host.collector.ingestion import ingest_messages
from host.store.database import get_time_ms, open_store
from host.store.devices import add_acknowledgement
from host.store.event_backfill import backfill_events
from host.store.events import Event, LogScope, insert_events, iter_events, list_events, record_event
from host.web.app import create_app

NOTE = '=HYPERLINK("x"),<b>{{7*7}}</b>\n\'; -- Kühler 🔧'
SCOPE = LogScope(["box"], ["pump"])
RELEASED_STORE = Path(__file__).parents[2] / "fixtures/a8d3736/fleet.sqlite"


@pytest.fixture
def client(store_url):
    return create_app(store_url, lambda: None).test_client()


def list_kinds(store):
    return [event.kind for event in iter_events(store, SCOPE)][::-1]


def post_note(client, note):
    form = {"stream": "s", "severity": "watch", "note": note}
    return client.post("/motors/box/alarms/1", data=form)


def iter_lifecycle_messages():
    """Yield what an appliance publishes from its first baseline to its second, as time passes."""
    revision = 0

    def make_status(*alarms, **fields):
        nonlocal revision
        revision += 1
        alarms = [Alarm.model_validate_json(alarm.payload) for alarm in alarms]
        return make_status_message(revision=revision, alarms=alarms, **{"model": "old"} | fields)

    def make_reading(seq, baseline_seq):
        return make_reading_message(
            seq=seq, time_s=time.time(), asset="pump", baseline_seq=baseline_seq
        )

    yield make_reading(1, None)
    yield make_status()
    yield from (make_reading(seq, 2) for seq in (2, 3))
    yield make_status(make_alarm_message(time=datetime.now(UTC)))
    critical = {"severity": "act", "time": datetime.now(UTC), "message": "Qm tripled."}
    yield make_status(make_alarm_message(revision=2, **critical))
    yield make_status(make_alarm_message(revision=3, acknowledged=True, **critical))
    yield make_alarm_message(revision=4, acknowledged=True, cleared=True, **critical)
    yield make_status()
    yield make_status(model="new")
    yield from (make_reading(seq, None) for seq in range(4, 16))
    yield from (make_reading(seq, 16) for seq in (16, 17))
    yield make_status_message(online=False)


def test_lifecycle_is_logged_once_and_can_be_derived_from_the_other_tables(store):
    expected = ["online", "baseline", "alarm_raised", "alarm_escalated", "alarm_acknowledged"]
    expected += ["alarm_cleared", "model", "baseline", "offline"]
    messages = []
    for message in iter_lifecycle_messages():
        ingest_messages(store, [message])
        messages.append(message)
        # Events are ordered by their time in milliseconds.
        time.sleep(0.005)
    ingest_messages(store, messages)
    assert list_kinds(store) == expected
    texts = [event.text for event in iter_events(store, SCOPE)]
    assert "The alarm “High Qm” on channel A escalated to Act: Qm tripled." in texts

    store.execute("DELETE FROM events")
    store.execute("INSERT INTO event_backlog VALUES (?)", "box")
    backfill_events(store)
    assert [event.text for event in iter_events(store, SCOPE)] == texts
    assert store.execute("SELECT * FROM event_backlog") == []


def test_backlog_in_one_batch_keeps_its_order(store):
    statuses = [
        make_status_message(connection=connection, online=online, problems=["a\0"] * online)
        for connection in "zam"
        for online in (True, False)
    ]
    ingest_messages(store, statuses[:-1])
    assert list_kinds(store) == ["online", "problem", "offline", "online", "offline", "online"]


def test_released_store_has_a_log(tmp_path):
    with open_store(str(shutil.copy(RELEASED_STORE, tmp_path))) as store:
        backfill_events(store)
        client = create_app(store.name, lambda: None).test_client()
        (motor,) = client.get("/api/devices").json
        events = client.get(f"/api/devices/{motor['device']}/events").json["events"]
    assert {"online", "baseline", "alarm_raised"} <= {event["kind"] for event in events}
    assert any(motor["alarms"][0]["message"] in event["text"] for event in events)


def test_pages_cover_the_asset_across_appliances_once(store, client):
    ingest_messages(store, [make_reading_message(asset="pump")])
    owners = [("box", "pump"), ("old", "pump"), ("box", None), ("box", "fan"), ("old", None)]
    insert_events(
        store,
        (
            Event(index // 7, device, f"a/{index}", asset, "offline", str(index))
            for index, (device, asset) in enumerate(owners * 40)
        ),
    )
    events, url = [], "/api/devices/box/events"
    while url:
        page = client.get(url).json
        events, url = events + page["events"], page["next"]
        record_event(store, device="box", asset="pump", kind="online", text="Added meanwhile.")
    assert sorted(int(event["text"]) for event in events) == [i for i in range(200) if i % 5 < 3]
    times = [event["time"] for event in events]
    assert times == sorted(times, reverse=True)
    assert client.get("/api/devices/box/events?category=alarms").json["events"] == []
    for query in ("before=x", f"before={'9' * 30}//", "before=1/a/%00", "category=x"):
        assert client.get(f"/motors/box/events?{query}").status_code == 400


def test_query_cost_is_independent_of_log_length(tmp_path, monkeypatch):
    connections, connect = [], sqlite3.connect
    monkeypatch.setattr(
        sqlite3, "connect", lambda *a, **k: connections.append(connect(*a, **k)) or connections[-1]
    )
    with open_store(str(tmp_path / "fleet.db")) as store:
        with store.transaction():
            insert_events(
                store,
                (Event(i, "box", str(i), ["pump", ""][i % 2], "online", "") for i in range(20_000)),
            )
        middle = list_events(store, SCOPE, 10_000)[-1].cursor
        steps = []
        connections[-1].set_progress_handler(lambda: steps.append(None), 100)
        for before in (None, middle):
            assert len(list_events(store, SCOPE, 50, before)) == 50
    # A scan would execute at least one instruction per row.
    assert 100 * len(steps) < 20_000


def test_note_stays_text_on_the_page_in_json_and_in_csv(store, client):
    ingest_messages(store, [make_reading_message(asset="pump"), make_alarm_message()])
    for _ in range(2):
        assert post_note(client, NOTE.replace("\n", "\r\n") + "\0").status_code == 303
    ingest_messages(store, [make_alarm_message(revision=2, acknowledged=True)])

    for path in ("/motors/box", "/motors/box/events"):
        html = client.get(path).text
        assert "&lt;b&gt;{{7*7}}&lt;/b&gt;" in html
        assert "<b>{{7*7}}" not in html
    events = client.get("/api/devices/box/events").json["events"]
    assert [event["note"] for event in events] == [NOTE, None]
    text = client.get("/motors/box/events.csv").data.decode("utf-8-sig")
    assert [row["note"] for row in csv.DictReader(io.StringIO(text))] == [f"'{NOTE}", ""]


def test_note_is_bounded_and_never_dropped_silently(store, client):
    ingest_messages(store, [make_reading_message(asset="pump"), make_alarm_message()])
    longest = "🔧" * MAX_NOTE_LENGTH
    response = post_note(client, longest + "!")
    assert (response.status_code, longest in response.text) == (400, True)
    assert post_note(client, "x" * 100_000).status_code == 413
    assert store.execute("SELECT * FROM acknowledgements") == []

    for note in (longest, "from a second operator"):
        assert post_note(client, note).status_code == 303
    notes = {event.note for event in iter_events(store, SCOPE)}
    assert notes == {None, longest, "from a second operator"}

    ingest_messages(store, [make_alarm_message(revision=2, severity="act")])
    response = post_note(client, "after the escalation")
    assert (response.status_code, "after the escalation" in response.text) == (409, True)


def test_backfill_finds_who_acknowledged_a_replacement_and_a_move(store):
    first = make_reading_message(asset="pump", time_s=time.time() - 99)
    ingest_messages(store, [first, make_status_message(), alarm := make_alarm_message()])
    add_acknowledgement(store, Alarm.model_validate_json(alarm.payload), "ann", get_time_ms())
    ingest_messages(store, [make_alarm_message(revision=2, acknowledged=True)])
    ingest_messages(store, [make_status_message(stream="new", connection="d")])
    moved = make_reading_message(stream="new", asset="fan", time_s=time.time() + 99)
    ingest_messages(store, [moved])
    store.execute("DELETE FROM events")
    store.execute("INSERT INTO event_backlog VALUES (?)", "box")
    backfill_events(store)

    events = [(event.kind, event.person) for event in iter_events(store, SCOPE)]
    assert {("replaced", None), ("moved", None)} <= set(events)
    assert [person for kind, person in events if kind == "alarm_acknowledged"] == ["ann"]
    assert [event.kind for event in iter_events(store, LogScope([], ["fan"]))] == ["moved"]


def test_copy_of_an_alarm_on_a_replacement_is_not_raised_again(store):
    copy = {"device": "spare", "stream": "new", "id": 7, "uid": "0" * 16}
    ingest_messages(store, [make_alarm_message(uid=copy["uid"])])
    ingest_messages(store, [make_alarm_message(**copy)])
    ingest_messages(store, [make_alarm_message(**copy, revision=2, cleared=True)])
    assert list_kinds(store) == ["alarm_raised", "alarm_cleared"]
