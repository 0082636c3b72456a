"""How much each node may send, and so how much work it may cause. docs/reference/protocol.md has the table.

A node that has overspent a ration is held until that has refilled: its frames are dropped before they are
acked, so it sends them again and loses nothing. What cloudcore has asked for is paid back to the node, so
delivery, scans and its streams run at the speed of the link.
"""

import logging
import math

from prometheus_client import Counter

from proto.compression import unpacked_bytes
from proto.limits import KIB, MIB
from proto.messages import Batch, Branches, Report
from proto.work.runs import RUN_KIND

log = logging.getLogger(__name__)

RATIONED = Counter("kubetether_rationed_total", "Times that a node had to wait for a ration.", ["ration"])

# How much a node gets in a second, and how much it can save up.
RATIONS: dict[str, tuple[float, float]] = {
    "frames": (100, 5000),
    "messages": (100, 5000),
    "bytes": (256 * KIB, 4 * MIB),
    # A session, and then a scan of a full store in which all differs, cost 260,000.
    "objects": (2500, 300_000),
    "reports": (10, 500),
    "health": (0.2, 20),
    "sessions": (0.2, 64),
}
for _name in RATIONS:
    RATIONED.labels(_name)

_KEEP_ALIVE_SECONDS = 5.0
_WARNING_GAP_SECONDS = 600.0
_SMALLEST_PIECE_BYTES = 4 * KIB
# Sizes on the wire.
_DIGEST_BYTES = 18
_LEAF_BYTES = 96  # without its namespace and name
_MAX_ENTRY_BYTES = 512  # a put without its data, or a leaf, with a name of 253 characters


class NodeRations:
    """Outlives the node's sessions. Times are the event loop's."""

    __slots__ = ("_full_at", "_keep_alive_at", "_node", "_warn_at", "held_until")

    def __init__(self, node: str = "") -> None:
        self.held_until = -math.inf
        self._node = node
        self._full_at = dict.fromkeys(RATIONS, -math.inf)
        self._keep_alive_at = self._warn_at = -math.inf

    def spend(self, ration: str, amount: float, now: float) -> None:
        """Holds the node if that was more than it had."""
        per_second, burst = RATIONS[ration]
        full_at = self._full_at[ration]
        full_at = self._full_at[ration] = (full_at if full_at > now else now) + amount / per_second
        if (refilled_at := full_at - burst / per_second) > now:
            self.held_until = max(self.held_until, refilled_at)
            self._report(ration, now)

    def take(self, ration: str, now: float) -> bool:
        """Spends one if the node has it. It is for what can wait by itself, so it never holds the node."""
        if available := self.has(ration, now):
            self._full_at[ration] = max(self._full_at[ration], now) + 1 / RATIONS[ration][0]
        return available

    def has(self, ration: str, now: float) -> bool:
        if not (available := self.available_at(ration) <= now):
            self._report(ration, now)
        return available

    def available_at(self, ration: str) -> float:
        per_second, burst = RATIONS[ration]
        return self._full_at[ration] - (burst - 1) / per_second

    def needs_keep_alive(self, now: float) -> bool:
        """A held node has one frame answered now and then, so that its session does not time out."""
        return now >= self._keep_alive_at

    def on_keep_alive(self, now: float) -> None:
        self._keep_alive_at = now + _KEEP_ALIVE_SECONDS

    def on_report(self, report: Report, now: float) -> None:
        self.spend("reports", 1, now)
        if report.kind == RUN_KIND:
            self.spend("bytes", unpacked_bytes(report.body), now)

    def on_branches(self, reply: Branches, now: float) -> None:
        """They were asked for, so they count as objects, and their bytes are paid back."""
        leaves = [leaf for branch in reply.branches for leaf in branch.leaves]
        entries = len(reply.branches) + len(leaves)
        self.spend("objects", entries, now)
        digests = sum(len(branch.children) for branch in reply.branches)
        names_bytes = sum(len(leaf.namespace) + len(leaf.name) for leaf in leaves)
        size_bytes = digests * _DIGEST_BYTES + len(leaves) * _LEAF_BYTES + names_bytes
        self.pay_back(min(size_bytes, entries * _MAX_ENTRY_BYTES))

    def on_batch(self, batch: Batch) -> None:
        """Pays for the node's acks of the batch's frames, and for its Ack."""
        size_bytes = len(batch.part.data) if batch.part else 0
        for put in batch.puts:
            size_bytes += _MAX_ENTRY_BYTES + len(put.data)
        self._add("frames", 4 + size_bytes / _SMALLEST_PIECE_BYTES)
        self._add("messages", 1)

    def on_stream_frames(self, frames: list[bytes]) -> None:
        """Pays for the acks of those that carry much data, and for the node's credit."""
        count = sum(len(frame) >= _SMALLEST_PIECE_BYTES for frame in frames)
        self._add("frames", count)
        self._add("messages", count)

    def pay_back(self, size_bytes: int) -> None:
        """For data that cloudcore asked for, with its framing. Data in tiny messages still costs the node."""
        self._add("bytes", size_bytes * 1.125)
        self._add("frames", size_bytes / _SMALLEST_PIECE_BYTES)
        self._add("messages", size_bytes / _SMALLEST_PIECE_BYTES)

    def _add(self, ration: str, amount: float) -> None:
        self._full_at[ration] -= amount / RATIONS[ration][0]

    def _report(self, ration: str, now: float) -> None:
        RATIONED.labels(ration).inc()
        if now >= self._warn_at:
            self._warn_at = now + _WARNING_GAP_SECONDS
            log.warning("%s has used up its ration of %s, and is slowed down", self._node, ration)
