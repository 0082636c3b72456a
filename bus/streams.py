"""`proto.streams` on the event loop, at both ends: streams to await, and a task for each that the peer opens."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

from bus.timer import DeadlineTimer
from kubetether import __version__
from kubetether.handlers import report_failure
from kubetether.logs import WarnOnce, printable
from proto.messages import Channel, Source, StreamMessage
from proto.streams.budget import StreamBudget
from proto.streams.stream import IDLE_SECONDS, ResetReason, Stream, StreamError
from proto.streams.table import StreamTable
from proto.transport.session import Session

_failures = WarnOnce(logging.getLogger(__name__))


class AsyncStream:
    """Every method that waits raises StreamError once the stream is reset, or its session has ended."""

    def __init__(self, stream: Stream, on_failed: Callable[[], object] = lambda: None) -> None:
        self.request = stream.request
        self._stream = stream
        self._on_failed = on_failed
        self._changed = asyncio.Event()
        self._after_line = b""
        stream.on_change = self._on_change

    def accept(self) -> None:
        """Tells the opener that its request is good. Reading, writing or closing does so too."""
        self._stream.accept()

    def count_received(self, count: Callable[[int], None]) -> None:
        """`count` gets the bytes of each message of data, whether or not they are ever read."""
        self._stream.on_data = count

    def widen(self, window_bytes: int) -> None:
        """Raises the `window_bytes` that the stream was opened with, at most to the usual size."""
        self._stream.widen(window_bytes)

    async def accepted(self) -> None:
        """Waits until the other end has accepted the stream."""
        await self._until(lambda: self._stream.accepted)

    async def read(self) -> bytes:
        """What has come so far, which is empty only at the end. Cancelling it loses nothing."""
        self._stream.accept()
        if self._after_line:
            rest, self._after_line = self._after_line, b""
            return rest
        while (data := self._stream.read()) is None:
            await self._next_change()
        return data

    async def read_line(self, max_bytes: int) -> bytes:
        """Up to the next line break, which is dropped. The line is empty if it is too long, or is never ended."""
        line = bytearray()
        while len(line) <= max_bytes and (data := await self.read()):
            part, line_break, self._after_line = data.partition(b"\n")
            line += part
            if line_break and len(line) <= max_bytes:
                return bytes(line)
        return b""

    async def write(self, data: bytes) -> None:
        """Returns when there is room for more."""
        stream = self._stream
        stream.write(data)
        await self._until(lambda: stream.error is None and stream.unsent_bytes <= stream.window_bytes // 4)

    async def close_write(self) -> None:
        """Returns when all that was written is on its way. The other direction stays open."""
        stream = self._stream
        stream.close_write()
        await self._until(lambda: stream.error is None and stream.sent_end)

    def close_write_soon(self) -> None:
        """As `close_write`, without waiting."""
        self._stream.close_write()

    def reset(self, cause: str) -> None:
        self._stream.reset(ResetReason.FAILED, cause)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if self._stream.error:
                raise self._stream.error.copy()
            await self._next_change()

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _on_change(self) -> None:
        self._changed.set()
        if self._stream.error:
            self._on_failed()


@contextmanager
def copying_input(stream: AsyncStream, write: Callable[[bytes], Awaitable[None]] | None) -> Iterator[None]:
    """For a block that copies an HTTP response to the stream. `write` is given if its connection is upgraded.

    The stream's data then goes to `write`, and a failure of the connection only ends the block: a reset would drop
    the output that is still queued, with a command's exit code.
    """
    if write is None:
        yield
        return

    async def copy() -> None:
        with suppress(StreamError, OSError):  # the block notices, once it has passed on all the output
            while data := await stream.read():
                await write(data)

    task = asyncio.create_task(copy())
    try:
        with suppress(OSError):
            yield
    finally:
        task.cancel()


class Service(NamedTuple):
    """`serve` runs for each stream that the peer opens, and is cancelled if the stream is reset.

    When it returns, the stream is closed. If it raises StreamError, the stream is reset with that.
    """

    serve: Callable[[AsyncStream], Awaitable[None]]
    idle_seconds: float = IDLE_SECONDS


class SessionStreams:
    def __init__(
        self,
        session: Session,
        wake: Callable[[], None],
        services: Mapping[str, Service],
        *,
        cloud: bool,
        shared: StreamBudget | None = None,
    ) -> None:
        """`wake` has the session polled soon."""

        def offer(channel: Channel, source: Source) -> None:
            session.offer(channel, source)
            wake()

        self.table = StreamTable(session.terms, offer, cloud=cloud, shared=shared)
        self._services = services
        self._program = "cloudcore" if cloud else "edgecore"
        self._loop = asyncio.get_running_loop()
        self._timer = DeadlineTimer(self._expire)
        self._tasks: set[asyncio.Task[None]] = set()

    @contextmanager
    def open(
        self,
        service: str,
        request: bytes = b"",
        *,
        interactive: bool = False,
        idle_seconds: float = IDLE_SECONDS,
        window_bytes: int | None = None,
    ) -> Iterator[AsyncStream]:
        """Raises StreamError at once if it cannot be opened. Leaving resets it, unless both directions are closed."""
        stream = self.table.open(
            service, request, self._loop.time(), interactive=interactive, window_bytes=window_bytes
        )
        try:
            self._limit_idle(stream, idle_seconds)
            yield AsyncStream(stream)
        finally:
            self.table.release(stream)
            stream.on_change = lambda: None  # only now, since the release wakes whoever still waits

    def receive(self, message: StreamMessage) -> None:
        """Raises ProtocolError."""
        if (stream := self.table.receive(message, self._loop.time())) is None:
            return
        if (service := self._services.get(stream.service)) is None:
            cause = (
                f"{self._program} {__version__} has no service '{printable(stream.service, 60)}': upgrade it"
            )
            stream.reset(ResetReason.UNKNOWN_SERVICE, cause)
            self.table.release(stream)
            return
        self._limit_idle(stream, service.idle_seconds)
        task = asyncio.create_task(self._serve(service, stream), name=f"stream {stream.service}")
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def end(self) -> None:
        """The session has ended."""
        self._timer.close()
        self.table.end()

    async def _serve(self, service: Service, stream: Stream) -> None:
        task = asyncio.current_task()

        def cancel() -> None:
            if task and task is not asyncio.current_task() and not task.cancelling():
                task.cancel()

        served = AsyncStream(stream, cancel)
        try:
            if stream.error is None:
                await service.serve(served)
                await served.close_write()
                while await served.read():  # a reset now could overtake the last data
                    pass
        except StreamError as error:
            stream.reset(error.reason, error.cause)
        except Exception as error:
            report_failure(_failures, f"the service {stream.service}", error)
            stream.reset(ResetReason.FAILED, f"{self._program} had an internal error: see its log")
        finally:
            stream.on_change = lambda: None
            self.table.release(stream)

    def _limit_idle(self, stream: Stream, seconds: float) -> None:
        stream.idle_seconds = seconds
        self._timer.set(stream.idle_at)

    def _expire(self) -> None:
        self.table.expire(self._loop.time())
        self._timer.set(self.table.deadline)
