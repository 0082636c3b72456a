"""Where each key of one node stands in one session: stored, waiting, in flight or refused.

`stored` mirrors the edge's disk, and a key is pending while it differs from the desired state.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from proto.items import Key, ObjectVersion, is_frozen
from proto.limits import KIB
from proto.messages import Summary
from proto.sync.desired_view import DesiredView
from proto.sync.dirty_keys import BULK, CHANGE, SMALL, DirtyKeys
from proto.sync.node_packer import NodePacker
from proto.sync.packing import Packer, why_unsendable
from proto.sync.transfers import Transfers

_SMALL_BODY_BYTES = 2 * KIB


class Echo(NamedTuple):
    """`version` differs from `stored` only by statuses that the node itself sent, so the node does not need it."""

    stored: ObjectVersion
    version: ObjectVersion


class KeyStates:
    def __init__(
        self, desired: DesiredView, packer: Packer, summary: Summary, former: "KeyStates | None"
    ) -> None:
        self.desired = desired
        self.packer = NodePacker(packer, desired)
        self.stored: dict[Key, ObjectVersion] = {}
        self.refused: dict[Key, str] = {}  # pending keys that cannot be sent, and why
        self.retained: set[Key] = set()  # stored but not assigned, and neither updated nor deleted
        # The kinds for which `stored` is incomplete, with the edge's digests.
        self.unknown = {entry.kind: entry.digest for entry in summary.kinds if entry.digest}
        self.dirty = DirtyKeys()
        self.transfers: Transfers = Transfers(summary.transfers, former.transfers if former else None)
        self.without_body: set[Key] = set()  # pending, and dirty once the cloud has loaded the body
        self.in_flight: dict[Key, ObjectVersion | None] = {}  # a key is in at most one batch
        self.rejected: set[Key] = set()  # their last delta or transfer failed, so the next put is no delta
        self.backlog: set[Key] = set()  # differed when its kind became known, and is not yet acked
        self.echoes: dict[Key, Echo] = {}  # `touch` a key after a change to this
        self._confirmed: list[Key] | None = []

    def knows(self, kind: str) -> bool:
        """Whether `stored` is complete for this kind."""
        return kind not in self.unknown

    def knows_all(self) -> bool:
        return not self.unknown

    def is_pending(self, key: Key) -> bool:
        return (
            key.kind in self.unknown
            or key in self.in_flight
            or key in self.dirty
            or key in self.refused
            or key in self.without_body
            or key in self.transfers
        )

    def is_comparing(self) -> bool:
        """Whether `stored` is still incomplete for some kind that is not frozen."""
        frozen = self.desired.frozen()
        return not all(is_frozen(kind, frozen) for kind in self.unknown)

    def pending(self) -> Iterator[Key]:
        """The pending keys of the kinds that are known. A key may come twice."""
        for keys in (self.in_flight, self.refused, self.without_body, self.dirty, self.transfers):
            yield from keys

    def unassigned_keys(self) -> list[Key]:
        """The keys that are retained or wait to be deleted.

        A change in retention can turn one into the other.
        """
        return [*self.retained, *(key for key in self.dirty if self.desired.get(key) is None)]

    def deletable(self) -> list[Key]:
        keys = self.dirty.sendable(CHANGE, self.desired.frozen())
        return [key for key in keys if self.desired.get(key) is None and not self.may_be_needed(key)]

    def may_be_needed(self, key: Key) -> bool:
        """Whether the edge stores objects that have not been scanned yet, and that may refer to this one."""
        return bool(self.unknown) and any(kind in self.unknown for kind in self.desired.referrers(key.kind))

    def take_confirmed(self) -> list[Key] | None:
        """The keys whose stored state was confirmed, by a comparison or an ack, since the last call.

        Returns None if nothing has changed; an empty list means that something else did, such as `refused`.
        """
        confirmed, self._confirmed = self._confirmed, None
        return confirmed

    def confirm(self, keys: Iterable[Key]) -> None:
        self._confirmed = [*(self._confirmed or ()), *keys]

    def refuse(self, key: Key, why: str) -> None:
        self.refused[key] = why
        self.backlog.discard(key)
        self.confirm(())

    def touch(self, key: Key) -> None:
        """Compares one key again. Call it when the key's desired state may have changed."""
        if key.kind in self.unknown and key not in self.stored and key not in self.in_flight:
            return
        if self.refused:
            self.refused.pop(key, None)
        item = self.desired.get(key)
        will_store = self.in_flight[key] if key in self.in_flight else self.stored.get(key)
        retained = item is None and will_store is not None and self.desired.is_retained(key, will_store.uid)
        if retained:
            self.retained.add(key)
        elif self.retained:
            self.retained.discard(key)
        if self.without_body:
            self.without_body.discard(key)
        is_settled = retained or (item.object_version if item else None) == will_store
        if self.echoes and item and not is_settled:
            is_settled = self.echoes.get(key) == (will_store, item.object_version)
        if self.transfers.remaining_bytes and key in self.transfers:
            if is_settled or item is None or why_unsendable(item):
                self.transfers.drop(key)
            elif self.transfers.update(item, self.packer):
                return
        if is_settled:
            self.transfers.forget_waste((key,))
            self.dirty.discard(key)
            if key not in self.in_flight:
                self.backlog.discard(key)
        elif item is None:
            self.dirty.move(key, CHANGE)
        elif not (item.body or item.loaded):
            self.dirty.discard(key)
            self.without_body.add(key)
        elif will_store:
            self.dirty.add(key, CHANGE)
        else:
            self.dirty.add(key, SMALL if len(item.body) <= _SMALL_BODY_BYTES else BULK)
