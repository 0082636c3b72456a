"""Images as they are handed to a runtime, made without a link."""

import gzip
import json

from edgecore.images.link.base_file import write_base
from edgecore.images.received import ReceivedImage
from lab.images import NATIVE_PLATFORM
from proto.work.image_names import parse_reference


def received(name, image, folder, platform=NATIVE_PLATFORM):
    """`image` is from `build_image`. Its layers become base files in `folder`."""
    manifest, config = image.manifests[platform], image.configs[platform]
    documents = dict.fromkeys(blob.content for blob in (image.top, manifest, config))
    diff_ids = tuple(json.loads(config.content)["rootfs"]["diff_ids"])
    files = {}
    for diff_id, layer in zip(diff_ids, image.layers, strict=True):
        tar = gzip.decompress(layer.content)
        files[diff_id] = write_base([tar], folder / diff_id.partition(":")[2], diff_id, len(tar))
    return ReceivedImage(parse_reference(name), image.top.digest, tuple(documents), diff_ids, files)
