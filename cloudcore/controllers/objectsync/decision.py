"""Decides whether an ObjectSync is kept or deleted, and what its status should be. No I/O."""

from enum import Enum, auto

from cloudcore.controllers.objectsync.index import FROZEN_PIN_NOTE, IndexEntry, ObjectSyncIndex
from cloudcore.controllers.objectsync.pins import INVALID, NO_UID, missing_object_message
from cloudcore.controllers.objectsync.resource import NOT_STORED, STANDARD_FIELDS, ObjectSync
from cloudcore.controllers.sync_conditions import OBJECT_REFUSED, ROLLOUT_FAILED, readiness_from_problems
from cloudcore.desired.kinds import LOADING, Problem
from cloudcore.desired.nodes import NodeCache
from cloudcore.desired.state import DesiredState
from cloudcore.hub.devices import DeviceRegistry
from cloudcore.hub.pause import PauseState
from cloudcore.kube.conditions import Readiness, StandardCondition, set_readiness
from cloudcore.kube.resources import CLUSTER_OBJECT_SYNCS, OBJECT_SYNCS
from proto.items import Key, ObjectVersion, is_frozen
from proto.json_struct import Json
from proto.work.items import is_work

# A policy may select ObjectSyncs too. If those got receipts, each receipt would need another.
_OBJECT_SYNC_KINDS = (OBJECT_SYNCS.item_kind, CLUSTER_OBJECT_SYNCS.item_kind)


class Decision(Enum):
    IGNORE = auto()  # its Node is not an edge node
    KEEP = auto()
    AWAIT_UNFREEZE = auto()  # its kind is frozen, or delivery is paused
    AWAIT_NODE = auto()  # it is deleted once the node is known not to store the object
    DELETE = auto()
    DELETE_IF_OBJECT_GONE = auto()
    DELETE_IF_NODE_GONE = auto()


def needs_receipt(desired: DesiredState, node: str, key: Key) -> bool:
    return (
        any(assignment.receipts for assignment in desired.assignments_of(node, key))
        and key.kind not in _OBJECT_SYNC_KINDS
        and not is_work(key.kind)
    )


