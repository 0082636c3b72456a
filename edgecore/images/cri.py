"""Images in a container runtime, through CRI v1.

The numbers are those of the fields in Kubernetes' `runtime.v1` and containerd's `services.images.v1`.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from bus.registry.errors import ImageError
from edgecore.images.backend import StoredImage
from edgecore.images.containerd.calls import ContainerdApi
from edgecore.images.cri_calls import call, ignore
from edgecore.images.cri_errors import describe_pull_error
from edgecore.images.cri_queries import CRI_IMAGES, image_folder, image_status, runtime_version
from edgecore.images.cri_wire import ProtobufMessage, encode
from kubetether.logs import printable
from proto.work.image_names import DOCKER_HUB, ImageReference
from proto.work.prepull import RegistryLogin

T = TypeVar("T")

_TIMEOUT_SECONDS = 30
_REMOVE_TIMEOUT_SECONDS = 120


class CriBackend:
    """Holds no connection, so it needs no closing. `endpoint` is `unix://` and a socket's path."""

    def __init__(self, endpoint: str) -> None:
        self.endpoint = endpoint

    async def name(self) -> str:
        runtime, version = await runtime_version(self.endpoint)
        return printable(f"{runtime} {version.removeprefix('v')}", 60)

    async def folder(self) -> Path:
        path = Path("/", await image_folder(self.endpoint))
        # This user may have no access to the runtime's folder, or it may lie outside edgecore's container.
        # Its nearest visible parent is the most likely to be on the same file system.
        for candidate in (path, *path.parents):
            with suppress(OSError, ValueError):
                candidate.stat()
                return candidate
        raise ImageError(f"no part of the runtime's folder {printable(str(path), 200)} can be seen")

    async def has(self, reference: ImageReference) -> bool:
        return bool((await image_status(self.endpoint, str(reference))).id)

    async def pull(self, reference: ImageReference, login: RegistryLogin | None) -> None:
        only_tokens = login and not login.password and (login.identity_token or login.registry_token)
        runtime = (await runtime_version(self.endpoint))[0] if only_tokens else ""
        await call(
            self.endpoint,
            f"{CRI_IMAGES}/PullImage",
            encode({1: _spec(reference), 2: _auth(reference, login) if login else b""}),
            ignore,
            timeout_seconds=None,  # The job's deadline cancels it.
            explain=lambda message: describe_pull_error(message, reference, login, runtime),
        )

    async def images(self) -> list[StoredImage]:
        def stored(response: ProtobufMessage) -> list[StoredImage]:
            return sorted(named for image in response.messages(1) for named in _by_name(image))

        return await self._call_cri("ListImages", b"", stored)

    async def remove(self, reference: ImageReference) -> None:
        other_tags = set((await image_status(self.endpoint, str(reference))).tags) - {str(reference)}
        # Through CRI, containerd would remove the image under its other tags as well.
        if other_tags and await self._is_containerd():
            await ContainerdApi(self.endpoint).call("Images/Delete", encode({1: str(reference)}))
        else:
            await self._call_cri(
                "RemoveImage", encode({1: _spec(reference)}), ignore, _REMOVE_TIMEOUT_SECONDS
            )

    async def _is_containerd(self) -> bool:
        return (await runtime_version(self.endpoint))[0] == "containerd"

    async def _call_cri(
        self,
        method: str,
        request: bytes,
        read: Callable[[ProtobufMessage], T],
        timeout_seconds: float = _TIMEOUT_SECONDS,
    ) -> T:
        path = f"{CRI_IMAGES}/{method}"
        return await call(self.endpoint, path, request, read, timeout_seconds=timeout_seconds)


def _spec(reference: ImageReference) -> bytes:
    return encode({1: str(reference)})


def _auth(reference: ImageReference, login: RegistryLogin) -> bytes:
    # Without an address, containerd would offer the credential to the registry's mirrors too.
    host = "registry-1.docker.io" if reference.registry == DOCKER_HUB else reference.registry
    # containerd ignores an identity token that comes with a user name.
    username = "" if login.identity_token and not login.password else login.username
    return encode(
        {
            1: username,
            2: login.password,
            4: f"https://{host}",
            5: login.identity_token,
            6: login.registry_token,
        }
    )


def _by_name(image: ProtobufMessage) -> list[StoredImage]:
    """An entry for each tag. An image without a tag is named by its digest, or else by the runtime's id."""
    image_id, tags, digests, size_bytes = image.text(1), image.texts(2), image.texts(3), image.integer(4)
    by_repository = {name: digest for name, _, digest in (text.partition("@") for text in digests)}
    if tags:
        return [StoredImage(tag, by_repository.get(tag.rpartition(":")[0], ""), size_bytes) for tag in tags]
    return [StoredImage(name, name.partition("@")[2], size_bytes) for name in digests or [image_id]]
