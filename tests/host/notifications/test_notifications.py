"""The watcher and the dispatcher on a real store and real receivers, with a simulated clock."""

import base64
import logging
from datetime import UTC, datetime, timedelta

import pytest

from edge.common.threads import Worker
from edge.common.time_units import DAY_S
from edge.errors import InputError
from harness.fleet import (
    make_alarm_message,
    make_pattern_message,
    make_reading_message,
    make_status_message,
)
from harness.mosquitto import wait_until
from harness.notification_receivers import TOKEN, run_smtp_server, run_webhook
from host.collector.ingestion import ingest_messages
from host.config import add_to_groups
from host.notifications import management, transport
from host.notifications.digest import compute_next_digest_ms
from host.notifications.dispatcher import LEASE_DURATION_MS, Dispatcher
from host.notifications.messages import Message
from host.notifications.shelving import Selection, shelve_selection, unshelve_selection
from host.notifications.watcher import Watcher
from host.store import outbox
from host.store.acknowledgements import record_acknowledgement
from host.store.database import Store, get_time_ms, to_time_ms
from host.store.destinations import list_destinations
from host.store.devices import list_active_alarms
from host.store.retirements import retire_device

WEB_URL = "https://fleet.example.com/"
sqlite_only = pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)


class Notifier:
    """Runs one collector's rounds by hand."""

    def __init__(self, store, store_url):
        self.store, self.store_url, self.now_ms = store, store_url, get_time_ms()
        self.broker_error, self.connected_ms = None, self.now_ms - 86_400_000
        self.restart()

    def restart(self):
        self.watcher = Watcher(self.store, WEB_URL)
        self.dispatcher = Dispatcher(self.store_url, WEB_URL)

    def ingest(self, *messages):
        ingest_messages(self.store, messages)

    def scan(self, elapsed_s=0):
        self.now_ms += 1000 * elapsed_s
        session = {"id": "1", "connected_ms": self.connected_ms, "heard_ms": self.now_ms}
        with self.store.transaction():
            self.store.execute("DELETE FROM collector_sessions")
            self.store.insert("collector_sessions", [session | {"error": self.broker_error}])
        self.watcher.run_round(self.now_ms)

    def deliver(self):
        def run_round():
            self.dispatcher.run_round(self.store, self.now_ms)
            return not self.dispatcher.is_sending

        wait_until(run_round)

    def advance(self, *intervals_s):
        """Scan and deliver after each interval."""
        for elapsed_s in intervals_s:
            self.scan(elapsed_s)
            self.deliver()


@pytest.fixture(autouse=True)
def _limit_scan_interval(monkeypatch):
    """Make the interval of full scans independent of the machine's speed."""
    monkeypatch.setattr("host.notifications.watcher._MAX_SCAN_FRACTION", 1000)


@pytest.fixture
def notifier(store, store_url):
    return Notifier(store, store_url)


@pytest.fixture
def webhook(store):
    with run_webhook() as receiver:
        management.add_destination(store, receiver.url, name="hook")
        yield receiver


def make_alarm(device="box", **changes):
    return make_alarm_message(device, **{"evidence": []} | changes)


def list_titles(webhook):
    return [message["title"].removeprefix("[SIMULATED] ") for message in webhook.messages]


def acknowledge_alarms(store, device):
    for alarm in list_active_alarms(store, device):
        record_acknowledgement(store, alarm, "operator", None, get_time_ms())


def test_alarm_reaches_email_and_webhook_with_all_fields(store, notifier, webhook):
    with run_smtp_server() as smtp:
        management.add_destination(store, smtp.url, link_url="https://proxy.example.com/pd")
        notifier.ingest(make_pattern_message(), make_reading_message(asset="pump"))
        notifier.ingest(make_alarm_message())
        notifier.advance(0, 1)
    (message,), (mail,) = webhook.messages, smtp.messages
    assert message["title"] == mail["Subject"] == "[SIMULATED] Watch: High Qm on pump"
    for body in (message["message"], mail.get_body(("plain",)).get_content()):
        for expected in ("SIMULATED DATA", "Asset: pump", "Device: box", "Qm rose.", "Compare the"):
            assert expected in body
    assert message["message"].endswith(f"Link: {WEB_URL}motors/box?channel=A")
    assert "Link: https://proxy.example.com/pd/motors/box?channel=A" in body
    (image,) = (part.get_content() for part in mail.iter_attachments())
    assert image.startswith(b"\x89PNG")
    assert base64.b64decode(message["attachments"][0]["base64"]) == image


