"""One request to cloudcore's image service, and its answer."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

import msgspec

from bus.registry.errors import ImageError
from bus.streams import AsyncStream
from edgecore.agent.streams import CloudStreams
from edgecore.images.link.retries import Interrupted, Obstacle
from kubetether.logs import printable
from proto.capabilities import Capability, Terms, why_missing
from proto.images.exchange import (
    IMAGES_SERVICE,
    LENGTH_BYTES,
    MAX_ANSWER_BYTES,
    Answer,
    BudgetWait,
    Refusal,
    RefusalReason,
    Request,
    SendLayers,
    pack_request,
    unpack_answer,
)
from proto.limits import MAX_STREAM_REQUEST_BYTES
from proto.streams.budget import SMALL_WINDOW_BYTES
from proto.streams.stream import ResetReason, StreamError
from proto.transport.dialer import SessionEnded, SessionOpened
from proto.work.prepull import MAX_REASON_LENGTH

_IDLE_SECONDS = 24 * 3600  # cloudcore is silent while it makes a recipe, and while the budget has no room
# A kill loses what is on its way to the disk: a window that is being written, and the next one. A window of this
# share of a transfer keeps that under 5%, and costs about 50 round trips.
_WINDOWS_PER_TRANSFER = 42
_REFUSALS: dict[str, Obstacle] = {
    RefusalReason.DENIED: Obstacle.DENIED,
    RefusalReason.TRANSIENT: Obstacle.TRANSIENT,
    RefusalReason.CHANGED: Obstacle.CHANGED,
}
_RESETS: dict[str, Obstacle] = {
    ResetReason.OFFLINE: Obstacle.OFFLINE,
    ResetReason.BUSY: Obstacle.BUSY,
    ResetReason.IDLE: Obstacle.BUDGET,
}


class Response:
    """`answer` took `answer_bytes` on the link. Any payloads follow it."""

    answer: Answer
    answer_bytes: int

    def __init__(self, stream: AsyncStream) -> None:
        self._stream = stream
        self._unread = b""

    async def read(self, max_bytes: int) -> bytes:
        """At least one byte."""
        data = self._unread or await self._stream.read()
        if not data:
            raise Interrupted(Obstacle.TRANSIENT, "cloudcore ended its answer early")
        self._unread = data[max_bytes:]
        return data[:max_bytes]

    def expect(self, payload_bytes: int) -> None:
        """Until then only the smallest window is sent, which is all that a plan costs if it is not taken up."""
        self._stream.widen(payload_bytes // _WINDOWS_PER_TRANSFER)

    async def read_answer(self) -> None:
        size_bytes = int.from_bytes(await self._read_exactly(LENGTH_BYTES))
        try:
            if size_bytes > MAX_ANSWER_BYTES:
                raise ValueError("it is too large")
            self.answer = unpack_answer(await self._read_exactly(size_bytes))
        except ValueError as error:
            raise ImageError(f"cloudcore's answer cannot be read: {printable(str(error))}") from None
        self.answer_bytes = LENGTH_BYTES + size_bytes

    async def _read_exactly(self, size_bytes: int) -> bytes:
        data = bytearray()
        while len(data) < size_bytes:
            data += await self.read(size_bytes - len(data))
        return bytes(data)


class CloudImages:
    def __init__(self, streams: CloudStreams) -> None:
        self._streams = streams
        self._terms: Terms | None = None
        self._online = asyncio.Event()

    def on_session_changed(self, event: SessionOpened | SessionEnded) -> None:
        self._terms = event.session.terms if isinstance(event, SessionOpened) else None
        if self._terms:
            self._online.set()
        else:
            self._online.clear()

    async def wait_for_session(self) -> None:
        await self._online.wait()

    @contextlib.asynccontextmanager
    async def ask(self, request: Request, on_budget_wait: Callable[[str], None]) -> AsyncIterator[Response]:
        """Raises ImageError, which may be Interrupted. `on_budget_wait` gets the cause, and may raise to not wait."""
        if self._terms and not self._terms.has(Capability.IMAGES_OVER_LINK):
            raise ImageError(why_missing(Capability.IMAGES_OVER_LINK, "cloudcore"))
        try:
            with self._streams.open(
                IMAGES_SERVICE,
                _packed(request),
                idle_seconds=_IDLE_SECONDS,
                window_bytes=SMALL_WINDOW_BYTES,
            ) as stream:
                stream.close_write_soon()
                response = Response(stream)
                await response.read_answer()
                if isinstance(answer := response.answer, Refusal):
                    cause = printable(answer.cause, MAX_REASON_LENGTH)
                    obstacle = _REFUSALS.get(answer.reason)
                    raise Interrupted(obstacle, cause) if obstacle else ImageError(cause)
                if isinstance(answer, BudgetWait):
                    cause = printable(answer.cause, MAX_REASON_LENGTH)
                    on_budget_wait(cause)
                    while await stream.read():
                        pass
                    raise Interrupted(Obstacle.BUDGET, cause)
                yield response
        except StreamError as error:
            cause = printable(error.cause, MAX_REASON_LENGTH)
            if error.reason in (ResetReason.UNKNOWN_SERVICE, ResetReason.UNSUPPORTED):
                raise ImageError(cause) from None
            raise Interrupted(_RESETS.get(error.reason, Obstacle.TRANSIENT), cause) from None


def _packed(request: Request) -> bytes:
    """Names fewer bases, if a stream cannot be opened with all of them. The least useful are last."""
    packed = pack_request(request)
    while len(packed) > MAX_STREAM_REQUEST_BYTES and isinstance(request, SendLayers):
        if request.bases:
            request = msgspec.structs.replace(request, bases=request.bases[:-1])
        elif request.partial:
            request = msgspec.structs.replace(request, partial=request.partial[:-1])
        else:
            break
        packed = pack_request(request)
    return packed
