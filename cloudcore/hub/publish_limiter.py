"""Keeps a replica's publishes under `--max-publish-rate`, for a broker that discards whatever exceeds its quota.

Senders wait for a turn before they make a frame, so the backlog stays in the sessions, unsealed. A session's
timers therefore never run while its frame waits here, and nothing is sent twice because of the limit.

Resets and alerts cannot wait for a turn, since they answer a frame at once. Only a node's latest one is kept.
"""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable

from proto.transport.frames import FrameType, parse

# A burst and a second at this pace add up to less than the limit, which leaves room for jitter on the way.
_GAP_FACTOR = 1.1
_BURSTS_PER_LIMIT = 20
# While sessions wait, any other sender gets one publish in this many. So handshakes cannot starve heartbeats.
_SPARE_TURN_INTERVAL = 7
_MAX_NOTICES = 16_384  # a node that misses one finds out through its own time-outs
_NOTICE_TYPES = (FrameType.RESET, FrameType.ALERT)


class PublishLimiter:
    """`send` takes a node's id and a frame. It returns False if it dropped the frame, which then does not count."""

    def __init__(self, per_second: int, send: Callable[[str, bytes], bool]) -> None:
        self._gap_seconds = _GAP_FACTOR / per_second
        self._burst_seconds = max(per_second // _BURSTS_PER_LIMIT - 1, 0) * self._gap_seconds
        self._send = send
        self._loop = asyncio.get_running_loop()
        self._free_at = float("-inf")
        self._turn = asyncio.Lock()
        self._session_waiting = False
        self._overflow: deque[tuple[str, bytes]] = deque()  # frames beyond the one that a turn allows
        self._notices: OrderedDict[str, bytes] = OrderedDict()
        self._queued = asyncio.Event()

    async def session_turn(self) -> None:
        """Returns when a frame can be published at once. A turn that is not used costs nothing."""
        self._session_waiting = True
        try:
            await self._take_turn()
        finally:
            self._session_waiting = False

    async def spare_turn(self) -> None:
        """As `session_turn`, for anything but an open session."""
        if self._session_waiting:
            await asyncio.sleep((_SPARE_TURN_INTERVAL - 1) * self._gap_seconds)
        await self._take_turn()

    async def reserve(self) -> None:
        """Waits for a turn and uses it up, for a message that does not go through `publish`."""
        await self.spare_turn()
        self._count_publish()

    def publish(self, to_id: str, frame: bytes) -> None:
        if parse(frame).type in _NOTICE_TYPES:
            if len(self._notices) < _MAX_NOTICES:
                self._notices[to_id] = frame
            self._queued.set()
            return
        self._notices.pop(to_id, None)  # it would make the node doubt a session that works
        if self._overflow or self._loop.time() < self._free_at:
            self._overflow.append((to_id, frame))
            self._queued.set()
        else:
            self._publish_now(to_id, frame)

    async def run(self) -> None:
        while await self._queued.wait():
            await self.spare_turn()
            if self._notices:
                self._publish_now(*self._notices.popitem(last=False))
            if not self._notices:
                self._queued.clear()

    async def _take_turn(self) -> None:
        async with self._turn:
            while (wait_seconds := self._free_at - self._loop.time()) > 0 or self._overflow:
                if wait_seconds > 0:
                    await asyncio.sleep(wait_seconds)
                else:
                    self._publish_now(*self._overflow.popleft())

    def _publish_now(self, to_id: str, frame: bytes) -> None:
        if self._send(to_id, frame):
            self._count_publish()

    def _count_publish(self) -> None:
        self._free_at = max(self._free_at, self._loop.time() - self._burst_seconds) + self._gap_seconds
