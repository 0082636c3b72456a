"""Passes a pod's request through the session to the real API server, and its response back."""

import asyncio
import zlib
from collections.abc import AsyncIterator
from contextlib import ExitStack, suppress

import msgspec
from aiohttp import web

from bus.connection import Connection, switch_protocols
from bus.streams import AsyncStream
from edgecore.agent.streams import CloudStreams
from edgecore.localapi.errors import StatusError
from edgecore.localapi.sending import SLICE_BYTES
from edgecore.podapi.budget_wait import BudgetWait, OverBudget
from edgecore.podapi.caller import Caller
from edgecore.podapi.limits import AccountLimit, AccountLimits
from kubetether.logs import printable
from proto.limits import KIB, MAX_STREAM_REQUEST_BYTES, MIB
from proto.streams.api import (
    API_SERVICE,
    DEFLATE_WINDOW_BITS,
    IDLE_SECONDS,
    MAX_BODY_BYTES,
    MAX_HEAD_BYTES,
    ApiRequest,
    ApiResponse,
    request_headers,
)
from proto.streams.stream import ResetReason, StreamError

_ACCEPT_SECONDS = 5  # a link that has just gone silent still has a session
_PAUSE_AFTER_BYTES = 8 * KIB  # a shorter response is not held back
_TOO_LARGE = f"a request's body takes at most {MAX_BODY_BYTES // MIB} MiB"


class PassThrough:
    def __init__(self, streams: CloudStreams, limits: AccountLimits) -> None:
        self._streams = streams
        self._limits = limits
        self._budget_wait = BudgetWait()

    async def handle(self, request: web.Request, caller: Caller, token: str) -> web.StreamResponse:
        """Raises StatusError."""
        self._budget_wait.check()
        with self._limits.admit(caller) as limit:
            opening, body_follows = await _opening(request, token)
            try:
                with ExitStack() as opened:
                    stream = opened.enter_context(
                        self._streams.open(API_SERVICE, opening, idle_seconds=IDLE_SECONDS)
                    )
                    limit.charge(len(opening))
                    stream.count_received(limit.charge)
                    async with asyncio.timeout(_ACCEPT_SECONDS):
                        await stream.accepted()
                    try:
                        return await _Exchange(request, stream, limit).run(body_follows=body_follows)
                    except OverBudget as refusal:
                        self._budget_wait.follow(stream, opened, refusal.cause)
                        raise
            except TimeoutError:
                raise StatusError(503, "cannot reach the API server: the cloud does not answer") from None
            except StreamError as error:
                code = 429 if error.reason == ResetReason.BUSY else 503
                raise StatusError(code, f"cannot reach the API server: {printable(error.cause)}") from None


async def _opening(request: web.Request, token: str) -> tuple[bytes, bool]:
    """A small body is part of it, which saves a round trip."""
    length = request.content_length if request.body_exists else 0
    if length and length > MAX_BODY_BYTES:
        raise StatusError(413, _TOO_LARGE)
    fields = request.method, request.rel_url.raw_path_qs, token, request_headers(request.headers.items())
    try:
        asked = msgspec.convert(fields, ApiRequest)
    except ValueError as error:
        raise StatusError(400, f"the request is not valid: {error}") from None
    line = msgspec.json.encode(asked) + b"\n"
    if len(line) > MAX_STREAM_REQUEST_BYTES:
        raise StatusError(
            400, f"a request's URL and headers take at most {MAX_STREAM_REQUEST_BYTES // KIB} KiB"
        )
    if length is not None and len(line) + length <= MAX_STREAM_REQUEST_BYTES:
        return line + (await request.content.read() if length else b""), False
    return msgspec.json.encode(msgspec.structs.replace(asked, body_follows=True)) + b"\n", True


class _Exchange:
    def __init__(self, request: web.Request, stream: AsyncStream, limit: AccountLimit) -> None:
        self._request = request
        self._stream = stream
        self._limit = limit

    async def run(self, *, body_follows: bool) -> web.StreamResponse:
        if body_follows:
            await self._send_body()
        if "Upgrade" not in self._request.headers:
            self._stream.close_write_soon()
        if not (line := await self._stream.read_line(MAX_HEAD_BYTES)):
            raise StatusError(503, "the headers of the API server's response are too large")
        head = msgspec.json.decode(line, type=ApiResponse)
        if head.over_budget:
            raise OverBudget(head.refusal)
        if head.refusal:
            refusal = StatusError(head.status, head.refusal)
            if head.status == 429:
                refusal.headers["Retry-After"] = "1"  # without it, client-go does not try again
            raise refusal
        return await (self._copy_upgraded(head) if head.status == 101 else self._copy_response(head))

    async def _send_body(self) -> None:
        while data := await self._request.content.read(SLICE_BYTES):
            if self._request.content.total_bytes > MAX_BODY_BYTES:
                raise StatusError(413, _TOO_LARGE)
            await self._send(data)

    async def _send(self, data: bytes) -> None:
        await self._limit.wait()
        self._limit.charge(len(data))
        await self._stream.write(data)

    async def _received(self) -> AsyncIterator[bytes]:
        """Past the limit it stops reading now and then, so the cloud runs out of credit."""
        inflate, unpaused_bytes = zlib.decompressobj(DEFLATE_WINDOW_BITS), 0
        while data := await self._stream.read():
            unpaused_bytes += len(data)
            while part := inflate.decompress(data, SLICE_BYTES):
                yield part
                data = inflate.unconsumed_tail
            if unpaused_bytes >= _PAUSE_AFTER_BYTES:
                unpaused_bytes = 0
                await self._limit.wait()

    async def _copy_response(self, head: ApiResponse) -> web.StreamResponse:
        response = web.StreamResponse(status=head.status, headers=head.headers)
        if transport := self._request.transport:
            transport.set_write_buffer_limits(SLICE_BYTES)
        try:
            await response.prepare(self._request)
            async for part in self._received():
                await response.write(part)
        except (StreamError, ConnectionError):
            # After the status line, only a broken connection shows that a response is incomplete.
            if transport:
                transport.abort()
        return response

    async def _copy_upgraded(self, head: ApiResponse) -> web.StreamResponse:
        if (transport := self._request.transport) and not transport.is_closing():
            with switch_protocols(transport, head.headers) as client:
                copying_input = asyncio.create_task(self._copy_input(client))
                try:
                    with suppress(StreamError, OSError):
                        async for part in self._received():
                            await client.write(part)
                finally:
                    copying_input.cancel()
        return web.Response()  # never sent, since the connection is closed

    async def _copy_input(self, client: Connection) -> None:
        with suppress(StreamError, OSError):
            while data := await client.read():
                await self._send(data)
