"""Builds the mirror's parts, and runs them."""

import logging
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

from bus.registry.errors import ImageError
from edgecore.images.choice import NO_RUNTIME, ImageOptions, runtime_endpoint
from edgecore.images.containerd.top_document import TopDocument
from edgecore.images.link.images import LinkImages
from edgecore.images.mirror.background_pulls import BackgroundPulls
from edgecore.images.mirror.resolver import ImageResolver
from edgecore.images.mirror.server import serve_mirror
from kubetether.addresses import format_address
from proto.work.image_names import ImageReference

log = logging.getLogger(__name__)


class ImageMirror:
    """`address` is HOST:PORT while it serves."""

    def __init__(self, images: LinkImages, options: ImageOptions, listen: tuple[str, int]) -> None:
        self.address = ""
        self.pulls = BackgroundPulls()
        self._options = options
        self._listen = listen
        self._resolver = ImageResolver(images, self._find_present, self.pulls)

    @asynccontextmanager
    async def serve(self) -> AsyncIterator[None]:
        serving = serve_mirror(self._resolver.resolve, self._listen, self._options.data_dir)
        async with aclosing(self.pulls), serving as address:
            self.address = format_address(*address)
            log.info("the image mirror listens on %s", self.address)
            yield

    async def _find_present(self, reference: ImageReference) -> TopDocument | None:
        from edgecore.images.containerd.present_image import present_image  # loads gRPC

        if (endpoint := runtime_endpoint(self._options)) == NO_RUNTIME:
            raise ImageError(
                "containerd's socket is at no usual path: give it to `edgecore run --cri-endpoint`"
            )
        return await present_image(endpoint, reference)
