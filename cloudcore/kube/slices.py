"""Spreads a long loop over turns of the event loop.

A call to the API server takes several turns. So turns must stay short for thousands of Leases to be renewed in time.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

T = TypeVar("T")

_SLICE_SECONDS = 0.002


async def in_slices(items: Iterable[T]) -> AsyncIterator[T]:
    """Other tasks may run between any two items, so `items` must be a snapshot, or tolerate changes."""
    ends_at = time.monotonic() + _SLICE_SECONDS
    for item in items:
        yield item
        if time.monotonic() >= ends_at:
            await asyncio.sleep(0)
            ends_at = time.monotonic() + _SLICE_SECONDS