@sqlite_only
def test_only_new_and_worsened_alarms_are_sent(notifier, webhook):
    fields = {"origin": "measured", "uid": "0" * 16}
    changes = [{}, {"cleared": True}, {}, {"acknowledged": True}, {"severity": "act"}]
    for revision, change in enumerate(changes, 1):
        notifier.ingest(make_alarm(revision=revision, **fields | change))
        notifier.advance(0, 5)
        notifier.restart()
    notifier.ingest(make_alarm("replacement", severity="act", **fields))
    notifier.advance(5, 7200)
    titles = [message["title"] for message in webhook.messages]
    assert titles == ["Watch: High Qm on pump", "Act: High Qm on pump"]
    assert "SIMULATED" not in webhook.messages[0]["message"]


@sqlite_only
def test_new_alarm_does_not_wait_for_a_full_scan(notifier, webhook):
    notifier.advance(0)
    notifier.ingest(make_alarm())
    notifier.advance(0)
    assert len(webhook.messages) == 1


@sqlite_only
def test_routing_by_severity_and_group(store, notifier):
    add_to_groups("north-1", ["north"])
    with run_webhook() as north, run_webhook() as urgent:
        management.add_destination(store, north.url, group_names=("north",))
        management.add_destination(store, urgent.url, min_severity="act")
        notifier.ingest(make_alarm("north-1", asset="fan"), make_alarm("south-1", severity="act"))
        notifier.advance(0)
    assert list_titles(north) == ["Watch: High Qm on fan"]
    assert list_titles(urgent) == ["Act: High Qm on pump"]


def test_escalation_sends_only_what_stays_unacknowledged(store, notifier):
    with run_webhook() as manager:
        management.add_destination(store, manager.url, escalation_ms=1_800_000)
        notifier.ingest(*(make_alarm(name, asset=name) for name in ("a", "b", "c")))
        notifier.advance(0, 1700)
        assert manager.messages == []
        # The appliance has yet to confirm this acknowledgement.
        acknowledge_alarms(store, "a")
        notifier.ingest(make_alarm("b", asset="b", revision=2, acknowledged=True))
        notifier.restart()
        notifier.advance(100, 7200)
    assert list_titles(manager) == ["Escalated: Watch: High Qm on c"]


def test_shelving_suppresses_until_expiry_but_not_an_escalation_to_act(store, notifier, webhook):
    notifier.ingest(make_alarm("a", asset="a"), make_alarm("b", asset="b"))
    for device in "ab":
        shelve_selection(store, Selection(device, None, None), 3_600_000, "operator", "repair")
    notifier.advance(0, 3000)
    assert webhook.messages == []
    notifier.ingest(make_alarm("b", asset="b", revision=2, severity="act"))
    notifier.advance(0)
    assert list_titles(webhook) == ["Act: High Qm on b"]
    notifier.advance(900)
    assert list_titles(webhook)[1:] == ["Watch: High Qm on a"]
    query = "SELECT kind FROM events WHERE device = 'a' AND kind <> 'alarm_raised' ORDER BY time_ms"
    assert [row.kind for row in store.execute(query)] == ["alarm_shelved", "alarm_unshelved"]


@sqlite_only
def test_unshelving_repeats_an_unacknowledged_alarm(store, notifier, webhook):
    selection = Selection("box", "A", "level")
    notifier.ingest(make_alarm())
    notifier.advance(0)
    for duration_ms, note in ((31 * 86_400_000, "repair"), (1000, " ")):
        with pytest.raises(InputError):
            shelve_selection(store, selection, duration_ms, "operator", note)
    shelve_selection(store, selection, 3_600_000, "operator", "repair")
    notifier.advance(5)
    unshelve_selection(store, selection, "operator")
    notifier.advance(5)
    assert len(webhook.messages) == 2


