"""The JSON API and its tokens, through Flask's test client."""

import stat
import time
from base64 import urlsafe_b64encode
from datetime import UTC, datetime

import pytest

from edge.config.appliance import get_host_directory
from edge.errors import InputError
from edge.formats.signals import SIGNALS
from harness.fleet import make_alarm_message, make_reading_message, make_status_message
from harness.programs import run_program
from harness.sample_fleet import ASSETS, populate_sample_fleet
from host.collector.ingestion import ingest_messages
from host.credentials.tokens import create_token, remove_token
from host.store.database import get_time_ms, open_store
from host.store.shelves import shelve_alarm
from host.web.api.resources import AlarmPage
from host.web.app import create_app
from host.web.users import save_user


def create_client(store):
    return create_app(store.name, lambda: None).test_client()


@pytest.fixture
def sample_store(tmp_path):
    with open_store(str(tmp_path / "fleet.db")) as store:
        populate_sample_fleet(store)
        yield store


@pytest.fixture
def client(sample_store):
    return create_client(sample_store)


def iter_pages(client, url):
    while url:
        yield (page := client.get(url).json)
        url = page["next"]


def test_assets_have_values_only_where_the_quality_allows(client):
    assets = client.get("/api/v1/assets").json["assets"]
    assert {item["device"]: item["asset"] for item in assets} == ASSETS
    assert [item["condition"]["value"] for item in assets] == [3, None, 1, None]
    assert [item["health"] for item in assets] == ["normal", "failure", "normal", "failure"]
    assert all(item["is_simulated"] for item in assets)
    signals = [item["channels"][0]["signals"] for item in assets]
    assert list(signals[0]) == [signal.name for signal in SIGNALS]
    assert [tuple(item["qm_neg"].values())[:4] for item in signals] == [
        (12_500, "pC", "good", "good"),
        (None, "mV", "bad", "sensor_failure"),
        (50, "mV", "good", "good"),
        (None, "mV", "bad", "offline"),
    ]
    assert signals[1]["pulse_rate"]["value"] is None
    assert client.get("/api/v1/assets/healthy").json["channels"][0]["signals"] == signals[2]


def test_no_asset_is_ok_without_a_collector(sample_store, client):
    sample_store.execute("UPDATE collector_sessions SET error = 'the broker is down.'")
    page = client.get("/api/v1/assets?state=ok").json
    assert (page["assets"], page["collector_error"]) == ([], "the broker is down.")
    assert len(client.get("/api/v1/assets?state=silent").json["assets"]) == len(ASSETS)
    asset = client.get("/api/v1/assets/healthy").json
    assert (asset["state"], asset["condition"]["quality"]) == ("silent", "bad")


def test_no_device_is_ok_while_the_broker_is_lost(sample_store):
    client = create_app(sample_store.name, lambda: "the broker is down.").test_client()
    states = [(item["state"], item["silent"]) for item in client.get("/api/devices").json]
    assert states == [("act", True), *[("silent", True)] * 3]


def test_paging_is_complete_while_the_fleet_changes(sample_store, client):
    pages = iter_pages(client, "/api/v1/assets?limit=2")
    first = next(pages)
    changes = [make_status_message("added"), make_alarm_message("offline", severity="act")]
    ingest_messages(sample_store, changes)
    devices = [item["device"] for page in (first, *pages) for item in page["assets"]]
    assert devices == list(ASSETS)


def test_alarms_are_filtered_and_paged(store, store_url):
    closed = {"acknowledged": True, "cleared": True}
    messages = [make_reading_message(device) for device in ("a", "b")]
    for day in (1, 2, 3):
        fields = {"id": day, "time": datetime(2027, 1, day, tzinfo=UTC)}
        messages.append(make_alarm_message("a", **fields | (closed if day == 1 else {})))
        messages.append(make_alarm_message("b", severity="act", **fields))
    ingest_messages(store, messages)
    client = create_app(store_url, lambda: None).test_client()

    def list_keys(url):
        items = [item for page in iter_pages(client, url) for item in page["alarms"]]
        return " ".join(f"{item['device']}{item['alarm']['id']}" for item in items)

    assert list_keys("/api/v1/alarms?limit=2") == "a2 a3 b1 b2 b3"
    assert list_keys("/api/v1/alarms?limit=1&severity=watch") == "a2 a3"
    assert list_keys("/api/v1/alarms?device=b") == "b1 b2 b3"
    assert list_keys("/api/v1/alarms/history?limit=2") == "a1 a2 a3 b1 b2 b3"
    assert list_keys("/api/v1/alarms/history?limit=1&device=b&severity=act") == "b1 b2 b3"
    interval = "from=2027-01-02T01:00%2B01:00&to=2027-01-03T00:00Z"
    assert list_keys(f"/api/v1/alarms/history?limit=1&{interval}") == "a2 b2"


