"""The cloud's half of sync, for one node and one session.

It learns what the edge stores from the `Summary` and, for each kind whose digest differs, from a `StoreScan`.
From then on `stored` mirrors the edge's disk, and a key is pending while it differs from the desired state.

One batch is in flight at a time, so every delta has a known base, and changes that are made meanwhile
collapse into the latest. A batch is committed atomically, so an item reaches the disk no later than any item
in the same batch or a later one.
"""

import math
from collections.abc import Iterable, Iterator

from proto.errors import ProtocolError
from proto.items import Item, Key, ObjectVersion, is_frozen
from proto.limits import KIB, MAX_OBJECTS
from proto.messages import Ack, Batch, Branches, Delete, Inspect, Put, Summary
from proto.sync.descriptions import KindDescriptions
from proto.sync.desired_view import DesiredView
from proto.sync.digests import StoreScan, digest
from proto.sync.packing import Packer, why_unsendable
from proto.sync.status_overlay import POD, PODS_COMPLETE
from proto.sync.surplus import Surplus

_BATCH_KEYS = 500
_BATCH_BYTES = 512 * KIB  # uncompressed; the object that exceeds it is still included
_ENTRY_BYTES = 128  # about what a put or a delete takes on the wire, apart from its data
_OUTDATED_DIGEST = b"outdated"  # replaces the Summary's once deletes have begun, and equals no real one
_NO_ROOM = f"the node holds the limit of {MAX_OBJECTS:,} objects"


