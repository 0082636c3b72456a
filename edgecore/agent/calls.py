"""Calls to the cloud. A call belongs to its session, and fails when that ends."""

import asyncio
import itertools

from bus.uplink import Uplink
from kubetether.logs import printable
from proto.messages import Channel, Reply, Request
from proto.transport.dialer import SessionEnded, SessionOpened

_TIMEOUT_SECONDS = 30
_MAX_IN_FLIGHT = 8
_NO_LINK = "there is no link to the cloud"


class CallFailed(Exception):
    """`code` is an HTTP status."""

    def __init__(self, code: int, cause: str) -> None:
        super().__init__(cause)
        self.code = code

    @property
    def transient(self) -> bool:
        return self.code == 429 or (self.code >= 500 and self.code != 501)


class CloudCaller:
    def __init__(self, uplink: Uplink) -> None:
        self._uplink = uplink
        self._numbers = itertools.count(1)
        self._in_flight = asyncio.Semaphore(_MAX_IN_FLIGHT)
        self._waiting: dict[int, asyncio.Future[Reply]] = {}
        self._unsent: dict[int, Request] = {}  # so that a call that has timed out is not sent later
        self._notify = uplink.add_source(Channel.CALLS, self._pull)

    async def call(self, name: str, body: bytes, *, waits: bool = False) -> bytes:
        """Raises CallFailed: at once if there is no session.

        With `waits` it has no time limit but the session's, for a body that may take long to cross a slow link.
        """
        number = next(self._numbers)
        try:
            async with asyncio.timeout(None if waits else _TIMEOUT_SECONDS), self._in_flight:
                if self._uplink.session is None:
                    raise CallFailed(503, _NO_LINK)
                answer = self._waiting[number] = asyncio.Future[Reply]()
                self._unsent[number] = Request(number, name, body)
                self._notify()
                reply = await answer
        except TimeoutError:
            raise CallFailed(503, f"the cloud did not answer within {_TIMEOUT_SECONDS} s") from None
        finally:
            self._waiting.pop(number, None)
            self._unsent.pop(number, None)
        if reply.code >= 300:
            raise CallFailed(reply.code, printable(reply.body.decode(errors="replace"), 600))
        return reply.body

    def on_reply(self, reply: Reply) -> None:
        if (answer := self._waiting.get(reply.number)) and not answer.done():
            answer.set_result(reply)

    def on_session_changed(self, _: SessionOpened | SessionEnded) -> None:
        for number in self._waiting:
            self.on_reply(Reply(number, 503, _NO_LINK.encode()))

    def _pull(self) -> Request | None:
        return self._unsent.pop(next(iter(self._unsent))) if self._unsent else None
