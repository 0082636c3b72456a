"""A pull from start to end: resolve the manifest, lease its blobs, download them, and index the image.

Blobs are downloaded one at a time. The link is the bottleneck, and memory use is the same for any image.
"""

import contextlib
from pathlib import Path

from bus.registry.blobs import RateLimiter
from bus.registry.documents import native_platforms
from bus.registry.repository import Repository
from bus.registry.transport import RegistryTransport
from edgecore.images.backend import StoredImage
from edgecore.images.disk import DISK_FULL, disk_errors
from edgecore.images.embedded.download import download
from edgecore.images.embedded.layout import OciLayout
from kubetether.threads import on_thread
from proto.work.image_names import ImageReference, normalize_registry
from proto.work.prepull import RegistryLogin


class EmbeddedBackend:
    """Holds nothing open between calls. `plain_http` has registries, as HOST or HOST:PORT."""

    def __init__(
        self,
        folder: Path,
        *,
        plain_http: frozenset[str] = frozenset(),
        bytes_per_second: int | None = None,
        proxy: str | None = None,
    ) -> None:
        self._layout = OciLayout(folder)
        self._plain_http = frozenset(normalize_registry(registry) for registry in plain_http)
        self._proxy = proxy
        self._limiter = RateLimiter(bytes_per_second)

    async def name(self) -> str:
        return "the embedded store"

    async def folder(self) -> Path:
        with disk_errors(self._layout.folder):
            await on_thread(self._layout.create)
        return self._layout.folder

    async def has(self, reference: ImageReference) -> bool:
        with disk_errors(self._layout.folder):
            return await on_thread(self._layout.has, str(reference))

    async def pull(self, reference: ImageReference, login: RegistryLogin | None) -> None:
        with disk_errors(self._layout.folder):
            try:
                await self._fetch(reference, login)
            except OSError as error:
                if error.errno in DISK_FULL:
                    # Free the partial blobs: the device needs the space more than a retry needs to resume.
                    await on_thread(self._layout.collect, keep_idle=False)
                raise
            await on_thread(self._layout.collect)

    async def images(self) -> list[StoredImage]:
        with disk_errors(self._layout.folder):
            return await on_thread(self._layout.images)

    async def remove(self, reference: ImageReference) -> None:
        with disk_errors(self._layout.folder):
            await on_thread(self._layout.remove, str(reference))

    async def _fetch(self, reference: ImageReference, login: RegistryLogin | None) -> None:
        async with RegistryTransport(self._plain_http, self._proxy) as transport:
            repository = Repository(transport, reference, login)
            image = await repository.resolve(native_platforms())
            with contextlib.ExitStack() as pulling:
                await on_thread(self._layout.lease, image.manifest, pulling)
                for blob in image.blobs:
                    await download(repository, blob, self._layout, self._limiter)
                await on_thread(self._layout.add, str(reference), image.manifest, image.source_digest)
