"""Run a compiled library's parser in a child process, so that its crash is only an exception."""

import faulthandler
import os
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path


def call_isolated[*Arguments, Result](
    function: Callable[[*Arguments], Result], *arguments: *Arguments, max_bytes: int | None = None
) -> Result:
    """Return ``function(*arguments)`` from a process that may allocate `max_bytes`."""
    with ProcessPoolExecutor(1, get_context("fork"), _prepare_child, (max_bytes,)) as executor:
        future = executor.submit(function, *arguments)
        # A Rust panic is a BaseException, which callers do not catch.
        if (error := future.exception()) and not isinstance(error, Exception):
            raise RuntimeError(str(error))
        return future.result()


def _prepare_child(max_bytes: int | None) -> None:
    faulthandler.disable()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    if max_bytes is not None:
        used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
        if not 0 <= soft_limit < used_bytes + max_bytes:
            resource.setrlimit(resource.RLIMIT_AS, (used_bytes + max_bytes, hard_limit))
