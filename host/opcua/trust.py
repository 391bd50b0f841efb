"""The trust list: the certificates of the OPC UA clients that may connect."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding

from edge.common.files import write_atomically
from edge.config.appliance import get_host_directory
from edge.errors import InputError
from host.config import lock_host_directory

_MAX_REJECTED_COUNT = 50
"""Any peer can add a rejected certificate, so only this many of the latest are retained."""
_MAX_CERTIFICATE_BYTES = 64_000
_THUMBPRINT_PATTERN = re.compile(r"[0-9A-F]{40}")
"""A prefix is not accepted, because a peer could generate a certificate with the same one."""


def get_opcua_directory() -> Path:
    """Return the directory of the server's certificate and of the trust list."""
    return get_host_directory() / "opcua"


def get_thumbprint(certificate: x509.Certificate) -> str:
    """Return the SHA-1 hash by which OPC UA applications display a certificate."""
    return certificate.fingerprint(hashes.SHA1()).hex().upper()


def describe_certificate(certificate: x509.Certificate) -> str:
    """Return the thumbprint, subject and expiry date as one line without control characters."""
    try:
        subject = repr(certificate.subject.rfc4514_string()[:200])
    except ValueError:
        subject = "(invalid subject)"
    expiry = certificate.not_valid_after_utc
    return f"{get_thumbprint(certificate)} {subject}, valid until {expiry:%Y-%m-%d}"


def read_certificate(path: Path) -> x509.Certificate:
    """Read a certificate in DER or PEM format, or raise `InputError`."""
    with path.open("rb") as file:
        content = file.read(_MAX_CERTIFICATE_BYTES)
    for load in (x509.load_der_x509_certificate, x509.load_pem_x509_certificate):
        with suppress(ValueError):
            return load(content)
    raise InputError(f"{path} is not a certificate in DER or PEM format.")


def read_trusted() -> list[x509.Certificate]:
    """Return the certificates of the clients that may connect."""
    return _read_list("trusted")


def read_rejected() -> list[x509.Certificate]:
    """Return the untrusted certificates with which clients have tried to connect, oldest first."""
    trusted = set(read_trusted())
    # This list is only informative, and the next rejection rewrites it.
    with suppress(InputError):
        return [item for item in _read_list("rejected") if item not in trusted]
    return []


def record_rejection(certificate: x509.Certificate) -> None:
    """Add `certificate` to the rejected list, from which it can be trusted by thumbprint."""
    if certificate not in (rejected := read_rejected()):
        _write_list("rejected", [*rejected, certificate][-_MAX_REJECTED_COUNT:])


def trust_client(reference: str) -> x509.Certificate:
    """Add a certificate to the trust list. `reference` is a file or a rejected thumbprint."""
    with lock_host_directory():
        trusted = read_trusted()
        certificate = _find_certificate(reference, [*trusted, *read_rejected()])
        if certificate not in trusted:
            _write_list("trusted", [*trusted, certificate])
    return certificate


def distrust_client(reference: str) -> x509.Certificate:
    """Remove a certificate from the trust list. `reference` is a file or a thumbprint."""
    with lock_host_directory():
        trusted = read_trusted()
        if (certificate := _find_certificate(reference, trusted)) not in trusted:
            raise InputError(f"the certificate in {reference} is not in the trust list.")
        _write_list("trusted", (item for item in trusted if item != certificate))
    return certificate


def _find_certificate(reference: str, candidates: Iterable[x509.Certificate]) -> x509.Certificate:
    thumbprint = re.sub(r"[\s:]", "", reference).upper()
    if _THUMBPRINT_PATTERN.fullmatch(thumbprint):
        for certificate in candidates:
            if get_thumbprint(certificate) == thumbprint:
                return certificate
    elif Path(reference).exists():
        return read_certificate(Path(reference))
    raise InputError(
        f"{reference} is neither a file nor the whole thumbprint of a matching client. "
        "Run `host opcua clients` for the list."
    )


def _read_list(name: str) -> list[x509.Certificate]:
    path = get_opcua_directory() / f"{name}.pem"
    try:
        content = path.read_bytes()
        return x509.load_pem_x509_certificates(content) if content.strip() else []
    except FileNotFoundError:
        return []
    except ValueError:
        raise InputError(f"{path} is corrupt. Delete it, and trust each client again.") from None


def _write_list(name: str, certificates: Iterable[x509.Certificate]) -> None:
    content = b"".join(certificate.public_bytes(Encoding.PEM) for certificate in certificates)
    write_atomically(get_opcua_directory() / f"{name}.pem", content)
