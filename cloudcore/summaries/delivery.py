"""What is known of a node and of each of its objects. No I/O.

Vitals and receipts say what was true when they were written. This module decides which of that is still valid.
`status`, `describe`, `why` and the dashboard all use it, so they agree.
"""

from enum import StrEnum
from typing import NamedTuple

from cloudcore.controllers.nodes.vitals import FrozenObjects, PendingObject, Vitals
from cloudcore.controllers.objectsync.resource import NOT_STORED
from proto.items import Key
from proto.json_struct import JsonStruct

STALE_SECONDS = 90  # a connected node's vitals are written every 20 s


class LastCounts(JsonStruct, frozen=True, omit_defaults=False):
    in_step: int | None
    pending: int
    at: int


class KnownState(JsonStruct, frozen=True, omit_defaults=False):
    """None means "not known". A `last_` field is set only while the current value is not known.

    `in_step` counts the objects that are in sync. `-o json` fixes that name.
    """

    in_step: int | None = None
    pending: int | None = None
    last_counts: LastCounts | None = None
    outbox: int | None = None
    last_outbox: int | None = None
    clock_skew_seconds: int | None = None
    work: tuple[str, ...] | None = None
    unnamed_work: int = 0
    frozen: int | None = None
    frozen_kinds: tuple[str, ...] = ()

    @property
    def is_in_sync(self) -> bool:
        return self.pending == 0 and not self.frozen and not self.frozen_kinds


def is_stale(vitals: Vitals, now: float) -> bool:
    """Whether the replica that wrote the vitals has stopped renewing them."""
    return vitals.connected and now - vitals.written_at > STALE_SECONDS


def known_state(vitals: Vitals | None, now: float) -> KnownState:
    if vitals is None:
        return KnownState()
    stale = is_stale(vitals, now)
    counted, connected = not (stale or vitals.counted_at), vitals.connected and not stale
    last_counts = None
    if not counted and vitals.pending is not None:
        last_counts = LastCounts(vitals.in_step, vitals.pending, vitals.counted_at or vitals.written_at)
    frozen = (vitals.frozen or FrozenObjects(0)) if counted and vitals.pending is not None else None
    return KnownState(
        in_step=vitals.in_step if counted else None,
        pending=vitals.pending if counted else None,
        last_counts=last_counts,
        outbox=vitals.outbox if connected else None,
        last_outbox=None if connected else vitals.outbox,
        # A node reports its clock together with its outbox.
        clock_skew_seconds=None if vitals.outbox is None else vitals.clock_skew_seconds,
        work=None if stale else vitals.work,
        unnamed_work=0 if stale else vitals.unnamed_work,
        frozen=frozen.count if frozen else None,
        frozen_kinds=frozen.kinds if frozen else (),
    )


class ObjectState(StrEnum):
    IN_SYNC = "in-step"  # the node has acked the current version
    PENDING = "pending"
    REMOVING = "removing"
    REFUSED = "refused"
    BEHIND = "behind"  # the node has another version; the vitals name only a few pending objects
    MISSING = "missing"  # as BEHIND, but the node has no version
    FROZEN = "frozen"  # the node keeps what it has, and gets no update
    HELD = "held"  # a rollout keeps the node from the version that the cluster has
    UNKNOWN = "unknown"


class Delivery(NamedTuple):
    state: ObjectState
    current: bool | None  # whether the node's disk matches the desired state; None if that is not known
    pending: PendingObject | None = None


def owners_version(stored_version: str, desired_version: str, known: KnownState) -> str:
    """The `stored_version` of an object whose status the node owns. Its receipt does not follow that status.

    So an older version in the receipt proves nothing, and only the vitals can say that the node is up to date.
    """
    if stored_version in (desired_version, NOT_STORED, ""):
        return stored_version
    return desired_version if known.is_in_sync else ""


def delivery_of(
    key: Key,
    vitals: Vitals | None,
    stored_version: str,
    desired_version: str,
    *,
    frozen: bool = False,
    held: bool = False,
) -> Delivery:
    """An object is in sync only if the two versions are equal. Its absence from the vitals proves nothing.

    `stored_version` comes from the ObjectSync for the present object's UID, and is empty if there is none.
    `desired_version` is the present object's, and is empty unless it is known to be assigned to the node.
    """
    current = stored_version == desired_version if stored_version and desired_version else None
    if frozen:
        return Delivery(ObjectState.FROZEN, current)
    if current:
        return Delivery(ObjectState.HELD if held else ObjectState.IN_SYNC, not held)
    named = vitals.oldest_pending if vitals else ()
    pending = next((one for one in named if (one.kind, one.namespace, one.name) == key), None)
    if pending and pending.refusal:
        return Delivery(ObjectState.REFUSED, False, pending)
    # Vitals that date from before a restart may name the removal of an object that is assigned again.
    if pending and not (pending.removal and desired_version):
        return Delivery(ObjectState.REMOVING if pending.removal else ObjectState.PENDING, False, pending)
    if held:
        return Delivery(ObjectState.HELD, False)
    if current is None:
        return Delivery(ObjectState.UNKNOWN, None)
    return Delivery(ObjectState.MISSING if stored_version == NOT_STORED else ObjectState.BEHIND, False)