class ObjectSyncDecider:
    def __init__(
        self,
        nodes: NodeCache,
        devices: DeviceRegistry,
        pause: PauseState,
        desired: DesiredState,
        index: ObjectSyncIndex,
    ) -> None:
        self._nodes = nodes
        self._devices = devices
        self._pause = pause
        self._desired = desired
        self._index = index

    def decide(self, entry: IndexEntry) -> Decision:
        object_sync, key = entry.object_sync, entry.target.key
        if entry.target.problem is NO_UID:
            return Decision.KEEP
        frozen = self._pause.active or (key is not None and is_frozen(key.kind, self._desired.frozen))
        if self._index.is_orphan(object_sync):
            return Decision.AWAIT_UNFREEZE if frozen else Decision.DELETE_IF_NODE_GONE
        if object_sync.node not in self._nodes.edges:
            return Decision.IGNORE
        if key is None:
            return Decision.KEEP
        if frozen:
            return Decision.AWAIT_UNFREEZE
        item = self._desired.get(object_sync.node, key)
        if item and item.object_version.uid == object_sync.object_uid:
            obsolete = object_sync.is_receipt and not needs_receipt(self._desired, object_sync.node, key)
            return Decision.DELETE if obsolete else Decision.KEEP
        if not object_sync.is_receipt and self._is_awaited(object_sync, key):
            return Decision.KEEP
        sync = self._devices.sync_of(object_sync.node)
        if sync is None or sync.is_pending(key) or self._stored_version(object_sync, key) != NOT_STORED:
            return Decision.AWAIT_NODE
        return Decision.DELETE if object_sync.is_receipt else Decision.DELETE_IF_OBJECT_GONE

    def problem_of(self, entry: IndexEntry) -> Problem | None:
        if entry.problem is None and self._stored_under_another_name(entry.object_sync):
            return Problem(INVALID, missing_object_message(entry.object_sync) + FROZEN_PIN_NOTE)
        return entry.problem

    def version_to_write(self, entry: IndexEntry) -> str | None:
        """The new `status.objectResourceVersion`, or None if it needs no change."""
        object_sync, key = entry.object_sync, entry.target.key
        if key is None or object_sync.node not in self._nodes.edges:
            return None
        version = self._stored_version(object_sync, key) or object_sync.stored_version or NOT_STORED
        return version if version != object_sync.stored_version else None

    def standard_fields_to_write(self, entry: IndexEntry) -> Json:
        """A merge patch of `observedGeneration` and `conditions`. It is empty if they need no change.

        Receipts have neither: no deployment tool waits for one, and a fleet may have a million. So a
        receipt's first status write removes the CRD's defaults.
        """
        object_sync = entry.object_sync
        if object_sync.node not in self._nodes.edges and entry.target.problem is not NO_UID:
            return {}
        if object_sync.is_receipt:
            return dict.fromkeys(STANDARD_FIELDS) if object_sync.standard_fields else {}
        if (readiness := self._pin_readiness(entry)) is None:
            return {}
        conditions = set_readiness(
            (object_sync.standard_fields or {}).get("conditions"), readiness, object_sync.generation
        )
        fields = {"observedGeneration": object_sync.generation, "conditions": conditions}
        return {} if fields == object_sync.standard_fields else fields

    def _is_awaited(self, pin: ObjectSync, key: Key) -> bool:
        """Whether the node may yet get the object, as when a rollout takes its deletion back."""
        staged = self._desired.staged.get(key)
        uids = {version.item.object_version.uid for version in staged.known_versions()} if staged else ()
        return pin.object_uid in uids or self._desired.held_back(pin.node, key) is not None

    def _pin_readiness(self, entry: IndexEntry) -> Readiness | None:
        """None while the pin's kind is loading, so that a restart rewrites no pin."""
        object_sync, key, problem = entry.object_sync, entry.target.key, self.problem_of(entry)
        if problem:
            return None if problem.reason == LOADING else readiness_from_problems([problem], problem.message)
        if key and (hold := self._desired.held_back(object_sync.node, key)):
            if hold.failed or hold.stalled:
                reason = OBJECT_REFUSED if hold.failed else ROLLOUT_FAILED
                return Readiness(StandardCondition.STALLED, reason, hold.message)
            return Readiness(StandardCondition.RECONCILING, "Held", hold.message)
        item = self._desired.get(object_sync.node, key) if key else None
        if item is None or item.object_version.uid != object_sync.object_uid:
            return Readiness(
                StandardCondition.RECONCILING, "ObjectMissing", missing_object_message(object_sync)
            )
        if (self.version_to_write(entry) or object_sync.stored_version) == item.object_version.version:
            return Readiness(
                StandardCondition.READY, "Delivered", f"{object_sync.node} has the latest version on disk"
            )
        if (sync := self._devices.sync_of(object_sync.node)) and item.key in sync.refused:
            return Readiness(StandardCondition.STALLED, OBJECT_REFUSED, sync.refused[item.key])
        return Readiness(
            StandardCondition.RECONCILING,
            "NotDelivered",
            f"{object_sync.node} has not confirmed the latest version",
        )

    def _stored_under_another_name(self, object_sync: ObjectSync) -> ObjectVersion | None:
        """The version that the node retains for a pin that was edited and now names no such object."""
        if not object_sync.is_edited_pin or (sync := self._devices.sync_of(object_sync.node)) is None:
            return None
        versions = filter(None, map(sync.stored.get, sync.retained))
        return next(
            (object_version for object_version in versions if object_version.uid == object_sync.object_uid),
            None,
        )

    def _stored_version(self, object_sync: ObjectSync, key: Key) -> str | None:
        """None while the content of the node's store is unknown."""
        sync = self._devices.sync_of(object_sync.node)
        if sync is None or not sync.knows(key.kind) or (object_sync.is_edited_pin and sync.is_comparing()):
            return None
        object_version = self._stored_under_another_name(object_sync) or sync.stored.get(key)
        # A pin's readiness follows the version. A receipt is spared a write for each status of the node's.
        if not object_sync.is_receipt and (echo := sync.echoes.get(key)) and echo.stored == object_version:
            object_version = echo.version
        return (
            object_version.version
            if object_version and object_version.uid == object_sync.object_uid
            else NOT_STORED
        )
