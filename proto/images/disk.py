"""The disk that a transfer takes. A node checks it before it starts, and `cloudcore image cost` before that."""

from collections.abc import Sequence
from typing import NamedTuple

from proto.images.exchange import Inventory, PlannedLayer


class DiskUse(NamedTuple):
    needed_bytes: int
    free_bytes: int

    @property
    def missing_bytes(self) -> int:
        return self.needed_bytes - self.free_bytes


class DiskUses(NamedTuple):
    own: DiskUse  # of the data folder's disk
    runtime: DiskUse | None  # of the runtime's, if that is another

    @property
    def tightest(self) -> DiskUse:
        return max(filter(None, self), key=lambda disk: disk.missing_bytes)


def disk_uses(inventory: Inventory, layers: Sequence[tuple[PlannedLayer, int]]) -> DiskUses:
    """Each layer comes with the size of the registry's blob.

    A base is about as large as that blob, and a payload is removed once its base is written. A runtime takes a
    copy of the base, and unpacks it.
    """
    own_bytes = sum(max(plan.size_bytes, blob_bytes) - plan.offset for plan, blob_bytes in layers)
    own_bytes += max((min(plan.size_bytes, blob_bytes) for plan, blob_bytes in layers), default=0)
    bases = {diff_id for plan, _ in layers for diff_id in plan.bases}
    own_bytes += sum(inventory.adoptable.get(diff_id, 0) for diff_id in bases)
    runtime_bytes = sum(plan.tar_bytes + blob_bytes for plan, blob_bytes in layers)
    if inventory.runtime_free_bytes is not None:
        runtime = DiskUse(runtime_bytes, inventory.runtime_free_bytes)
        return DiskUses(DiskUse(own_bytes, inventory.free_bytes), runtime)
    own_bytes += runtime_bytes if inventory.has_runtime else 0
    return DiskUses(DiskUse(own_bytes, inventory.free_bytes), None)
