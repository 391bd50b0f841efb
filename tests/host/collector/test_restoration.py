"""Replacement of an appliance, with a real broker, collector and fleet store."""

import shutil
import time

import pytest

from edge.formats.messages import RestoreReceipt, build_topic
from edge.formats.settings import SettingsReport
from edge.storage.database import quarantine_history
from harness.fleet import make_reading_message, make_status_message, run_collector
from harness.mosquitto import JsonSubscriber, wait_until
from host.collector.ingestion import ingest_messages
from host.collector.restoration import select_returned_settings
from host.demo.broker import LocalBroker
from host.fleet.loader import load_motor, load_ranked_motors
from host.store.asset_history import find_baseline_reading, list_asset_series
from host.store.database import get_time_ms, open_store
from host.store.devices import add_acknowledgement
from host.store.readings import get_series
from host.store.retirements import retire_device
from tests.support.assets import ScriptedAppliance

on_sqlite = pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)


@pytest.fixture(autouse=True)
def _shorten_intervals(monkeypatch):
    monkeypatch.setattr("edge.uplink.outbox.BACKLOG_RATE_HZ", 5000)
    monkeypatch.setattr("edge.uplink.status_publisher._CHECK_INTERVAL_S", 0.1)
    monkeypatch.setattr("edge.uplink.record_exchange._CHECK_INTERVAL_S", 0.1)
    monkeypatch.setattr("host.collector.collector._MAINTENANCE_INTERVAL_S", 0.1)
    monkeypatch.setattr("host.collector.collector._MAX_MAINTENANCE_FRACTION", 0.5)
    monkeypatch.setattr("host.collector.requests._INITIAL_BACKOFF_S", 0.1)


def wait_for_delivery(store, appliance):
    query = "SELECT count(*) FROM readings WHERE stream = ? AND seq = ?"
    last_seq = appliance.history.get_totals().last_seq
    wait_until(lambda: store.fetch_value(query, appliance.history.stream, last_seq))


def wait_for_row(store, table, appliance, condition="TRUE"):
    query = f"SELECT count(*) FROM {table} WHERE stream = ? AND {condition}"
    wait_until(lambda: store.fetch_value(query, appliance.history.stream))


def run_until_act(store, appliance):
    """Learn a baseline of 50 mV, raise an `act` alarm, and disconnect."""
    with appliance:
        appliance.process_windows(12)
        wait_for_row(store, "asset_records", appliance)
        appliance.process_windows(4, qm=440)
        wait_for_row(store, "alarms", appliance)
        wait_for_delivery(store, appliance)
    wait_for_row(store, "stream_statuses", appliance, "online = 0")


def get_only_motor(store):
    (motor,) = load_ranked_motors(store, get_time_ms())
    return motor


@pytest.mark.parametrize(
    ("store_url", "device", "old_asset", "new_asset"),
    [
        ("sqlite", "box", "pump", "pump"),
        ("postgres", "spare", "pump", "Pump"),
        ("sqlite", "box", None, None),
        ("sqlite", "box", "pump", None),
    ],
    indirect=["store_url"],
)
def test_replacement_gets_baseline_and_alarm(
    broker, tmp_path, store, store_url, device, old_asset, new_asset
):
    old = ScriptedAppliance(tmp_path / "old", broker, asset=old_asset)
    new = ScriptedAppliance(tmp_path / "new", broker, device, new_asset)
    with run_collector(broker, store_url):
        run_until_act(store, old)
        with new:
            new.process_windows(qm=440)
            wait_for_row(store, "asset_records", new)
            wait_for_row(store, "alarms", new)
            reading = new.process_windows(13, qm=440)
            wait_for_delivery(store, new)
            motor = get_only_motor(store)
            (alarm,) = motor.alarms
            assert (motor.state, motor.device, alarm.stream) == ("act", device, reading.stream)
            assert reading.checks["level"].status == "failed"
            assert find_baseline_reading(store, reading).pulses.qm_neg == 50
            series = list_asset_series(store, get_series(reading))
            assert {(item.device, item.asset) for item in series} == {
                ("box", old_asset or ""),
                (device, new_asset or ""),
            }

            add_acknowledgement(store, alarm, "operator", get_time_ms())
            wait_until(lambda: new.list_alarms()[0].acknowledged)
            new.process_windows(8)
            wait_until(lambda: get_only_motor(store).state == "ok")
            assert get_only_motor(store).alarms == []


@on_sqlite
def test_baseline_learned_while_the_collector_is_down_is_discarded(
    broker, tmp_path, store, store_url
):
    old, first, second = (ScriptedAppliance(tmp_path / name, broker) for name in "abc")
    with run_collector(broker, store_url):
        run_until_act(store, old)
    with first:
        wait_until(first.history.get_uplink_status)
        assert first.process_windows(13, qm=440).checks["baseline"].reason == "awaiting_fleet"
        wait_until(lambda: not first.history.get_totals().unsent)
    with run_collector(broker, store_url):
        wait_for_delivery(store, first)
        assert get_only_motor(store).state == "act"
        with second:
            second.process_windows(13, qm=440)
            wait_until(second.list_alarms)
            assert second.get_baseline().overall.qm == 50


