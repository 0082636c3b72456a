"""The ObjectSync and ClusterObjectSync resources: their names, their manifests and their parsed form.

An ObjectSync is either a pin, which a user creates, or a receipt, which cloudcore creates and marks with a
label.
"""

import sys
from typing import Any

import msgspec

from cloudcore.controllers.annotations import NODE_ANNOTATION
from cloudcore.kube.events import ObjectReference
from cloudcore.kube.resources import CLUSTER_OBJECT_SYNCS, OBJECT_SYNCS, Resource
from proto.items import Key, split_kind
from proto.names import is_node_name, node_id

RECEIPT_LABEL = "kubetether.io/receipt"
NOT_STORED = "0"  # the objectResourceVersion while the node does not store the object
STANDARD_FIELDS = ("observedGeneration", "conditions")

_MAX_NAME_LENGTH = 253

Address = tuple[str, str]  # namespace (empty for a ClusterObjectSync) and name


class ObjectSync(msgspec.Struct, frozen=True, gc=False):
    """It is in no reference cycle, so the garbage collector is spared a visit to each of a fleet's receipts."""

    namespace: str
    name: str
    uid: str
    version: str  # its own resourceVersion
    created: str  # RFC 3339 in UTC, so text order is time order
    is_receipt: bool
    node: str  # empty, with object_uid, if the name is not <node>.<objectUID>
    object_uid: str
    api_version: str
    kind: str  # as the user wrote it
    object_name: str
    stored_version: str  # status.objectResourceVersion
    generation: int
    standard_fields: dict[str, Any] | None  # observedGeneration and conditions; receipts have none

    @property
    def address(self) -> Address:
        return self.namespace, self.name

    @property
    def is_edited_pin(self) -> bool:
        return self.generation > 1 and not self.is_receipt

    @property
    def reference(self) -> ObjectReference:
        return ObjectReference(object_sync_resource(self.namespace), self.namespace, self.name, self.uid)


def object_sync_resource(namespace: str) -> Resource:
    return OBJECT_SYNCS if namespace else CLUSTER_OBJECT_SYNCS


def object_sync_name(node: str, uid: str) -> str:
    name = f"{node}.{uid}"
    return name if len(name) <= _MAX_NAME_LENGTH else f"{node_id(node)}.{uid}"


def new_object_sync(node: str, key: Key, uid: str, *, receipt: bool) -> dict[str, Any]:
    """The manifest of the ObjectSync for this object on this node."""
    name = object_sync_name(node, uid)
    metadata: dict[str, Any] = {"name": name}
    if key.namespace:
        metadata["namespace"] = key.namespace
    if receipt:
        metadata["labels"] = {RECEIPT_LABEL: "true"}
    if name != f"{node}.{uid}":
        metadata["annotations"] = {NODE_ANNOTATION: node}
    api_version, kind = split_kind(key.kind)
    return {
        "apiVersion": OBJECT_SYNCS.api_version,
        "kind": object_sync_resource(key.namespace).kind,
        "metadata": metadata,
        "spec": {"objectAPIVersion": api_version, "objectKind": kind, "objectName": key.name},
    }


def is_receipt(metadata: dict[str, Any]) -> bool:
    return RECEIPT_LABEL in (metadata.get("labels") or {})


def node_and_uid(metadata: dict[str, Any]) -> tuple[str, str]:
    """The node and the object's UID, from an ObjectSync's name."""
    node, _, object_uid = metadata["name"].rpartition(".")
    full_name = (metadata.get("annotations") or {}).get(NODE_ANNOTATION, "")
    return full_name if is_node_name(full_name) and node_id(full_name) == node else node, object_uid


def parse_object_sync(obj: dict[str, Any]) -> ObjectSync:
    """KubeEdge's schema requires no field, so every field of the spec and status may be missing."""
    metadata, spec, status = obj["metadata"], obj.get("spec") or {}, obj.get("status") or {}
    node, object_uid = node_and_uid(metadata)
    # Strings are interned, because a fleet's ObjectSyncs repeat the same few many times.
    return ObjectSync(
        namespace=sys.intern(metadata.get("namespace", "")),
        name=metadata["name"],
        uid=metadata["uid"],
        version=metadata["resourceVersion"],
        created=sys.intern(metadata["creationTimestamp"]),
        is_receipt=is_receipt(metadata),
        node=sys.intern(node),
        object_uid=sys.intern(object_uid) if node else "",
        api_version=sys.intern(spec.get("objectAPIVersion") or ""),
        kind=sys.intern(spec.get("objectKind") or ""),
        object_name=sys.intern(spec.get("objectName") or ""),
        stored_version=sys.intern(status.get("objectResourceVersion") or ""),
        generation=metadata.get("generation", 1),
        standard_fields={name: status[name] for name in STANDARD_FIELDS if name in status} or None,
    )
