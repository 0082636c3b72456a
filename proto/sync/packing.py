"""Compresses object bodies with zstd: as a delta against the version that the edge stores, or else whole."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

from proto.compression import compress, decompress
from proto.items import Item, Key, ObjectVersion, read_item
from proto.limits import KIB, MAX_NAME_CHARS, MAX_OBJECT_BYTES, MIB
from proto.messages import Put
from proto.sync.lru_cache import LruCache

_BASE_PREFIX_BYTES = 8  # enough to name the base, since the full hash checks the result
_SURELY_SMALL_BYTES = 16 * KIB
_OWN_PUTS_BYTES = 4 * MIB


class OwnBody(NamedTuple):
    """A version that was made for one node. Thousands of nodes may each have one, so its body is not kept."""

    version: ObjectVersion
    make: Callable[[], bytes]


def why_unsendable(item: Item) -> str:
    """Empty unless the item is past a limit."""
    if not item.body:
        return "it is nested too deeply to be encoded"
    if len(item.body) > MAX_OBJECT_BYTES:
        return f"it is larger than the limit of {MAX_OBJECT_BYTES // MIB} MiB"
    if len(item.key.name) > MAX_NAME_CHARS:
        return f"its name is longer than {MAX_NAME_CHARS:,} characters"
    return ""


def unpack(put: Put, stored: bytes | None, parts: bytes = b"") -> Item:
    """`parts` are those of the put's transfer. Raises ValueError unless the result is what the cloud hashed."""
    if put.base and (stored is None or not hashlib.sha256(stored).digest().startswith(put.base)):
        raise ValueError("the delta's base is not stored")
    body = decompress(parts + put.data, stored if put.base else None)
    item = read_item(Key(put.kind, put.namespace, put.name), body)
    if item.object_version.hash != put.hash:
        raise ValueError("the body does not match its hash")
    return item


class Packer:
    """Shared by all sessions, so that a change to a thousand nodes is compressed once."""

    def __init__(self, capacity_bytes: int = 32 * MIB) -> None:
        self._bases = LruCache[bytes](capacity_bytes)
        self._puts = LruCache[Put](capacity_bytes)
        self._own_puts = LruCache[Put](_OWN_PUTS_BYTES)  # apart, since they would push out the shared ones

    def remember_base(self, item: Item) -> None:
        """Keeps a superseded version, which nodes still store, as a base for deltas."""
        if len(item.body) <= MAX_OBJECT_BYTES:
            self._bases.add((item.key, item.object_version.hash), item.body, len(item.body))

    def forget_base(self, key: Key, version: ObjectVersion) -> None:
        """For a version that no node was sent. Many of those would push out the bases that nodes do store."""
        self._bases.discard((key, version.hash))

    def pack(
        self, item: Item, stored_hash: bytes, *, is_own: bool = False, own_base: OwnBody | None = None
    ) -> Put:
        """`stored_hash` is the device's word. It counts only if it names an earlier version of this object.

        `is_own` says that the item was made for this node. `own_base` is the stored version, if that was.
        """
        puts = self._own_puts if is_own or own_base else self._puts
        name = (item.object_version.hash, own_base.version if own_base else stored_hash)
        put = puts.get(name)
        if put is None:
            if not stored_hash:
                put = Put(*item.key, item.object_version.hash, compress(item.body))
            elif base := own_base.make() if own_base else self._bases.get((item.key, stored_hash)):
                put = self._smallest(item, stored_hash, base, is_own=is_own)
            else:
                return self.pack(item, b"", is_own=is_own)
            puts.add(name, put, len(put.data))
        return put

    def _smallest(self, item: Item, stored_hash: bytes, base: bytes, *, is_own: bool) -> Put:
        delta = Put(
            *item.key, item.object_version.hash, compress(item.body, base), stored_hash[:_BASE_PREFIX_BYTES]
        )
        if len(delta.data) < min(len(item.body) // 2, _SURELY_SMALL_BYTES):
            return delta
        # A delta that saves next to nothing is not worth reading and hashing its base on every node.
        # Nor could a replica that has restarted, and so lacks the base, continue its transfer.
        whole = self.pack(item, b"", is_own=is_own)
        return delta if len(delta.data) < 0.9 * len(whole.data) else whole
