"""The back-off of lists and watches, which ends when the API server is ready again after an outage.

A back-off of 30 s spares a busy server, but would also delay recovery by that long. So one request a second, for
the whole process, asks `/readyz`, and only while the server is not known to be ready.
"""

import asyncio
import random
from collections.abc import Awaitable, Callable

from cloudcore.kube.errors import ApiError
from kubetether.backoff import backoff_seconds
from kubetether.waiting import wait_at_most

_PROBE_SECONDS = 1.0
_FIRST_DELAY_SECONDS = 0.2
_MAX_DELAY_SECONDS = 30
# A list that is refused costs the server next to nothing, and someone waits for a new right or CRD to take effect.
_MAX_DELAY_SECONDS_BY_STATUS = {401: 5, 403: 5, 404: 2}


class Outages:
    def __init__(self, is_ready: Callable[[], Awaitable[bool]]) -> None:
        self.ended = 0  # how many outages have ended
        self._is_ready = is_ready
        self._down = False
        self._waiting: set[asyncio.Event] = set()
        self._probing: asyncio.Task[None] | None = None

    async def wait(self, wake: asyncio.Event, seconds: float) -> None:
        """Waits at most that long for `wake`, which the end of an outage also sets."""
        if seconds > _PROBE_SECONDS and (self._probing is None or self._probing.done()):
            self._probing = asyncio.create_task(self._probe(), name="API server probe")
        self._waiting.add(wake)
        try:
            await wait_at_most(wake, seconds)
        finally:
            self._waiting.discard(wake)
            if not self._waiting and self._probing:
                self._probing.cancel()
                self._probing = None

    async def _probe(self) -> None:
        while not await self._is_ready():
            self._down = True
            await asyncio.sleep(_PROBE_SECONDS * random.uniform(0.8, 1.2))
        if self._down:
            self._down = False
            self.ended += 1
            for wake in self._waiting:
                wake.set()


class RetryDelay:
    """Counts the failures of one list-and-watch loop."""

    def __init__(self, outages: Outages) -> None:
        self._outages = outages
        self._outages_ended = outages.ended
        self._failures = 0

    def reset(self) -> None:
        self._failures = 0

    async def wait(self, wake: asyncio.Event, list_error: ApiError | None) -> None:
        """Records a failure, and waits. `list_error` is set if the failure was that of a list."""
        if self._outages_ended != self._outages.ended:
            self._outages_ended, self._failures = self._outages.ended, 0
        self._failures += 1
        if list_error and (cap_seconds := _MAX_DELAY_SECONDS_BY_STATUS.get(list_error.status)):
            await wait_at_most(wake, backoff_seconds(self._failures, _FIRST_DELAY_SECONDS, cap_seconds))
        else:
            seconds = backoff_seconds(self._failures, _FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS)
            await self._outages.wait(wake, seconds)
