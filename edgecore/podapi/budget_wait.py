"""Refuses pods' requests on the device while the node is past its budget, so that the refusals cost no bytes.

cloudcore refuses the first request, and keeps that stream open until there is room again.
"""

import asyncio
from contextlib import ExitStack, suppress

from bus.streams import AsyncStream
from edgecore.localapi.errors import StatusError
from proto.streams.stream import StreamError

_RETRY_SECONDS = 10


class OverBudget(StatusError):
    def __init__(self, cause: str) -> None:
        super().__init__(429, cause)
        self.cause = cause
        self.headers["Retry-After"] = str(_RETRY_SECONDS)


class BudgetWait:
    def __init__(self) -> None:
        self._cause = ""
        self._task: asyncio.Task[None] | None = None

    def check(self) -> None:
        """Raises OverBudget."""
        if self._task and not self._task.done():
            raise OverBudget(self._cause)

    def follow(self, stream: AsyncStream, opened: ExitStack, cause: str) -> None:
        """Takes the stream over from `opened`, unless it follows another. The wait ends with the stream."""
        if self._task is None or self._task.done():
            self._cause = cause
            self._task = asyncio.create_task(_read_to_end(stream, opened.pop_all()), name="budget wait")


async def _read_to_end(stream: AsyncStream, opened: ExitStack) -> None:
    with opened, suppress(StreamError):
        while await stream.read():
            pass
