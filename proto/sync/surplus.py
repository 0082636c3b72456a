"""Bounds the memory for objects that a store lists and that its node should not hold.

A store may have a node's limit of such objects, as after a policy was deleted, and a device can make them up.
So once a scan has found a few thousand, it waits until the node has deleted those that may be deleted.
Objects in an unwatched namespace are never sent or deleted, so only the first few thousand are kept, to show them.
"""

import sys
from collections.abc import Callable

from proto.errors import ProtocolError
from proto.items import Key, ObjectVersion
from proto.limits import MIB

_WAIT_AT_BYTES = 2 * MIB
_MAX_BYTES = 128 * MIB  # in one session; MAX_OBJECTS with names of 253 characters take 101 MiB
_ENTRY_OVERHEAD_BYTES = 500  # its tuples and hash, and its place in each index of pending keys


class Surplus:
    """For one session. `unreported` has the entries of the scan that is under way."""

    def __init__(self, is_unwatched: Callable[[Key], bool] = lambda _: False) -> None:
        self.unreported: dict[Key, ObjectVersion] = {}
        self.uncounted_kinds: set[str] = set()  # some of their unwatched objects were left out
        self._is_unwatched = is_unwatched
        self._unwatched_bytes = 0
        self._total_bytes = 0
        self._settled_bytes = 0

    @property
    def full(self) -> bool:
        return self._total_bytes - self._settled_bytes >= _WAIT_AT_BYTES

    def add(self, key: Key, object_version: ObjectVersion) -> None:
        texts = key.namespace, key.name, object_version.uid, object_version.version
        size_bytes = _ENTRY_OVERHEAD_BYTES + sum(map(sys.getsizeof, texts))
        if self._is_unwatched(key):
            if self._unwatched_bytes >= _WAIT_AT_BYTES:
                self.uncounted_kinds.add(key.kind)
                return
            self._unwatched_bytes += size_bytes
        self.unreported[key] = object_version
        self._total_bytes += size_bytes
        if self._total_bytes > _MAX_BYTES:
            raise ProtocolError("the store lists more objects than a node may hold")

    def take(self) -> dict[Key, ObjectVersion]:
        taken, self.unreported = self.unreported, {}
        return taken

    def settle(self) -> None:
        """Every entry so far has been deleted, or must be kept."""
        self._settled_bytes = self._total_bytes
