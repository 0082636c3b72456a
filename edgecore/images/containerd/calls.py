"""Calls to containerd's own API, on the socket that also serves CRI. All raise ImageError."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

from grpclib.const import Status

from edgecore.images.cri_calls import ByteStream, RuntimeRefusal, call, streaming_call
from edgecore.images.cri_wire import ProtobufMessage

T = TypeVar("T")

_CRI_NAMESPACE = "k8s.io"
_TIMEOUT_SECONDS = 30
# For calls that write a layer or wait for the garbage collector, which takes minutes on an SD card.
LONG_TIMEOUT_SECONDS = 3600


class ContainerdApi(NamedTuple):
    """A `method` is such as `Images/Get`. What a call creates belongs to `lease`, if there is one."""

    endpoint: str
    lease: str = ""

    async def call(
        self, method: str, request: bytes, timeout_seconds: float = _TIMEOUT_SECONDS
    ) -> ProtobufMessage:
        return await call(
            self.endpoint,
            _path(method),
            request,
            lambda response: response,
            timeout_seconds=timeout_seconds,
            headers=self._headers(),
        )

    async def call_unless(
        self, status: Status, method: str, request: bytes, timeout_seconds: float = _TIMEOUT_SECONDS
    ) -> ProtobufMessage | None:
        """None if containerd answers with `status`."""
        try:
            return await self.call(method, request, timeout_seconds)
        except RuntimeRefusal as refusal:
            if refusal.status is not status:
                raise
            return None

    async def call_for_many(self, method: str, request: bytes) -> list[ProtobufMessage]:
        async def collect(stream: ByteStream) -> list[ProtobufMessage]:
            await stream.send_message(request, end=True)
            return [ProtobufMessage(response) async for response in stream]

        return await self.stream(method, collect)

    async def stream(
        self,
        method: str,
        exchange: Callable[[ByteStream], Awaitable[T]],
        timeout_seconds: float = _TIMEOUT_SECONDS,
    ) -> T:
        return await streaming_call(
            self.endpoint, _path(method), exchange, timeout_seconds=timeout_seconds, headers=self._headers()
        )

    def _headers(self) -> dict[str, str]:
        return {"containerd-namespace": _CRI_NAMESPACE} | (
            {"containerd-lease": self.lease} if self.lease else {}
        )


def _path(method: str) -> str:
    return f"/containerd.services.{method.partition('/')[0].lower()}.v1.{method}"