@on_sqlite
def test_replacement_after_a_renaming_gets_the_baseline_of_the_former_name(
    broker, tmp_path, store, store_url
):
    old = ScriptedAppliance(tmp_path / "old", broker)
    new = ScriptedAppliance(tmp_path / "new", broker, asset="feed pump")
    with run_collector(broker, store_url):
        run_until_act(store, old)
        old.reconfigure(asset="feed pump")
        with old:
            old.process_windows(qm=440)
            wait_for_row(store, "asset_records", old, "asset = 'feed pump'")
        wait_for_row(store, "stream_statuses", old, "online = 0")
        with new:
            new.process_windows(qm=440)
            wait_until(new.list_alarms)
            new.acknowledge_all()
            assert new.process_windows(20, qm=440).condition.state == "act"
            assert new.get_baseline().overall.qm == 50


@on_sqlite
def test_replaced_appliance_stays_unlisted_when_its_successor_is_renamed(
    broker, tmp_path, store, store_url
):
    old, new = (ScriptedAppliance(tmp_path, broker, device) for device in ("box", "spare"))
    with run_collector(broker, store_url):
        run_until_act(store, old)
        with new:
            new.process_windows(qm=440)
            wait_for_row(store, "alarms", new)
            wait_for_row(store, "assignments", new, "restored_from IS NOT NULL")
        new.reconfigure(asset="feed pump")
        with new:
            new.process_windows(qm=440)
            wait_for_delivery(store, new)
            motor = get_only_motor(store)
    assert (motor.name, len(motor.alarms)) == ("feed pump", 1)


@on_sqlite
def test_alarm_that_a_replacement_has_raised_too_is_shown_once(broker, tmp_path, store, store_url):
    old, new = (ScriptedAppliance(tmp_path / name, broker) for name in ("old", "new"))
    with run_collector(broker, store_url):
        run_until_act(store, old)
        new.process_windows(12, qm=40)
        new.process_windows(4, qm=440)
        with new:
            wait_for_row(store, "alarms", new, "id = 2")
            wait_for_row(store, "alarms", new, "id = 1 AND cleared = 1")
    assert [alarm.uid for alarm in get_only_motor(store).alarms] == [old.list_alarms()[0].uid]
    texts = " ".join(row.text for row in store.execute("SELECT text FROM events"))
    assert "was merged" in texts
    assert "acknowledged" not in texts


@on_sqlite
def test_restored_image_gets_the_alarm_and_baseline_that_it_lacks(
    broker, tmp_path, store, store_url
):
    old = ScriptedAppliance(tmp_path / "old", broker)
    old.history.start_run()
    old.process_windows(3)
    shutil.copytree(tmp_path / "old", tmp_path / "image")
    with run_collector(broker, store_url):
        run_until_act(store, old)
        restored = ScriptedAppliance(tmp_path / "image", broker)
        restored.history.start_run()
        restored.process_windows(12, qm=440)
        with restored:
            wait_for_row(store, "alarms", restored)
            assert restored.get_baseline().overall.qm == 50
            assert len(get_only_motor(store).alarms) == 1


@on_sqlite
def test_quarantined_history_shows_its_alarm_once(broker, tmp_path, store, store_url):
    old = ScriptedAppliance(tmp_path, broker)
    with run_collector(broker, store_url):
        run_until_act(store, old)
        old.history._db.execute("DROP TABLE tracks")
        old.history.close()
        directory = quarantine_history(old.config.directory)
        new = ScriptedAppliance(tmp_path, broker)
        new.history.recover_state(directory)
        with new:
            new.process_windows(qm=440)
            wait_for_row(store, "asset_records", new)
            assert (new.get_baseline().overall.qm, len(new.list_alarms())) == (50, 1)
            assert len(get_only_motor(store).alarms) == 1


@on_sqlite
def test_settings_return_to_a_replacement_and_after_a_move(broker, store, store_url):
    changes = []

    def queue_change(device, *, asset, person, values):
        changes.append((device, asset, values))
        return len(changes)

    def report(device, seq, asset, remote):
        """Store a reading and a status that has the receipt of the fleet's latest command."""
        fields = {"stream": device, "asset": asset, "time_s": time.time()}
        status = {"stream": device, "connection": device, "revision": 2 * seq}
        status |= {"settings": make_report({"asset": asset}, remote), "restore_receipts": []}
        messages = [
            make_status_message(device, **status),
            make_reading_message(device, seq, **fields),
        ]
        ingest_messages(store, messages)
        command = commands.wait_for_message(lambda c: (c["stream"], c["asset"]) == (device, asset))
        status |= {
            "revision": 2 * seq + 1,
            "restore_receipts": [RestoreReceipt(**command, seq=seq)],
        }
        ingest_messages(store, [make_status_message(device, **status)])

    commands = JsonSubscriber(broker, build_topic("+", "command/restore"))
    limits = {"alarms.qm_act": 300}
    with run_collector(broker, store_url, queue_change=queue_change):
        report("box", 1, "pump", limits)
        report("box", 2, "fan", {})
        report("box", 3, "pump", {})
        assert wait_until(lambda: changes) == [("box", "pump", limits)]
        status = {"stream": "box", "connection": "box"}
        settings = make_report({"asset": "pump"}, limits)
        messages = [make_status_message(**status, revision=9, settings=settings)]
        ingest_messages(store, [*messages, make_status_message(online=False, **status)])
        report("spare", 1, "pump", {})
        assert wait_until(lambda: changes[1:]) == [("spare", "pump", limits)]


