"""Gives freed memory back to the system, which glibc does not do by itself for the middle of its heaps."""

import ctypes


def release_free_memory() -> None:
    """Blocks briefly. musl has no such call, and needs none."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))