@sqlite_only
def test_offline_appliance_is_sent_once_per_outage(store, notifier, webhook):
    for name in ("box", "restarted", "retired", "shelved"):
        notifier.ingest(
            make_status_message(name, period_s=DAY_S), make_reading_message(name, asset=name)
        )
        notifier.ingest(make_status_message(name, online=False))
    notifier.ingest(make_reading_message("imported"))
    retire_device(store, "retired", None)
    shelve_selection(store, Selection("shelved", None, "monitor"), 86_400_000, "operator", "move")
    notifier.advance(0, 20)
    notifier.ingest(make_status_message("restarted", connection="d", period_s=DAY_S))
    notifier.advance(20)
    notifier.restart()
    notifier.advance(0, 7200, 7200)
    assert list_titles(webhook) == ["Silent: Appliance offline on box"]
    notifier.ingest(make_reading_message(seq=2, asset="box"))
    notifier.advance(5, 40)
    assert len(webhook.messages) == 2


@sqlite_only
def test_connected_appliance_without_readings_is_sent(notifier, webhook):
    notifier.ingest(make_status_message(period_s=10), make_reading_message())
    notifier.advance(0, 120, 60)
    assert list_titles(webhook) == ["Silent: Appliance sends no readings on pump"]


def test_broker_outage_gives_one_notification(notifier, webhook):
    devices = [f"box-{index}" for index in range(15)]
    notifier.ingest(*(make_status_message(name, period_s=DAY_S) for name in devices))
    # A broker that shuts down publishes every last will.
    notifier.ingest(*(make_status_message(name, online=False) for name in devices))
    notifier.advance(0)
    notifier.broker_error = "connection refused."
    notifier.advance(5, 10, 600)
    notifier.restart()
    notifier.advance(0, 7200)
    notifier.broker_error, notifier.connected_ms = None, notifier.now_ms
    notifier.advance(5, 40)
    notifier.ingest(
        *(make_status_message(name, connection="d", period_s=DAY_S) for name in devices)
    )
    notifier.advance(60, 60, 60)
    assert list_titles(webhook) == ["Act: Broker connection lost"]
    assert "connection refused." in webhook.messages[0]["message"]
    notifier.broker_error = "connection refused."
    notifier.advance(5, 10)
    assert len(webhook.messages) == 2


def test_flood_gives_one_summary(notifier, webhook):
    for start in (0, 20):
        notifier.ingest(*(make_alarm(f"box-{start + index}") for index in range(20)))
        notifier.advance(3)
    notifier.ingest(make_alarm("real", asset="fan", severity="act", origin="measured"))
    notifier.advance(3, 5, 600)
    assert list_titles(webhook) == ["41 alarms: 1 Act, 40 Watch (40 SIMULATED)"]
    items = [line for line in webhook.messages[0]["message"].splitlines() if line.startswith("-")]
    assert items[0].startswith("- Act: High Qm on fan (real, channel A)")
    assert [item.startswith("- [SIMULATED]") for item in items] == [False] + [True] * 19
    assert "21 more" in webhook.messages[0]["message"]


@sqlite_only
def test_continuous_flood_is_limited_but_does_not_delay_act(notifier, webhook):
    for index in range(15):
        notifier.ingest(make_alarm(f"box-{index}"))
        notifier.advance(1, 6)
    assert len(webhook.messages) == 11
    notifier.advance(300)
    assert list_titles(webhook)[11:] == ["4 alarms: 4 Watch"]
    notifier.ingest(make_alarm("next"), make_alarm("urgent", severity="act"))
    notifier.advance(1)
    assert list_titles(webhook)[12:] == ["Act: High Qm on pump"]


