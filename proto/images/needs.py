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
    """Those of the same repository first. Each base is named once."""
    own = f"{reference.registry}/{reference.repository}@"
    unnamed, found = set(inventory.bases), []
    for image in sorted(inventory.images, key=lambda image: not image.image.startswith(own)):
        layers = {diff_id: position for position, diff_id in enumerate(image.diff_ids) if diff_id in unnamed}
        if layers:
            found.append(BaseImage(image.image, tuple(sorted(layers.values()))))
            unnamed -= layers.keys()
    return tuple(found[:MAX_BASE_IMAGES])
