"""One gRPC call to a runtime's socket. A failure becomes an `ImageError`.

Each call has its own connection. That costs little on a local socket, needs no reconnect logic when the
runtime restarts, and makes cancellation reliable: a runtime abandons the calls of a connection that closes.
"""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from grpclib.client import Channel, Stream
from grpclib.const import Cardinality, Status
from grpclib.encoding.base import CodecBase
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from h2.exceptions import H2Error

from bus.registry.errors import ImageError
from edgecore.images.cri_wire import ProtobufMessage
from kubetether.logs import printable
from kubetether.network_errors import describe_network_error

T = TypeVar("T")
ByteStream = Stream[bytes, bytes]

_MAX_CAUSE_LENGTH = 300


class _Bytes(CodecBase):
    __content_subtype__ = "proto"

    def encode(self, message: bytes, message_type: Any) -> bytes:
        return message

    def decode(self, data: bytes, message_type: Any) -> bytes:
        return data


class RuntimeRefusal(ImageError):
    """The runtime answered, with this gRPC status."""

    def __init__(self, cause: str, status: Status) -> None:
        super().__init__(cause)
        self.status = status


async def call(
    endpoint: str,
    method: str,
    request: bytes,
    read: Callable[[ProtobufMessage], T],
    *,
    timeout_seconds: float | None,
    headers: Mapping[str, str] | None = None,
    explain: Callable[[str], str] | None = None,
) -> T:
    """Returns `read` of the response.

    `explain` rewords an error message from the runtime. Raises ImageError.
    """

    async def ask(stream: ByteStream) -> T:
        await stream.send_message(request, end=True)
        return read(await receive(stream))

    return await streaming_call(
        endpoint, method, ask, timeout_seconds=timeout_seconds, headers=headers, explain=explain
    )


def ignore(response: ProtobufMessage) -> None:
    pass


async def receive(stream: ByteStream) -> ProtobufMessage:
    if (response := await stream.recv_message()) is None:
        await stream.recv_trailing_metadata()  # raises the runtime's error, if it sent one
        raise ValueError("it is empty")
    return ProtobufMessage(response)


async def streaming_call(
    endpoint: str,
    method: str,
    exchange: Callable[[ByteStream], Awaitable[T]],
    *,
    timeout_seconds: float | None,
    headers: Mapping[str, str] | None = None,
    explain: Callable[[str], str] | None = None,
) -> T:
    """Like `call`, but `exchange` sends and receives any number of messages, and ends its side of the stream."""
    channel = Channel(path=endpoint.removeprefix("unix://"), codec=_Bytes())
    runtime = f"the container runtime at {endpoint}"
    status = None
    try:
        async with channel.request(
            method, Cardinality.STREAM_STREAM, bytes, bytes, timeout=timeout_seconds, metadata=headers
        ) as stream:
            return await exchange(stream)
    except GRPCError as error:
        message, status = error.message or error.status.name, error.status
        if error.status is Status.UNIMPLEMENTED and "unknown service" in message:
            cause = f"{runtime} does not serve CRI v1: enable its cri plugin, or upgrade it"
        else:
            cause = explain(message) if explain else f"{runtime} refused: {message}"
    except TimeoutError:
        cause = f"{runtime} does not answer"
    except (FileNotFoundError, ConnectionRefusedError):
        cause = f"{runtime} is not running"
    except PermissionError:
        cause = f"{runtime} does not admit this user: permission denied"
    except (StreamTerminatedError, ProtocolError, H2Error, ConnectionError):
        cause = f"{runtime} closed the connection before it answered"
    except OSError as error:
        cause = f"{runtime} cannot be reached: {describe_network_error(error)}"
    except ValueError as error:
        cause = f"{runtime} gave an answer that cannot be read: {error}"
    finally:
        channel.close()
    # Raised outside the handlers, so that it does not chain the runtime's error, which may quote a
    # credential.
    cause = printable(" ".join(cause.split()), _MAX_CAUSE_LENGTH)
    raise ImageError(cause) if status is None else RuntimeRefusal(cause, status)
