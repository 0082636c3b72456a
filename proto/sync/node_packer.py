"""Packs the items of one node. Most are shared by all nodes, and some are made for this one."""

from collections.abc import Callable

from proto.items import Item, Key, ObjectVersion
from proto.messages import Put
from proto.sync.desired_view import DesiredView
from proto.sync.packing import OwnBody, Packer


class NodePacker:
    __slots__ = ("_desired", "_packer")

    def __init__(self, packer: Packer, desired: DesiredView) -> None:
        self._packer = packer
        self._desired = desired

    def pack(self, item: Item, stored: ObjectVersion | None) -> Put:
        """As a delta against `stored`, if that is still known."""
        is_own = self._desired.body_maker(item.key, item.object_version) is not None
        own_base = self._own_body(item.key, stored) if stored else None
        return self._packer.pack(item, stored.hash if stored else b"", is_own=is_own, own_base=own_base)

    def repacker(self, item: Item, stored: ObjectVersion | None, put: Put) -> Callable[[], Put] | None:
        """A function that packs `put` again, and keeps none of its data. None for an item that nodes share."""
        key, packer = item.key, self._packer
        if (own := self._own_body(key, item.object_version)) is None:
            return None
        base = stored if put.base else None
        stored_hash, own_base = (base.hash, self._own_body(key, base)) if base else (b"", None)
        return lambda: packer.pack(
            Item(key, own.version, own.make()), stored_hash, is_own=True, own_base=own_base
        )

    def _own_body(self, key: Key, version: ObjectVersion) -> OwnBody | None:
        make = self._desired.body_maker(key, version)
        return OwnBody(version, make) if make else None
