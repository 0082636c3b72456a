"""What a device has, and whether its disks can take more."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from bus.registry.documents import native_platforms
from bus.registry.errors import ImageError
from edgecore.images.choice import ImageOptions
from edgecore.images.disk import room_bytes
from edgecore.images.embedded.layout import LayoutImage
from edgecore.images.link.destination import Destination
from edgecore.images.link.store import BaseStore
from kubetether.threads import on_thread
from proto.images.disk import disk_needs
from proto.images.exchange import MAX_INVENTORY_IMAGES, MAX_LAYERS, Inventory, InventoryImage, PlannedLayer


class Holdings(NamedTuple):
    """`blobs` are the embedded store's layers, by `diff_id`. They count as bases, and become ones when needed."""

    inventory: Inventory
    blobs: dict[str, Path]
    runtime_folder: Path | None


async def read_holdings(store: BaseStore, destination: Destination, options: ImageOptions) -> Holdings:
    unpacked, readable = await destination.unpacked(), await destination.readable_images()
    return await on_thread(_holdings, store, options, unpacked, readable, await destination.runtime_folder())


def _holdings(
    store: BaseStore,
    options: ImageOptions,
    unpacked: frozenset[str],
    readable: Sequence[LayoutImage],
    runtime_folder: Path | None,
) -> Holdings:
    records = sorted((*store.records.all(), *store.pulls.all()), key=lambda record: -record.use)
    images = [InventoryImage(record.manifest, record.digest, record.diff_ids) for record in records]
    images += [InventoryImage(image.manifest, image.digest, image.diff_ids) for image in readable]
    images = [image for image in dict.fromkeys(images) if len(image.diff_ids) <= MAX_LAYERS]
    blobs = {diff_id: path for image in readable for diff_id, path in image.blobs.items()}
    own_disk, percent = _own_disk(store), options.max_used_percent
    other_disk = runtime_folder if runtime_folder and not _same_disk(runtime_folder, own_disk) else None
    inventory = Inventory(
        tuple(native_platforms()),
        tuple(images[:MAX_INVENTORY_IMAGES]),
        frozenset((*store.bases(), *blobs)),
        unpacked,
        tuple(payload.partial for payload in store.payloads.all() if payload.received_bytes)[:MAX_LAYERS],
        max(0, room_bytes(own_disk, percent)),
        max(0, room_bytes(other_disk, percent)) if other_disk else None,
        has_runtime=runtime_folder is not None,
    )
    return Holdings(inventory, blobs, runtime_folder)


def make_room(
    store: BaseStore,
    layers: Sequence[tuple[PlannedLayer, int]],
    runtime_folder: Path | None,
    max_used_percent: float,
    active: Collection[str],
) -> None:
    """Blocks. Evicts bases if the planned layers then fit, and raises ImageError if they do not."""
    own_bytes, runtime_bytes = disk_needs(layers)
    if runtime_folder:
        if _same_disk(runtime_folder, store.folder):
            own_bytes += runtime_bytes
        elif runtime_bytes > (free_bytes := room_bytes(runtime_folder, max_used_percent)):
            raise _too_full(runtime_bytes, runtime_folder, free_bytes, max_used_percent)
    free_bytes = room_bytes(store.folder, max_used_percent)
    if own_bytes > free_bytes and not store.make_room(own_bytes - free_bytes, active):
        raise _too_full(own_bytes, store.folder, free_bytes, max_used_percent)


def _too_full(needed_bytes: int, folder: Path, free_bytes: int, max_used_percent: float) -> ImageError:
    return ImageError(
        f"the disk is too full: the image needs {needed_bytes / 1e6:,.1f} MB more, and {folder} has "
        f"{max(0, free_bytes) / 1e6:,.1f} MB free within --max-used-percent {max_used_percent:g}"
    )


def _own_disk(store: BaseStore) -> Path:
    return store.folder if store.folder.exists() else store.folder.parent


def _same_disk(one: Path, other: Path) -> bool:
    return one.stat().st_dev == other.stat().st_dev