def test_alarm_has_its_text_and_shelf(sample_store, client):
    (item,) = AlarmPage.model_validate_json(client.get("/api/v1/alarms").data).alarms
    assert (item.asset, item.title, item.shelved_until) == ("Fan 2", "High Qm", None)
    assert "specialist" in item.action
    shelf = shelve_alarm(sample_store, item.alarm, 3_600_000, "ann", "overhaul", get_time_ms())
    (item,) = AlarmPage.model_validate_json(client.get("/api/v1/alarms").data).alarms
    assert round(1000 * item.shelved_until.timestamp()) == shelf.expiry_ms


def test_trend_has_the_means_and_maxima_of_one_channel(sample_store, client):
    hour_s = time.time() // 86_400 * 86_400 - 86_400
    messages = [
        make_reading_message("box", seq, hour_s + seq, qm=qm, channel=channel)
        for seq, (channel, qm) in enumerate([("A", 10.0), ("A", 30.0), ("B", 99.0)], 1)
    ]
    ingest_messages(sample_store, messages)
    assert client.get("/api/v1/assets/box/trend").status_code == 400
    trend = client.get("/api/v1/assets/box/trend?channel=A").json
    (point,) = trend["points"]
    assert (trend["unit"], trend["origin"], trend["step_s"]) == ("mV", "simulated", 7200)
    assert (point["mean"]["qm_neg"], point["max"]["qm_neg"]) == (20, 30)
    assert (point["mean"]["pulse_rate"], point["mean"]["qm_pos"]) == (10, None)
    (point,) = client.get("/api/v1/assets/dead-sensor/trend").json["points"]
    assert point["mean"]["pulse_rate"] is None


def test_invalid_requests_get_an_error_that_names_the_cause(client):
    overflow_cursor = urlsafe_b64encode(b'["a","s",99999999999999999999]').decode()
    for path, expected_status, expected_text in [
        ("assets?limit=501", 400, "`limit` is invalid: Input should be less than or equal to 500"),
        ("assets?limit=1&limit=2", 400, "more than once"),
        ("assets?stat=ok", 400, "`stat` is unknown. The parameters are limit, after, state."),
        ("assets?after=ü", 400, "`after` is not a position"),
        (f"alarms/history?after={overflow_cursor}", 400, "`after` is not a position"),
        ("alarms?device=%00", 400, "`device` is invalid: must be 1 to 63"),
        ("assets/healthy/trend?from=2027-01-01T00:00", 400, "`from` is invalid"),
        ("assets/healthy/trend?from=1799333829", 400, "must be a time with a zone"),
        ("assets/healthy/trend?to=0001-01-01T00:00Z", 400, "years 1970 to 2200"),
        ("assets/healthy/trend?from=2100-01-01T00:00Z", 400, "in the future"),
        ("alarms/history?from=2027-01-02T00:00Z&to=2027-01-01T00:00Z", 400, "after `from`"),
        ("assets/healthy/trend?channel=Z", 404, "Its channels are A."),
        ("assets/healthy?asset=other", 404, "never monitored 'other'"),
        ("assets/nobody", 404, "does not exist"),
    ]:
        response = client.get(f"/api/v1/{path}")
        assert response.status_code == expected_status, path
        assert expected_text in response.json["error"]


def test_description_covers_each_route_and_field(client):
    description = client.get("/api/v1/openapi.json").json
    rules = {rule.rule for rule in client.application.url_map.iter_rules() if "/v1/" in rule.rule}
    paths = {path.replace("{device}", "<device>") for path in description["paths"]}
    assert rules - paths == {"/api/v1/openapi.json"}
    for path, item in description["paths"].items():
        reference = item["get"]["responses"]["200"]["content"]["application/json"]["schema"]["$ref"]
        schema = description["components"]["schemas"][reference.rpartition("/")[2]]
        assert set(client.get(path.format(device="healthy")).json) == set(schema["required"])


def test_token_reads_only_the_api_until_it_is_removed(sample_store, client):
    save_user("ann", "correct horse")
    token = run_program("host", "token", "add", "grafana").stdout.strip()
    headers = {"Authorization": f"Bearer {token}"}
    for path, expected_status in [("/api/v1/assets", 200), ("/metrics", 200), ("/", 403)]:
        assert client.get(path, headers=headers).status_code == expected_status
    form = {"stream": "s", "severity": "act"}
    assert client.post("/motors/alarming/alarms/1", data=form, headers=headers).status_code == 403
    assert sample_store.execute("SELECT * FROM acknowledgements") == []
    tokens_path = get_host_directory() / "tokens.json"
    assert token not in tokens_path.read_text()
    assert stat.S_IMODE(tokens_path.stat().st_mode) == 0o600
    with pytest.raises(InputError, match="already exists"):
        create_token("grafana")
    other_headers = {"Authorization": f"Bearer {create_token('other')}"}
    remove_token("grafana")
    assert client.get("/metrics", headers=headers).status_code == 401
    assert client.get("/metrics", headers=other_headers).status_code == 200
