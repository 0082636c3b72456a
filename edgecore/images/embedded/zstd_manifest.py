"""A second manifest for a received image, whose layers are the bases and not the registry's blobs.

It names the same config, so the image has the same ID.
"""

import msgspec

from bus.registry.documents import OCI_MANIFEST, OCI_ZSTD_LAYER, Descriptor, ManifestOrIndex, read_document
from edgecore.images.received import ReceivedImage

_OCI_CONFIG = "application/vnd.oci.image.config.v1+json"


def zstd_manifest(image: ReceivedImage) -> bytes:
    config = read_document(image.documents[-2]).blobs[0]
    files = [image.files[diff_id] for diff_id in image.diff_ids]
    layers = tuple(Descriptor(file.digest, file.size_bytes, OCI_ZSTD_LAYER) for file in files)
    return msgspec.json.encode(
        ManifestOrIndex(2, OCI_MANIFEST, Descriptor(config.digest, config.size, _OCI_CONFIG), layers)
    )
