"""containerd's content store, which holds blobs by their digests."""

import asyncio
from collections.abc import Mapping
from typing import BinaryIO

from grpclib.const import Status

from bus.registry.documents import Descriptor
from bus.registry.errors import ImageError
from edgecore.images.containerd.calls import LONG_TIMEOUT_SECONDS, ContainerdApi
from edgecore.images.cri_calls import ByteStream, RuntimeRefusal, receive
from edgecore.images.cri_wire import encode, map_entries
from proto.limits import KIB

_WRITE, _COMMIT = 1, 2
_CHUNK_BYTES = 512 * KIB


def encode_descriptor(descriptor: Descriptor) -> bytes:
    return encode({1: descriptor.media_type, 2: descriptor.digest, 3: descriptor.size})


async def write_blob(api: ContainerdApi, descriptor: Descriptor, source: BinaryIO) -> None:
    """containerd checks the size and the digest. A blob that it has already is added to the lease."""
    head: dict[int, str | int] = {
        2: f"{api.lease}-{descriptor.digest}",
        3: descriptor.size,
        4: descriptor.digest,
    }

    async def read() -> bytes:
        try:
            return await asyncio.to_thread(source.read, _CHUNK_BYTES)
        except OSError as error:  # which would otherwise be taken for the socket's
            raise ImageError(f"a layer's file cannot be read: {error.strerror}") from None

    async def send(stream: ByteStream) -> None:
        # The first message has no data. It opens the blob, or is answered that the blob exists.
        await stream.send_message(encode(head))
        await receive(stream)
        offset = 0
        while chunk := await read():
            await stream.send_message(encode({**head, 1: _WRITE, 5: offset, 6: chunk}))
            await receive(stream)
            offset += len(chunk)
        await stream.send_message(encode({**head, 1: _COMMIT, 5: offset}), end=True)
        await receive(stream)

    try:
        await api.stream("Content/Write", send, LONG_TIMEOUT_SECONDS)
    except RuntimeRefusal as refusal:
        if refusal.status is not Status.ALREADY_EXISTS:
            raise


async def add_labels(api: ContainerdApi, digest: str, labels: Mapping[str, str]) -> None:
    if labels:  # An update that names no field would remove the blob's labels.
        only_those = encode({1: [f"labels.{name}" for name in labels]})
        await api.call(
            "Content/Update", encode({1: encode({1: digest, 5: map_entries(labels)}), 2: only_those})
        )


async def read_blob(api: ContainerdApi, digest: str, max_bytes: int) -> bytes | None:
    """None if containerd lacks it, or it is larger."""
    info = await api.call_unless(Status.NOT_FOUND, "Content/Info", encode({1: digest}))
    if info is None or info.message(1).integer(2) > max_bytes:
        return None
    return await read_range(api, digest)


async def read_range(api: ContainerdApi, digest: str, offset: int = 0, size_bytes: int = 0) -> bytes | None:
    """To the blob's end if `size_bytes` is 0. None if containerd lacks it."""
    try:
        parts = await api.call_for_many("Content/Read", encode({1: digest, 2: offset, 3: size_bytes}))
    except RuntimeRefusal as refusal:
        if refusal.status is not Status.NOT_FOUND:
            raise
        return None
    return b"".join(body for part in parts for body in part.bodies(2))


async def blob_sizes(api: ContainerdApi) -> dict[str, int]:
    """Of every blob, by its digest."""
    pages = await api.call_for_many("Content/List", b"")
    return {info.text(1): info.integer(2) for page in pages for info in page.messages(1)}
