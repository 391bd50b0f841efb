"""`host notify` and `host shelve`, and the notifications of `host fleet` as a process."""

import stat
import sys
from contextlib import ExitStack, closing

import pytest

from edge.config.appliance import get_host_directory
from edge.config.broker import BrokerSettings
from edge.uplink.connection import BrokerConnection
from harness.fleet import make_alarm_message
from harness.mosquitto import wait_until
from harness.notification_receivers import TOKEN, run_smtp_server, run_webhook
from harness.programs import start_program
from host.cli import main
from host.collector.ingestion import ingest_messages
from host.config import resolve_database_url
from host.store.database import open_store
from host.store.outbox import count_pending

UNUSED_URL = f"json://127.0.0.1:1/{TOKEN}"
"""No test sends to it."""


@pytest.fixture
def run_host(monkeypatch, capsys):
    """Return a function that runs `host` in this process, and returns its output."""
    monkeypatch.setattr("gc.set_threshold", lambda *_: None)

    def run_command(*arguments, expected_status=0):
        monkeypatch.setattr(sys, "argv", ["host", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = "".join(capsys.readouterr())
        assert (exit_info.value.code or 0) == expected_status, output
        assert TOKEN not in output
        return output

    return run_command


def test_add_list_test_and_remove(run_host):
    with run_smtp_server() as smtp, run_webhook() as webhook:
        assert "Added email-1" in run_host("notify", "add", smtp.url, "--digest")
        options = ["--name", "manager", "--severity", "act", "--escalate-after", "4h"]
        run_host("notify", "add", webhook.url, *options)
        assert "already" in run_host("notify", "add", smtp.url, expected_status=2)
        assert "Act of all appliances, if unacknowledged after 4 hours" in run_host(
            "notify", "list"
        )
        assert run_host("notify", "test") == "email-1: sent.\nmanager: sent.\n"
        run_host("notify", "test", "email-1", "--digest")
        webhook.status_code = 401
        assert "401" in run_host("notify", "test", "manager", expected_status=2)
    subjects = [mail["Subject"] for mail in smtp.messages]
    assert subjects == ["Test notification from pdwatch", "Weekly digest: no motors"]
    assert len(webhook.messages) == 1
    run_host("notify", "remove", "email-1")
    run_host("notify", "remove", webhook.url)
    assert "No destinations" in run_host("notify", "list")


@pytest.mark.parametrize(
    "arguments",
    [
        ["add", f"unknown://{TOKEN}"],
        ["add", f"json://[{TOKEN}"],
        ["add", TOKEN],
        ["add", "json://user:a", f"{TOKEN}@127.0.0.1:1"],
        *(
            ["add", UNUSED_URL, option, UNUSED_URL]
            for option in ("--name", "--group", "--severity", "--escalate-after", "--link")
        ),
        [UNUSED_URL],
        ["remove", UNUSED_URL],
        ["list", UNUSED_URL],
    ],
)
def test_invalid_arguments_are_rejected_without_quoting_the_token(run_host, arguments):
    assert run_host("notify", *arguments, expected_status=2).startswith("host: ")
    assert "No destinations" in run_host("notify", "list")


def test_backup_restores_destinations_and_the_store_has_no_token(run_host, tmp_path, monkeypatch):
    store_path, backup_path = tmp_path / "fleet.db", tmp_path / "backup.zip"
    with run_webhook() as webhook:
        run_host("notify", "add", webhook.url, "--database", store_path)
        (key_path,) = get_host_directory().glob("notify-*")
        assert stat.S_IMODE(key_path.stat().st_mode) == 0o600
        assert TOKEN.encode() not in store_path.read_bytes()
        run_host("backup", backup_path, "--database", store_path)
        for name in ("XDG_CONFIG_HOME", "XDG_DATA_HOME"):
            monkeypatch.setenv(name, str(tmp_path / "other-host"))
        run_host("restore", backup_path)
        run_host("notify", "test")
    assert len(webhook.messages) == 1


def test_shelve_list_and_undo(run_host):
    with open_store(resolve_database_url(None)) as store:
        ingest_messages(store, [make_alarm_message(), make_alarm_message(id=2, channel="B")])
    options = ["--for", "8h", "--reason", "new coupler"]
    for arguments in (["box"], ["other", *options], ["box", "--kind", "rate", *options]):
        run_host("shelve", *arguments, expected_status=2)
    assert len(run_host("shelve", "box", *options).splitlines()) == 2
    run_host("shelve", "box", "--undo", "--channel", "A")
    (line,) = run_host("shelve").splitlines()
    assert "channel B is shelved until" in line
    assert line.endswith("new coupler")


def publish_alarm(broker, device):
    with closing(BrokerConnection(BrokerSettings(url=broker.url))) as connection:
        message = make_alarm_message(device, asset=device, evidence=[])
        connection.publish(message.topic, message.payload)
        wait_until(lambda: connection.poll(0.1))


@pytest.mark.soak
def test_shared_collectors_send_once_and_take_over_a_delivery(run_host, broker, store, store_url):
    options = "--broker", broker.url, "--database", store_url, "--share", "--no-page"
    with run_webhook() as webhook, ExitStack() as stack:

        def start_collector():
            process = stack.enter_context(start_program("host", "fleet", *options))
            assert "collecting" in process.stderr.readline()
            return process

        run_host("notify", "add", webhook.url, "--database", store_url)
        first = start_collector()
        webhook.status_code = 503
        webhook.response_gate.clear()
        publish_alarm(broker, "box-0")
        wait_until(lambda: webhook.requests)
        start_collector()
        start_collector()
        first.kill()
        first.wait()
        webhook.status_code = 200
        webhook.response_gate.set()
        for index in range(1, 6):
            publish_alarm(broker, f"box-{index}")
        wait_until(lambda: len(webhook.messages) >= 6 and not count_pending(store))
        broker.stop()
        wait_until(lambda: len(webhook.messages) >= 7 and not count_pending(store))
    *alarm_titles, broker_title = (message["title"] for message in webhook.messages)
    assert sorted(title[-5:] for title in alarm_titles) == [f"box-{index}" for index in range(6)]
    assert broker_title == "Act: Broker connection lost"


def test_outbox_survives_sigkill(run_host, broker):
    command = "host", "fleet", "--broker", broker.url, "--port", 0
    with run_webhook() as webhook, open_store(resolve_database_url(None)) as store:
        run_host("notify", "add", webhook.url)
        webhook.status_code = 503
        with start_program(*command) as process:
            web_url = process.stdout.readline().split()[-1]
            assert "collecting" in process.stderr.readline()
            publish_alarm(broker, "box")
            # This line follows the record of the failure, so that no lease is left to wait for.
            log = process.stderr.readline()
            assert "will be retried" in log
            process.kill()
        webhook.status_code = 200
        with start_program(*command, "--no-page") as process:
            wait_until(lambda: not count_pending(store))
            process.terminate()
            log += process.stderr.read()
    (message,) = webhook.messages
    assert f"Link: {web_url}motors/box" in message["message"]
    assert TOKEN not in log
