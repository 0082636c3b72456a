"""The device's end of streams. A stream belongs to its session, and fails when that ends."""

import asyncio
from collections.abc import Mapping
from contextlib import AbstractContextManager

from bus.streams import AsyncStream, Service, SessionStreams
from bus.uplink import Uplink
from proto.messages import StreamMessage
from proto.streams.stream import IDLE_SECONDS, ResetReason, StreamError
from proto.transport.dialer import SessionEnded, SessionOpened


class CloudStreams:
    def __init__(self, uplink: Uplink, services: Mapping[str, Service]) -> None:
        self._uplink = uplink
        self._services = services
        self._streams: SessionStreams | None = None

    def open(
        self,
        service: str,
        request: bytes = b"",
        *,
        interactive: bool = False,
        idle_seconds: float = IDLE_SECONDS,
        window_bytes: int | None = None,
    ) -> AbstractContextManager[AsyncStream]:
        """Raises StreamError at once if there is no session, or cloudcore is too old."""
        if self._streams is None:
            raise StreamError(ResetReason.OFFLINE, "there is no link to the cloud")
        return self._streams.open(
            service, request, interactive=interactive, idle_seconds=idle_seconds, window_bytes=window_bytes
        )

    async def run(self) -> None:
        try:
            await asyncio.Event().wait()
        finally:
            self._end()

    def on_session_changed(self, event: SessionOpened | SessionEnded) -> None:
        self._end()
        if isinstance(event, SessionOpened):
            self._streams = SessionStreams(
                event.session, self._uplink.flush_soon, self._services, cloud=False
            )

    def on_message(self, message: StreamMessage) -> None:
        if self._streams:
            self._streams.receive(message)

    def _end(self) -> None:
        streams, self._streams = self._streams, None
        if streams:
            streams.end()
