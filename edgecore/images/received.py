"""An image that has come over the link and is verified, as it is handed to a runtime or the embedded store."""

from pathlib import Path
from typing import NamedTuple

from proto.work.image_names import ImageReference


class LayerFile(NamedTuple):
    """A layer's tar as a zstd stream. `digest` and `size_bytes` are the file's, and not those in the manifest."""

    path: Path
    digest: str
    size_bytes: int


class ReceivedImage(NamedTuple):
    reference: ImageReference
    digest: str  # of the first document
    documents: tuple[bytes, ...]  # byte for byte: any indexes, the manifest, and then the config
    diff_ids: tuple[str, ...]
    files: dict[str, LayerFile]  # by `diff_id`; a layer that the runtime has unpacked may have none
