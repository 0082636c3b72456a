"""Makes batches smaller while the replica has many bytes unacked, as when a large change goes to the whole fleet.

cloudcore and the broker both hold what is in flight, so full batches to thousands of nodes would exhaust their
memory. No node is made to wait for another, since one with a slow link could then hold up the rest.
"""

import math

from proto.limits import KIB, MIB

_BUSY_BYTES = 16 * MIB
_SMALL_BATCH_BYTES = 8 * KIB


class BatchSizes:
    def __init__(self) -> None:
        self._unacked_bytes: dict[str, int] = {}  # by node
        self._total_bytes = 0

    @property
    def is_busy(self) -> bool:
        """If so, each node has one small batch in flight."""
        return self._total_bytes >= _BUSY_BYTES

    @property
    def limit_bytes(self) -> float:
        """On the wire, for the next batch."""
        return _SMALL_BATCH_BYTES if self.is_busy else math.inf

    def set_unacked(self, node: str, size_bytes: int) -> None:
        self._total_bytes += size_bytes - self._unacked_bytes.pop(node, 0)
        if size_bytes:
            self._unacked_bytes[node] = size_bytes
