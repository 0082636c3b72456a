"""The cloud's half of transfers: a put that is too large for one batch travels in parts, one in each batch.

The edge keeps the parts on disk and lists them in its Summary, so a transfer continues in any later session. Its
id is a hash of the put's data, which any replica computes again from the object.

Nodes share the data of a put, unless its object was made for one node. Such a transfer keeps only the next
stretch of its data, and packs the object again for the stretch after that.
"""

import hashlib
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from proto.items import Item, Key, ObjectVersion, is_frozen
from proto.limits import MAX_TRANSFERS
from proto.messages import Part, Put, StoredTransfer
from proto.sync.node_packer import NodePacker

_OLDEST_EVERY = 4
_MAX_STRETCHES = 16


class _Transfer:
    def __init__(self, item: Item, put: Put, stored: ObjectVersion | None, packer: NodePacker) -> None:
        self.id = _transfer_id(put)
        self.size_bytes = len(put.data)
        self.sent_version = item.object_version  # the one that the put makes
        # The latest for which the transfer was found worth finishing.
        self.wanted_version = item.object_version
        self.stored = stored  # by the edge meanwhile
        self.offset = 0
        self._repack = packer.repacker(item, stored, put)
        self.put = replace(put, data=b"") if self._repack else put  # its data may be only a stretch
        self._start = 0  # of that stretch

    def read(self, size_bytes: int) -> bytes | None:
        """The data at `offset`. None if the base of its delta has been forgotten, so that it cannot be packed again."""
        start, end = self.offset, min(self.offset + size_bytes, self.size_bytes)
        if self._repack is None or self._start <= start <= end <= self._start + len(self.put.data):
            return self.put.data[start - self._start : end - self._start]
        if _transfer_id(put := self._repack()) != self.id:
            return None
        stretch_bytes = self.size_bytes // _MAX_STRETCHES
        # One that is shorter than a part would save no packing.
        stretch = put.data[end : end + stretch_bytes] if stretch_bytes >= size_bytes else b""
        self.put, self._start = replace(put, data=stretch), end
        return put.data[start:end]


def _transfer_id(put: Put) -> bytes:
    return hashlib.sha256(put.data).digest()[:16]


class Transfers:
    def __init__(self, stored: tuple[StoredTransfer, ...], former: "Transfers | None") -> None:
        """`former` are those of the node's last session with this replica."""
        self.abandoned: list[bytes] = []  # the edge has yet to be told
        self.remaining_bytes: dict[Key, int] = {}  # of every large put, begun or not
        self._turns = 0
        self._begun: dict[Key, _Transfer] = {}
        self._unclaimed = {transfer.id: transfer.size_bytes for transfer in stored}
        self._wasted_bytes: dict[Key, int] = {}  # on versions that were never finished
        self._former: dict[Key, _Transfer] = {}
        if former is not None:
            self._wasted_bytes = former._wasted_bytes
            self.abandoned = [one for one in former.abandoned if self._unclaimed.pop(one, None) is not None]
            earlier = (former._former | former._begun).items()
            self._former = {key: transfer for key, transfer in earlier if transfer.id in self._unclaimed}

    def __bool__(self) -> bool:
        return bool(self.remaining_bytes)

    def __contains__(self, key: Key) -> bool:
        return key in self.remaining_bytes

    def __iter__(self) -> Iterator[Key]:
        return iter(self.remaining_bytes)

    @property
    def has_leftovers(self) -> bool:
        return bool(self._unclaimed or self.abandoned)

    def resume(self, item: Item, put: Put, stored: ObjectVersion | None, packer: NodePacker) -> bool:
        """Continues a transfer for this object, if the edge has parts of one."""
        if not self._unclaimed:
            return False
        key = item.key
        transfer = self._former.pop(key, None)
        if transfer is None or transfer.stored != stored:
            transfer = _Transfer(item, put, stored, packer)
        if transfer.id not in self._unclaimed:
            return False
        transfer.offset = min(self._unclaimed.pop(transfer.id), transfer.size_bytes)
        self._begun[key], self.remaining_bytes[key] = transfer, transfer.size_bytes - transfer.offset
        return self.update(item, packer)

    def add(self, key: Key, put: Put) -> None:
        self.remaining_bytes[key] = len(put.data)

    def update(self, item: Item, packer: NodePacker) -> bool:
        """Whether the transfer goes on although its object may have changed.

        It does if its rest and a delta are less than the new version, so that an edit costs little. It also does
        once as much as a whole version has been sent in vain. An object that is rewritten faster than it can cross
        would otherwise never arrive.
        """
        key, version = item.key, item.object_version
        if (transfer := self._begun.get(key)) is None:
            self.drop(key)
            return False
        if version in (transfer.wanted_version, transfer.sent_version):
            return True
        if version.uid == transfer.sent_version.uid:
            rest_bytes = self.remaining_bytes[key]
            wasted_bytes = self._wasted_bytes.get(key, 0) + transfer.offset
            if wasted_bytes < transfer.size_bytes:
                rest_bytes += len(packer.pack(item, transfer.sent_version).data)
            if rest_bytes < len(packer.pack(item, transfer.stored).data):
                transfer.wanted_version = version
                return True
            self._wasted_bytes[key] = wasted_bytes
        self.drop(key)
        return False

    def forget_waste(self, keys: Iterable[Key]) -> None:
        """These have been committed, or are no longer pending."""
        for key in keys if self._wasted_bytes else ():
            self._wasted_bytes.pop(key, None)

    def drop(self, key: Key) -> None:
        if self.remaining_bytes.pop(key, None) is not None and (transfer := self._begun.pop(key, None)):
            self.abandoned.append(transfer.id)

    def abandon_unclaimed(self) -> None:
        """Call it once nothing is pending that they could belong to."""
        self.abandoned += self._unclaimed
        self._unclaimed.clear()
        self._former.clear()

    def next_key(self, frozen: frozenset[str]) -> Key | None:
        """The one with the least left to send or, for every fourth part, the one that has waited longest."""
        is_full = len(self._begun) >= MAX_TRANSFERS
        keys = (key for key in self.remaining_bytes if not is_full or key in self._begun)
        sendable = (key for key in keys if not is_frozen(key.kind, frozen))
        self._turns += 1
        if self._turns % _OLDEST_EVERY == 0:
            return next(sendable, None)
        return min(sendable, key=self.remaining_bytes.__getitem__, default=None)

    def has_begun(self, key: Key) -> bool:
        return key in self._begun

    def begin(self, item: Item, stored: ObjectVersion | None, packer: NodePacker) -> None:
        if self._unclaimed and len(self._begun) + len(self._unclaimed) >= MAX_TRANSFERS:
            self.abandoned.append(self._unclaimed.popitem()[0])
        self._begun[item.key] = _Transfer(item, packer.pack(item, stored), stored, packer)

    def take(self, key: Key, size_bytes: int) -> Part | tuple[Put, ObjectVersion] | None:
        """The next part or, with the last of the data, the put and the version that it makes.

        None if the transfer cannot go on, and has been dropped.
        """
        transfer = self._begun[key]
        start = transfer.offset
        if (data := transfer.read(size_bytes)) is None:
            self.drop(key)
            return None
        if transfer.size_bytes - start > size_bytes:
            transfer.offset += size_bytes
            self.remaining_bytes[key] = transfer.size_bytes - transfer.offset
            return Part(key.kind, transfer.id, start, data)
        del self._begun[key], self.remaining_bytes[key]
        last = replace(transfer.put, data=data)
        return replace(last, transfer=transfer.id) if start else last, transfer.sent_version
