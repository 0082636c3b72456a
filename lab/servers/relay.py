"""A loopback TCP relay that simulates a device's link: it counts bytes, and fails as real links do.

It runs an event loop on a thread of its own, so it serves synchronous and asynchronous callers alike. Each
control returns once it has taken effect.
"""

import asyncio
import math
import random
import socket
import threading
from collections.abc import AsyncIterator, Coroutine
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Self

from lab.ports import LOOPBACK, reserved_port

_Readers = tuple[asyncio.StreamReader, asyncio.StreamReader]
_Packets = asyncio.Queue[
    tuple[bytes, bool]
]  # each with whether it is lost; an empty one means that the connection closed

_PUBLISH, _QOS_1, _PUBACK = 0x30, 0x02, b"\x40\x02"
_SLICE_BYTES = 512
_QUEUED_PACKETS = 256
_SEGMENT_BYTES = 1460
_SMALL_BUFFER_BYTES = 4096
_CATCH_UP_SECONDS = 0.02  # of a wake-up that came late


class Relay:
    """Listens on `port`. `bytes_up` is the TCP payload passed towards the target, `bytes_down` from it."""

    _reader_limit_bytes = 65536

    def __init__(self, target_port: int) -> None:
        self.target_port = target_port
        self.bytes_up = 0
        self.bytes_down = 0
        self.connections_accepted = 0
        self._server: asyncio.Server | None = None
        self._flowing = asyncio.Event()
        self._connections: set[asyncio.Task[None]] = set()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.port = stack.enter_context(reserved_port())
            self._loop = asyncio.new_event_loop()
            stack.callback(self._loop.close)
            thread = threading.Thread(target=self._loop.run_forever, name=f"relay-{self.port}", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            stack.callback(self.refuse)
            self.restore()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def bytes_total(self) -> int:
        return self.bytes_up + self.bytes_down

    def cut(self) -> None:
        """Drops the open connections. New ones go through."""
        self._call(self._cut())

    def refuse(self) -> None:
        """An outage that both ends notice: drops the open connections, and refuses new ones until restored."""
        self._call(self._refuse())

    def stall(self) -> None:
        """An outage that neither end notices: no byte and no close gets through until restored."""
        self._call(self._stall())

    def restore(self) -> None:
        """Ends an outage. Bytes that a stall delayed are delivered, unless their connection was cut meanwhile."""
        self._call(self._restore())

    def _call(self, control: Coroutine[None, None, None]) -> None:
        asyncio.run_coroutine_threadsafe(control, self._loop).result(timeout=30)

    async def _cut(self) -> None:
        for connection in self._connections:
            connection.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    async def _refuse(self) -> None:
        if self._server is not None:
            self._server.close()
            self._server = None
        await self._cut()

    async def _stall(self) -> None:
        self._flowing.clear()

    async def _restore(self) -> None:
        self._flowing.set()
        if self._server is None:
            sock = self._new_socket()
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind((LOOPBACK, self.port))
            self._server = await asyncio.start_server(
                self._accept, sock=sock, backlog=1024, limit=self._reader_limit_bytes
            )

    def _new_socket(self) -> socket.socket:
        # asyncio sets TCP_NODELAY only if the protocol is named.
        return socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, socket.IPPROTO_TCP)

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        sock = self._new_socket()
        try:
            await self._loop.sock_connect(sock, (LOOPBACK, self.target_port))
        except BaseException:
            sock.close()
            raise
        return await asyncio.open_connection(sock=sock, limit=self._reader_limit_bytes)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._server is None:
            writer.transport.abort()
            return
        self.connections_accepted += 1
        connection = asyncio.create_task(self._carry(reader, writer), name="relay connection")
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)
        # Here and not in the task, which may be cancelled before its first step.
        connection.add_done_callback(lambda _: writer.transport.abort())

    async def _carry(self, near_reader: asyncio.StreamReader, near_writer: asyncio.StreamWriter) -> None:
        await self._flowing.wait()
        try:
            far_reader, far_writer = await self._connect()
        except OSError:
            return
        try:
            async with self._shape(near_reader, far_reader) as (up, down), asyncio.TaskGroup() as directions:
                directions.create_task(self._pump(up, far_writer, up=True), name="relay up")
                directions.create_task(self._pump(down, near_writer, up=False), name="relay down")
        finally:
            far_writer.transport.abort()

    @asynccontextmanager
    async def _shape(self, up: asyncio.StreamReader, down: asyncio.StreamReader) -> AsyncIterator[_Readers]:
        """Lets a subclass delay or drop bytes. Yields the readers of what arrives in each direction."""
        yield up, down

    async def _read(self, reader: asyncio.StreamReader, *, up: bool) -> bytes:
        return await reader.read(65536)

    async def _pump(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, *, up: bool) -> None:
        with suppress(OSError):
            while data := await self._read(reader, up=up):
                await self._flowing.wait()
                if up:
                    self.bytes_up += len(data)
                else:
                    self.bytes_down += len(data)
                writer.write(data)
                await writer.drain()
        await self._flowing.wait()
        # Closing this side ends the other direction's read too.
        writer.close()
        with suppress(OSError):
            await writer.wait_closed()


