"""Chooses what goes into one batch.

Deletes and small changes go first, then small new objects, then bulk, then a part of a transfer. A group that fills
the batch goes last in the next one, so none starves. A new item never comes before one that it needs.
"""

from collections.abc import Iterable, Set

from proto.items import Item, Key, ObjectVersion, is_frozen
from proto.limits import KIB, MAX_OBJECTS
from proto.messages import Delete, Part, Put
from proto.sync.dirty_keys import Priority
from proto.sync.key_states import KeyStates
from proto.sync.packing import why_unsendable
from proto.sync.status_overlay import POD, PODS_COMPLETE

NO_ROOM = f"the node holds the limit of {MAX_OBJECTS:,} objects"

Order = tuple[Priority | None, ...]  # None stands for transfers
USUAL_ORDER: Order = (*Priority, None)

_BATCH_KEYS = 500
_FEW_KEYS = 64
_BATCH_BYTES = 512 * KIB  # uncompressed; the object that exceeds it is still included
_ENTRY_BYTES = 128  # about what a put or a delete takes on the wire, apart from its data
_SMALL_PUT_BYTES = KIB
_MIN_TRANSFER_BYTES = 16 * KIB
_MIN_PART_BYTES = 2 * KIB
_OVERSHOOT = 1.25  # of the room, by the last entry or by a remainder that would need a commit of its own


