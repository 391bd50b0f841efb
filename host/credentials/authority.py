"""A minimal certificate authority (CA) for mutual TLS between broker, appliances and host."""

import time
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from edge.common.files import write_atomically
from edge.errors import InputError
from host.config import lock_host_directory
from host.credentials.keys import read_private_key, write_private_key

# A device name cannot contain a dot, so it cannot collide with these.
HOST_COMMON_NAME = "pdwatch.host"
READER_COMMON_NAME = "pdwatch.reader"
"""All read-only clients share it, because Mosquitto's ACL file has no groups."""
_BROKER_COMMON_NAME = "pdwatch.broker"
_CA_COMMON_NAME = "pdwatch.authority"
_VALID_FROM = datetime(1970, 1, 1, tzinfo=UTC)
"""A board without a real-time clock boots in 1970, and must still verify its broker."""
_VALIDITY_PERIOD = timedelta(days=25 * 365)
"""This applies to the CRL too, because a broker rejects all clients once its CRL has expired."""
_CA_KEY_USAGE = x509.KeyUsage(
    digital_signature=False,
    content_commitment=False,
    key_encipherment=False,
    data_encipherment=False,
    key_agreement=False,
    key_cert_sign=True,
    crl_sign=True,
    encipher_only=False,
    decipher_only=False,
)


class CertificateAuthority:
    """The current user's CA and certificate revocation list (CRL), created on first use.

    The `issue_*` methods write a certificate to `path`, and its new private key to `key_path`.
    """

    def __init__(self) -> None:
        with lock_host_directory() as directory:
            self.certificate_path, self.crl_path = directory / "ca.crt", directory / "revoked.crl"
            self._issued_directory, key_path = directory / "issued", directory / "ca.key"
            if not self.certificate_path.exists():
                extensions = [x509.BasicConstraints(ca=True, path_length=0), _CA_KEY_USAGE]
                self._issue_certificate(
                    _CA_COMMON_NAME, self.certificate_path, key_path, extensions
                )
            self._key = read_private_key(key_path, ec.EllipticCurvePrivateKey)  # type: ignore[type-abstract]
            if not self.crl_path.exists():
                self._write_crl([])

    def revoke_certificates(self, name: str) -> int:
        """Revoke every certificate issued to `name`, and return the number newly revoked."""
        with lock_host_directory():
            serials = {certificate.serial_number for certificate in self._load_certificates(name)}
            if not serials:
                raise InputError(
                    f"there is no certificate of {name} in {self._issued_directory / name}. "
                    "Check the name, or copy its device.crt there."
                )
            entries = list(x509.load_pem_x509_crl(self.crl_path.read_bytes()))
            serials -= {entry.serial_number for entry in entries}
            for serial in serials:
                entries.append(x509.RevokedCertificateBuilder(serial, datetime.now(UTC)).build())
            self._write_crl(entries)
        return len(serials)

    def issue_client_certificate(
        self, name: str, path: Path, key_path: Path, common_name: str | None = None
    ) -> None:
        """Issue a certificate that is revoked by `name`.

        `common_name` is the ACL's user name, and defaults to `name`.
        """
        common_name = common_name or name
        subject = _build_name(common_name)
        if any(issued.subject != subject for issued in self._load_certificates(name)):
            raise InputError(
                f"{name} has been provisioned in another role, and `host revoke` could not tell "
                "an appliance from a read-only client of the same name. Choose another name."
            )
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
        self._issue_certificate(common_name, path, key_path, [usage])
        write_atomically(self._issued_directory / name / f"{time.time_ns()}.crt", path.read_bytes())

    def issue_server_certificate(self, host: str, path: Path, key_path: Path) -> None:
        """Issue a broker certificate for `host`, which is a DNS name or an IP address."""
        try:
            alternative_name = x509.SubjectAlternativeName([x509.IPAddress(ip_address(host))])
        except ValueError:
            alternative_name = x509.SubjectAlternativeName([x509.DNSName(host)])
        usage = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        self._issue_certificate(_BROKER_COMMON_NAME, path, key_path, [usage, alternative_name])

    def _load_certificates(self, name: str) -> list[x509.Certificate]:
        paths = (self._issued_directory / name).glob("*.crt")
        return [x509.load_pem_x509_certificate(path.read_bytes()) for path in paths]

    def _write_crl(self, entries: list[x509.RevokedCertificate]) -> None:
        next_update = datetime.now(UTC) + _VALIDITY_PERIOD
        builder = x509.CertificateRevocationListBuilder(
            _build_name(_CA_COMMON_NAME), _VALID_FROM, next_update, revoked_certificates=entries
        )
        crl = builder.sign(self._key, hashes.SHA256())
        write_atomically(self.crl_path, crl.public_bytes(serialization.Encoding.PEM))

    def _issue_certificate(
        self, common_name: str, path: Path, key_path: Path, extensions: list[x509.ExtensionType]
    ) -> None:
        key = ec.generate_private_key(ec.SECP256R1())
        write_private_key(key_path, key)
        # The CA's own certificate is self-signed.
        issuer_key = key if common_name == _CA_COMMON_NAME else self._key
        builder = x509.CertificateBuilder(
            issuer_name=_build_name(_CA_COMMON_NAME),
            subject_name=_build_name(common_name),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=_VALID_FROM,
            not_valid_after=datetime.now(UTC) + _VALIDITY_PERIOD,
        )
        key_identifiers = [
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()),
        ]
        for extension in [*extensions, *key_identifiers]:
            is_critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
            builder = builder.add_extension(extension, is_critical)
        certificate = builder.sign(issuer_key, hashes.SHA256())
        write_atomically(path, certificate.public_bytes(serialization.Encoding.PEM))


def _build_name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])
