"""Keeps the result of a node's own status write from being sent back to it.

The node serves its own status anyway. So while its copy differs from the object only by such writes, the copy
counts as current. That lasts for one session: the next one compares digests, and sends the object once.

The watch may deliver a version before the write has returned. Until then, any change of the status alone is taken
for the write's result. If it was another writer's, the node is sent it as soon as the write has ended.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from cloudcore.desired.state import DesiredState
from proto.items import Item, Key, ObjectVersion
from proto.sync.cloud import CloudSync
from proto.sync.device_status import hash_without_status, owner_of
from proto.sync.key_states import Echo


@dataclass(slots=True)
class Write:
    node: str
    sync: CloudSync | None
    stored: ObjectVersion | None  # the node's copy, if that was current when the write began
    rest: object  # all of the object that the write leaves as it is
    replaced_version: str
    written_version: str | None = None  # None during the write, and empty if it failed


class EchoFilter:
    def __init__(self, desired: DesiredState) -> None:
        self._desired = desired
        self._writes: dict[Key, Write] = {}  # the latest of each object

    @contextmanager
    def writing(self, node: str, sync: CloudSync | None, item: Item) -> Iterator[Write]:
        """The block writes the item's status, and sets `written_version`. `sync` must have caught up."""
        key = item.key
        is_held = self._desired.held_back(node, key) is not None  # its copy differs in more than the status
        stored = sync.stored.get(key) if sync and not (is_held or sync.is_pending(key)) else None
        write = self._writes[key] = Write(node, sync, stored, _rest(item), item.object_version.version)
        try:
            yield write
        finally:
            write.written_version = write.written_version or ""
            echo = sync.echoes.get(key) if sync else None
            if sync and echo and echo.version.version not in (write.replaced_version, write.written_version):
                del sync.echoes[key]
                self._desired.keys_changed.notify((node,), (key,))

    def on_item(self, key: Key) -> None:
        write, item = self._writes.get(key), self._desired.items.get(key)
        if not (write and write.sync and write.stored and item):
            return
        if write.written_version in (None, item.object_version.version) and _rest(item) == write.rest:
            former = write.sync.echoes.get(key)
            is_shared = any(
                len(one.nodes) > (write.node in one.nodes) for one in self._desired.assignments_with(key)
            )
            if former and former.version != write.stored and not is_shared:
                self._desired.packer.forget_base(key, former.version)
            write.sync.echoes[key] = Echo(write.stored, item.object_version)
            self._desired.keys_changed.notify((write.node,), (key,))

    def forget(self, key: Key) -> None:
        if (write := self._writes.pop(key, None)) and write.sync and write.sync.echoes.pop(key, None):
            self._desired.keys_changed.notify((write.node,), (key,))


def _rest(item: Item) -> object:
    return hash_without_status(item), owner_of(item.body)
