"""Which layers are being fetched now, so that one which two pulls need crosses the link once."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterator


class LayersInFlight:
    def __init__(self) -> None:
        self.diff_ids: set[str] = set()
        self.next_end = asyncio.Event()  # set once, and then replaced

    @contextlib.contextmanager
    def fetching(self, diff_ids: Collection[str]) -> Iterator[Callable[[], None]]:
        """None of them may be in flight. The value leaves them to other pulls before the block ends."""
        own = set(diff_ids)

        def end() -> None:
            self.diff_ids -= own
            own.clear()
            self.next_end.set()
            self.next_end = asyncio.Event()

        self.diff_ids |= own
        try:
            yield end
        finally:
            end()
