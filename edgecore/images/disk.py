"""How full a disk is, and the words for its errors."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from bus.registry.errors import ImageError

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


def used_and_total_bytes(folder: Path) -> tuple[int, int]:
    """As df counts them: blocks that are reserved for root are neither used nor free."""
    disk = os.statvfs(folder)
    used = disk.f_blocks - disk.f_bfree
    return used * disk.f_frsize, (used + disk.f_bavail) * disk.f_frsize


def room_bytes(folder: Path, max_used_percent: float) -> int:
    """What the folder's disk can take and stay within the limit. It is negative past the limit."""
    used_bytes, total_bytes = used_and_total_bytes(folder)
    return int(total_bytes * max_used_percent / 100) - used_bytes


@contextlib.contextmanager
def disk_errors(folder: Path) -> Iterator[None]:
    """Turns OSError into ImageError."""
    try:
        yield
    except OSError as error:
        if error.errno in DISK_FULL:
            raise ImageError(f"the disk that holds {folder} is full") from None
        raise ImageError(f"cannot use the image store {folder}: {error.strerror or error}") from None
