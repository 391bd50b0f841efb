"""The server's application instance certificate and its private key."""

import secrets
import socket
from contextlib import suppress
from datetime import UTC, datetime
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

from asyncua.crypto import cert_gen
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from cryptography.x509.oid import ExtendedKeyUsageOID

from edge.common.files import write_atomically
from edge.errors import InputError
from host.config import lock_host_directory
from host.opcua.trust import get_opcua_directory, read_certificate

_VALIDITY_DAYS = 25 * 365
"""As for the host's other certificates. An expiry would disconnect the control room."""
_MIN_KEY_BITS = 2048
"""The minimum of every security policy that the server offers."""


class ServerIdentity(NamedTuple):
    """A certificate with its key."""

    certificate_path: Path
    certificate: x509.Certificate
    key: RSAPrivateKey
    alternative_names: x509.SubjectAlternativeName

    @property
    def application_uri(self) -> str:
        return self.alternative_names.get_values_for_type(x509.UniformResourceIdentifier)[0]

    def has_hostname(self, hostname: str) -> bool:
        """Return whether the certificate is valid for a DNS name or an IP address."""
        return _to_alternative_name(hostname) in self.alternative_names


def load_identity(
    hostname: str, certificate_path: Path | None, key_path: Path | None
) -> ServerIdentity:
    """Load the given files. Without them, load the host's own, which the first call creates."""
    if bool(certificate_path) != bool(key_path):
        raise InputError("--certificate and --key must be given together.")
    if not (certificate_path and key_path):
        certificate_path = get_opcua_directory() / "server.der"
        key_path = get_opcua_directory() / "server-key.pem"
        with lock_host_directory():
            if not certificate_path.exists():
                _create_certificate(hostname, certificate_path, key_path)
    certificate, key = read_certificate(certificate_path), _read_key(key_path)
    if key.public_key() != certificate.public_key():
        raise InputError(f"{key_path} is not the private key of {certificate_path}.")
    if (expiry := certificate.not_valid_after_utc) < datetime.now(UTC):
        raise InputError(f"{certificate_path} expired on {expiry:%Y-%m-%d}. Replace it.")
    with suppress(x509.ExtensionNotFound):
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        if names.get_values_for_type(x509.UniformResourceIdentifier):
            return ServerIdentity(certificate_path, certificate, key, names)
    raise InputError(f"{certificate_path} has no URI in subjectAltName, which OPC UA requires.")


def _read_key(path: Path) -> RSAPrivateKey:
    with suppress(ValueError, TypeError):
        key = serialization.load_pem_private_key(path.read_bytes(), password=None)
        if isinstance(key, RSAPrivateKey) and key.key_size >= _MIN_KEY_BITS:
            return key
    raise InputError(f"{path} is not an unencrypted PEM RSA key of at least {_MIN_KEY_BITS} bits.")


def _create_certificate(hostname: str, certificate_path: Path, key_path: Path) -> None:
    key = cert_gen.generate_private_key()
    hostnames = dict.fromkeys([hostname, socket.gethostname(), "localhost", "127.0.0.1"])
    uri = x509.UniformResourceIdentifier(f"urn:pdwatch:server:{secrets.token_hex(8)}")
    certificate = cert_gen.generate_self_signed_app_certificate(
        key,
        common_name="pdwatch",
        names={"organizationName": "pdwatch"},
        subject_alt_names=[uri, *map(_to_alternative_name, hostnames)],
        extended=[ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH],
        days=_VALIDITY_DAYS,
    )
    # The certificate is written last, because its existence marks a complete pair.
    write_atomically(key_path, cert_gen.dump_private_key_as_pem(key), 0o600)
    write_atomically(certificate_path, certificate.public_bytes(serialization.Encoding.DER))


def _to_alternative_name(hostname: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(hostname))
    except ValueError:
        with suppress(UnicodeError):
            if name := hostname.encode("idna").decode().lower():
                return x509.DNSName(name)
    raise InputError(f"--listen {hostname!r} is neither an IP address nor a host name.")
