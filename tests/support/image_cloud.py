"""A `LinkImages` on real streams, and a cloud whose answers a test can replace."""

import asyncio
import gzip
import json

from bus.registry.documents import digest_of
from bus.streams import Service
from edgecore.images.choice import image_options
from edgecore.images.embedded.layout import OciLayout
from edgecore.images.link.images import LinkImages
from edgecore.images.link.store import BaseStore
from lab.images import NATIVE_PLATFORM, build_image
from proto.capabilities import CURRENT_TERMS
from proto.images import exchange
from proto.images.exchange import DescribeImage, ImageDocuments, LayerPlan, PlannedLayer, SendLayers
from proto.streams.stream import ResetReason, StreamError
from proto.transport.dialer import SessionEnded, SessionOpened
from proto.work.image_names import parse_reference
from support.recipes import checked_recipe
from support.stream_pair import End


def documents_of(image):
    blobs = (image.top, image.manifests[NATIVE_PLATFORM], image.configs[NATIVE_PLATFORM])
    return tuple(dict.fromkeys(blob.content for blob in blobs))


def diff_ids_of(image):
    return json.loads(image.configs[NATIVE_PLATFORM].content)["rootfs"]["diff_ids"]


class ImageCloud:
    """`before(request, stream)` runs first, and has answered if it returns true. `alter` may change a payload."""

    def __init__(self, folder, percent=100, rate=None, endpoint="none", **options):
        self.folder, self.data_dir = folder, folder / "data"
        self.data_dir.mkdir()
        self.store, self.embedded = BaseStore(self.data_dir), OciLayout(self.data_dir / "images")
        self.options = image_options(self.data_dir, endpoint, None, rate, percent, over_link=True, **options)
        self.images, self.tars, self.requests, self.sent_bytes = {}, {}, [], 0
        self.before, self.alter, self.cut_after_bytes = None, lambda payload, bases: payload, None
        self.edge = self.cloud = None
        self.restart()

    def restart(self, terms=CURRENT_TERMS):
        self.link = LinkImages(self.options, self)
        self.connect(terms)

    def connect(self, terms=CURRENT_TERMS):
        self.cloud = End({exchange.IMAGES_SERVICE: Service(self._serve)}, cloud=True)
        self.edge = End(self.link.services, cloud=False)
        self.cloud.other, self.edge.other = self.edge, self.cloud
        self.edge.session.use(terms)
        self.link.on_session_changed(SessionOpened(self.edge.session))

    def disconnect(self):
        self.cloud.streams.end()
        self.edge.streams.end()
        self.edge = None
        self.link.on_session_changed(SessionEnded("silence", ""))

    def open(self, *arguments, **options):
        if self.edge is None:
            raise StreamError(ResetReason.OFFLINE, "there is no link to the cloud")
        return self.edge.streams.open(*arguments, **options)

    def push(self, name, *layers):
        reference, image = parse_reference(name), build_image(layers)
        self.images[str(reference)] = image
        self.tars.update(
            zip(diff_ids_of(image), (gzip.decompress(one.content) for one in image.layers), strict=True)
        )
        return reference

    def diff_ids(self, reference):
        return diff_ids_of(self.images[str(reference)])

    @property
    def layer_requests(self):
        return [request for request in self.requests if isinstance(request, SendLayers)]

    async def _serve(self, stream):
        request = exchange.unpack_request(stream.request)
        self.requests.append(request)
        if self.before and await self.before(request, stream):
            return
        image = self.images[request.image]
        if isinstance(request, DescribeImage):
            await answer(
                stream, ImageDocuments(() if request.known == image.top.digest else documents_of(image))
            )
            return
        planned = [self._plan(request, image, position) for position in request.layers]
        await answer(stream, LayerPlan(tuple(layer for layer, _ in planned)))
        data = b"".join(payload[layer.offset :] for layer, payload in planned)
        cut, self.cut_after_bytes = self.cut_after_bytes, None
        self.sent_bytes += len(data[:cut])
        await stream.write(data[:cut])
        if cut:
            await asyncio.Event().wait()

    def _plan(self, request, image, position):
        diff_id, payload = diff_ids_of(image)[position], image.layers[position].content
        by_manifest = {one.top.digest: diff_ids_of(one) for one in self.images.values()}
        bases = tuple(
            by_manifest[base.image.partition("@")[2]][at] for base in request.bases for at in base.layers
        )
        if bases:
            payload = checked_recipe(self.folder, self.tars[diff_id], *map(self.tars.get, bases))
        payload = self.alter(payload, bases)
        digest = digest_of(payload) if bases else image.layers[position].digest
        offset = next((one.received_bytes for one in request.partial if one.digest == digest), 0)
        return PlannedLayer(position, digest, len(payload), len(self.tars[diff_id]), offset, bases), payload


async def answer(stream, message):
    await stream.write(exchange.pack_with_length(message))
    return True