class CloudSync:
    def __init__(self, desired: DesiredView, packer: Packer, summary: Summary) -> None:
        self.store_id = summary.store_id
        self.stored: dict[Key, ObjectVersion] = {}
        self.refused: dict[Key, str] = {}  # pending keys that cannot be sent, and why
        self.retained: set[Key] = set()  # stored but not assigned, and neither updated nor deleted
        self.store_failing = False  # if set, deletes are sent first and alone, since they can free disk space
        self.unacked_bytes = 0  # about what the batch in flight takes on the wire
        self._desired = desired
        self._packer = packer
        self._unknown = {entry.kind: entry.digest for entry in summary.kinds if entry.digest}
        self._descriptions = KindDescriptions(desired, summary)
        self._differing: set[str] = set()  # the unknown kinds whose digests have been seen to differ
        self._surplus = Surplus(desired.is_unwatched)
        self._scan: tuple[str, StoreScan] | None = None
        self._awaiting_branches = False
        self._dirty: dict[str, dict[Key, None]] = {}  # by kind, oldest first
        self._without_body: set[Key] = set()  # pending, and dirty once the cloud has loaded the body
        self._batch_number = 0
        self._batch: Batch | None = None
        self._in_flight: dict[Key, ObjectVersion | None] = {}
        self._send_without_delta: set[Key] = set()  # the edge rejected their last delta
        self._backlog: set[Key] = set()  # differed when its kind became known, and is not yet acked
        self._waiting: set[Key] = set()  # left out of the last batch, because another object must go first
        self._acked_unloaded: frozenset[str] | None = None
        self._seen_frozen = desired.frozen()
        self._confirmed: list[Key] | None = []
        for kind in desired.kinds():
            if kind not in self._unknown:
                self._compare(kind)

    def knows(self, kind: str) -> bool:
        """Whether `stored` is complete for this kind."""
        return kind not in self._unknown

    def knows_all(self) -> bool:
        return not self._unknown

    def is_pending(self, key: Key) -> bool:
        return (
            key.kind in self._unknown
            or key in self._in_flight
            or key in self._dirty.get(key.kind, ())
            or key in self.refused
            or key in self._without_body
        )

    def is_in_flight(self, key: Key) -> bool:
        return key in self._in_flight

    def is_comparing(self) -> bool:
        """Whether `stored` is still incomplete for some kind that is not frozen."""
        frozen = self._desired.frozen()
        return not all(is_frozen(kind, frozen) for kind in self._unknown)

    def pending(self) -> Iterator[Key]:
        """The pending keys of the kinds that are known. A key may come twice."""
        yield from self._in_flight
        yield from self.refused
        yield from self._without_body
        for keys in self._dirty.values():
            yield from keys

    def unassigned_keys(self) -> list[Key]:
        """The keys that are retained or wait to be deleted.

        A change in retention can turn one into the other.
        """
        waiting = (key for keys in self._dirty.values() for key in keys if self._desired.get(key) is None)
        return [*self.retained, *waiting]

    def is_stuck(self) -> bool:
        """Whether a delete waits behind puts that the edge cannot store. Only a new session unblocks it."""
        batch = self._batch
        return bool(self.store_failing and batch and batch.puts and (batch.deletes or self._deletable()))

    def _deletable(self) -> list[Key]:
        return [
            key for key in self._sendable() if self._desired.get(key) is None and not self._may_be_needed(key)
        ]

    def _may_be_needed(self, key: Key) -> bool:
        """Whether the edge stores objects that have not been scanned yet, and that may refer to this one."""
        return bool(self._unknown) and any(
            kind in self._unknown for kind in self._desired.referrers(key.kind)
        )

    def _sendable(self) -> Iterator[Key]:
        frozen = self._desired.frozen()
        return (key for kind, keys in self._dirty.items() if not is_frozen(kind, frozen) for key in keys)

    def take_confirmed(self) -> list[Key] | None:
        """The keys whose stored state was confirmed, by a comparison or an ack, since the last call.

        Returns None if nothing has changed; an empty list means that something else did, such as `refused`.
        """
        confirmed, self._confirmed = self._confirmed, None
        return confirmed

    def touch(self, key: Key) -> None:
        """Compares one key again. Call it when the key's desired state may have changed."""
        if key.kind in self._unknown and key not in self.stored and key not in self._in_flight:
            return
        self.refused.pop(key, None)
        item = self._desired.get(key)
        will_store = self._in_flight[key] if key in self._in_flight else self.stored.get(key)
        retained = item is None and will_store is not None and self._desired.is_retained(key, will_store.uid)
        (self.retained.add if retained else self.retained.discard)(key)
        self._without_body.discard(key)
        if retained or (item.object_version if item else None) == will_store:
            self._clean(key)
            if key not in self._in_flight:
                self._backlog.discard(key)
        elif item and not item.loaded:
            self._clean(key)
            self._without_body.add(key)
        else:
            self._dirty.setdefault(key.kind, {})[key] = None

    def touch_kinds(self) -> None:
        """Call it when the node's kinds, or their descriptions, may have changed."""
        self._descriptions.may_differ = True

    def receive(self, message: Branches | Ack) -> Iterable[Key]:
        """Returns the keys that this message says have been delivered."""
        if isinstance(message, Ack):
            return self._acked(message)
        if not (self._awaiting_branches and self._scan and self._scan[0] == message.kind):
            raise ProtocolError("branches came that were not asked for")
        self._scan[1].receive(message)
        self._awaiting_branches = False
        return ()

    def may_have_messages(self) -> bool:
        """A cheap check. If it is false, `step` would do nothing."""
        settled = self._desired.frozen() == self._seen_frozen == self._acked_unloaded
        may_need_batch = self._dirty or self._descriptions.may_differ or not settled
        return bool(self._unknown or (may_need_batch and self._batch is None))

    def step(self, *, paused: bool = False, wire_bytes: float = math.inf) -> list[Inspect | Batch]:
        """The messages to send now. While `paused` it only compares, and sends no batch.

        A batch ends with the entry that takes it to `wire_bytes`.
        """
        frozen = self._desired.frozen()
        deleting = bool(self._unknown) and not paused and self._deletes_surplus(frozen)
        request = self._next_inspect(frozen) if self._unknown and not deleting else None
        # A scan may still find deletes, which a failing store must get before any put.
        blocked = self._batch is not None or (self.store_failing and self._scan is not None and not deleting)
        batch = None if blocked or paused else self._next_batch(frozen, wire_bytes)
        return [message for message in (request, batch) if message]

    def _deletes_surplus(self, frozen: frozenset[str]) -> bool:
        """Whether the scans must wait until the node has deleted what they have found so far."""
        if not self._surplus.full:
            return False
        if found := self._surplus.take():
            self.stored.update(found)
            for key in found:
                self.touch(key)
                if key.kind in self._unknown:
                    self._unknown[key.kind] = _OUTDATED_DIGEST
            self._confirm(found)
        if self._batch is None and not self._deletable():
            self._surplus.settle()
            if self._scan and not self._awaiting_branches and self._is_out_of_turn(self._scan[0], frozen):
                self._scan = None
        return self._surplus.full

    def _is_out_of_turn(self, kind: str, frozen: frozenset[str]) -> bool:
        """Whether the kind has been frozen, or has got an unscanned referrer, since its scan began."""
        referrers = self._unknown.keys() & self._desired.referrers(kind)
        return is_frozen(kind, frozen) or not all(is_frozen(other, frozen) for other in referrers)

    def _next_inspect(self, frozen: frozenset[str]) -> Inspect | None:
        if self._awaiting_branches:
            return None
        if self._scan:
            kind, scan = self._scan
            if request := scan.next_request():
                self._awaiting_branches = True
                return request
            self._scan = None
            self._mark_known(kind, scan.found)
        differing = None
        # Kinds that refer to others go first, because the deletes of those others wait for them.
        for kind in sorted(self._unknown, key=lambda kind: len(tuple(self._desired.referrers(kind)))):
            if not is_frozen(kind, frozen) and not (differing and kind in self._differing):
                expected = {item.key: item.object_version for item in self._desired.items(kind)}
                if digest(expected.items()) == self._unknown[kind]:
                    self._mark_known(kind, expected)
                else:
                    self._differing.add(kind)
                    differing = differing or (kind, expected)
        if differing is None:
            return None
        kind, expected = differing
        # A store that is over the limit must still be scanned, or it could never be brought under the limit.
        room = 2 * MAX_OBJECTS - len(self.stored)
        self._scan = kind, StoreScan(kind, expected.items(), max_entries=room, surplus=self._surplus)
        return self._next_inspect(frozen)

    def _mark_known(self, kind: str, found: dict[Key, ObjectVersion]) -> None:
        del self._unknown[kind]
        self.stored.update(found)
        self._compare(kind, found)

    def _compare(self, kind: str, stored: Iterable[Key] = ()) -> None:
        keys = dict.fromkeys([*stored, *(item.key for item in self._desired.items(kind))])
        for key in keys:
            self.touch(key)
        self._backlog.update(self._dirty.get(kind, ()), self._without_body.intersection(keys))
        self._confirm(keys)

    def _confirm(self, keys: Iterable[Key]) -> None:
        self._confirmed = [*(self._confirmed or ()), *keys]

    def _clean(self, key: Key) -> None:
        keys = self._dirty.get(key.kind)
        if keys is not None:
            keys.pop(key, None)
            if not keys:
                del self._dirty[key.kind]

    def _next_batch(self, frozen: frozenset[str], wire_bytes: float) -> Batch | None:
        if frozen != self._seen_frozen:
            # A kind that is unfrozen is served locally only once its first objects have arrived.
            for kind, keys in self._dirty.items():
                if is_frozen(kind, self._seen_frozen):
                    self._backlog.update(keys)
            self._backlog.update(key for key in self._without_body if is_frozen(key.kind, self._seen_frozen))
            self._seen_frozen = frozen
        puts, deletes = self._fill(frozen, wire_bytes)
        kinds = self._descriptions.take_changed({put.kind for put in puts})
        unloaded = frozen if frozen != self._acked_unloaded and self._in_sync_after_batch(frozen) else None
        retired: tuple[str, ...] = ()
        if unloaded is not None:
            unlisted = self._unknown.keys() | self._surplus.uncounted_kinds
            retired = self._descriptions.take_retired(self.stored, unlisted, frozen)
        if not (puts or deletes or kinds) and unloaded is None:
            return None
        self._batch_number += 1
        self._batch = Batch(self._batch_number, tuple(puts), tuple(deletes), kinds, unloaded, retired)
        return self._batch

    def _fill(self, frozen: frozenset[str], wire_bytes: float) -> tuple[list[Put], list[Delete]]:
        puts: list[Put] = []
        deletes: list[Delete] = []
        taken: dict[Key, None] = {}
        size_bytes = 0
        room = MAX_OBJECTS - len(self.stored)
        self._waiting.clear()
        for key, item in self._in_order(
            (self.store_failing and self._deletable()) or self._sendable(), frozen
        ):
            if (
                size_bytes >= _BATCH_BYTES
                or len(self._in_flight) >= _BATCH_KEYS
                or self.unacked_bytes >= wire_bytes
            ):
                break
            if key in taken:
                continue
            taken[key] = None
            stored = self.stored.get(key)
            if item is None:
                if stored:
                    deletes.append(Delete(*key, stored.uid))
                    self._in_flight[key] = None
                    self.unacked_bytes += _ENTRY_BYTES
            elif why := why_unsendable(item):
                self._refuse(key, why)
            elif stored is None and room <= 0:
                self._refuse(key, _NO_ROOM)
            else:
                puts.append(
                    self._packer.pack(
                        item, stored.hash if stored and key not in self._send_without_delta else b""
                    )
                )
                self._in_flight[key] = item.object_version
                self.unacked_bytes += _ENTRY_BYTES + len(puts[-1].data)
                size_bytes += len(item.body)
                room -= stored is None
        for key in taken:
            self._clean(key)
        if taken and (kind := next(reversed(taken)).kind) in self._dirty:
            self._dirty[kind] = self._dirty.pop(kind)  # to the back, so that a busy kind starves no other
        return puts, deletes

    def _in_order(self, keys: Iterable[Key], frozen: frozenset[str]) -> Iterator[tuple[Key, Item | None]]:
        """Yields each key that can be sent now, after its pending dependencies. A key may come twice."""
        for key in keys:
            item = self._desired.get(key)
            if item is None:
                waits = self._may_be_needed(key)
            elif key == PODS_COMPLETE:
                waits = self._is_unknown_or_frozen(POD, frozen) or not all(
                    map(self._is_stored, self._desired.items(POD))
                )
            else:
                waits = False
                for need in self._desired.needs(key):
                    if self._is_unavailable(need, frozen):
                        waits = not self._is_stored(item)  # an update to a running pod must not be delayed
                    elif need in self._dirty.get(need.kind, ()) and (needed := self._desired.get(need)):
                        yield need, needed
            if waits:
                self._waiting.add(key)
            else:
                yield key, item

    def _is_unavailable(self, key: Key, frozen: frozenset[str]) -> bool:
        """Whether the object may have to be sent, and cannot be yet."""
        return (
            self._is_unknown_or_frozen(key.kind, frozen)
            or self._desired.may_exist(key)
            or key in self._without_body
        )

    def _is_unknown_or_frozen(self, kind: str, frozen: frozenset[str]) -> bool:
        return kind in self._unknown or is_frozen(kind, frozen)

    def _is_stored(self, item: Item) -> bool:
        """Whether some version of this object is on disk."""
        stored = self.stored.get(item.key)
        return stored is not None and stored.uid == item.object_version.uid

    def _refuse(self, key: Key, why: str) -> None:
        self.refused[key] = why
        self._backlog.discard(key)
        self._confirm(())

    def _in_sync_after_batch(self, frozen: frozenset[str]) -> bool:
        return all(is_frozen(kind, frozen) for kind in self._unknown) and all(
            key in self._in_flight or key in self._waiting or is_frozen(key.kind, frozen)
            for key in self._backlog
        )

    def _acked(self, ack: Ack) -> Iterable[Key]:
        batch = self._batch
        if batch is None or batch.number != ack.number:
            raise ProtocolError("an ack came for a batch that is not in flight")
        if not all(0 <= position < len(batch.puts) for position in ack.rejected):
            raise ProtocolError("an ack rejects a put that was not sent")
        committed, self._in_flight, self._batch = self._in_flight, {}, None
        self.unacked_bytes = 0
        for put in {batch.puts[position] for position in ack.rejected}:
            key = Key(put.kind, put.namespace, put.name)
            del committed[key]
            if put.base:
                self._send_without_delta.add(key)
                self.touch(key)
            elif not self.is_pending(key):
                self._refuse(key, "the node could not unpack it")
        for key, object_version in committed.items():
            if object_version:
                self.stored[key] = object_version
            else:
                del self.stored[key]
        self._send_without_delta.difference_update(committed)
        self._backlog.difference_update(committed)
        if batch.unloaded is not None and not ack.rejected:
            self._acked_unloaded = batch.unloaded
        if batch.deletes:
            for key in [key for key, why in self.refused.items() if why is _NO_ROOM][: len(batch.deletes)]:
                self.touch(key)
        self._confirm(committed)
        return committed
