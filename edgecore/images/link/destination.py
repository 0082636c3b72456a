"""Where a received image goes: into containerd, or the embedded store. Every method raises ImageError."""

from pathlib import Path
from typing import Protocol

from edgecore.images.choice import NO_RUNTIME, ImageOptions, embedded_folder, runtime_endpoint
from edgecore.images.disk import disk_errors
from edgecore.images.embedded.layout import OciLayout
from edgecore.images.held import HeldImage
from edgecore.images.received import ReceivedImage
from kubetether.threads import on_thread


class Destination(Protocol):
    async def unpacked(self) -> frozenset[str]:
        """The chain ids of the layers that it needs no file for."""

    async def held_images(self) -> list[HeldImage]:
        """Those whose layers can be made into bases."""

    async def runtime_folder(self) -> Path | None:
        """Where a runtime unpacks the layers. None without a runtime."""

    async def add(self, image: ReceivedImage) -> bool:
        """Returns False if a layer without a file is no longer unpacked."""


def choose_destination(options: ImageOptions) -> Destination:
    endpoint = runtime_endpoint(options)
    return _EmbeddedStore(embedded_folder(options)) if endpoint == NO_RUNTIME else _Containerd(endpoint)


class _EmbeddedStore:
    def __init__(self, folder: Path) -> None:
        self._layout = OciLayout(folder)

    async def unpacked(self) -> frozenset[str]:
        return frozenset()

    async def held_images(self) -> list[HeldImage]:
        with disk_errors(self._layout.folder):
            return await on_thread(self._layout.held_images)

    async def runtime_folder(self) -> Path | None:
        return None

    async def add(self, image: ReceivedImage) -> bool:
        with disk_errors(self._layout.folder):
            await on_thread(self._layout.add_received, image)
        return True


class _Containerd:
    """gRPC is loaded only when a runtime is called."""

    def __init__(self, endpoint: str) -> None:
        self._endpoint = endpoint

    async def unpacked(self) -> frozenset[str]:
        from edgecore.images.containerd.snapshots import unpacked_chain_ids

        return await unpacked_chain_ids(self._endpoint)

    async def held_images(self) -> list[HeldImage]:
        from edgecore.images.containerd.held_images import held_images

        return await held_images(self._endpoint)

    async def runtime_folder(self) -> Path | None:
        from edgecore.images.cri import CriBackend

        return await CriBackend(self._endpoint).folder()

    async def add(self, image: ReceivedImage) -> bool:
        from edgecore.images.containerd.import_image import LayerMissing, import_image

        try:
            await import_image(self._endpoint, image)
        except LayerMissing:
            return False
        return True