class BatchBuilder:
    def __init__(
        self,
        keys: KeyStates,
        frozen: frozenset[str],
        limit_bytes: float,
        unacked_transfers: Set[Key] | None,
    ) -> None:
        """`unacked_transfers` have their last put in flight. It is None if the edge takes no parts."""
        self.puts: list[Put] = []
        self.deletes: list[Delete] = []
        self.part: Part | None = None
        self.versions: dict[Key, ObjectVersion | None] = {}  # what the edge will store
        self.waiting: set[Key] = set()  # left out, because another object must go first
        self.finished_transfer: Key | None = None
        self.wire_bytes = 0
        self._keys = keys
        self._frozen = frozen
        self._limit_bytes = limit_bytes
        self._unacked_transfers = unacked_transfers
        self._body_bytes = 0
        self._is_full = self._has_passed_over = False
        self._object_room = MAX_OBJECTS - len(keys.stored)
        if keys.in_flight:
            self._object_room -= sum(key not in keys.stored for key in keys.in_flight)
        # Of one pass: what it has packed and not added, and the keys that leave their place once it is over.
        self._passed_over_bytes = 0
        self._handled: dict[Key, None] = {}
        self._demoted: list[Key] = []

    @property
    def leaves_backlog(self) -> bool:
        return self._is_full or self._has_passed_over or bool(self._keys.transfers.remaining_bytes)

    def add_deletes(self, keys: Iterable[Key]) -> None:
        self._pass(keys, Priority.CHANGE)

    def fill(self, order: Order) -> Order:
        """Returns the order for the next batch."""
        if self._add_all():
            return USUAL_ORDER
        dirty = self._keys.dirty
        # A pass may hand keys on to a group that is later in the usual order, and has had its turn in this one.
        for group in order if order == USUAL_ORDER else order + USUAL_ORDER[-2:]:
            if group is None:
                if self._keys.transfers:
                    self._add_part()
            elif dirty.has(group):
                self._pass(dirty.sendable(group, self._frozen), group)
            if not self._has_room():
                return (*(other for other in order if other is not group), group)
        return USUAL_ORDER

    def _add_all(self) -> bool:
        """The usual case: a few puts that all fit and wait for nothing, so that there is no order to choose.

        Otherwise it adds nothing, and returns False.
        """
        keys, desired = self._keys, self._keys.desired
        if keys.in_flight or keys.transfers.remaining_bytes or keys.transfers.has_leftovers:
            return False
        puts, wire_bytes, body_bytes = [], 0, 0
        versions: dict[Key, ObjectVersion | None] = {}
        for key in keys.dirty.at_most(_FEW_KEYS if self._object_room >= _FEW_KEYS else 0):
            item = desired.get(key)
            if item is None or key == PODS_COMPLETE or desired.needs(key) or why_unsendable(item):
                return False
            body_bytes += len(item.body)
            if body_bytes > _BATCH_BYTES or (self._frozen and is_frozen(key.kind, self._frozen)):
                return False
            put = keys.packer.pack(item, self._base_of(key))
            size_bytes = len(put.data)
            wire_bytes += _ENTRY_BYTES + size_bytes
            if size_bytes > self._limit_bytes or wire_bytes > _OVERSHOOT * self._limit_bytes:
                return False
            puts.append(put)
            versions[key] = item.object_version
        if puts:
            self.puts, self.versions, self.wire_bytes = puts, versions, wire_bytes
            keys.dirty.clear()
        return bool(puts)

    def _pass(self, keys: Iterable[Key], priority: Priority) -> None:
        self._passed_over_bytes = 0
        for key in keys:
            if self._passed_over_bytes >= _BATCH_BYTES:  # compressing takes time, even if nothing is sent
                self._has_passed_over = True
                break
            if not self._has_room():
                break
            if key not in self._handled and key not in self._keys.in_flight:
                self._add(key, may_demote=priority is Priority.CHANGE)
        dirty = self._keys.dirty
        for key in self._demoted:
            dirty.move(key, Priority.BULK)
        for key in self._handled:
            dirty.discard(key)
        if self._is_full and self._handled:
            dirty.end_turn(next(reversed(self._handled)).kind, priority)
        self._handled, self._demoted = {}, []

    def _has_room(self) -> bool:
        if (
            self.wire_bytes >= self._limit_bytes
            or len(self.versions) >= _BATCH_KEYS
            or self._body_bytes >= _BATCH_BYTES
        ):
            self._is_full = True
        return not self._is_full

    def _add(self, key: Key, *, may_demote: bool) -> None:
        keys = self._keys
        if (item := keys.desired.get(key)) is None:
            waits = keys.may_be_needed(key)
        elif key == PODS_COMPLETE:
            waits = self._is_unknown_or_frozen(POD) or not all(map(self._is_stored, keys.desired.items(POD)))
        else:
            missing = [need for need in keys.desired.needs(key) if not self._send_first(need)]
            if self._is_full:
                return
            waits = bool(missing) and not self._is_stored(item)  # an update to a running pod must not wait
        if waits:
            self.waiting.add(key)
        elif item:
            self._add_put(item, may_demote=may_demote)
        else:
            self._handled[key] = None
            if stored := keys.stored.get(key):
                self.deletes.append(Delete(*key, stored.uid))
                self.versions[key] = None
                self.wire_bytes += _ENTRY_BYTES

    def _send_first(self, need: Key) -> bool:
        """Adds the object if it is dirty. False if it may have to be sent, and is in no batch yet."""
        keys = self._keys
        if self._is_unknown_or_frozen(need.kind) or keys.desired.may_exist(need) or need in keys.without_body:
            return False
        if need not in self._handled and need in keys.dirty and (item := keys.desired.get(need)):
            if need in keys.in_flight or not self._has_room():
                return False
            self._add_put(item, may_demote=False)
        # The last put of a transfer fails if the edge has lost a part, so only its ack counts.
        return not (
            need in keys.transfers
            or need == self.finished_transfer
            or need in (self._unacked_transfers or ())
        )

    def _add_put(self, item: Item, *, may_demote: bool) -> None:
        keys, key = self._keys, item.key
        if why := why_unsendable(item) or self._why_no_room(key):
            self._handled[key] = None
            keys.refuse(key, why)
            return
        put = keys.packer.pack(item, base := self._base_of(key))
        size_bytes = len(put.data)
        if size_bytes > _MIN_TRANSFER_BYTES and self._starts_transfer(item, put, base):
            self._handled[key] = None
            self._passed_over_bytes += len(item.body)
        elif may_demote and size_bytes > _SMALL_PUT_BYTES:
            self._demoted.append(key)
            self._passed_over_bytes += len(item.body)
        elif self.wire_bytes and self.wire_bytes + size_bytes > _OVERSHOOT * self._limit_bytes:
            self._is_full = True
        else:
            self._handled[key] = None
            self._append(item, put, item.object_version)

    def _starts_transfer(self, item: Item, put: Put, base: ObjectVersion | None) -> bool:
        if self._unacked_transfers is None:
            return False
        transfers = self._keys.transfers
        if transfers.resume(item, put, base, self._keys.packer):
            return True
        if is_large := len(put.data) > self._limit_bytes:
            transfers.add(item.key, put)
        return is_large

    def _add_part(self) -> None:
        keys, transfers = self._keys, self._keys.transfers
        room_bytes = self._limit_bytes - self.wire_bytes
        while self.finished_transfer is None and (key := transfers.next_key(self._frozen)) is not None:
            item = keys.desired.get(key)
            if item is None or why_unsendable(item):
                transfers.drop(key)
                keys.touch(key)
            elif why := self._why_no_room(key):
                transfers.drop(key)
                keys.refuse(key, why)
            else:
                self._add_part_of(item, int(max(min(room_bytes, _BATCH_BYTES), _MIN_PART_BYTES)))
                return

    def _add_part_of(self, item: Item, size_bytes: int) -> None:
        key, transfers = item.key, self._keys.transfers
        if not transfers.has_begun(key):
            transfers.begin(item, self._base_of(key), self._keys.packer)
        taken = transfers.take(key, size_bytes)
        if taken is None:
            self._keys.touch(key)
            self._has_passed_over = True
        elif isinstance(taken, Part):
            self.part, self._is_full = taken, True
            self.wire_bytes += _ENTRY_BYTES + len(taken.data)
        else:
            self.finished_transfer = key
            self._append(item, *taken)

    def _append(self, item: Item, put: Put, version: ObjectVersion) -> None:
        self.puts.append(put)
        self.versions[item.key] = version
        self.wire_bytes += _ENTRY_BYTES + len(put.data)
        self._body_bytes += len(item.body)
        self._object_room -= item.key not in self._keys.stored

    def _base_of(self, key: Key) -> ObjectVersion | None:
        return None if key in self._keys.rejected else self._keys.stored.get(key)

    def _why_no_room(self, key: Key) -> str:
        return NO_ROOM if self._object_room <= 0 and key not in self._keys.stored else ""

    def _is_unknown_or_frozen(self, kind: str) -> bool:
        return kind in self._keys.unknown or is_frozen(kind, self._frozen)

    def _is_stored(self, item: Item) -> bool:
        """Whether some version of this object is on disk."""
        stored = self._keys.stored.get(item.key)
        return stored is not None and stored.uid == item.object_version.uid
