"""The IP bytes and the disk that an image takes, over the link and in a direct pull. No I/O."""

from collections.abc import Iterable

from cloudcore.images.descriptions import DescribedImage
from proto.images.disk import DiskUse, disk_uses
from proto.images.exchange import (
    DescribeImage,
    ImageDocuments,
    Inventory,
    LayerPlan,
    PlannedLayer,
    Request,
    SendLayers,
    pack_request,
    pack_with_length,
)
from proto.images.needs import layers_request
from proto.traffic import ip_bytes, stream_ip_bytes

# A job's work item, the node's reports and the item's removal, with their acks. It matters for a small transfer.
JOB_IP_BYTES = 2300


def link_bytes(inventory: Inventory, image: DescribedImage, request: SendLayers, plan: LayerPlan) -> int:
    """Of a job that brings the image: the documents, and then any layers."""
    prefix = f"{image.source.reference.full_repository}@"
    has_documents = any(
        one.digest == image.digest and one.image.startswith(prefix) for one in inventory.images
    )
    if has_documents and not request.layers and not image.source.reference.always_pull:
        return JOB_IP_BYTES
    describe = DescribeImage(request.image, request.platforms, image.digest if has_documents else None)
    total = JOB_IP_BYTES + _exchange_bytes(describe, ImageDocuments(() if has_documents else image.documents))
    return total + (_exchange_bytes(request, plan, plan.remaining_bytes) if request.layers else 0)


def whole_bytes(image: DescribedImage) -> int:
    """For a node that has nothing, by whichever way costs more."""
    nothing = Inventory(("linux/amd64",))
    request = layers_request(nothing, image.source.reference, image.digest, image.diff_ids)
    blobs = (PlannedLayer(at, image.layers[at].digest, image.layers[at].size, 0) for at in request.layers)
    return max(
        link_bytes(nothing, image, request, LayerPlan(tuple(blobs))), direct_bytes(image, request.layers)
    )


def direct_bytes(image: DescribedImage, positions: Iterable[int]) -> int:
    """The documents and these layers' blobs over TLS. Handshakes and HTTP's headers are left out."""
    return ip_bytes(sum(map(len, image.documents)) + sum(image.layers[at].size for at in positions))


def disk_use(inventory: Inventory, image: DescribedImage, plan: LayerPlan) -> DiskUse:
    """Of the disk that would have the least left."""
    return disk_uses(inventory, [(one, image.layers[one.position].size) for one in plan.layers]).tightest


def _exchange_bytes(request: Request, answer: ImageDocuments | LayerPlan, more_bytes: int = 0) -> int:
    return stream_ip_bytes(len(pack_request(request)) + len(pack_with_length(answer)) + more_bytes)
