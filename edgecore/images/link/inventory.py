"""What a device has, and whether its disks can take more."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from bus.registry.documents import native_platforms
from bus.registry.errors import ImageError
from edgecore.images.choice import ImageOptions
from edgecore.images.disk import room_bytes
from edgecore.images.held import HeldBlob, HeldImage
from edgecore.images.link.destination import Destination
from edgecore.images.link.store import BaseStore
from kubetether.threads import on_thread
from proto.images.disk import DiskUse, disk_uses
from proto.images.exchange import MAX_INVENTORY_IMAGES, MAX_LAYERS, Inventory, InventoryImage, PlannedLayer


class Holdings(NamedTuple):
    """`blobs` are the layers in containerd or the embedded store, by `diff_id`. They become bases when needed."""

    inventory: Inventory
    blobs: dict[str, HeldBlob]
    other_disk: Path | None  # the runtime's folder, unless it is on the data folder's disk


async def read_holdings(store: BaseStore, destination: Destination, options: ImageOptions) -> Holdings:
    unpacked, held = await destination.unpacked(), await destination.held_images()
    return await on_thread(_holdings, store, options, unpacked, held, await destination.runtime_folder())


def _holdings(
    store: BaseStore,
    options: ImageOptions,
    unpacked: frozenset[str],
    held: Sequence[HeldImage],
    runtime_folder: Path | None,
) -> Holdings:
    records = sorted((*store.records.all(), *store.pulls.all()), key=lambda record: -record.use)
    images = [InventoryImage(record.manifest, record.digest, record.diff_ids) for record in records]
    images += [InventoryImage(image.manifest, image.digest, image.diff_ids) for image in held]
    images = [image for image in dict.fromkeys(images) if len(image.diff_ids) <= MAX_LAYERS]
    bases = store.bases()
    blobs = {diff_id: blob for image in held for diff_id, blob in image.blobs.items()}
    adoptable = {diff_id: blob.size_bytes for diff_id, blob in blobs.items() if diff_id not in bases}
    own_disk, percent = _own_disk(store), options.max_used_percent
    other_disk = runtime_folder if runtime_folder and not _same_disk(runtime_folder, own_disk) else None
    inventory = Inventory(
        tuple(native_platforms()),
        tuple(images[:MAX_INVENTORY_IMAGES]),
        frozenset((*bases, *blobs)),
        unpacked,
        tuple(payload.partial for payload in store.payloads.all() if payload.received_bytes)[:MAX_LAYERS],
        max(0, room_bytes(own_disk, percent)),
        max(0, room_bytes(other_disk, percent)) if other_disk else None,
        has_runtime=runtime_folder is not None,
        adoptable=adoptable,
        base_limit_bytes=options.base_limit_bytes,
    )
    return Holdings(inventory, blobs, other_disk)


def make_room(
    store: BaseStore,
    layers: Sequence[tuple[PlannedLayer, int]],
    holdings: Holdings,
    max_used_percent: float,
    active: Collection[str],
) -> None:
    """Blocks. Evicts bases if the planned layers then fit, and raises ImageError if they do not."""
    other_disk = holdings.other_disk
    measured_now = msgspec.structs.replace(
        holdings.inventory,
        free_bytes=room_bytes(store.folder, max_used_percent),
        runtime_free_bytes=room_bytes(other_disk, max_used_percent) if other_disk else None,
    )
    own, runtime = disk_uses(measured_now, layers)
    if other_disk and runtime and runtime.missing_bytes > 0:
        raise _too_full(runtime, other_disk, max_used_percent)
    if own.missing_bytes > 0 and not store.make_room(own.missing_bytes, active):
        raise _too_full(own, store.folder, max_used_percent)


def _too_full(disk: DiskUse, folder: Path, max_used_percent: float) -> ImageError:
    return ImageError(
        f"the disk is too full: the image needs {disk.needed_bytes / 1e6:,.1f} MB more, and {folder} has "
        f"{max(0, disk.free_bytes) / 1e6:,.1f} MB free within --max-used-percent {max_used_percent:g}"
    )


def _own_disk(store: BaseStore) -> Path:
    return store.folder if store.folder.exists() else store.folder.parent


def _same_disk(one: Path, other: Path) -> bool:
    return one.stat().st_dev == other.stat().st_dev
