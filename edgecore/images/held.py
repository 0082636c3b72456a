"""An image that containerd or the embedded store holds, whose layers' blobs can be made into bases."""

from collections.abc import Callable
from io import BufferedReader
from typing import NamedTuple


class HeldBlob(NamedTuple):
    """Both calls block. Opening and reading raise FileNotFoundError once it is gone, or else OSError or ImageError."""

    size_bytes: int
    open: Callable[[], BufferedReader]
    reject: Callable[[], None]  # It is not the layer that its image names, so it is not offered again.


class HeldImage(NamedTuple):
    manifest: str  # REGISTRY/REPOSITORY@DIGEST of the registry's manifest
    digest: str  # the name's
    diff_ids: tuple[str, ...]
    blobs: dict[str, HeldBlob]  # by `diff_id`, those that are there
