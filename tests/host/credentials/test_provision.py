import stat

import pytest

from edge.config.appliance import get_host_directory, load_config
from edge.errors import BrokerError, InputError
from edge.formats.signing import get_public_key_hex
from edge.uplink.connection import BrokerConnection, PublishAck
from harness.mosquitto import load_shipped_settings
from host.config import resolve_broker
from host.credentials.keys import allocate_release_order, get_signing_key
from host.credentials.provision import provision_device, provision_reader, revoke_device
from host.demo.broker import LocalBroker

UNUSED_URL = "mqtt://127.0.0.1:1"
"""A valid broker URL for tests that never connect."""


def test_provisioned_devices_trust_the_host_and_have_separate_histories(tmp_path):
    for name in ("first", "second"):
        provision_device(name, UNUSED_URL, tmp_path / name)
    first, second = (load_config(tmp_path / name / "edge.toml") for name in ("first", "second"))
    assert first.trust_keys == second.trust_keys == [get_public_key_hex(get_signing_key())]
    assert (first.device, first.broker) == ("first", resolve_broker(None))
    assert first.directory != second.directory


def test_provision_rejects_an_invalid_name_and_an_existing_config(tmp_path):
    with pytest.raises(InputError, match="ASCII letters"):
        provision_device("../up", UNUSED_URL, tmp_path)
    provision_device("first", UNUSED_URL, tmp_path)
    with pytest.raises(InputError, match="already exists"):
        provision_device("second", None, tmp_path)
    assert load_config(tmp_path / "edge.toml").device == "first"


def test_private_keys_have_mode_0600(tmp_path):
    provision_device("edge-1", "mqtts://localhost:1", tmp_path)
    key_paths = [*get_host_directory().rglob("*.key"), tmp_path / "device.key"]
    assert [stat.S_IMODE(path.stat().st_mode) for path in key_paths] == [0o600] * 6


def test_release_order_increases_if_the_clock_is_set_back(monkeypatch):
    first_order = allocate_release_order()
    monkeypatch.setattr("time.time_ns", lambda: 0)
    assert allocate_release_order() == first_order + 1


@pytest.fixture
def tls_broker(tmp_path):
    """Run Mosquitto with the shipped configuration and ACL, and provision one device for it."""
    broker = LocalBroker(tmp_path, load_shipped_settings(tmp_path))
    provision_device("edge-1", f"mqtts://127.0.0.1:{broker.port}", tmp_path / "original")
    # The provisioned directory must be relocatable.
    (tmp_path / "original").rename(tmp_path / "moved")
    with broker:
        yield broker


@pytest.fixture
def device_settings(tls_broker, tmp_path):
    return load_config(tmp_path / "moved/edge.toml").broker


def test_acl_restricts_a_device_to_its_own_topics(device_settings):
    device, host = BrokerConnection(device_settings), BrokerConnection(resolve_broker(None))
    suffixes = ["reading", "pattern", "alarm", "status", "answer", "reply"]
    allowed = [f"edge-1/{suffix}" for suffix in suffixes]
    denied = ["other/reading", "edge-1/command/acknowledge", "edge-1/context/load", "_bundles/0/0"]
    for topic in allowed + denied:
        mid = device.publish(f"pdwatch/v1/{topic}", "{}")
        assert device.poll(30) == [PublishAck(mid, "Not authorized" if topic in denied else None)]
    device.subscribe("#")
    for name in ("other", "edge-1"):
        host.publish(f"pdwatch/v1/{name}/command/aging", "{}")
    assert [event.topic for event in device.poll(30)] == ["pdwatch/v1/edge-1/command/aging"]


def test_revoke_blocks_the_device_but_not_its_replacement(tls_broker, device_settings, tmp_path):
    with pytest.raises(InputError, match="no certificate of unknown"):
        revoke_device("unknown")
    assert revoke_device("edge-1") == 1
    assert revoke_device("edge-1") == 0
    provision_device("edge-1", None, tmp_path / "replacement")
    tls_broker.stop()
    tls_broker.start()
    with pytest.raises(BrokerError):
        BrokerConnection(device_settings)
    replacement = BrokerConnection(load_config(tmp_path / "replacement/edge.toml").broker)
    replacement.subscribe("pdwatch/v1/edge-1/command/+")


def test_tls_verifies_both_broker_and_client(device_settings):
    mismatched_url = device_settings.url.replace("127.0.0.1", "localhost")
    for overrides, expected_message in [
        ({"ca": None}, "is not trusted"),
        ({"url": mismatched_url}, "is not trusted: Hostname mismatch"),
        ({"certificate": None, "key": None}, "certificate"),
    ]:
        with pytest.raises(BrokerError, match=expected_message):
            BrokerConnection(device_settings.model_copy(update=overrides))


def test_reader_receives_only_results_and_cannot_publish(device_settings, tmp_path):
    reader = BrokerConnection(provision_reader("scada", None, tmp_path / "scada"))
    host = BrokerConnection(resolve_broker(None))
    results = [f"edge-1/{suffix}" for suffix in ("reading", "pattern", "alarm", "status")]
    suffixes = ["capture", "waveforms", "record", "reply", "answer", "context/load"]
    suffixes += ["command/acknowledge", "command/settings-1", "command/keys"]
    others = [f"edge-1/{suffix}" for suffix in suffixes] + ["_bundles/0/0", "_fleet"]
    others += ["pdwatch.reader/status", "pdwatch.reader/reading", "scada/capture"]
    for topic in others + results:
        mid = reader.publish(f"pdwatch/v1/{topic}", "{}")
        assert reader.poll(30) == [PublishAck(mid, "Not authorized")]
    reader.subscribe("#")
    for topic in others + results:
        mid = host.publish(f"pdwatch/v1/{topic}", "{}")
        assert host.poll(30) == [PublishAck(mid, None)]
    topics = []
    while len(topics) < len(results):
        topics += [event.topic.removeprefix("pdwatch/v1/") for event in reader.poll(30)]
    assert topics == results


def test_readers_are_revoked_one_by_one(tls_broker, tmp_path):
    first, second = (provision_reader(name, None, tmp_path / name) for name in ("first", "second"))
    assert stat.S_IMODE(first.key.stat().st_mode) == 0o600
    assert revoke_device("first") == 1
    tls_broker.stop()
    tls_broker.start()
    with pytest.raises(BrokerError):
        BrokerConnection(first)
    BrokerConnection(second).subscribe("pdwatch/v1/+/reading")


def test_reader_needs_tls_and_its_own_name_and_directory(tmp_path):
    with pytest.raises(InputError, match="client certificate"):
        provision_reader("scada", UNUSED_URL, tmp_path)
    provision_device("edge-1", "mqtts://localhost:1", tmp_path / "edge-1")
    with pytest.raises(InputError, match="already exists"):
        provision_reader("scada", None, tmp_path / "edge-1")
    with pytest.raises(InputError, match="another role"):
        provision_reader("edge-1", None, tmp_path / "scada")
    provision_reader("scada", None, tmp_path / "scada")
    with pytest.raises(InputError, match="another role"):
        provision_device("scada", None, tmp_path / "other")
