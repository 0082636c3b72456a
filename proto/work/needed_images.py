"""The images that the cluster's jobs, apps and rollouts need on one node, so that the node can release the others.

A node is sent the item once it has made `NEEDED_IMAGES_CALL`, which it does in each session while it has a pin or a
base. The reply is the `digest` of its list, so the node can also tell whether the stored one is current.
"""

import hashlib

from proto.items import Key
from proto.json_struct import JsonStruct
from proto.work.items import WORK_API_VERSION

NEEDED_IMAGES = Key(f"{WORK_API_VERSION}/NeededImages", "", "images")
NEEDED_IMAGES_CALL = "neededImages"


class NeededImages(JsonStruct, frozen=True):
    """The names are as their objects spell them. None means that cloudcore does not know them all."""

    images: tuple[str, ...] | None = None

    @property
    def digest(self) -> bytes:
        return b"" if self.images is None else hashlib.sha256("\n".join(self.images).encode()).digest()[:16]
