"""What edgecore reads of an image's config."""

from typing import Annotated

import msgspec

from bus.registry.documents import DIGEST_PATTERN, Platform
from bus.registry.errors import ImageError
from kubetether.logs import printable


class _RootFileSystem(msgspec.Struct):
    diff_ids: tuple[Annotated[str, msgspec.Meta(pattern=DIGEST_PATTERN)], ...] | None = None


class _Config(msgspec.Struct):
    rootfs: _RootFileSystem
    os: str | None = None
    architecture: str | None = None
    variant: str | None = None


def read_config(body: bytes) -> tuple[Platform, tuple[str, ...]]:
    """The platform, and the `diff_id` of each layer. Raises ImageError."""
    try:
        config = msgspec.json.decode(body, type=_Config)
    except (ValueError, RecursionError) as error:
        raise ImageError(f"the image's config cannot be read: {printable(str(error))}") from None
    platform = Platform(config.os or "linux", config.architecture or "", config.variant or "")
    return platform, config.rootfs.diff_ids or ()