class RateLimitedRelay(Relay):
    """A slow link for any protocol, TLS included. Each direction has the whole rate, for all connections together.

    Its buffers are small, so what it cannot carry yet waits at the sender, as it does behind a modem.
    `bits_per_second` counts TCP payload, and may be changed at any time.
    """

    _reader_limit_bytes = _SMALL_BUFFER_BYTES // 2  # a reader holds twice its limit

    def __init__(self, target_port: int, bits_per_second: float = math.inf) -> None:
        super().__init__(target_port)
        self.bits_per_second = bits_per_second
        self._busy_until = {True: 0.0, False: 0.0}  # by `up`

    def _new_socket(self) -> socket.socket:
        sock = super()._new_socket()
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SMALL_BUFFER_BYTES)
        # The sender's kernel sizes its own buffer in segments, and those of loopback have 64 KiB.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, _SEGMENT_BYTES)
        return sock

    async def _read(self, reader: asyncio.StreamReader, *, up: bool) -> bytes:
        data = await reader.read(_SLICE_BYTES)
        await self._flowing.wait()
        now = self._loop.time()
        starts_at = max(self._busy_until[up], now - _CATCH_UP_SECONDS)
        self._busy_until[up] = starts_at + len(data) * 8 / self.bits_per_second
        await asyncio.sleep(self._busy_until[up] - now)
        return data


class SlowRelay(Relay):
    """A poor link for plain MQTT. Each direction has the whole rate, and loses whole PUBLISH packets.

    A lost packet takes its time on the link, and gets its PUBACK, as does one that a broker drops. MQTT
    cannot lose a packet within a connection, so its sender would otherwise wait for that PUBACK for ever.
    """

    def __init__(
        self, target_port: int, *, bits_per_second: float, round_trip_seconds: float, loss: float, seed: int
    ) -> None:
        super().__init__(target_port)
        self.messages = 0
        self.messages_lost = 0
        self._bytes_per_second = bits_per_second / 8
        self._delay_seconds = round_trip_seconds / 2
        self._loss = loss
        self._rng = random.Random(seed)

    @asynccontextmanager
    async def _shape(self, up: asyncio.StreamReader, down: asyncio.StreamReader) -> AsyncIterator[_Readers]:
        arrived = asyncio.StreamReader(), asyncio.StreamReader()
        ups, downs = _Packets(_QUEUED_PACKETS), _Packets(_QUEUED_PACKETS)
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(self._take(up, ups, downs), name="relay take up"),
                group.create_task(self._take(down, downs, ups), name="relay take down"),
                group.create_task(self._transmit(ups, arrived[0]), name="relay transmit up"),
                group.create_task(self._transmit(downs, arrived[1]), name="relay transmit down"),
            ]
            yield arrived
            for task in tasks:
                task.cancel()

    async def _take(self, reader: asyncio.StreamReader, onward: _Packets, back: _Packets) -> None:
        with suppress(OSError, asyncio.IncompleteReadError):
            while True:
                head, body = await _read_packet(reader)
                is_message = head[0] & 0xF0 == _PUBLISH
                lost = is_message and self._rng.random() < self._loss
                self.messages += is_message
                self.messages_lost += lost
                await onward.put((head + body, lost))
                if lost and head[0] & _QOS_1:
                    packet_id = body[2 + int.from_bytes(body[:2]) :][:2]  # after the topic
                    await back.put((_PUBACK + packet_id, False))
        await onward.put((b"", False))

    async def _transmit(self, packets: _Packets, arrived: asyncio.StreamReader) -> None:
        while True:
            packet, lost = await packets.get()
            if not packet:
                await asyncio.sleep(2 * self._delay_seconds)  # after all that is on its way
                arrived.feed_eof()
                return
            sent_at = self._loop.time()
            for start in range(0, len(packet), _SLICE_BYTES):
                piece = packet[start : start + _SLICE_BYTES]
                sent_at += len(piece) / self._bytes_per_second
                if not lost:
                    self._loop.call_at(sent_at + self._delay_seconds, arrived.feed_data, piece)
                await asyncio.sleep(sent_at - self._loop.time())


async def _read_packet(reader: asyncio.StreamReader) -> tuple[bytes, bytes]:
    head, length = await reader.readexactly(1), 0
    for shift in range(0, 28, 7):
        head += await reader.readexactly(1)
        length |= (head[-1] & 0x7F) << shift
        if head[-1] < 0x80:
            break
    return head, await reader.readexactly(length)