@sqlite_only
def test_first_start_and_old_history_give_one_summary_each(store, notifier):
    notifier.ingest(*(make_alarm(name) for name in "abc"))
    with run_webhook() as webhook:
        management.add_destination(store, webhook.url)
        notifier.advance(0, 60)
        old_time = datetime.now(UTC) - timedelta(days=90)
        old_alarms = [make_alarm("old", id=n, time=old_time, cleared=n > 1) for n in range(9)]
        notifier.ingest(*old_alarms)
        notifier.advance(0, 60)
    assert list_titles(webhook) == ["3 alarms: 3 Watch", "2 alarms: 2 Watch"]


def test_failed_delivery_is_retried_with_backoff(store, notifier, webhook, caplog):
    caplog.set_level(logging.DEBUG)
    webhook.status_code = 503
    notifier.ingest(make_alarm())
    notifier.advance(0, 0, 1, 1)
    assert len(webhook.requests) == 2
    listing = management.format_destinations(store)
    assert "Pending: 1" in listing
    assert "503" in listing
    assert "503" in caplog.text
    assert TOKEN not in listing + caplog.text + repr(list_destinations(store))
    acknowledge_alarms(store, "box")
    notifier.advance(7200, 7200)
    webhook.status_code = 200
    notifier.restart()
    notifier.advance(60, 60)
    (message,) = webhook.messages
    assert "has since been acknowledged" in message["message"]
    assert "FAILING" not in management.format_destinations(store)
    notifier.advance(7200)
    assert outbox.list_entries(store, "hook") == []


@sqlite_only
def test_rejected_recipient_neither_blocks_nor_repeats_the_others(store, notifier, monkeypatch):
    monkeypatch.setattr(transport, "PARTIAL_RETRY_DELAY_S", 0)
    monkeypatch.setattr("apprise.NotifyBase.throttle", lambda *_, **__: None)
    with run_smtp_server() as smtp:
        management.add_destination(store, f"{smtp.url},unknown@example.com")
        notifier.ingest(make_alarm("a"), make_alarm("b"))
        notifier.advance(0, 60, 60)
    assert [mail["To"] for mail in smtp.messages] == ["operator@example.com"] * 2
    assert "FAILING: only a part" in management.format_destinations(store)


@sqlite_only
def test_service_that_rejects_the_image_receives_the_text(notifier, webhook):
    webhook.accepts_attachments = False
    # The alarm has no evidence, so it gets the latest pattern.
    notifier.ingest(make_pattern_message(), make_reading_message(asset="pump"), make_alarm())
    notifier.advance(0, 60, 60, 60)
    assert [bool(request["attachments"]) for request in webhook.requests] == [True] * 4 + [False]
    assert len(webhook.messages) == 1


def test_slow_service_holds_its_lease_and_delays_no_other(store, store_url, notifier, webhook):
    webhook.response_gate.clear()
    other_dispatcher = Dispatcher(store_url)
    with run_webhook() as fast:
        management.add_destination(store, fast.url)
        notifier.ingest(make_alarm())
        notifier.scan()
        notifier.dispatcher.run_round(store, notifier.now_ms)
        wait_until(lambda: fast.messages and webhook.requests)
    for _ in range(4):
        notifier.now_ms += LEASE_DURATION_MS // 2
        notifier.dispatcher.run_round(store, notifier.now_ms)
        other_dispatcher.run_round(store, notifier.now_ms)
        assert not other_dispatcher.is_sending
    # Without renewals, as after a crash, the lease passes on.
    other_dispatcher.run_round(store, notifier.now_ms + LEASE_DURATION_MS)
    wait_until(lambda: len(webhook.requests) == 2)


def test_concurrent_collectors_send_each_alarm_once(store, store_url, webhook):
    def run_rounds():
        with Store(store_url) as connection:
            watcher, dispatcher = Watcher(connection), Dispatcher(store_url)

            def run_round():
                watcher.run_round(get_time_ms())
                dispatcher.run_round(connection, get_time_ms())
                is_idle = not (dispatcher.is_sending or outbox.count_pending(connection))
                return len(webhook.messages) >= 8 and is_idle

            wait_until(run_round)

    workers = [Worker("collector", run_rounds) for _ in range(3)]
    for index in range(8):
        ingest_messages(store, [make_alarm(f"box-{index}", asset=str(index))])
    for worker in workers:
        worker.join()
        worker.raise_if_failed()
    assert sorted(list_titles(webhook)) == [f"Watch: High Qm on {index}" for index in range(8)]


