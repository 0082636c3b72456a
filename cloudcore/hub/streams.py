"""The cloud's end of log streams. A node gets new flow-control credit only for bytes that a reader has taken."""

import asyncio
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cloudcore.hub.devices import DeviceRegistry
from cloudcore.trust.refusals import RequestRefused
from kubetether.logs import printable
from proto.limits import MAX_LOGS
from proto.messages import Message, StreamCredit, StreamData, StreamEnd

_WINDOW_BYTES = 128 * 1024


class LogStream:
    def __init__(self, node: str, number: int, send: Callable[[Message], None]) -> None:
        self.send = send  # also identifies the session that the stream belongs to
        self.ended = False
        self._node = node
        self.number = number
        self._unread = bytearray()
        self._credit_bytes = _WINDOW_BYTES
        self._owed_bytes = 0
        self._failure: RequestRefused | None = None
        self._begun = asyncio.Event()
        self._changed = asyncio.Event()

    async def begun(self) -> None:
        """Waits for the first data or the end. Raises RequestRefused if the node sends only an error."""
        await self._begun.wait()
        if self._failure and not self._unread:
            raise self._failure

    async def read(self) -> bytes:
        """Empty at the end. Raises RequestRefused if the stream broke off."""
        while not self._unread and not self.ended:
            self._changed.clear()
            await self._changed.wait()
        if self._failure and not self._unread:
            raise self._failure
        data, self._unread = bytes(self._unread), bytearray()
        self._owed_bytes += len(data)
        if self._owed_bytes >= _WINDOW_BYTES // 2 and not self.ended:
            self.send(StreamCredit(self.number, self._owed_bytes))
            self._credit_bytes, self._owed_bytes = self._credit_bytes + self._owed_bytes, 0
        return data

    def feed(self, data: bytes) -> None:
        if len(data) > self._credit_bytes:
            self.abandon(_no_log(self._node, "it sent more than it was given credit for"))
        elif not self.ended:
            self._credit_bytes -= len(data)
            self._unread += data
            self._wake()

    def end(self, failure: RequestRefused | None) -> None:
        if not self.ended:
            self.ended, self._failure = True, failure
            self._wake()

    def abandon(self, failure: RequestRefused | None = None) -> None:
        if not self.ended:
            self.end(failure)
            self.send(StreamEnd(self.number))

    def _wake(self) -> None:
        self._begun.set()
        self._changed.set()


class LogStreams:
    def __init__(self, devices: DeviceRegistry) -> None:
        self._devices = devices
        self._numbers = itertools.count(1)
        # A stream counts until the node has ended it too, so that abandoned ones cannot pile up on a slow link.
        self._open: dict[str, dict[int, LogStream]] = {}

    @contextmanager
    def open(self, node: str, opening: Callable[[int, int], Message]) -> Iterator[LogStream]:
        """`opening` makes the first message from the stream's number and its credit in bytes."""
        if not self._devices.is_connected(node):
            raise offline_error(node)
        of_node = self._open.setdefault(node, {})
        if len(of_node) >= MAX_LOGS:
            cause = f"{MAX_LOGS} logs of node {node} are being read already"
            raise RequestRefused(429, "Busy", cause, "end one of them, then try again")
        number = next(self._numbers)
        stream = of_node[number] = LogStream(node, number, self._devices.by_name[node].send)
        try:
            stream.send(opening(number, _WINDOW_BYTES))
            yield stream
        finally:
            stream.abandon()

    def on_data(self, node: str, message: StreamData) -> None:
        if stream := self._open.get(node, {}).get(message.stream):
            if not stream.ended:
                self._devices.by_name[node].rations.pay_back(len(message.data))
            stream.feed(message.data)

    def on_end(self, node: str, message: StreamEnd) -> None:
        if stream := self._open.get(node, {}).pop(message.stream, None):
            stream.end(_no_log(node, message.error) if message.error else None)

    def on_device(self, node: str) -> None:
        send = self._devices.by_name[node].send if self._devices.is_connected(node) else None
        if any(stream.send is not send for stream in self._open.get(node, {}).values()):
            for stream in self._open.pop(node).values():
                stream.end(offline_error(node))


def offline_error(node: str) -> RequestRefused:
    return RequestRefused(
        503, "Offline", f"node {node} is offline", "its logs stay on it: try again when it is Ready"
    )


def _no_log(node: str, error: str) -> RequestRefused:
    remedy = "see `kubectl describe pod`, and edgecore's --pod-logs-dir"
    return RequestRefused(409, "NoLog", f"on node {node}, {printable(error, 500)}", remedy)
