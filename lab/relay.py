"""A loopback TCP relay that stands for a device's link: it counts bytes, and fails as real links do.

It runs an event loop on a thread of its own, so it serves synchronous and asynchronous callers alike. Each
control returns once it has taken effect.
"""

import asyncio
import threading
from collections.abc import Coroutine
from contextlib import ExitStack, suppress
from typing import Self

from lab.ports import LOOPBACK, reserved_port


class Relay:
    """Listens on `port`. `bytes_up` is the TCP payload passed towards the target, `bytes_down` from it."""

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
            self.mend()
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
        """An outage that both ends notice: drops the open connections, and refuses new ones until mended."""
        self._call(self._refuse())

    def stall(self) -> None:
        """An outage that neither end is told of: no byte and no close gets through until mended."""
        self._call(self._stall())

    def mend(self) -> None:
        """Ends an outage. What a stall held back is delivered, unless it was cut meanwhile."""
        self._call(self._mend())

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

    async def _mend(self) -> None:
        self._flowing.set()
        if self._server is None:
            self._server = await asyncio.start_server(self._accept, LOOPBACK, self.port, backlog=1024)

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
            far_reader, far_writer = await asyncio.open_connection(LOOPBACK, self.target_port)
        except OSError:
            return
        try:
            async with asyncio.TaskGroup() as directions:
                directions.create_task(self._pump(near_reader, far_writer, up=True), name="relay up")
                directions.create_task(self._pump(far_reader, near_writer, up=False), name="relay down")
        finally:
            far_writer.transport.abort()

    async def _pump(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, *, up: bool) -> None:
        with suppress(OSError):
            while data := await reader.read(65536):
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