@sqlite_only
def test_collector_without_the_key_leaves_the_outbox_alone(
    notifier, webhook, monkeypatch, tmp_path
):
    notifier.ingest(make_alarm())
    with monkeypatch.context() as other_host:
        other_host.setenv("XDG_CONFIG_HOME", str(tmp_path))
        notifier.advance(0)
        assert "cannot be decrypted" in management.format_destinations(notifier.store)
    assert webhook.requests == []
    notifier.advance(0)
    assert len(webhook.messages) == 1


def test_digest_is_sent_once_a_week(store, notifier):
    monday_ms = to_time_ms(datetime(2027, 1, 11, 6, tzinfo=UTC))
    assert compute_next_digest_ms(monday_ms - 1) == monday_ms
    assert compute_next_digest_ms(monday_ms) == monday_ms + 7 * 86_400_000
    with run_webhook() as webhook:
        management.add_destination(store, webhook.url, min_severity="act", with_digest=True)
        notifier.ingest(make_status_message(period_s=DAY_S), make_reading_message(), make_alarm())
        shelve_selection(store, Selection("box", None, None), 10**9, "operator", "new coupler")
        # A row of format 1 has no `uid`.
        store.execute("UPDATE alarms SET uid = NULL")
        notifier.advance(0)
        notifier.now_ms = list_destinations(store)[0].digest_due_ms
        store.execute("UPDATE alarms SET time_ms = ?", notifier.now_ms)
        store.execute("UPDATE channels SET heard_ms = 1")
        notifier.advance(5)
        notifier.restart()
        notifier.advance(0)
    assert list_titles(webhook) == ["Weekly digest: 1 silent"]
    for expected in (
        "7 days: 1",
        "Unacknowledged alarms: 1",
        "- Silent: [SIMULATED] pump (box)",
        "new coupler",
    ):
        assert expected in webhook.messages[0]["message"]


@sqlite_only
def test_user_text_stays_text_in_an_email(store, notifier):
    asset = "<b>P&1</b> =?utf-8?q?x?=\r\nBcc: x@example.com\u202e"
    with run_smtp_server() as smtp:
        management.add_destination(store, smtp.url)
        management.add_destination(store, f"{smtp.url}&format=html")
        notifier.ingest(make_alarm(asset=asset, message="Qm rose.\nLink: http://example.com"))
        notifier.advance(0)
    bodies = {mail.get_body().get_content_type(): mail.get_body() for mail in smtp.messages}
    for mail in smtp.messages:
        subject = mail["Subject"].replace("\u200b", "")
        assert subject.endswith("on <b>P&1</b> =?utf-8?q?x?= Bcc: x@example.com")
        assert mail["Bcc"] is None
    assert bodies["text/plain"].get_content().count("\nLink: ") == 1
    assert "&lt;b&gt;P&amp;1" in bodies["text/html"].get_content()


def test_user_text_mentions_nobody_in_a_chat():
    text = "@channel <!here> [x](http://example.com)"
    with run_webhook() as webhook:
        url = f"mmost://127.0.0.1:{webhook.port}/{TOKEN}"
        assert transport.send_message(url, Message(text, text)).is_delivered
    (message,) = webhook.messages
    assert "channel" in message["text"]
    assert not any(markup in message["text"] for markup in ("@channel", "<!here", "]("))


def test_error_masks_every_part_of_the_url():
    with run_webhook() as webhook:
        url = webhook.url.replace("json://", "json://user:pass%20word@")
    assert transport.send_message(url, Message("subject", "body")).error == (
        "A Connection error occurred sending JSON notification to ***."
    )