@on_sqlite
def test_live_appliances_with_one_asset_exchange_nothing_until_one_is_retired(
    broker, tmp_path, store, store_url
):
    first = ScriptedAppliance(tmp_path, broker, "first")
    second = ScriptedAppliance(tmp_path, broker, "second")
    with run_collector(broker, store_url), second:
        with first:
            first.process_windows(12)
            wait_for_row(store, "asset_records", first)
            for appliance, qm in [(second, 440), (first, 50)] * 2:
                appliance.process_windows(6, qm=qm)
                wait_for_delivery(store, appliance)
            wait_for_row(store, "asset_records", second)
            problems = load_motor(store, get_time_ms(), "first").problems
            assert "pump is also monitored by second" in problems[0]
        wait_for_row(store, "stream_statuses", first, "online = 0")
        assert len(load_ranked_motors(store, get_time_ms())) == 2
        assert second.get_baseline().overall.qm == 440

        retire_device(store, "first", "operator")
        wait_until(lambda: second.get_baseline().overall.qm == 50)
        assert get_only_motor(store).problems == []
        subscriber = JsonSubscriber(broker, build_topic("+", "status"))
        subscriber.wait_for_message()
        subscriber.poll()
        assert {status["device"] for status in subscriber.messages} == {"second"}


def test_acl_without_the_record_topic_is_reported_and_baselines_still_return(tmp_path):
    suffixes = ("reading", "pattern", "alarm", "status", "reply", "command/+")
    acl = tmp_path / "acl"
    acl.write_text("".join(f"topic pdwatch/v1/+/{suffix}\n" for suffix in suffixes))
    store_url = str(tmp_path / "fleet.db")
    with (
        LocalBroker(tmp_path, ["allow_anonymous true", f"acl_file {acl}"]) as broker,
        open_store(store_url) as store,
        run_collector(broker, store_url),
    ):
        with ScriptedAppliance(tmp_path / "old", broker) as old:
            old.process_windows(13)
            wait_for_delivery(store, old)
            (problem,) = wait_until(lambda: get_only_motor(store).problems)
            assert "rejects the asset's record" in problem
        with ScriptedAppliance(tmp_path / "new", broker) as new:
            new.process_windows(13, qm=440)
            wait_until(lambda: new.get_baseline().overall.qm == 50)
            assert new.get_baseline().labels == old.get_baseline().labels
            assert new.get_baseline().phase_counts == old.get_baseline().phase_counts


def test_appliance_without_a_collector_becomes_ok(broker, tmp_path):
    with ScriptedAppliance(tmp_path, broker) as appliance:
        wait_until(appliance.history.get_uplink_status)
        appliance.process_windows(12)
        wait_until(lambda: appliance.process_windows().condition.state == "ok")


def make_report(local, remote=(), order=0):
    effective = {key: value for key, value in (local | dict(remote)).items() if value is not None}
    return SettingsReport(effective=effective, local=local, remote=dict(remote), order=order)


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        (make_report({}), {"asset": "pump", "alarms.qm_watch": 100, "alarms.qm_act": 300}),
        (make_report({"asset": "Pump", "alarms.qm_watch": 90, "alarms.qm_act": 400}), {}),
        (
            make_report({"asset": "pump", "alarms.qm_watch": 100, "alarms.qm_act": 500}),
            {"alarms.qm_act": 300},
        ),
        (
            make_report({"asset": "pump", "alarms.qm_watch": 100}, {"alarms.qm_act": 450}, 1),
            {"alarms.qm_act": 300},
        ),
        (make_report({"asset": "pump", "alarms.qm_watch": 100}, {"alarms.qm_act": 450}, 3), {}),
    ],
)
def test_only_settings_that_the_replacement_lacks_return(current, expected):
    local = {"asset": "pump", "setup": 2, "scope.serial": "X", "alarms.qm_watch": 100}
    previous = make_report(local | {"alarms.qm_act": 500}, {"alarms.qm_act": 300}, 2)
    assert select_returned_settings(previous, current, is_setup_outdated=False) == expected
    assert select_returned_settings(previous, current, is_setup_outdated=True)["setup"] == 2
