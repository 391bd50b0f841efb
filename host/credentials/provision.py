"""Write the credentials of an appliance or a read-only client, and revoke its certificates."""

from collections.abc import Sequence
from pathlib import Path

import tomlkit

from edge.common.files import write_atomically
from edge.config.appliance import Config, get_host_directory
from edge.config.broker import PASSWORD_FILE_NAME, BrokerSettings
from edge.config.validation import validate_settings
from edge.errors import InputError
from edge.formats.signing import get_public_key_hex
from host.config import add_to_groups, lock_host_directory, resolve_broker, save_broker
from host.credentials.authority import HOST_COMMON_NAME, READER_COMMON_NAME, CertificateAuthority
from host.credentials.keys import get_signing_key
from host.credentials.login import Login, write_password


def provision_device(
    device: str,
    url: str | None,
    output_directory: Path,
    groups: Sequence[str] = (),
    login: Login | None = None,
) -> BrokerSettings:
    """Write `edge.toml` and the credentials of `device` to `output_directory`.

    `url` defaults to the saved broker. The device is added to `groups`. The return value is the
    host's own settings for that broker, which are saved in `host.toml`.

    A device with a `login` gets a client certificate only if the host has one too.
    """
    validate_settings(Config, {"device": device}, "DEVICE")
    broker, path = resolve_broker(url), output_directory / "edge.toml"
    if path.exists():
        raise InputError(f"{path} already exists. Use a separate --out directory per appliance.")
    if broker.username and not broker.certificate and not login:
        raise InputError(
            f"{broker.url} needs a login. Create an account for {device} on the broker, "
            "and pass its name with --username."
        )
    broker_table: dict[str, object] = {"url": broker.url}
    if broker.allow_plain_text and not broker.uses_tls:
        broker_table["allow_plain_text"] = True
    if login:
        broker_table |= {"username": login.username, "password_file": PASSWORD_FILE_NAME}
        validate_settings(BrokerSettings, broker_table, "--username")
        write_password(output_directory / PASSWORD_FILE_NAME, login.password)
    output_directory.mkdir(parents=True, exist_ok=True)
    if broker.uses_tls and (broker.certificate or not login):
        authority = CertificateAuthority()
        broker = _ensure_credentials(broker, authority)
        certificate, key = output_directory / "device.crt", output_directory / "device.key"
        authority.issue_client_certificate(device, certificate, key)
        broker_table |= {"certificate": certificate.name, "key": key.name}
    if broker.uses_tls and broker.ca:
        write_atomically(output_directory / "ca.crt", broker.ca.read_bytes())
        broker_table["ca"] = "ca.crt"
    trust_keys = [get_public_key_hex(get_signing_key())]
    document = {"version": 1, "device": device, "trust_keys": trust_keys, "broker": broker_table}
    write_atomically(path, tomlkit.dumps(document).encode())
    save_broker(broker)
    add_to_groups(device, groups)
    return broker


def provision_reader(name: str, url: str | None, output_directory: Path) -> BrokerSettings:
    """Write the credentials of the read-only client `name`, and return its settings."""
    validate_settings(Config, {"device": name}, "DEVICE")
    broker = resolve_broker(url)
    if not broker.uses_tls or (broker.username and not broker.certificate):
        raise InputError(
            f"--read-only issues a client certificate, and {broker.url} does not use those. "
            f"On a broker with passwords and the shipped ACL, create the account "
            f"{READER_COMMON_NAME} instead."
        )
    ca, certificate, key = (output_directory / n for n in ("ca.crt", "reader.crt", "reader.key"))
    if existing := next((path for path in (ca, certificate, key) if path.exists()), None):
        raise InputError(f"{existing} already exists. Use a separate --out directory per client.")
    output_directory.mkdir(parents=True, exist_ok=True)
    authority = CertificateAuthority()
    broker = _ensure_credentials(broker, authority)
    authority.issue_client_certificate(name, certificate, key, READER_COMMON_NAME)
    if broker.ca:
        write_atomically(ca, broker.ca.read_bytes())
    save_broker(broker)
    return BrokerSettings(url=broker.url, ca=broker.ca and ca, certificate=certificate, key=key)


def revoke_device(device: str) -> int:
    """Revoke the certificates of `device`, and return the number newly revoked."""
    validate_settings(Config, {"device": device}, "DEVICE")
    authority = CertificateAuthority()
    revoked_count = authority.revoke_certificates(device)
    write_atomically(get_broker_directory() / "revoked.crl", authority.crl_path.read_bytes())
    return revoked_count


def get_broker_directory() -> Path:
    """Return the directory of the credentials that provisioning/mosquitto/pdwatch.conf needs."""
    return get_host_directory() / "broker"


def _ensure_credentials(broker: BrokerSettings, authority: CertificateAuthority) -> BrokerSettings:
    """Issue missing broker and host certificates, and return `broker` with the host's."""
    with lock_host_directory() as directory:
        hostname, _ = broker.address
        broker_certificate = directory / f"broker-{hostname}.crt"
        broker_key = directory / f"broker-{hostname}.key"
        if not broker_certificate.exists():
            authority.issue_server_certificate(hostname, broker_certificate, broker_key)
        source_paths = {
            "ca.crt": authority.certificate_path,
            "revoked.crl": authority.crl_path,
            "broker.crt": broker_certificate,
            "broker.key": broker_key,
        }
        for name, path in source_paths.items():
            mode = path.stat().st_mode & 0o777
            write_atomically(get_broker_directory() / name, path.read_bytes(), mode)
        if broker.certificate:
            return broker
        certificate, key = directory / "host.crt", directory / "host.key"
        authority.issue_client_certificate(HOST_COMMON_NAME, certificate, key)
    ca = broker.ca or authority.certificate_path
    return broker.model_copy(update={"ca": ca, "certificate": certificate, "key": key})
