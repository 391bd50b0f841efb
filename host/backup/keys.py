"""Merge a backup's keys with the present ones, so that no rotation or revocation is undone."""

import json
from collections.abc import Callable, Mapping
from functools import partial

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from edge.backup.archive import File
from edge.formats.releases import KeySuccession
from edge.formats.signing import get_public_key_hex

Files = Mapping[str, File]

_CRL_NAMES = ("revoked.crl", "broker/revoked.crl")
_load_private_key = partial(serialization.load_pem_private_key, password=None)


def merge_keys(current: Files, stored: Files, report: list[str]) -> dict[str, File]:
    """Return the files of the restored host directory, and append the decisions to `report`.

    `current` are the files in the directory, and `stored` those of the backup. A file that only
    `current` has remains, such as a later certificate that may have to be revoked.
    """
    files = {**current, **stored}
    for merge in (
        _merge_authority,
        _merge_signing_key,
        _merge_users,
        _merge_tokens,
        _merge_clients,
    ):
        if message := merge(files, current, stored):
            report.append(message)
    current_order, stored_order = (
        _parse_file(s, "last-order", int) or 0 for s in (current, stored)
    )
    if current_order > stored_order:
        files["last-order"] = current["last-order"]
    return files


def _parse_file[Value](files: Files, name: str, parse: Callable[[bytes], Value]) -> Value | None:
    """Return the parsed content of a file, or None if it is missing or corrupt."""
    try:
        return parse(files[name].content)
    except KeyError, TypeError, ValueError:
        return None


def _merge_authority(files: dict[str, File], current: Files, stored: Files) -> str | None:
    key = _parse_file(stored, "ca.key", _load_private_key)
    stored_crl = _parse_file(stored, "revoked.crl", x509.load_pem_x509_crl)
    if not isinstance(key, EllipticCurvePrivateKey) or stored_crl is None:
        return None
    current_ca = _parse_file(current, "ca.crt", x509.load_pem_x509_certificate)
    if current_ca and current_ca.public_key() != key.public_key():
        for name in current.keys() - stored.keys() - {"signing.key"}:
            if name.endswith((".crt", ".key", ".crl")):
                del files[name]
    current_crls = [
        crl
        for name in _CRL_NAMES
        if (crl := _parse_file(current, name, x509.load_pem_x509_crl)) is not None
        and crl.is_signature_valid(key.public_key())
    ]
    if not current_crls:
        return (
            "Revocations after the backup are missing. If there were any, copy the broker's "
            "revoked.crl into the host directory now, or the next list would undo them."
        )
    entries = {entry.serial_number: entry for crl in (*current_crls, stored_crl) for entry in crl}
    if len(entries) == len(stored_crl):
        return None
    builder = x509.CertificateRevocationListBuilder(
        stored_crl.issuer,
        stored_crl.last_update_utc,
        stored_crl.next_update_utc,
        revoked_certificates=list(entries.values()),
    )
    content = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    files.update(dict.fromkeys(_CRL_NAMES, File(content, 0o644)))
    return "The certificates that were revoked after the backup remain revoked."


def _merge_signing_key(files: dict[str, File], current: Files, stored: Files) -> str | None:
    stored_chain = _parse_file(stored, "signing.key", _list_public_keys)
    current_chain = _parse_file(current, "signing.key", _list_public_keys) or []
    if not stored_chain or stored_chain == current_chain:
        return None
    is_rotated = stored_chain[-1] in current_chain
    # This file is a cache that can lag behind a rotation.
    public_key = (current_chain if is_rotated else stored_chain)[-1]
    files["signing.pub"] = File(f"{public_key}\n".encode(), 0o644)
    if is_rotated:
        files["signing.key"] = current["signing.key"]
        return "The signing key was rotated after the backup, so the present key was retained."
    return (
        f"The signing key is now {public_key}. If it was rotated after the backup, appliances "
        "reject it: restore a later backup, or provision them again."
    )


def _list_public_keys(content: bytes) -> list[str]:
    """Return the retired public keys in a `signing.key`, followed by its own."""
    if not isinstance(key := _load_private_key(content), Ed25519PrivateKey):
        raise TypeError("the signing key is not an Ed25519 key")
    lines = (line for line in content.splitlines() if line.startswith(b"{"))
    retired_keys = [KeySuccession.model_validate_json(line).retired for line in lines]
    return [*retired_keys, get_public_key_hex(key)]


def _merge_accounts(
    kind: str, name: str, changes: str, files: dict[str, File], current: Files, stored: Files
) -> str | None:
    """Retain the present file `name`, so that no account that was removed returns."""
    parse = json.loads if name.endswith(".json") else bytes
    current_accounts, stored_accounts = (_parse_file(s, name, parse) for s in (current, stored))
    if stored_accounts is None or stored_accounts == current_accounts:
        return None
    if current_accounts is None:
        return f"The {kind} are the backup's. Repeat any later {changes}."
    files[name] = current[name]
    return (
        f"The present {kind} were retained, and differ from the backup's. "
        f"To restore those instead, delete {name} and repeat with --only keys."
    )


_merge_users = partial(_merge_accounts, "users", "users.json", "removal or password change")
_merge_tokens = partial(_merge_accounts, "tokens", "tokens.json", "removal")
_merge_clients = partial(_merge_accounts, "OPC UA clients", "opcua/trusted.pem", "removal")
