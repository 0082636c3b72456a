"""What an image would cost one node. It is a line of the route's answer, and of `cloudcore image cost -o json`."""

from enum import StrEnum

from proto.json_struct import JsonStruct


class CostState(StrEnum):
    PLANNED = "planned"  # only this one has `bytes`
    OFFLINE = "offline"
    DIRECT = "direct"  # the node pulls from the registry itself
    UNKNOWN = "unknown"  # asking again may help
    FAILED = "failed"  # the node could not be sent the image


class NodeCost(JsonStruct, frozen=True, omit_defaults=False):
    """None means "not known". `bytes`, `direct_bytes` and `max_bytes` are IP bytes.

    `direct_bytes` is for the registry's blobs of the layers that the node lacks, and `max_bytes` for all layers.
    `disk_bytes` and `free_bytes` are of the disk that would have the least left.
    """

    name: str
    state: CostState
    cause: str = ""  # why it is not planned, a layer goes whole, or the budget has no figure
    digest: str | None = None
    bytes: int | None = None
    direct_bytes: int | None = None
    max_bytes: int | None = None
    disk_bytes: int | None = None
    free_bytes: int | None = None
    fits_disk: bool | None = None
    budget_left_bytes: int | None = None
    fits_budget: bool | None = None

    @property
    def would_fail(self) -> bool:
        return self.state is CostState.FAILED or False in (self.fits_disk, self.fits_budget)
