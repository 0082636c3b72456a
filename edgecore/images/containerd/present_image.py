"""Reads back an image that containerd has, whether it was imported or containerd pulled it."""

from grpclib.const import Status

from bus.registry.documents import MAX_DOCUMENT_BYTES
from edgecore.images.containerd.calls import ContainerdApi
from edgecore.images.containerd.content import read_blob
from edgecore.images.containerd.snapshots import SNAPSHOT_LABEL, cri_snapshotter
from edgecore.images.containerd.top_document import TopDocument
from edgecore.images.cri_queries import image_status
from edgecore.images.cri_wire import encode
from proto.work.image_names import ImageReference


async def present_image(endpoint: str, reference: ImageReference) -> TopDocument | None:
    """None unless it is unpacked, so that a pull of this document fetches nothing. Raises ImageError."""
    api, snapshotter = ContainerdApi(endpoint), await cri_snapshotter(endpoint)
    record = await api.call_unless(Status.NOT_FOUND, "Images/Get", encode({1: str(reference)}))
    if record is None or not (image_id := (await image_status(endpoint, str(reference))).id):
        return None
    config = await api.call_unless(Status.NOT_FOUND, "Content/Info", encode({1: image_id}))
    if config is None or f"{SNAPSHOT_LABEL}{snapshotter}" not in config.message(1).text_map(5):
        return None
    target = record.message(1).message(3)
    body = await read_blob(api, target.text(2), MAX_DOCUMENT_BYTES)
    return None if body is None else TopDocument(target.text(2), target.text(1), body)
