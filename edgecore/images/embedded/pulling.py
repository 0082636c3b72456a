"""A pull from start to end: resolve the manifest, lease its blobs, download them, and index the image.

Blobs are downloaded one at a time. The link is the bottleneck, and memory use is the same for any image.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from bus.registry.blobs import RateLimiter
from bus.registry.documents import native_platforms
from bus.registry.errors import ImageError
from bus.registry.repository import Repository
from bus.registry.transport import RegistryTransport
from edgecore.images.backend import StoredImage
from edgecore.images.embedded.download import download
from edgecore.images.embedded.layout import DISK_FULL, OciLayout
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
        with self._translate_disk_errors():
            await on_thread(self._layout.create)
        return self._layout.folder

    async def has(self, reference: ImageReference) -> bool:
        with self._translate_disk_errors():
            return await on_thread(self._layout.has, str(reference))

    async def pull(self, reference: ImageReference, login: RegistryLogin | None) -> None:
        with self._translate_disk_errors():
            try:
                await self._fetch(reference, login)
            except OSError as error:
                if error.errno in DISK_FULL:
                    # Free the partial blobs: the device needs the space more than a retry needs to resume.
                    await on_thread(self._layout.collect, keep_idle=False)
                raise
            await on_thread(self._layout.collect)

    async def pin(self, reference: ImageReference) -> None:
        """No kubelet collects from this store."""

    async def images(self) -> list[StoredImage]:
        with self._translate_disk_errors():
            return await on_thread(self._layout.images)

    async def remove(self, reference: ImageReference) -> None:
        with self._translate_disk_errors():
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

    @contextlib.contextmanager
    def _translate_disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in DISK_FULL:
                raise ImageError(f"the disk that holds {self._layout.folder} is full") from None
            cause = error.strerror or error
            raise ImageError(f"cannot use the image store {self._layout.folder}: {cause}") from None
