"""Encrypt the URLs of destinations, so that read access to the fleet store reveals no token."""

import secrets
from contextlib import suppress
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken

from edge.common.files import write_atomically
from edge.config.appliance import get_host_directory
from host.config import lock_host_directory

KEY_PATTERN = "notify-*.secret"
"""Each key has a unique name, so that a restore or a copy from another host replaces none."""


def encrypt_url(url: str) -> str:
    """Encrypt `url` with this host's key, which is created if there is none."""
    with lock_host_directory() as directory:
        if (cipher := next(iter(_load_ciphers(directory)), None)) is None:
            path = directory / KEY_PATTERN.replace("*", secrets.token_hex(4))
            write_atomically(path, key := Fernet.generate_key(), 0o600)
            cipher = Fernet(key)
    return cipher.encrypt(url.encode()).decode()


def decrypt_url(encrypted_url: str) -> str | None:
    """Return the URL, or None if this host lacks its key."""
    for cipher in _load_ciphers(get_host_directory()):
        with suppress(InvalidToken):
            return cipher.decrypt(encrypted_url).decode()
    return None


def describe_missing_key() -> str:
    """Return the error message for a URL that `decrypt_url` cannot decrypt."""
    return (
        f"its URL cannot be decrypted. Copy {KEY_PATTERN} into {get_host_directory()} from the "
        "host that added the destination, or remove it and add it again."
    )


def _load_ciphers(directory: Path) -> list[Fernet]:
    ciphers = []
    for path in sorted(directory.glob(KEY_PATTERN)):
        with suppress(OSError, ValueError):
            ciphers.append(Fernet(path.read_bytes().strip()))
    return ciphers
