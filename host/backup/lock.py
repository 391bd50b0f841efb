"""The lock that excludes a restore while `host fleet` runs. The kernel releases it on exit."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from edge.config.appliance import get_host_directory
from edge.errors import InputError

LOCK_FILE_NAME = "fleet.lock"


@contextmanager
def acquire_fleet_lock(*, exclusive: bool = False) -> Iterator[None]:
    """Hold the lock, which each `host fleet` shares and a restore holds exclusively."""
    directory = get_host_directory()
    with ExitStack() as cleanup:
        # A service may have a read-only configuration.
        with suppress(OSError):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor = os.open(directory / LOCK_FILE_NAME, os.O_RDONLY | os.O_CREAT, 0o600)
            cleanup.callback(os.close, descriptor)
            try:
                mode = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
                fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            except BlockingIOError:
                holder = (
                    "`host fleet`, `host opcua` or a restore" if exclusive else "`host restore`"
                )
                raise InputError(f"{holder} is running on {directory}. Stop it first.") from None
        yield
