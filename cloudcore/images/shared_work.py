"""Work that is done once for all who ask for it at the same time."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

from bus.registry.transport import TransientImageError

T = TypeVar("T")


class SharedWork(Generic[T]):
    """A caller that is cancelled leaves the work running, for the others and for its own next try."""

    def __init__(self) -> None:
        self._running: dict[Hashable, asyncio.Task[T]] = {}
        self._is_closed = False

    def is_running(self, key: Hashable) -> bool:
        return key in self._running

    async def result(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if self._is_closed:
            raise TransientImageError("this replica of cloudcore is stopping")
        if key not in self._running:
            self._running[key] = asyncio.create_task(work(), name="image work")
            self._running[key].add_done_callback(lambda _: self._forget(key))
        task = self._running[key]
        await asyncio.wait([task])
        return task.result()

    async def close(self) -> None:
        self._is_closed = True
        tasks = list(self._running.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _forget(self, key: Hashable) -> None:
        if not (task := self._running.pop(key)).cancelled():
            task.exception()  # or asyncio would log an error that nobody waits for any more
