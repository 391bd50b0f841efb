"""Endpoints, the trust list, logins and the limits of `host opcua`."""

import socket
import stat
import struct
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
from typer.testing import CliRunner

from edge.errors import InputError
from harness.opcua import ClientError, run_server
from host.cli.opcua import commands
from host.opcua import trust
from host.opcua.identity import load_identity
from host.web.users import remove_user, save_user

POLICIES = ["Aes256_Sha256_RsaPss", "Aes128_Sha256_RsaOaep", "Basic256Sha256"]
UNENCRYPTED = {"mode": "None", "policy": "None"}


def is_session_closed(plant, session):
    try:
        plant.client("read", session, ["i=2258"])
    except ClientError:
        return True
    return False


def test_every_endpoint_signs_and_encrypts(plant):
    assert urlsplit(plant.url).hostname == "127.0.0.1"
    expected = [["SignAndEncrypt", policy, ["Anonymous", "UserName"]] for policy in POLICIES]
    assert plant.client("listEndpoints", plant.url) == expected
    with pytest.raises(ClientError):
        plant.client("connect", plant.url, UNENCRYPTED)


@pytest.mark.parametrize("user_name", ["admin", "ann"])
def test_login_needs_the_password_of_an_account(plant, user_name):
    with pytest.raises(ClientError, match="BadUserAccessDenied"):
        plant.log_in(user_name, "incorrect horse")


def test_no_user_can_write(plant):
    plant.add_appliance("lathe")
    path, diagnostics_flag = "Assets/lathe/channels/A/qm_neg", "i=2294"
    for session in (plant.session, plant.log_in("ann")):
        assert plant.client("write", session, f"ns=2;s={path}", "Double", 1) == "BadNotWritable"
        assert plant.client("write", session, diagnostics_flag, "Boolean", True) == "BadNotWritable"
    assert plant.read(path) == (50, "Good")


def test_removing_a_user_closes_the_session(plant):
    save_user("bob", "correct horse")
    session = plant.log_in("bob")
    assert not is_session_closed(plant, session)
    remove_user("bob")
    plant.wait_until(lambda: is_session_closed(plant, session))


def test_trust_list_applies_to_a_running_server(plant):
    certificate = trust.distrust_client(plant.certificate_path)
    plant.wait_until(lambda: is_session_closed(plant, plant.session))
    with pytest.raises(ClientError, match="BadSecurityChecksFailed"):
        plant.log_in("ann")
    assert trust.read_rejected() == [certificate]
    thumbprint = trust.get_thumbprint(certificate)
    with pytest.raises(InputError, match="whole thumbprint"):
        trust.trust_client(thumbprint[:8])
    trust.trust_client(thumbprint.lower())
    plant.session = plant.client("connect", plant.url, {})
    assert not is_session_closed(plant, plant.session)
    assert trust.read_rejected() == []


def test_commands_manage_the_trust_list():
    def run_command(*arguments):
        return CliRunner().invoke(commands, arguments, catch_exceptions=False).output

    certificate = load_identity("localhost", None, None).certificate
    thumbprint = trust.get_thumbprint(certificate)
    trust.record_rejection(certificate)
    assert run_command("clients").split()[:2] == ["rejected", thumbprint]
    run_command("trust", thumbprint)
    assert run_command("clients").split()[:2] == ["trusted", thumbprint]
    run_command("distrust", thumbprint)
    assert trust.read_trusted() == []


def test_oversized_chunk_closes_the_connection(plant):
    url = urlsplit(plant.url)
    # The timeout is below the 30 s after which any connection without a session is closed.
    with socket.create_connection((url.hostname, url.port), 20) as peer, suppress(ConnectionError):
        peer.sendall(b"HELF" + struct.pack("<I", 2**31) + bytes(100_000))
        assert peer.recv(1) == b""


def test_certificate_is_created_once_and_bad_files_are_refused(tmp_path):
    identity = load_identity("Plant.example", None, None)
    assert identity.has_hostname("plant.example")
    assert load_identity("10.1.2.3", None, None).certificate == identity.certificate
    key_path = identity.certificate_path.with_name("server-key.pem")
    assert stat.S_IMODE(key_path.stat().st_mode) == 0o600
    assert (
        load_identity("", identity.certificate_path, key_path).certificate == identity.certificate
    )
    with pytest.raises(InputError, match="together"):
        load_identity("", identity.certificate_path, None)
    with pytest.raises(InputError, match="RSA key"):
        load_identity("", identity.certificate_path, Path(__file__))
    with pytest.raises(InputError, match="not a certificate"):
        trust.trust_client(str(key_path))


@pytest.mark.soak
def test_connection_is_closed_after_its_session_has_ended(plant):
    def list_peers():
        port = urlsplit(plant.url).port
        connections = psutil.Process(plant.server_pid).net_connections()
        return {item.raddr for item in connections if item.laddr.port == port}

    earlier_peers = list_peers()
    session = plant.client("connect", plant.url, {})
    (peer,) = list_peers() - earlier_peers
    # asyncua checks a connection once, 30 s after its start.
    deadline_s = time.monotonic() + 31
    plant.wait_until(lambda: time.monotonic() > deadline_s)
    plant.client("closeSession", session)
    assert peer in list_peers()
    plant.wait_until(lambda: peer not in list_peers())
    assert not is_session_closed(plant, plant.session)


@pytest.mark.soak
def test_unencrypted_endpoint_is_anonymous_and_exempts_no_other(client, tmp_path):
    save_user("ann", "correct horse")
    with run_server(tmp_path / "fleet.db", "--allow-unencrypted") as (_, url):
        assert client("listEndpoints", url)[-1] == ["None", "None", ["Anonymous"]]
        session = client("connect", url, UNENCRYPTED)
        assert client("browse", session, "ns=2;s=Assets", "Organizes") == {}
        with pytest.raises(ClientError):
            client("connect", url, UNENCRYPTED | {"userName": "ann", "password": "correct horse"})
        with pytest.raises(ClientError, match="BadSecurityChecksFailed"):
            client("connect", url, {})
