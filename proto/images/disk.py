"""The disk that a transfer takes. A node checks it before it starts, and `cloudcore image cost` before that."""

from collections.abc import Sequence
from typing import NamedTuple

from proto.images.exchange import PlannedLayer


class DiskNeeds(NamedTuple):
    own_bytes: int  # in the data folder
    runtime_bytes: int  # in a runtime's, if the node has one


def disk_needs(layers: Sequence[tuple[PlannedLayer, int]]) -> DiskNeeds:
    """Each layer comes with the size of the registry's blob.

    A base is about as large as that blob, and a payload is removed once its base is written. A runtime takes a
    copy of the base, and unpacks it.
    """
    own_bytes = sum(max(plan.size_bytes, blob_bytes) - plan.offset for plan, blob_bytes in layers)
    own_bytes += max((min(plan.size_bytes, blob_bytes) for plan, blob_bytes in layers), default=0)
    return DiskNeeds(own_bytes, sum(plan.tar_bytes + blob_bytes for plan, blob_bytes in layers))
