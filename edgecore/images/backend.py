"""The interface that pre-pull needs from an image store."""

from pathlib import Path
from typing import NamedTuple, Protocol

from proto.work.image_names import ImageReference
from proto.work.prepull import RegistryLogin


class StoredImage(NamedTuple):
    name: str  # normalised
    digest: str
    size_bytes: int


class ImageBackend(Protocol):
    """Every method raises ImageError when it fails, and stops its work when it is cancelled."""

    async def name(self) -> str:
        """A name for messages, such as `containerd 1.6.20` or `the embedded store`."""

    async def folder(self) -> Path:
        """An existing path on the file system where the images go."""

    async def has(self, reference: ImageReference) -> bool: ...

    async def pull(self, reference: ImageReference, login: RegistryLogin | None) -> None: ...

    async def images(self) -> list[StoredImage]: ...

    async def remove(self, reference: ImageReference) -> None: ...
