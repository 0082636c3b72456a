"""File locks, so that `edgecore images` can change the image folders beside the daemon."""

import contextlib
import fcntl
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from bus.registry.errors import ImageError

_TIMEOUT_SECONDS = 60


def try_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Blocks until no other thread or process has the lock."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    with path.open("ab") as lock:
        while not try_lock(lock):
            if time.monotonic() > deadline:
                raise ImageError(f"another process has held {lock.name} for {_TIMEOUT_SECONDS} s")
            time.sleep(0.01)
        yield
