"""What a node asks for, given what it has. `cloudcore image cost` uses it too, and so plans the same transfer."""

from collections.abc import Sequence

from proto.images.exchange import MAX_BASE_IMAGES, BaseImage, Inventory, SendLayers
from proto.images.layers import chain_ids
from proto.work.image_names import ImageReference


def layers_request(
    inventory: Inventory, reference: ImageReference, digest: str, diff_ids: Sequence[str]
) -> SendLayers:
    """Its `layers` are empty if the node needs none. A layer that the image repeats is asked for once."""
    missing: dict[str, int] = {}
    for position, (diff_id, chain_id) in enumerate(zip(diff_ids, chain_ids(diff_ids), strict=True)):
        if diff_id not in inventory.bases and chain_id not in inventory.unpacked:
            missing.setdefault(diff_id, position)
    partial = tuple(payload for payload in inventory.partial if payload.diff_id in missing)
    bases = _base_images(inventory, reference) if missing else ()
    return SendLayers(str(reference), inventory.platforms, digest, tuple(missing.values()), bases, partial)


def _base_images(inventory: Inventory, reference: ImageReference) -> tuple[BaseImage, ...]:
    """Those of the same repository first. Each base is named once, and blobs only within the limit on bases."""
    own = f"{reference.full_repository}@"
    unnamed, room_bytes, found = set(inventory.bases), inventory.base_limit_bytes, []
    for image in sorted(inventory.images, key=lambda image: not image.image.startswith(own)):
        layers = []
        for position, diff_id in reversed(list(enumerate(image.diff_ids))):  # upper layers change most often
            if diff_id in unnamed and (blob_bytes := inventory.adoptable.get(diff_id, 0)) <= room_bytes:
                unnamed.remove(diff_id)
                room_bytes -= blob_bytes
                layers.append(position)
        if layers:
            found.append(BaseImage(image.image, tuple(sorted(layers))))
    return tuple(found[:MAX_BASE_IMAGES])
