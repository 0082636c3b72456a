"""Questions to a runtime, through CRI v1. The numbers are those of the fields in `runtime.v1`. All raise ImageError."""

from typing import NamedTuple

from edgecore.images.cri_calls import call
from edgecore.images.cri_wire import ProtobufMessage, encode

CRI_IMAGES = "/runtime.v1.ImageService"
_TIMEOUT_SECONDS = 30


class ImageStatus(NamedTuple):
    """`id` is empty if the runtime lacks the image. `digests` are REGISTRY/REPOSITORY@DIGEST."""

    id: str
    tags: list[str]
    digests: list[str]


async def runtime_version(endpoint: str) -> tuple[str, str]:
    """The runtime's name and its version."""
    return await call(
        endpoint,
        "/runtime.v1.RuntimeService/Version",
        b"",
        lambda response: (response.text(2), response.text(3)),
        timeout_seconds=_TIMEOUT_SECONDS,
    )


async def image_status(endpoint: str, name: str) -> ImageStatus:
    def read(response: ProtobufMessage) -> ImageStatus:
        image = response.message(1)
        return ImageStatus(image.text(1), image.texts(2), image.texts(3))

    request = encode({1: encode({1: name})})
    return await call(endpoint, f"{CRI_IMAGES}/ImageStatus", request, read, timeout_seconds=_TIMEOUT_SECONDS)


async def image_folder(endpoint: str) -> str:
    """Where the runtime unpacks images, as it sees the file system."""

    def read(response: ProtobufMessage) -> str:
        filesystems = response.messages(1)
        return filesystems[0].message(2).text(1) if filesystems else ""

    return await call(endpoint, f"{CRI_IMAGES}/ImageFsInfo", b"", read, timeout_seconds=_TIMEOUT_SECONDS)
